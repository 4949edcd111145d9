"""Checks that a site can take part, and says who must do what where it cannot. It sends nothing about the images."""

import shutil
import socket
import ssl
import urllib.request
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import httpx
from flwr.common.constant import SYSTEM_TIME_TOLERANCE

from feddg.bundle.inputs import image_sizes
from feddg.compute.device import usable_cards
from feddg.core.text import some
from feddg.flower import node
from feddg.flower.admin.certificates import AUTHORITY, SOON
from feddg.flower.admin.versions import Versions, installed
from feddg.flower.admin.weights import candidate_settings, is_at_hand, needed_weights
from feddg.flower.agreement import Agreement, read_agreement
from feddg.flower.node import PROXY_AUTHORITY, Connection
from feddg.flower.trust import check_trust
from feddg.privacy.policy import read_policy
from feddg.settings.resolve import Settings

CHECKS = ("proxy", "name", "port", "certificate", "clock", "key", "versions", "weights", "disk")
IT, COORDINATOR, OWNER = "Tell the IT department", "Tell the server's owner", "On this machine"
_SECONDS = 10
_LEAST_FREE_BYTES = 1e9


@dataclass(frozen=True)
class Finding:
    check: str
    text: str
    failed: bool = False
    # What to do, by who must do it.
    advice: dict[str, str] = field(default_factory=dict)


def examine(folder: Path, allowed: Collection[str] = ()) -> list[Finding]:
    """Return the findings. A check that needs one which has failed gives none."""
    check_trust(agreement := read_agreement(folder), allowed)
    read_policy(folder)
    candidates = candidate_settings(agreement, with_gpu=bool(usable_cards()))
    local = [weights := _weights(folder, candidates), _disk(folder, candidates)]
    findings = list(_route(agreement))
    if not any(each.failed for each in findings):
        # The terms hold the weights' hashes, and a check must start no download.
        own = Versions(packages=installed(), terms={}) if weights.failed else Versions.of(agreement)
        findings += _server(folder, agreement, own)
    # A later finding of a check replaces an earlier one.
    return list({each.check: each for each in findings + local}.values())


def describe(findings: list[Finding]) -> str:
    by_check, lines = {each.check: each for each in findings}, []
    for check in CHECKS:
        found = by_check.get(check)
        mark = "skipped" if not found else "FAILED" if found.failed else "warning" if found.advice else "ok"
        lines += [f"{check:<12} {mark:<8} {found.text if found else ''}".rstrip()]
    for who in (IT, COORDINATOR, OWNER):
        if advice := [f"  {each.advice[who]}" for each in findings if who in each.advice]:
            lines += ["", f"{who}:", *advice]
    return "\n".join(lines)


def _route(agreement: Agreement) -> Iterator[Finding]:
    """Check the way to the first machine that the site connects to, which is its proxy or the server."""
    host, _, port = agreement.server.rpartition(":")
    if proxy := _proxy(agreement):
        # Its address may hold a password.
        shown = f"{proxy.host}:{proxy.port or (443 if proxy.scheme == 'https' else 80)}"
        if error := _connect(shown):
            advice = f"This machine cannot reach its proxy {shown}. Which address belongs in HTTPS_PROXY?"
            yield Finding("proxy", f"{shown}: {_words(error)}", True, {IT: advice})
        else:
            yield Finding("proxy", f"{shown}, from the environment")
            yield Finding("name", f"the proxy looks {host} up")
        return
    yield Finding("proxy", "none is used")
    by_proxy = "If traffic must go through a proxy, which address belongs in HTTPS_PROXY?"
    try:
        addresses = sorted({str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)})
    except (OSError, UnicodeError) as unknown:
        advice = f"This machine must be able to look up {host} in DNS. {by_proxy}"
        yield Finding("name", f"{host} is not found: {_words(unknown)}", True, {IT: advice})
        return
    yield Finding("name", f"{host} is {some(addresses)}")
    if error := _connect(agreement.server):
        advice = f"Allow outgoing TCP from this machine to {host} ({some(addresses)}), port {port}."
        who = {IT: f"{advice} No incoming port is needed. {by_proxy}", COORDINATOR: _is_it_running(agreement)}
        yield Finding("port", f"{port}: {_words(error)}", True, who)
    else:
        yield Finding("port", f"{port} is open")


def _server(folder: Path, agreement: Agreement, own: Versions) -> Iterator[Finding]:
    address = agreement.server
    with Connection(folder, _SECONDS) as connection:
        try:
            response = connection.check()
        except httpx.HTTPError as error:
            yield from _failure(error, agreement)
            return
        yield Finding("port", f"{address.rpartition(':')[2]} is open")
        yield _certificate(response)
        if "date" in response.headers:
            yield _clock(connection.seconds_ahead)
    if response.status_code == httpx.codes.UNAUTHORIZED:
        advice = "The server does not know this site's key. Register its request with `feddg flower add-site`."
        yield Finding("key", "the server does not know it", True, {COORDINATOR: advice})
        return
    try:
        theirs = Versions.model_validate_json(response.content)
    except ValueError:
        advice = f"{address} is not answered by feddg {own.packages['feddg']}. Which release does the server run?"
        yield Finding("versions", f"unknown: it answered {response.status_code}", True, {COORDINATOR: advice})
        return
    yield Finding("key", "the server knows it")
    yield _versions(own, theirs)


def _failure(error: httpx.HTTPError, agreement: Agreement) -> Iterator[Finding]:
    address, cause = agreement.server, _words(error)
    if isinstance(error, httpx.ProxyError):
        advice = f"Let the proxy pass CONNECT to {address} from this machine. If it needs a login, that goes into"
        who = {IT: f"{advice} HTTPS_PROXY as http://user:password@host:port.", COORDINATOR: _is_it_running(agreement)}
        yield Finding("port", f"the proxy answered {cause}", True, who)
    elif "CERTIFICATE_VERIFY_FAILED" not in cause:
        advice = f"Something ends or stalls TLS from this machine to {address}. Allow HTTPS on that port."
        yield Finding("port", f"no HTTPS answer: {cause}", True, {IT: advice, COORDINATOR: _is_it_running(agreement)})
    elif "expired" in cause or "not yet valid" in cause:
        today = f"{node.clock():%Y-%m-%d}"
        who = {
            IT: f"This machine's date is {today}. If that is wrong, set its clock.",
            COORDINATOR: f"The certificate is not valid on {today}. If that date is right, run `feddg flower renew`.",
        }
        yield Finding("certificate", f"not valid on {today}, by this machine's clock", True, who)
    elif "mismatch" in cause:
        advice = f"The certificate is not for {address}. Run `feddg flower renew --server {address}`."
        yield Finding("certificate", "it is for another name", True, {COORDINATOR: advice})
    else:
        who = {
            IT: f"If TLS is inspected, exempt {address}. Or else give us the inspecting authority's certificate, "
            f"to save as {PROXY_AUTHORITY} in the site's folder. The proxy can then read and change all messages.",
            COORDINATOR: "If the authority is new, hand this site the update for `feddg flower accept`.",
        }
        yield Finding("certificate", f"it is not from the authority in {AUTHORITY}", True, who)


def _certificate(response: httpx.Response) -> Finding:
    # A connection that the other side has closed no longer has the certificate.
    if not (tls := response.extensions["network_stream"].get_extra_info("ssl_object")):
        return Finding("certificate", "trusted")
    ends = datetime.fromtimestamp(ssl.cert_time_to_seconds(tls.getpeercert()["notAfter"]), UTC)
    advice = {COORDINATOR: f"The certificate ends on {ends:%Y-%m-%d}. Run `feddg flower renew`."}
    return Finding("certificate", f"trusted until {ends:%Y-%m-%d}", advice=advice if ends - node.clock() < SOON else {})


def _clock(ahead: float) -> Finding:
    if abs(ahead) <= SYSTEM_TIME_TOLERANCE:
        return Finding("clock", f"within {SYSTEM_TIME_TOLERANCE} s of the server's")
    text = f"{abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's"
    return Finding("clock", text, advice={IT: f"This machine's clock is {text}. The study can run, but set it by NTP."})


def _versions(own: Versions, theirs: Versions) -> Finding:
    listed = ", ".join(f"{name} {number}" for name, number in own.packages.items())
    other = [f"{name} {number}" for name, number in theirs.packages.items() if own.packages.get(name) != number]
    terms = own.terms | theirs.terms if own.terms and theirs.terms else {}
    differing = [term for term in terms if own.terms.get(term) != theirs.terms.get(term)]
    if differing:
        advice = "Install the server's release of feddg, and get the current study from the server's owner."
        return Finding("versions", f"the server differs in {some(differing)}", True, {OWNER: advice})
    if other:
        is_fatal = own.packages["feddg"] != theirs.packages.get("feddg")
        advice = f"Install {some(other)}{'' if is_fatal else ', or results may differ in their last digits'}."
        return Finding("versions", f"{listed}, and the server has {some(other)}", is_fatal, {OWNER: advice})
    return Finding("versions", f"{listed}{' and the study' if terms else ''}, as at the server")


def _weights(folder: Path, candidates: list[Settings]) -> Finding:
    needed = needed_weights(candidates)
    if missing := [name for name in needed if not is_at_hand(name)]:
        advice = (
            f"`feddg flower preview` downloads the weights. Without internet, run `feddg flower weights {folder} "
            "--out DIR` elsewhere, bring DIR here and set FEDDG_WEIGHTS=DIR."
        )
        return Finding("weights", f"not on this machine: {', '.join(missing)}", True, {OWNER: advice})
    return Finding("weights", ", ".join(needed) or "none are needed")


def _disk(folder: Path, candidates: list[Settings]) -> Finding:
    free = shutil.disk_usage(folder / ".work" if (folder / ".work").exists() else folder).free
    text = f"{free / 1e9:,.1f} GB free"
    if free < _LEAST_FREE_BYTES:
        advice = f"The disk of {folder.resolve()} needs {_LEAST_FREE_BYTES / 1e9:g} GB free, and room for the images."
        return Finding("disk", text, True, {IT: advice})
    stores = {store for settings in candidates for store in image_sizes(settings)}
    each = sum(3 * store.size**2 for store in stores)
    return Finding("disk", f"{text}, and 1,000 decoded images take about {each / 1e3:,.0f} MB")


def _proxy(agreement: Agreement) -> httpx.URL | None:
    proxies = urllib.request.getproxies()
    if agreement.is_on_loopback or not (address := proxies.get("https") or proxies.get("all")):
        return None
    if urllib.request.proxy_bypass(agreement.server):
        return None
    return httpx.URL(address if "://" in address else f"http://{address}")


def _connect(address: str) -> Exception | None:
    """Open a connection to `host:port`, and return what went wrong."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        return error
    return None


def _is_it_running(agreement: Agreement) -> str:
    return f"Is `feddg flower server` running, and does its firewall let this site reach {agreement.server}?"


def _words(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__

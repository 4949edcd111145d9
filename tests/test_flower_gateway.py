"""Who can reach what at a study's port. Every server here is started by the test, on loopback."""

import http.client
import re
import shutil
import socket
import ssl
import threading
import tomllib
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import psutil
import pytest
from safetensors.torch import load_file

from feddg.errors import FedDGError
from feddg.flower import gateway, launch
from feddg.flower.credentials import site_folder, write_folders
from feddg.flower.gateway import SITE_ROUTES, open_port
from feddg.flower.launch import LOOPBACK
from feddg.flower.study import STUDY, Study
from tests.support import same_bits
from tests.test_flower import arrange
from tests.test_flower_processes import ONE_ROUND, in_process, quick_nodes

ALLOWED, FORBIDDEN = "/v1/fleet/pull-messages", "/v1/control/start-run"
PROTOBUF = {"content-type": "application/protobuf"}
# 45 MB, which Flower sends in several pieces.
RESNET = ONE_ROUND | {"backbone": "resnet18", "local_steps": 1, "optimizer.lr": 0.001}


def trusting(folder):
    return ssl.create_default_context(cafile=folder / "ca.crt")


def ask(server, port, path, body=b"", headers=PROTOBUF, method="POST"):
    """The status and the body. Unlike other clients, this one sends a path as it is written."""
    with closing(http.client.HTTPSConnection(LOOPBACK, port, context=trusting(server.folder), timeout=60)) as caller:
        caller.request(method, path, body, headers)
        response = caller.getresponse()
        return response.status, response.read()


def flower_routes():
    from flwr.superlink.main import create_app

    paths = create_app().openapi()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.heard.append((self.path, self.headers))
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def guarding(folder, private):
    with open_port(LOOPBACK, 0) as listener, gateway.gateway(listener, f"{LOOPBACK}:{private}", folder):
        yield listener.getsockname()[1]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The gateway, before a server that accepts everything and notes what it hears."""
    root = tmp_path_factory.mktemp("study")
    write_folders(root, Study(server=f"{LOOPBACK}:1", sites=("a", "b"), classes=("x", "y"), experiment="fedavg"))
    folder, tls = root / "server", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem", folder / "server.key")
    with ThreadingHTTPServer((LOOPBACK, 0), Echo) as inner:
        inner.socket, inner.heard = tls.wrap_socket(inner.socket, server_side=True), []
        threading.Thread(target=inner.serve_forever, daemon=True).start()
        with guarding(folder, inner.server_port) as public:
            yield SimpleNamespace(folder=folder, public=public, private=inner.server_port, heard=inner.heard)
        inner.shutdown()


@pytest.fixture
def guarded(stand_in):
    stand_in.heard.clear()
    return stand_in


def test_of_all_flowers_routes_only_a_sites_pass(guarded):
    routes = flower_routes()
    passed = {path for method, path in routes if ask(guarded, guarded.public, path, method=method)[0] != 403}
    fleet = {path for _, path in routes if path.startswith("/v1/fleet/")}
    assert ("POST", FORBIDDEN) in routes
    assert passed == {path for path, _ in guarded.heard} == SITE_ROUTES
    assert fleet - passed == {"/v1/fleet/register-node", "/v1/fleet/unregister-node"}


@pytest.mark.parametrize(
    "path",
    [
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/..%2fcontrol%2fstart-run",
        f"{ALLOWED}/../../control/start-run",
        f"{ALLOWED};{FORBIDDEN}",
        f"{ALLOWED}?{FORBIDDEN}",
        f"{FORBIDDEN}#{ALLOWED}",
        f"{ALLOWED}/",
        f"/{ALLOWED}",
        "/v1/fleet/%70ull-messages",
        f"https://{LOOPBACK}{FORBIDDEN}",
    ],
)
def test_no_other_spelling_passes(guarded, path):
    assert ask(guarded, guarded.public, path)[0] == 403
    assert not guarded.heard
    assert ask(guarded, guarded.private, path)[0] == 200


SECOND = f"POST {FORBIDDEN} HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize(
    "framing",
    [
        "Content-Length: 0\r\n\r\n",
        "Content-Length: 0\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        f"Content-Length: {5 + len(SECOND)}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ],
    ids=["plain", "upgrade", "two lengths"],
)
def test_a_second_request_on_a_connection_is_judged_too(guarded, framing):
    plain = socket.create_connection((LOOPBACK, guarded.public), timeout=60)
    with trusting(guarded.folder).wrap_socket(plain, server_hostname=LOOPBACK) as caller:
        caller.sendall(f"POST {ALLOWED} HTTP/1.1\r\nHost: a\r\n{framing}{SECOND}".encode())
        statuses = re.findall(rb"HTTP/1.1 (\d+)", b"".join(iter(lambda: caller.recv(4096), b"")))
    assert statuses == [b"200", b"403"]
    assert [path for path, _ in guarded.heard] == [ALLOWED]


def test_only_flowers_headers_are_passed_on(guarded):
    ask(guarded, guarded.public, ALLOWED, headers={"Host": "a/b?", "X-Forwarded-For": "a", "flwr-signature": "mine"})
    ((_, headers),) = guarded.heard
    assert (headers["host"], headers["x-forwarded-for"]) == (f"{LOOPBACK}:{guarded.private}", None)
    assert headers["flwr-signature"] == "mine"


def test_a_piece_of_a_model_passes_and_an_endless_body_does_not(guarded, monkeypatch):
    piece = bytes(range(256)) * (6 << 12)
    assert ask(guarded, guarded.public, ALLOWED, piece) == (200, piece)
    monkeypatch.setattr(gateway, "_MOST_BYTES", 100)
    assert ask(guarded, guarded.public, ALLOWED, bytes(101))[0] == 413
    assert len(guarded.heard) == 1


def test_a_site_is_told_to_ask_again_while_the_superlink_is_away(guarded):
    with socket.socket() as deaf:
        deaf.bind((LOOPBACK, 0))
        with guarding(guarded.folder, deaf.getsockname()[1]) as public:
            assert ask(guarded, public, ALLOWED)[0] == 502


def test_a_port_that_cannot_be_opened_is_named(guarded):
    with pytest.raises(FedDGError, match=f"the port {guarded.public} is in use"):
        open_port(LOOPBACK, guarded.public)
    with pytest.raises(FedDGError, match="cannot listen on the port 70000"):
        open_port(LOOPBACK, 70000)


@pytest.fixture(scope="module")
def real(drawn, tmp_path_factory):
    """A SuperLink, set up as for distant sites. Only the gateway's own socket is moved to loopback."""
    root, asked_for = tmp_path_factory.mktemp("real"), []
    listener = open_port(LOOPBACK, 0)
    public = listener.getsockname()[1]
    more = {"server": f"{LOOPBACK}:{public}", "sites": ("flat", "neon"), "held_out": [], "final": True, "timeout": 300}
    arrange(root / "study", drawn, "fedavg", RESNET, **more)
    folder = root / "study/server"
    (folder / STUDY).write_text((folder / STUDY).read_text().replace(LOOPBACK, "study.invalid"))
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch, "open_port", lambda *where: asked_for.append(where) or listener)
            home = stack.enter_context(launch.superlink(folder))
        assert asked_for == [("0.0.0.0", public)]
        address = tomllib.loads((home / "config.toml").read_text())["superlink"]["study"]["address"]
        yield SimpleNamespace(root=root, folder=folder, home=home, public=public, private=int(address.split(":")[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["/v1/control/list-runs", "/v1/control/list-nodes", "/v1/runtime/acquire-task", "/docs"]
)
def test_the_other_apis_answer_only_behind_the_gateway(real, path):
    method = "GET" if path == "/docs" else "POST"
    assert ask(real, real.public, path, method=method)[0] == 403
    assert ask(real, real.private, path, method=method)[0] == 200


@pytest.mark.slow
def test_every_open_route_needs_a_registered_key(real):
    from flwr.supercore.primitives.asymmetric import generate_key_pairs
    from flwr.supercore.protobuf.client import ProtobufClient
    from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
    from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

    signs = [NodeAuthHttpInterceptor(*generate_key_pairs())]
    with ProtobufClient(f"https://{LOOPBACK}:{real.public}", interceptors=signs, verify=trusting(real.folder)) as own:
        for path in SITE_ROUTES:
            assert ask(real, real.public, path)[0] == 401
            kind = PROTOBUF_REQUEST_TYPES["POST", path]
            with pytest.raises(httpx.HTTPStatusError, match="401"):
                own._unary_unary(path=path, rpc_method=path, request=kind(), response_type=kind)


@pytest.mark.slow
def test_flower_refuses_an_unregistered_key(real, tmp_path):
    write_folders(tmp_path / "other", Study(server="a:1", sites=("a", "b"), classes=("x", "y"), experiment="fedavg"))
    stranger = shutil.copytree(site_folder(real.root / "study", "flat"), tmp_path / "stranger")
    shutil.copy(site_folder(tmp_path / "other", "a") / "site.key", stranger)
    with launch.supernode(stranger, tmp_path / "log") as refused:
        assert refused.wait(120) != 0
    assert "SuperNode ID" not in (tmp_path / "log").read_text()
    assert "Failed to initialize the connection" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_sites_train_through_the_gateway_and_no_app_is_submitted_through_it(real, drawn, tmp_path, capfd):
    launch.write_connection(tmp_path / "outside", f"{LOOPBACK}:{real.public}", real.folder / "ca.crt")
    sites = [site_folder(real.root / "study", site) for site in ("flat", "neon")]
    with quick_nodes(), launch.supernode(sites[0], sites[0] / "log"), launch.supernode(sites[1], sites[1] / "log"):
        with pytest.raises(FedDGError, match="ended early"):
            launch.submit(real.folder, tmp_path / "out", tmp_path / "outside")
        assert "Status/403" in capfd.readouterr().err
        assert not (tmp_path / "out").exists()
        launch.submit(real.folder, tmp_path / "out", real.home)
        ours = [each for each in psutil.Process().children() if str(real.root) in " ".join(each.cmdline())]
        family = [each for parent in ours for each in (parent, *parent.children())]
        listening = [c.laddr.ip for each in family for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [LOOPBACK] * 3
    assert all("SuperNode ID" in (site / "log").read_text() for site in sites)
    weights = load_file(tmp_path / "out/model/weights.safetensors")
    expected = in_process(tmp_path, drawn, "fedavg", RESNET)
    assert same_bits(
        weights, {name.removeprefix("body.").replace("head.", "fc."): each for name, each in expected.items()}
    )


def test_flowers_former_grpc_ports_stay_shut(monkeypatch, tmp_path):
    from flwr.common.constant import FLWR_INTERNAL_GRPC_CONTROL_API, FLWR_INTERNAL_GRPC_FLEET_API

    for name in (FLWR_INTERNAL_GRPC_CONTROL_API, FLWR_INTERNAL_GRPC_FLEET_API):
        monkeypatch.setenv(name, "1")
        assert name not in launch._environment(tmp_path)

"""Starts and stops Flower's own programs, always with TLS and node authentication, and on loopback alone."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from feddg.errors import FedDGError
from feddg.files import read_json, write_file
from feddg.flower.credentials import public_key
from feddg.flower.gateway import gateway, open_port
from feddg.flower.study import Study, read_study
from feddg.progress import say

LOOPBACK = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS, _RETRY_SECONDS = 120, 10, 5

_APP = """\
[project]
name = "feddg-study"
version = "1.0.0"
description = "Runs the installed feddg"
license = "MIT"

[tool.flwr.app]
publisher = "feddg"

[tool.flwr.app.components]
serverapp = "study_app:server"
clientapp = "study_app:client"

[tool.flwr.app.config]
"""


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def serve(folder: Path, out: Path) -> None:
    """Start the SuperLink, run the study to its end, and stop."""
    with superlink(folder) as home:
        submit(folder, out, home)


@contextmanager
def superlink(folder: Path) -> Iterator[Path]:
    """On loopback behind the gateway, with the sites' keys registered. It yields the FLWR_HOME that reaches it."""
    folder, study = folder.resolve(), read_study(folder)
    host, _, port = study.server.rpartition(":")
    files = {"ca-certfile": "ca.crt", "certfile": "server.pem", "keyfile": "server.key"}
    log = folder / ".work/superlink.log"
    with (
        open_port(LOOPBACK if host in (LOOPBACK, "localhost") else "0.0.0.0", int(port)) as listener,
        TemporaryDirectory() as scratch,
    ):
        home, private = Path(scratch), free_port()
        command = ["flower-superlink", "--host", LOOPBACK, "--port", str(private), "--enable-supernode-auth"]
        command += [part for flag, name in files.items() for part in (f"--ssl-{flag}", str(folder / name))]
        command += ["--disable-runtime-dependency-installation"]
        write_connection(home, f"{LOOPBACK}:{private}", folder / "ca.crt")
        with _running(command, home, log) as process:
            deadline = time.monotonic() + _START_SECONDS
            while not _listening(private):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise FedDGError(f"the SuperLink did not start: {log} has the cause")
                time.sleep(0.2)
            _register(folder, study, home)
            with gateway(listener, f"{LOOPBACK}:{private}", folder):
                yield home


def write_connection(home: Path, address: str, authority: Path) -> None:
    """Where `flwr` finds the SuperLink, when FLWR_HOME is `home`."""
    connection = {"address": address, "root-certificates": str(authority)}
    write_file(home / "config.toml", f'[superlink]\ndefault = "study"\n[superlink.study]\n{_toml(connection)}')


def submit(folder: Path, out: Path, home: Path) -> None:
    with TemporaryDirectory() as scratch:
        app, outcome = Path(scratch, "app"), Path(scratch, "outcome.json")
        paths = {"folder": str(folder.resolve()), "out": str(out.resolve()), "outcome": str(outcome)}
        write_file(app / "pyproject.toml", _APP + _toml(paths))
        write_file(
            app / "study_app.py",
            "from feddg.flower import apps\n\nserver = apps.server_app\nclient = apps.client_app\n",
        )
        with _running(["flwr", "run", str(app), "study", "--stream"], home) as process:
            process.wait()
        if not outcome.exists():
            raise FedDGError("the run ended early, for the cause above. The same command resumes it")
        if error := read_json(outcome)["error"]:
            raise FedDGError(error)


@contextmanager
def supernode(folder: Path, log: Path | None = None) -> Iterator["subprocess.Popen[bytes]"]:
    folder = folder.resolve()
    command = ["flower-supernode", "--superlink", read_study(folder).server]
    command += ["--root-certificates", str(folder / "ca.crt"), "--auth-supernode-private-key", str(folder / "site.key")]
    command += ["--host", LOOPBACK, "--port", str(free_port()), "--node-config", str(folder / ".work/node.toml")]
    write_file(folder / ".work/node.toml", _toml({"folder": str(folder)}))
    with _running(command, folder / ".work/flower", log) as process:
        yield process


def stay_connected(folder: Path, stop: threading.Event, log: Path | None = None) -> None:
    """A SuperNode ends when the server does not know its key, as just after a restart. So start it again."""
    while not stop.is_set():
        with supernode(folder, log) as process:
            while process.poll() is None and not stop.wait(0.2):
                pass
        stop.wait(_RETRY_SECONDS)


def _register(folder: Path, study: Study, home: Path) -> None:
    for site in study.sites:
        command = ["flwr", "supernode", "register", str(public_key(folder, site)), "study", f"--name={site}"]
        done = subprocess.run(command, env=_environment(home), capture_output=True, text=True)
        if done.returncode:
            raise FedDGError(f"cannot register the key of {site}: {' '.join((done.stdout + done.stderr).split())}")


@contextmanager
def _running(command: Sequence[str], home: Path, log: Path | None = None) -> Iterator["subprocess.Popen[bytes]"]:
    """In a process group of its own, so that the processes which it starts stop with it."""
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
    else:
        say(shlex.join(command))
    with log.open("ab") if log else open(sys.stderr.fileno(), "wb", closefd=False) as output:
        process = subprocess.Popen(
            command, env=_environment(home), stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        for request in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, request)
                process.wait(_STOP_SECONDS)


def _environment(home: Path) -> dict[str, str]:
    """Flower's programs start one another by name, also where the virtual environment is not active."""
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # These would open Flower's former gRPC ports on every address, past the gateway.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_INTERNAL_GRPC_")}
    return inherited | {"FLWR_HOME": str(home), "PATH": programs, "PYTHONUNBUFFERED": "1"}


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _toml(values: dict[str, str]) -> str:
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())

"""The study's port. It passes on the requests that a site makes, and nothing else.

The SuperLink serves three APIs on one port, and authenticates only the Fleet API. Through the other two, any caller
can have code run on the server and at every site.
"""

import asyncio
import errno
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from feddg.errors import FedDGError

# Without `register-node` and `unregister-node`: the server alone says which keys are sites.
SITE_ROUTES = frozenset(
    f"/v1/fleet/{name}"
    for name in (
        "activate-node",
        "deactivate-node",
        "send-node-heartbeat",
        "pull-messages",
        "push-messages",
        "get-run",
        "get-fab",
        "push-object",
        "pull-object",
        "confirm-message-received",
    )
)
# Flower sends arrays of any size in pieces of 5 MiB.
_MOST_BYTES = 64 << 20
_STOP_SECONDS = 2


def open_port(address: str, port: int) -> socket.socket:
    """Callers wait on it until `gateway` serves it."""
    try:
        return socket.create_server((address, port))
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise FedDGError(
                f"the port {port} is in use: stop what listens there, or change `server` in the study"
            ) from error
        raise FedDGError(f"cannot listen on the port {port} ({error}): change `server` in the study") from error


@contextmanager
def gateway(listener: socket.socket, superlink: str, folder: Path) -> Iterator[None]:
    """Serve `listener` with the certificate in the server's `folder`. `superlink` is its private host:port."""
    client = httpx.AsyncClient(
        base_url=f"https://{superlink}",
        verify=ssl.create_default_context(cafile=folder / "ca.crt"),
        # A proxy named in the environment is no way to loopback.
        trust_env=False,
        # The site times its own requests. The SuperLink drops a connection that is idle for 5 s.
        timeout=None,
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
    )
    config = uvicorn.Config(
        _Forwarder(client),
        ssl_certfile=folder / "server.pem",
        ssl_keyfile=folder / "server.key",
        http="h11",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        log_config=None,
        # Bad requests, and those that a stop cuts off, are no cause for a traceback.
        log_level="critical",
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)

    async def serve() -> None:
        async with client:
            await server.serve([listener])

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="gateway", daemon=True)
    thread.start()
    try:
        yield
    finally:
        # An idle site's connection would hold up a graceful stop, and a site asks again whatever is cut off.
        server.should_exit = server.force_exit = True
        thread.join()


class _Forwarder:
    """Each request is judged alone and then written anew, so the SuperLink never parses a caller's own bytes."""

    def __init__(self, superlink: httpx.AsyncClient) -> None:
        self._superlink = superlink

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            response = await self._answer(Request(scope, receive))
            await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        # As it was sent: nothing is decoded or normalised, so each route has one spelling.
        path = request.scope["raw_path"].decode("latin-1")
        if request.method != "POST" or path not in SITE_ROUTES or request.scope["query_string"]:
            return PlainTextResponse("This port serves only the sites of a feddg study.", 403)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > _MOST_BYTES:
                return PlainTextResponse(f"A request may hold {_MOST_BYTES >> 20} MiB.", 413)
        headers = [(name, value) for name, value in request.headers.raw if _is_passed_on(name.decode("latin-1"))]
        try:
            reply = await self._superlink.post(path, content=bytes(body), headers=headers)
        except httpx.TransportError:
            return PlainTextResponse("The SuperLink does not answer.", 502)
        kept = {name: value for name, value in reply.headers.items() if _is_passed_on(name)}
        return Response(reply.content, reply.status_code, kept)


def _is_passed_on(header: str) -> bool:
    """Not Host, above all: Flower decides whether to authenticate by a URL that is built from it."""
    return header in ("content-type", "accept") or header.startswith("flwr-")

"""The HTTP server inside each composition replica, for a service on one machine.

Serve's proxy limits a core to a few hundred requests per second. Its direct ingress binds without
SO_REUSEADDR, so a restarted replica could not rebind its port while old connections are closing.
This server is also over 20% faster than either; see "Hand-written transport" in docs/speed.md.
"""

import asyncio
import contextlib
import resource
import socket
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from localecb.errors import InputError
from localecb_serve.http.connection import Connection, ConnectionPool

_MAX_CONNECTIONS = 16_384
_RESERVED_DESCRIPTORS = 512
"""File descriptors for Ray, the journal, the rankers and the shards."""


class _EmbeddedServer(uvicorn.Server):
    def capture_signals(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """Install no signal handlers, because Ray handles this process's signals."""
        return contextlib.nullcontext()


def bind_socket(host: str, port: int, *, reuse_port: bool = False) -> socket.socket:
    """Return a listening socket.

    With `reuse_port`, the kernel balances connections over this user's processes on `port`.
    """
    family = _get_address_family(host)
    return socket.create_server((host, port), family=family, backlog=4096, reuse_port=reuse_port)


def reserve_port(host: str, port: int) -> socket.socket:
    """Return a bound socket that keeps `port` from being assigned as an ephemeral port.

    `bind_socket` can still bind it. Ray's processes take dozens of ephemeral ports before a
    replica listens, and more while one restarts. Raises `InputError` if `port` cannot be bound.
    """
    reservation = socket.socket(_get_address_family(host))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reservation.bind((host, port))
    except OSError as error:
        reservation.close()
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}", "port") from None
    return reservation


def _get_address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _get_connection_limit() -> int:
    """Derive the limit from the soft descriptor limit, which Ray has already maximized."""
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptor_limit == resource.RLIM_INFINITY:
        return _MAX_CONNECTIONS
    reserved_count = min(_RESERVED_DESCRIPTORS, descriptor_limit // 2)
    return min(descriptor_limit - reserved_count, _MAX_CONNECTIONS)


class HttpServer:
    """Serves `app` with uvicorn on the running event loop, from construction until `drain`."""

    def __init__(
        self, app: ASGIApp, host: str, port: int, *, reuse_port: bool, timeout_seconds: float = 30.0
    ) -> None:
        """`timeout_seconds` bounds the wait for a request's headers, and for a blocked write."""
        pool = ConnectionPool(_get_connection_limit(), timeout_seconds)
        config = uvicorn.Config(
            app,
            http=cast(type[asyncio.Protocol], partial(Connection, pool)),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=90,
            timeout_lame_duck=2,
        )
        self._server = _EmbeddedServer(config)
        listening_socket = bind_socket(host, port, reuse_port=reuse_port)
        self._serve_task = asyncio.create_task(self._server.serve([listening_socket]))

    async def drain(self) -> None:
        """Finish the requests in progress, and make each active client reconnect."""
        # New connections go to the other replicas immediately, not after `timeout_lame_duck`.
        for asyncio_server in self._server.servers:
            asyncio_server.close()
        self._server.should_exit = True
        await self._serve_task

"""Length-prefixed requests and responses over TCP, between two of the service's processes.

A micro-batch makes six calls. Through Ray each costs about a millisecond of CPU, far more than its
work, so Ray is used only for discovery: it picks a replica, and returns its address and secret.
That gives over 20% more rankings than Serve handles; see "Hand-written transport" in docs/speed.md.
"""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

_SECRET_BYTES, _HANDSHAKE_TIMEOUT_SECONDS = 32, 5.0
_MAX_CONNECTION_AGE_SECONDS = 10.0
"""Older connections are replaced, so that calls reach new replicas and leave draining ones."""
_BUFFER_BYTES = 2**22
_CONNECTION_ERRORS = (OSError, asyncio.IncompleteReadError)


class RpcAddress(NamedTuple):
    """A server's endpoint, and the secret that a client must send first on each connection."""

    host: str
    port: int
    secret: bytes


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send_message(self, message: bytes) -> None:
        self.writer.write(len(message).to_bytes(4) + message)

    async def receive_message(self) -> bytes:
        return await self.reader.readexactly(int.from_bytes(await self.reader.readexactly(4)))


async def start_rpc_server(
    handle_request: Callable[[bytes], Awaitable[bytes]], host: str
) -> RpcAddress:
    """Listen on a free port of `host` for as long as the event loop runs.

    An exception from `handle_request` closes the connection; a `LookupError` is not logged.
    """
    secret = secrets.token_bytes(_SECRET_BYTES)

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _Connection(reader, writer)
        with contextlib.closing(writer), contextlib.suppress(*_CONNECTION_ERRORS, LookupError):
            handshake = await asyncio.wait_for(
                reader.readexactly(_SECRET_BYTES), _HANDSHAKE_TIMEOUT_SECONDS
            )
            while hmac.compare_digest(handshake, secret):
                connection.send_message(await handle_request(await connection.receive_message()))

    server = await asyncio.start_server(handle_connection, host, 0, limit=_BUFFER_BYTES)
    return RpcAddress(host, server.sockets[0].getsockname()[1], secret)


class RpcClient:
    """A connection pool, which calls `resolve_address` for each new connection.

    A connection carries one call at a time, and is closed after a failed or cancelled call.
    """

    def __init__(self, resolve_address: Callable[[], Awaitable[RpcAddress]]) -> None:
        self._resolve_address = resolve_address
        self._idle_connections: list[tuple[_Connection, float]] = []

    async def call(self, request: bytes) -> bytes:
        """Return the response to `request`.

        The request is sent again if a pooled connection fails, so it must be idempotent.
        """
        while self._idle_connections:
            connection, expires_at = self._idle_connections.pop()
            if time.monotonic() < expires_at:
                with contextlib.suppress(*_CONNECTION_ERRORS):
                    return await self._send_request(connection, expires_at, request)
            connection.writer.close()
        host, port, secret = await self._resolve_address()
        connection = _Connection(*await asyncio.open_connection(host, port, limit=_BUFFER_BYTES))
        connection.writer.write(secret)
        expires_at = time.monotonic() + _MAX_CONNECTION_AGE_SECONDS
        return await self._send_request(connection, expires_at, request)

    async def _send_request(
        self, connection: _Connection, expires_at: float, request: bytes
    ) -> bytes:
        try:
            connection.send_message(request)
            response = await connection.receive_message()
        except BaseException:
            connection.writer.close()
            raise
        self._idle_connections.append((connection, expires_at))
        return response

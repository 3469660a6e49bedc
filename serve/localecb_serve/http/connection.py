"""The connections of `HttpServer`: uvicorn's HTTP protocol, with bounds on a client's resources.

Body limits are in `UploadReader` instead, because they must also apply behind Serve's proxy.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 2**15
_MAX_PARSE_SECONDS = 0.005
"""A read that takes longer to parse, such as one of 1-byte chunks, pauses its connection."""
_PAUSE_RATIO = 4
"""The length of that pause, as a multiple of the parse time."""


class _CoalescingTransport:
    """Sends a successful response's headers with its body, saving a packet and a wake-up."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._pending_headers = transport, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if data.startswith(b"HTTP/1.1 20"):
            # A response to HEAD has no body, so the headers are also flushed on the next turn.
            asyncio.get_running_loop().call_soon(self._flush_headers)
            self._pending_headers += data
        else:
            self._transport.write(self._pending_headers + data)
            self._pending_headers = b""

    def close(self) -> None:
        self._flush_headers()
        self._transport.close()

    def _flush_headers(self) -> None:
        if self._pending_headers and not self._transport.is_closing():
            self.write(b"")


class _GatedFlowControl(FlowControl):
    """Resumes reading only if `can_read` returns true."""

    def __init__(self, transport: asyncio.Transport, can_read: Callable[[], bool]) -> None:
        super().__init__(transport)
        self._can_read = can_read

    def resume_reading(self) -> None:
        if self.read_paused and self._can_read():
            super().resume_reading()


class ConnectionPool:
    """A server's connections, ordered by the start of their last request."""

    def __init__(self, max_connections: int, timeout_seconds: float) -> None:
        self.connections = OrderedDict[Connection, None]()
        self.timeout_seconds, self._max_connections = timeout_seconds, max_connections

    def add_connection(self, connection: Connection) -> None:
        """Add `connection`. Past `max_connections`, evict the oldest that awaits its client."""
        self.connections[connection] = None
        if len(self.connections) > self._max_connections:
            evicted = next(other for other in self.connections if other.is_waiting_for_client)
            del self.connections[evicted]
            evicted.transport.abort()


class Connection(HttpToolsProtocol):
    """Adds header and write timeouts, a header size limit and read throttling to uvicorn."""

    def __init__(self, pool: ConnectionPool, **options: Any) -> None:
        super().__init__(**options)
        self._pool = pool
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        """Bytes read since the parser last completed headers or produced body data."""
        self._is_throttled = False

    @property
    def is_waiting_for_client(self) -> bool:
        """Whether the connection is idle, or is blocked until its client sends or reads."""
        cycle = self.cycle
        return not cycle or cycle.response_complete or cycle.more_body or self.flow.write_paused

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(asyncio.Transport, _CoalescingTransport(transport)))
        self.flow = _GatedFlowControl(transport, self._can_read)
        # Uvicorn starts this timer only after a response, so an idle client would never time out.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )
        self._pool.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._pool.connections.pop(self, None)
        for timer in filter(None, (self._read_timer, self._write_timer)):
            timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        start_time = time.perf_counter()
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES} bytes.")
        elif not self._read_timer and (not self.cycle or self.cycle.response_complete):
            # No handler is reading: these are partial headers, or the body of a rejected request.
            self._read_timer = self._start_abort_timer()
        parse_seconds = time.perf_counter() - start_time
        if parse_seconds > _MAX_PARSE_SECONDS and len(data) > 4096:
            self._is_throttled = True
            self.flow.pause_reading()
            self.loop.call_later(_PAUSE_RATIO * parse_seconds, self._end_throttling)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None
        self._pool.connections.move_to_end(self)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self._write_timer or self._start_abort_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()
            self._write_timer = None

    def timeout_keep_alive_handler(self) -> None:
        self.transport.abort()

    def _start_abort_timer(self) -> asyncio.TimerHandle:
        """Schedule `abort`, since `close` would wait for the client to read the buffered data."""
        return self.loop.call_later(self._pool.timeout_seconds, self.transport.abort)

    def _can_read(self) -> bool:
        """False while requests are pipelined: uvicorn would queue more of them without bound."""
        return not (self._is_throttled or self.pipeline or self.transport.is_closing())

    def _end_throttling(self) -> None:
        self._is_throttled = False
        self.flow.resume_reading()

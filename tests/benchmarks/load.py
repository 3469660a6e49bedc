"""A small, bounded HTTP load generator for servers on loopback."""

import asyncio
import gc
import itertools
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec
import numpy as np
import uvloop

BATCH_SIZE = 256
_FEEDBACK_CONNECTION_COUNT = 4


class _Item(msgspec.Struct, gc=False):
    item_id: str


class _ResponseBody(msgspec.Struct, gc=False):
    decision_id: str | None = None
    items: list[_Item] = []
    responses: list[_ResponseBody] = []


@dataclass
class LoadResult:
    """The measurements of one `run_load` call. They exclude the feedback that it sends."""

    entries_per_second: float = 0.0
    """Entries of successful requests. A single request is one entry."""
    latencies_seconds: list = field(default_factory=list)
    """Of each successful request, from its scheduled time."""
    statuses: Counter = field(default_factory=Counter)
    """The number of responses with each status code."""

    def get_latency_ms(self, quantile):
        """Return the latency at `quantile`, which is between 0 and 1."""
        return 1000 * float(np.quantile(self.latencies_seconds, quantile))


def group_into_batches(bodies):
    """Return `bodies` as batch bodies of up to `BATCH_SIZE` entries."""
    starts = range(0, len(bodies), BATCH_SIZE)
    return [{"requests": bodies[start : start + BATCH_SIZE]} for start in starts]


def _encode_post(path, body):
    content = msgspec.json.encode(body)
    headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    return headers.encode() + content


class _Connection(asyncio.Protocol):
    """A keep-alive connection with one request in progress at a time."""

    def __init__(self, on_response):
        self._on_response, self._buffer, self._body_end = on_response, bytearray(), 0

    def connection_made(self, transport):
        self.transport = transport

    def send_request(self, request, scheduled_time):
        """Write `request`. `scheduled_time` is None for feedback, which is not measured."""
        self._scheduled_time = scheduled_time
        self.transport.write(request)

    def data_received(self, data):
        self._buffer += data
        buffer = self._buffer
        if not self._body_end and (header_end := buffer.find(b"\r\n\r\n")) >= 0:
            length = buffer[:header_end].partition(b"content-length: ")[2].partition(b"\r")[0]
            self._body_start, self._body_end = header_end + 4, header_end + 4 + int(length)
        if self._body_end and len(buffer) >= self._body_end:
            self._buffer, self._body_end = bytearray(), 0
            status_code, body = int(buffer[9:12]), buffer[self._body_start :]
            self._on_response(self, self._scheduled_time, status_code, body)


class _LoadGenerator:
    def __init__(self, bodies, path, rate):
        self._requests = itertools.cycle([_encode_post(path, body) for body in bodies])
        self._rate, self._decode_body = rate, msgspec.json.Decoder(_ResponseBody).decode
        self._scheduled_times, self._pending_feedback, self._entry_count = deque(), [], 0
        self._idle_connections, self._feedback_connections = [], []
        self.result = LoadResult()

    async def generate_load(self, port, duration_seconds, connection_count):
        loop, connections = asyncio.get_running_loop(), []
        for _ in range(connection_count + _FEEDBACK_CONNECTION_COUNT):
            _, connection = await loop.create_connection(
                lambda: _Connection(self._handle_response), "127.0.0.1", port
            )
            connections.append(connection)
        self._idle_connections = connections[:connection_count]
        self._feedback_connections = connections[connection_count:]
        start_time, scheduled_count = time.perf_counter(), 0
        self._end_time = start_time + duration_seconds
        while (now := time.perf_counter()) < self._end_time:
            while self._rate and (next_time := start_time + scheduled_count / self._rate) <= now:
                self._scheduled_times.append(next_time)
                scheduled_count += 1
            self._send_scheduled_requests(now)
            await asyncio.sleep(0.001 if self._rate else 0.1)
        while len(self._idle_connections) + len(self._feedback_connections) < len(connections):
            assert time.perf_counter() < self._end_time + 120, f"no response on {port=} for 120 s"
            await asyncio.sleep(0.002)
        self.result.entries_per_second = self._entry_count / (time.perf_counter() - start_time)
        for connection in connections:
            connection.transport.close()

    def _send_scheduled_requests(self, now):
        while (
            self._idle_connections
            and now < self._end_time
            and (self._scheduled_times or not self._rate)
        ):
            scheduled_time = self._scheduled_times.popleft() if self._rate else now
            self._idle_connections.pop().send_request(next(self._requests), scheduled_time)

    def _handle_response(self, connection, scheduled_time, status_code, body):
        now = time.perf_counter()
        if scheduled_time is None:
            self._feedback_connections.append(connection)
        else:
            self.result.statuses[status_code] += 1
            self._idle_connections.append(connection)
            self._send_scheduled_requests(now)
            if status_code < 300:
                self.result.latencies_seconds.append(now - scheduled_time)
                self._record_entries(self._decode_body(body))
        while self._feedback_connections and len(self._pending_feedback) >= BATCH_SIZE:
            batch = self._pending_feedback[:BATCH_SIZE]
            del self._pending_feedback[:BATCH_SIZE]
            request = _encode_post("/v1/feedback/batch", {"requests": batch})
            self._feedback_connections.pop().send_request(request, None)

    def _record_entries(self, body):
        """Count the entries, and queue feedback for each decision. Every fourth gets a click."""
        for entry in body.responses or [body]:
            self._entry_count += 1
            if entry.decision_id:
                click = [{"item_id": entry.items[0].item_id, "reward": 1}]
                rewards = click * (self._entry_count % 4 == 0)
                feedback = {"decision_id": entry.decision_id, "rewards": rewards, "final": True}
                self._pending_feedback.append(feedback)


def run_load(port, bodies, duration_seconds, connection_count, *, rate=None, path="/v1/rank"):
    """POST `bodies` to `path` in a cycle, send feedback on the decisions, and return the result.

    Requests are scheduled at `rate` per second. With no `rate`, each connection sends its next
    request as soon as it has a response.
    """
    generator = _LoadGenerator(bodies, path, rate)
    gc.disable()
    try:
        uvloop.run(generator.generate_load(port, duration_seconds, connection_count))
    finally:
        gc.enable()
    return generator.result

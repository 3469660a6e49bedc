"""HTTP responses that msgspec encodes, and that are sent in chunks when they are long."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from localecb_serve.problems import Problem

_CHUNK_BYTES = 2**18
_HEADERS_BY_STATUS_CODE = {
    401: [(b"www-authenticate", b"Bearer")],
    408: [(b"connection", b"close")],
    413: [(b"connection", b"close")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


class EncodedResponse(Response):
    """A response whose body is already encoded, so FastAPI does not validate or serialize it.

    `extra_chunks` follow `body`. They are never joined into one buffer, and other tasks run
    between them.
    """

    background = None

    def __init__(
        self,
        status_code: int,
        body: bytes,
        content_type: bytes = b"application/json",
        extra_chunks: Sequence[bytes] = (),
    ) -> None:
        self.status_code, self.body, self._extra_chunks = status_code, body, extra_chunks
        length = len(body) + sum(map(len, extra_chunks)) if extra_chunks else len(body)
        self.raw_headers = [(b"content-length", b"%d" % length), (b"content-type", content_type)]
        self.raw_headers += _HEADERS_BY_STATUS_CODE.get(status_code, ())

    @classmethod
    def from_json(cls, status_code: int, content: Any) -> Self:
        """Encode `content` as the JSON body."""
        return cls(status_code, msgspec.json.encode(content))

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        """Return the error response for `problem`."""
        return cls.from_json(problem.status, problem.to_dict())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status_code, headers, chunk = self.status_code, self.raw_headers, self.body
        await send({"type": "http.response.start", "status": status_code, "headers": headers})
        for next_chunk in self._extra_chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)
            chunk = next_chunk
        await send({"type": "http.response.body", "body": chunk})


class BatchResponseEncoder:
    """Encodes `{"responses": [...]}` incrementally, so that no step handles the entire body."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._buffer, self._separator = bytearray(b'{"responses":['), b""

    def add_entries(self, entries: Sequence[Any]) -> None:
        """Append `entries` to the `responses` array."""
        if len(self._buffer) >= _CHUNK_BYTES:
            self._chunks.append(bytes(self._buffer))
            self._buffer.clear()
        if entries:
            self._buffer += self._separator
            self._buffer += memoryview(msgspec.json.encode(entries))[1:-1]
            self._separator = b","

    def build_response(self, status_code: int) -> EncodedResponse:
        """Close the array, and return the complete response."""
        body, *extra_chunks = *self._chunks, bytes(self._buffer + b"]}")
        return EncodedResponse(status_code, body, extra_chunks=extra_chunks)

"""Reading request bodies, with bounds on their size, duration, number and total memory."""

import asyncio
from collections import OrderedDict

from fastapi import Request

from localecb.scenario.service import Limits
from localecb_serve.problems import Problem


class _Upload:
    """A body that `task` is reading. `problem` is the reason why it was aborted, if it was."""

    __slots__ = ("buffer", "deadline", "problem", "task")

    def __init__(self, task: asyncio.Task[object], deadline: float) -> None:
        self.task, self.deadline = task, deadline
        self.buffer = bytearray()
        self.problem: Problem | None = None


class UploadReader:
    """Reads request bodies within `limits`.

    Past a bound the oldest upload is aborted, so stalled uploads never block a new request. All
    uploads share one timer, since `asyncio.timeout` would add one to every small request.
    """

    def __init__(self, limits: Limits) -> None:
        self._max_body_bytes, self._timeout_seconds = limits.body_bytes, limits.transfer_seconds
        self._max_buffered_bytes = max(limits.buffered_bytes, limits.body_bytes)
        # Behind Serve's proxy each upload is one of a replica's 4 × `calls` ongoing requests.
        self._max_upload_count = 2 * limits.calls
        self._uploads = OrderedDict[_Upload, None]()
        self._buffered_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    async def read_body(self, request: Request) -> bytes:
        """Return the body of `request`, or raise a `Problem`.

        Its status is 400 if the client disconnects, 408 on timeout, 413 if the body is too large,
        and 429 if the upload is aborted in favor of newer ones.
        """
        self._check_size(int(dict(request.scope["headers"]).get(b"content-length", 0)))
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        upload = _Upload(task, loop.time() + self._timeout_seconds)
        self._uploads[upload] = None
        self._timer = self._timer or loop.call_at(upload.deadline, self._expire_uploads)
        try:
            while True:
                self._enforce_bounds(upload)
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise Problem(400, "malformed", "the body was cut short")
                chunk, is_last = message.get("body", b""), not message.get("more_body")
                self._check_size(len(upload.buffer) + len(chunk))
                if is_last:
                    return b"".join((upload.buffer, chunk)) if upload.buffer else chunk
                upload.buffer += chunk
                self._buffered_bytes += len(chunk)
                del message, chunk  # A stalled upload would hold this second copy.
        except asyncio.CancelledError:
            if upload.problem and not task.uncancel():
                raise upload.problem from None
            raise
        finally:
            self._release_upload(upload)
            upload.problem = None

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            raise Problem(413, "too_large", f"the body is over {self._max_body_bytes} bytes")

    def _enforce_bounds(self, current_upload: _Upload) -> None:
        while (
            len(self._uploads) > self._max_upload_count
            or self._buffered_bytes > self._max_buffered_bytes
        ):
            oldest = next(upload for upload in self._uploads if upload is not current_upload)
            problem = Problem(429, "overloaded", "too many uploads are in progress; try again")
            self._abort_upload(oldest, problem)

    def _expire_uploads(self) -> None:
        loop, self._timer = asyncio.get_running_loop(), None
        for upload in list(self._uploads):
            if upload.deadline > loop.time():
                self._timer = loop.call_at(upload.deadline, self._expire_uploads)
                return
            message = f"the body did not arrive within {self._timeout_seconds:g} seconds"
            self._abort_upload(upload, Problem(408, "timeout", message))

    def _abort_upload(self, upload: _Upload, problem: Problem) -> None:
        self._release_upload(upload)
        upload.problem = problem
        upload.task.cancel()

    def _release_upload(self, upload: _Upload) -> None:
        self._uploads.pop(upload, None)
        self._buffered_bytes -= len(upload.buffer)
        upload.buffer.clear()

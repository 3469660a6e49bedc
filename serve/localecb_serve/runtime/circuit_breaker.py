"""A circuit breaker, so that requests do not each wait for the timeout of a failed dependency."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 0.2
_PROBE_TIMEOUT_FACTOR = 5


class UnavailableError(Exception):
    """A call failed, or was not attempted because its circuit breaker is open."""


class CircuitBreaker[Result]:
    """After a failure, calls fail immediately until `probe` succeeds in a background task."""

    def __init__(
        self, name: str, timeout_seconds: float, probe: Callable[[], Awaitable[object]]
    ) -> None:
        self.name, self._timeout_seconds, self._probe = name, timeout_seconds, probe
        self._probe_task: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        """Whether the dependency is considered unavailable."""
        return self._probe_task is not None

    async def call(self, start_call: Callable[[], Awaitable[Result]]) -> Result:
        """Await `start_call()`. Raises `UnavailableError` if it fails, times out or is skipped."""
        if self._probe_task:
            raise UnavailableError(self.name)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await start_call()
        except Exception as error:
            if not self._probe_task:
                logger.warning("Continuing without %s: %s", self.name, type(error).__name__)
                self._probe_task = asyncio.create_task(self._probe_until_success())
            raise UnavailableError(self.name) from error

    async def _probe_until_success(self) -> None:
        while True:
            try:
                async with asyncio.timeout(_PROBE_TIMEOUT_FACTOR * self._timeout_seconds):
                    await self._probe()
            except Exception:
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            else:
                self._probe_task = None
                return

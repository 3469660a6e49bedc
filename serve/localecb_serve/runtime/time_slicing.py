"""Cooperative time slicing of CPU-bound work on the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_SLICE_SECONDS = 0.002
_LONG_STEP_SECONDS = 0.008
_PAUSE_RATIO = 0.5
"""After a long step, no other step runs for this share of its duration."""


class TimeSlicer:
    """Runs at most one step per event loop iteration, for all callers in round-robin order."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def run_step[Argument, Result](
        self, function: Callable[[Argument], Result], argument: Argument
    ) -> Result:
        """Return `function(argument)`, after the steps that were submitted earlier have run."""
        async with self._lock:
            started_at = time.perf_counter()
            try:
                return function(argument)
            finally:
                # A ranking needs about 20 iterations, and must not wait for a long step in each.
                seconds = time.perf_counter() - started_at
                await asyncio.sleep(_PAUSE_RATIO * seconds if seconds > _LONG_STEP_SECONDS else 0)

    async def map_items[Item, Result](
        self, function: Callable[[Item], Result], items: list[Item]
    ) -> list[Result]:
        """Apply `function` to `items` in time slices. Empties `items`, to free them gradually."""
        pending, results = deque(items), list[Result]()
        items.clear()

        def run_slice(duration_seconds: float) -> None:
            deadline = time.perf_counter() + duration_seconds
            results.append(function(pending.popleft()))
            while pending and time.perf_counter() < deadline:
                results.append(function(pending.popleft()))

        while pending:
            await self.run_step(run_slice, _SLICE_SECONDS)
        return results

"""Micro-batching without a timer: the calls that arrive during one batch form the next.

Cheap and costly calls wait in separate queues, which supply batches alternately. So a cheap call
waits for at most one costly batch, and neither queue starves. Calls without a cost stay in order.

`serve.batch` is about as fast (docs/speed.md), but it has a single queue, so a caller of costly
requests would delay every other caller.
"""

import asyncio
import contextvars
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

type BatchProcessor[Item, Result] = Callable[
    [list[Item], Callable[[], None]], Awaitable[Sequence[Result]]
]
"""Returns a result for each item. Calling its second argument lets the next batch start early."""

type _Part[Item, Result] = tuple[Sequence[Item], float, asyncio.Future[Sequence[Result]]]
"""Items that stay in one batch, their cost, and the future of their results."""

_MAX_CHEAP_SHARE = 0.1
"""A call is cheap if it has one part, which costs up to this share of `max_cost`."""


class Batcher[Item, Result]:
    """Combines concurrent calls into batches, and passes them to `process_batch` one at a time.

    A batch has up to `max_batch_size` items and `max_cost`, unless its only part exceeds them.
    An exception from `process_batch` is raised in every call of that batch.
    """

    def __init__(
        self,
        process_batch: BatchProcessor[Item, Result],
        max_batch_size: int,
        max_cost: float = math.inf,
    ) -> None:
        self._process_batch = process_batch
        self._max_batch_size, self._max_cost = max_batch_size, max_cost
        self._cheap_calls = deque[list[_Part[Item, Result]]]()
        self._costly_calls = deque[list[_Part[Item, Result]]]()
        """Each call's remaining parts in reverse order. After each part a call goes to the back."""
        self._was_last_batch_cheap = False
        self._batch_lock = asyncio.Lock()
        self._is_batch_scheduled = False
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, items: Sequence[Item], cost: float = 0.0) -> Awaitable[Sequence[Result]]:
        """Enqueue `items` for one batch, and return the future of their results.

        They are processed even if the future is cancelled.
        """
        future = asyncio.get_running_loop().create_future()
        self._enqueue_call([(items, cost, future)])
        self._schedule_batch()
        return future

    def submit_in_parts(
        self, items: Sequence[Item], costs: Sequence[float]
    ) -> list[asyncio.Future[Sequence[Result]]]:
        """Split `items` into parts that each fit a batch, and return their futures in order."""
        loop, start, part_cost = asyncio.get_running_loop(), 0, 0.0
        parts: list[_Part[Item, Result]] = []
        for index, cost in enumerate(costs):
            if index > start and not self._is_within_limits(index + 1 - start, part_cost + cost):
                parts.append((items[start:index], part_cost, loop.create_future()))
                start, part_cost = index, 0.0
            part_cost += cost
        if items:
            parts.append((items[start:], part_cost, loop.create_future()))
            self._enqueue_call(parts[::-1])
            self._schedule_batch()
        return [future for _, _, future in parts]

    def _is_within_limits(self, item_count: int, cost: float) -> bool:
        return item_count <= self._max_batch_size and cost <= self._max_cost

    def _enqueue_call(self, parts: list[_Part[Item, Result]]) -> None:
        is_cheap = len(parts) == 1 and parts[0][1] <= _MAX_CHEAP_SHARE * self._max_cost
        (self._cheap_calls if is_cheap else self._costly_calls).append(parts)

    def _dequeue_batch(
        self,
    ) -> tuple[list[Item], list[tuple[slice, asyncio.Future[Sequence[Result]]]]]:
        """Return the next batch's items, and each part's slice of them with its future."""
        self._was_last_batch_cheap = not self._costly_calls or (
            bool(self._cheap_calls) and not self._was_last_batch_cheap
        )
        calls = self._cheap_calls if self._was_last_batch_cheap else self._costly_calls
        part_futures, items, batch_cost = [], list[Item](), 0.0
        while calls:
            part_items, cost, future = calls[0][-1]
            item_count = len(items) + len(part_items)
            if items and not self._is_within_limits(item_count, batch_cost + cost):
                break
            parts = calls.popleft()
            parts.pop()
            if parts:
                calls.append(parts)
            part_futures.append((slice(len(items), item_count), future))
            items += part_items
            batch_cost += cost
        return items, part_futures

    def _schedule_batch(self) -> None:
        if (self._cheap_calls or self._costly_calls) and not self._is_batch_scheduled:
            self._is_batch_scheduled = True
            # In a request's context, Serve would cancel the batch's calls along with that request.
            task = asyncio.create_task(self._run_batch(), context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run_batch(self) -> None:
        await self._batch_lock.acquire()
        (items, part_futures), is_released = self._dequeue_batch(), False
        self._is_batch_scheduled = False
        self._schedule_batch()

        def release_lock() -> None:
            nonlocal is_released
            if not is_released:
                is_released = True
                self._batch_lock.release()

        try:
            results = await self._process_batch(items, release_lock)
            for part_slice, future in part_futures:
                if not future.done():
                    future.set_result(results[part_slice])
        except Exception as error:
            for _, future in part_futures:
                if not future.done():
                    future.set_exception(error)
        finally:
            release_lock()

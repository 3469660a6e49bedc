"""The composition's cache of packed user rows. A batch's misses take one call per shard."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence

from localecb_serve.runtime.circuit_breaker import UnavailableError
from localecb_serve.state.shard_actor import group_users_by_shard

ShardReader = Callable[[int, list[str | None]], Awaitable[list[bytes]]]
"""Takes a shard index and user ids, and returns their packed rows or raises `UnavailableError`."""


class UserCache:
    """Holds up to `capacity` users of one version, and evicts them in first-in, first-out order."""

    def __init__(self, capacity: int, shard_count: int) -> None:
        self._capacity, self._shard_count = capacity, shard_count
        self._packed_users: OrderedDict[str | None, bytes] = OrderedDict()
        self._generation = 0

    def invalidate_users(self, user_ids: Iterable[str | None]) -> None:
        """Evict `user_ids`, and keep the results of fetches in progress out of the cache."""
        self._generation += 1
        for user_id in user_ids:
            self._packed_users.pop(user_id, None)

    async def get_packed_users(
        self, user_ids: Sequence[str | None], read_shard: ShardReader
    ) -> tuple[list[bytes], set[str | None]]:
        """Return each user's packed rows, and the ids of the users whose shard is unavailable.

        Those users, like anonymous ones, get empty bytes, which unpack to the default row.
        """
        cache, generation = self._packed_users, self._generation
        rows_by_user = {user_id: cache[user_id] for user_id in user_ids if user_id in cache}
        missing_ids = [user_id for user_id in user_ids if user_id not in rows_by_user]
        unavailable_ids: set[str | None] = set()

        async def fetch_users(shard_index: int, indices: list[int]) -> None:
            requested_ids = [missing_ids[index] for index in indices]
            try:
                packed_users = await read_shard(shard_index, requested_ids)
            except UnavailableError:
                unavailable_ids.update(requested_ids)
                return
            fetched_rows = dict(zip(requested_ids, packed_users, strict=True))
            rows_by_user.update(fetched_rows)
            # Rows that were in flight during an invalidation may be stale already.
            if generation == self._generation:
                cache.update(fetched_rows)
                while len(cache) > self._capacity:
                    cache.popitem(last=False)

        if groups := group_users_by_shard(missing_ids, self._shard_count):
            await asyncio.gather(*(fetch_users(*group) for group in groups.items()))
        return [rows_by_user.get(user_id, b"") for user_id in user_ids], unavailable_ids

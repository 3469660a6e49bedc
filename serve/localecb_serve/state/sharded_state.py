"""A `ModelState` for the learner, which forwards reads and updates to the shard actors."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import ray

from localecb.core.jit import Flags, Ints
from localecb.core.tables import PUBLIC_ARRAYS, Arrays, Index, Scope
from localecb.core.types import Outcomes
from localecb.model.state import ModelState, UpdateBatch
from localecb.scenario import Scenario
from localecb_serve.state.shard_actor import RowChange, group_users_by_shard

_CALL_TIMEOUT_SECONDS = 300


class ShardedModelState(ModelState):
    """Owns the rows of the scope `model`, and has copies of the public arm and segment rows.

    Users are partitioned by a hash of their ids. Arms and segments are partitioned by their
    indices, which are stable because the journal determines them.
    """

    def __init__(self, scenario: Scenario, instance_id: str, shards: list[Any]) -> None:
        super().__init__(scenario, PUBLIC_ARRAYS)
        self._instance_id, self._shards = instance_id, shards
        self._pending_update: tuple[list[Any], list[str | None]] | None = None
        """The shards' calls for the last update batch, and its user ids."""
        self.changed_keys: list[tuple[Scope, Any]] | None = None
        """Row indices, or user ids, that are not published yet. None turns the recording off."""
        _wait_for_results([shard.create_state.remote(instance_id, scenario) for shard in shards])

    @property
    def has_pending_update(self) -> bool:
        """Whether `wait_for_shards` has yet to collect the result of the last update batch."""
        return self._pending_update is not None

    def get_packed_users(self, user_ids: Sequence[str | None]) -> list[bytes]:
        """Fetch each user's packed rows, which are empty for an unknown user."""
        groups = group_users_by_shard(user_ids, len(self._shards))
        calls = [
            self._call_shard(shard_index, "get_packed_users", _take_items(user_ids, indices))
            for shard_index, indices in groups.items()
        ]
        packed = [b""] * len(user_ids)
        for indices, shard_rows in zip(groups.values(), _wait_for_results(calls), strict=True):
            for index, rows in zip(indices, shard_rows, strict=True):
                packed[index] = rows
        return packed

    def set_packed_users(self, user_ids: Sequence[str], packed: Sequence[bytes]) -> None:
        """Store each user's `packed` rows in the user's shard."""
        calls = []
        for shard_index, indices in group_users_by_shard(user_ids, len(self._shards)).items():
            arguments = _take_items(user_ids, indices), _take_items(packed, indices)
            calls.append(self._call_shard(shard_index, "set_packed_users", *arguments))
        _wait_for_results(calls)
        self._record_change("user", user_ids)

    def erase_user(self, user_id: str) -> None:
        """Delete the user's rows from the user's shard."""
        (shard_index,) = group_users_by_shard([user_id], len(self._shards))
        _wait_for_results([self._call_shard(shard_index, "erase_user", user_id)])
        self._record_change("user", [user_id])

    def count_users(self) -> int:
        """Return the number of users in all shards."""
        return sum(self._call_all_shards("count_users"))

    def get_arm_rows(self, arms: Ints) -> Arrays:
        """Fetch the rows of `arms`, including the private arrays."""
        groups = self._group_arms_by_shard(arms)
        calls = [
            self._call_shard(shard_index, "get_arm_rows", arms[indices])
            for shard_index, indices in enumerate(groups)
        ]
        results = _wait_for_results(calls)
        rows = {
            name: np.empty((len(arms), *values.shape[1:]), values.dtype)
            for name, values in results[0].items()
        }
        for indices, shard_rows in zip(groups, results, strict=True):
            for name, values in shard_rows.items():
                rows[name][indices] = values
        return rows

    def put_rows(self, scope: Scope, index: Index, rows: Arrays) -> None:
        """Overwrite rows in the local copy and, for arms, in their shards."""
        self.wait_for_shards()
        if scope == "arm":
            arms, calls = np.asarray(index), []
            for shard_index, indices in enumerate(self._group_arms_by_shard(arms)):
                arguments = scope, arms[indices], _take_rows(rows, indices)
                calls.append(self._call_shard(shard_index, "put_rows", *arguments))
            _wait_for_results(calls)
        self._update_local_copy(RowChange(scope, index, rows))

    def apply_updates(self, batch: UpdateBatch) -> None:
        """Send each shard its part of `batch` without waiting, and update the `model` rows here."""
        outcomes, shard_count = batch.outcomes, len(self._shards)
        user_shards = np.full(len(batch.user_ids), -1)
        for shard_index, indices in group_users_by_shard(batch.user_ids, shard_count).items():
            user_shards[indices] = shard_index
        segments = batch.requests.segment[outcomes.request]
        # Each outcome's owners, in the columns of `batch.ownership`. The learner is `shard_count`.
        owner_columns = [
            user_shards[outcomes.request],
            segments % shard_count,
            outcomes.arm % shard_count,
            np.full(len(segments), shard_count),
        ]
        owners = np.stack(owner_columns, 1)
        self.wait_for_shards()
        calls = [
            shard.apply_updates.remote(self._instance_id, shard_batch)
            for shard_index, shard in enumerate(self._shards)
            if (shard_batch := _select_owned_updates(batch, owners == shard_index))
        ]
        super().apply_updates(batch._replace(ownership=batch.ownership & (owners == shard_count)))
        self._pending_update = calls, batch.user_ids

    def wait_for_shards(self) -> None:
        """Wait for the shards to apply the last update batch, and copy the rows that it changed."""
        if self._pending_update:
            (calls, user_ids), self._pending_update = self._pending_update, None
            for change in chain.from_iterable(_wait_for_results(calls)):
                self._update_local_copy(change)
            self._record_change("model", slice(None))
            self._record_change("user", user_ids)

    def get_arrays(self, user_rows: Arrays | None = None) -> Mapping[str, Any]:
        """Return the local arrays, once they include the last update batch."""
        self.wait_for_shards()
        return super().get_arrays(user_rows)

    def get_shared_rows(self, row_counts: Mapping[Scope, int]) -> Arrays:
        """Return the local arrays cut to `row_counts`, with the arm arrays from the shards."""
        self.wait_for_shards()
        arms = np.arange(row_counts["arm"], dtype=np.int32)
        return super().get_shared_rows(row_counts) | self.get_arm_rows(arms)

    def set_shared_rows(self, rows: Arrays) -> None:
        """Reset the local copy and every shard to `rows`, with no users."""
        super().set_shared_rows(rows)
        self._call_all_shards("set_shared_rows", ray.put(rows))

    def iterate_users(self) -> Iterator[tuple[list[str], list[bytes]]]:
        """Yield batches of user ids and packed rows, while the next batch is prefetched."""
        for shard in self._shards:
            call = shard.read_user_batch.remote(self._instance_id, True)
            while batch := _wait_for_results([call])[0]:
                call = shard.read_user_batch.remote(self._instance_id, False)
                yield batch

    def _record_change(self, scope: Scope, keys: Any) -> None:
        if self.changed_keys is not None:
            self.changed_keys.append((scope, keys))

    def _update_local_copy(self, change: RowChange) -> None:
        super().put_rows(*change)
        self._record_change(change.scope, change.indices)

    def _group_arms_by_shard(self, arms: Ints) -> list[Ints]:
        """Return each shard's indices into `arms`."""
        shard_count = len(self._shards)
        return [np.flatnonzero(arms % shard_count == index) for index in range(shard_count)]

    def _call_shard(self, shard_index: int, method_name: str, *arguments: Any) -> Any:
        """Start a method of a shard's `ModelState`, and return the Ray reference to its result."""
        shard = self._shards[shard_index]
        return shard.call_state_method.remote(self._instance_id, method_name, *arguments)

    def _call_all_shards(self, method_name: str, *arguments: Any) -> list[Any]:
        indices = range(len(self._shards))
        return _wait_for_results([self._call_shard(i, method_name, *arguments) for i in indices])


def _take_items(values: Sequence[Any], indices: list[int]) -> list[Any]:
    return list(map(values.__getitem__, indices))


def _take_rows(rows: Arrays, indices: Ints) -> Arrays:
    return {name: values[indices] for name, values in rows.items()}


def _select_owned_updates(batch: UpdateBatch, is_owned: Flags) -> UpdateBatch | None:
    """Return the outcomes that update one shard's keys, or None if there are none.

    `is_owned` marks that shard's keys, and has the shape of `batch.ownership`.
    """
    ownership = batch.ownership & is_owned
    rows = np.flatnonzero(ownership.any(1))
    if not len(rows):
        return None
    return batch._replace(
        outcomes=Outcomes(*(column[rows] for column in batch.outcomes)),
        update_inputs=batch.update_inputs[rows],
        ownership=ownership[rows],
    )


def _wait_for_results(calls: list[Any]) -> list[Any]:
    return ray.get(calls, timeout=_CALL_TIMEOUT_SECONDS)

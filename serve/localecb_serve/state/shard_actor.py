"""The shard actor, which owns and updates one partition of the users, segments and arms."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import ray
import uvloop

from localecb.core.jit import Ints
from localecb.core.tables import (
    PUBLIC_ARRAYS,
    Arrays,
    Index,
    Scope,
    compute_stable_hash,
    sort_unique,
)
from localecb.model.state import ModelState, UpdateBatch
from localecb.scenario import Scenario
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.runtime.named_actors import get_actor_options
from localecb_serve.runtime.process_tuning import lower_thread_priority, tune_for_serving
from localecb_serve.runtime.rpc import RpcAddress, start_rpc_server


class RowChange(NamedTuple):
    """New values for some rows of one scope: the arguments of `ModelState.put_rows`."""

    scope: Scope
    indices: Any
    rows: Arrays


@ray.remote(max_restarts=-1, concurrency_groups={"discovery": 1})  # type: ignore[call-overload]
class Shard:
    """One partition of each version worker's state, by the worker's `instance_id`.

    A restarted shard is empty. The learner detects that, and loads the versions again.
    """

    def __init__(self) -> None:
        self._states: dict[str, ModelState] = {}
        self._user_iterators: dict[str, Iterator[tuple[list[str], list[bytes]]]] = {}
        self._address = _start_user_row_server(self._states)
        tune_for_serving()
        lower_thread_priority()

    def create_state(self, instance_id: str, scenario: Scenario) -> None:
        """Add an empty state for `instance_id`."""
        self._states[instance_id] = ModelState(scenario)

    def retain_states(self, instance_ids: Collection[str] | None) -> list[str]:
        """Delete all states but those of `instance_ids`, unless it is None. Return the ids left."""
        if instance_ids is not None:
            for instance_id in self._states.keys() - instance_ids:
                del self._states[instance_id]
                self._user_iterators.pop(instance_id, None)
        return list(self._states)

    def call_state_method(self, instance_id: str, method_name: str, *arguments: Any) -> Any:
        """Call a method of the `ModelState` of `instance_id`, and return its result."""
        return getattr(self._states[instance_id], method_name)(*arguments)

    @ray.method(concurrency_group="discovery")
    def get_address(self) -> RpcAddress:
        """Return the address of the server for user rows, without waiting for other calls."""
        return self._address

    def read_user_batch(
        self, instance_id: str, is_first: bool
    ) -> tuple[list[str], list[bytes]] | None:
        """Return the next user ids and packed rows, or None at the end. `is_first` restarts."""
        if is_first:
            self._user_iterators[instance_id] = self._states[instance_id].iterate_users()
        return next(self._user_iterators[instance_id], None)

    def apply_updates(self, instance_id: str, batch: UpdateBatch) -> list[RowChange]:
        """Apply `batch`, and return the changed rows of which the replicas have copies."""
        state, outcomes = self._states[instance_id], batch.outcomes
        state.apply_updates(batch)
        owns_segment, owns_arm = batch.ownership[:, 1], batch.ownership[:, 2]
        segments = batch.requests.segment[outcomes.request[owns_segment]]
        cells = outcomes.arm[owns_segment] % state.layout.cell_count
        changed_indices: dict[Scope, Index] = {
            "arm": sort_unique(outcomes.arm[owns_arm]),
            "segment": sort_unique(segments),
            "cell": deduplicate_cells(segments, cells),
        }
        return [
            RowChange(scope, indices, state.tables.take(scope, indices, PUBLIC_ARRAYS))
            for scope, indices in changed_indices.items()
        ]


def _start_user_row_server(states: Mapping[str, ModelState]) -> RpcAddress:
    """Serve packed user rows from a separate thread, so that no request waits for an update.

    No lock is needed, because a user's packed rows are replaced atomically.
    """

    async def read_packed_users(request: bytes) -> bytes:
        instance_id, user_ids = msgspec.msgpack.decode(request)
        return msgspec.msgpack.encode(states[instance_id].get_packed_users(user_ids))

    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user row server", daemon=True).start()
    startup = start_rpc_server(read_packed_users, ray.util.get_node_ip_address())
    return asyncio.run_coroutine_threadsafe(startup, loop).result()


def deduplicate_cells(segments: Ints, cells: Ints) -> tuple[Ints, Ints]:
    """Return the distinct pairs of `segments` and `cells`, as two sorted arrays."""
    return np.divmod(sort_unique(segments.astype(np.int64) << 32 | cells), 2**32)


def get_shard_handle(config: ServiceConfig, shard_index: int) -> Any:
    """Return the handle of a shard actor, which is created if it does not exist."""
    options = get_actor_options(config, f"shard-{shard_index}", shard_index)
    return Shard.options(**options).remote()  # type: ignore[attr-defined]


def group_users_by_shard(user_ids: Sequence[str | None], shard_count: int) -> dict[int, list[int]]:
    """Return the indices into `user_ids` by shard index. Anonymous users are in no shard."""
    indices_by_shard = defaultdict(list)
    for index, user_id in enumerate(user_ids):
        if user_id is not None:
            indices_by_shard[compute_stable_hash(user_id) % shard_count].append(index)
    return indices_by_shard

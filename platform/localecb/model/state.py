"""The learned arrays of one process: all rows in a notebook, or the rows that a shard owns."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np

from localecb.core.jit import Flags, Floats, Ints, make_writable
from localecb.core.packing import RowPacker
from localecb.core.tables import (
    ALL_ARRAYS,
    DEFAULT_ROW,
    Arrays,
    ArraySelection,
    Index,
    Scope,
    Tables,
    Vocabulary,
)
from localecb.core.types import Outcomes, Requests
from localecb.ensemble.builder import ModelLayout
from localecb.ensemble.policy import Policy
from localecb.scenario import Scenario

USER_BATCH_SIZE = 20_000
"""The number of users that are unpacked, sent or stored together."""


class UpdateBatch(NamedTuple):
    """A block of outcomes, with all that their updates need from other keys."""

    user_ids: list[str | None]
    """By request."""
    requests: Requests
    outcomes: Outcomes
    update_inputs: Floats
    """One row per outcome."""
    ownership: Flags
    """By outcome, whether to update its user, its segment, its arm and the model."""


class ModelState:
    """The arrays of a model. Users are stored packed, except those that training has opened."""

    def __init__(self, scenario: Scenario, selection: ArraySelection = ALL_ARRAYS) -> None:
        self.scenario = scenario
        self.layout = ModelLayout(scenario)
        self.tables = Tables(self.layout.specs, selection)
        self._reset_users()

    def get_arrays(self, user_rows: Arrays | None = None) -> Mapping[str, Any]:
        """Return every array by name, with `user_rows` in place of the open users' rows."""
        return self.tables.arrays | user_rows if user_rows else self.tables.arrays

    def build_policy(self, user_rows: Arrays | None = None) -> Policy:
        """Return a policy on the arrays that `get_arrays` returns."""
        return self.layout.build_policy(self.get_arrays(user_rows))

    def get_packed_users(self, user_ids: Sequence[str | None]) -> list[bytes]:
        """Return each user's packed rows. An unknown user has no bytes."""
        self._close_users()
        return list(map(self._packed_users.get, user_ids, repeat(b"")))

    def set_packed_users(self, user_ids: Sequence[str], packed: Sequence[bytes]) -> None:
        """Replace all rows of `user_ids` with `packed`."""
        self._close_users()
        self._packed_users.update(zip(user_ids, packed, strict=True))

    def erase_user(self, user_id: str) -> None:
        """Delete all rows of `user_id`, if there are any."""
        self._close_users()
        self._packed_users.pop(user_id, None)

    def count_users(self) -> int:
        """Return the number of users that have rows."""
        self._close_users()
        return len(self._packed_users)

    def iterate_users(self) -> Iterator[tuple[list[str], list[bytes]]]:
        """Yield the ids and the packed rows of all users, in batches."""
        self._close_users()
        remaining: Iterator[Any] = iter(self._packed_users)
        while user_ids := list(islice(remaining, USER_BATCH_SIZE)):
            yield user_ids, self.get_packed_users(user_ids)

    def get_user_rows(self, user_ids: Sequence[str | None]) -> Arrays:
        """Return copies of the users' arrays, with one row for each of `user_ids`."""
        return self.packer.unpack(self.get_packed_users(user_ids))

    def set_user_rows(self, user_ids: Sequence[str], rows: Arrays) -> None:
        """Overwrite the arrays in `rows` for `user_ids`, and keep their other arrays."""
        for start in range(0, len(user_ids), USER_BATCH_SIZE):
            batch = slice(start, start + USER_BATCH_SIZE)
            batch_rows = self.get_user_rows(user_ids[batch])
            for name, values in rows.items():
                batch_rows[name][:] = values[batch]
            self.set_packed_users(user_ids[batch], self.packer.pack(batch_rows))

    def open_users(self, user_ids: Sequence[str | None]) -> Ints:
        """Unpack users into the tables, where kernels change them in place, and return their rows.

        The rows are valid until packed users are next used, or until more than `USER_BATCH_SIZE`
        users are open.
        """
        unique_ids = dict.fromkeys(filter(None, user_ids))
        if new_ids := [user_id for user_id in unique_ids if user_id not in self._open_users.rows]:
            if len(self._open_users) > USER_BATCH_SIZE:
                self._close_users()
                new_ids = list(unique_ids)
            rows = self._open_users.add(new_ids)
            self.tables.grow("user", len(self._open_users))
            packed = [self._packed_users.get(user_id, b"") for user_id in new_ids]
            self.tables.put(rows, self.packer.unpack(packed))
        return self._open_users.find(user_ids)

    def get_arm_rows(self, arms: Ints) -> Arrays:
        """Return copies of the rows of `arms`, private arrays included."""
        self.tables.grow("arm", int(arms.max(initial=0)) + 1)
        return self.tables.take("arm", arms)

    def put_rows(self, scope: Scope, index: Index, rows: Arrays) -> None:
        """Overwrite the `rows` at `index`, for any `scope` but `user`."""
        if scope == "arm":
            self.tables.grow("arm", int(np.asarray(index).max(initial=0)) + 1)
        self.tables.put(index, rows)

    def apply_updates(self, batch: UpdateBatch) -> None:
        """Update the rows that `batch.ownership` marks."""
        user_ids, requests, outcomes, update_inputs, ownership = make_writable(batch)
        self.tables.grow("arm", int(outcomes.arm.max()) + 1)
        self.tables.grow("segment", int(requests.segment.max()) + 1)
        owned_requests, owned_users = np.unique(outcomes.request[ownership[:, 0]]), Vocabulary("")
        users = np.zeros(len(user_ids), np.int32)
        users[owned_requests] = owned_users.add([user_ids[i] for i in owned_requests.tolist()])
        user_rows = self.get_user_rows(owned_users.keys)
        arrays, requests = self.get_arrays(user_rows), requests._replace(user=users)
        policy = self.layout.build_policy(arrays)
        self.layout.apply_updates(policy, arrays, requests, outcomes, update_inputs, ownership)
        if len(owned_requests):
            self.set_packed_users(owned_users.keys[1:], self.packer.pack(user_rows)[1:])

    def get_shared_rows(self, row_counts: Mapping[Scope, int]) -> Arrays:
        """Return every array with `row_counts` rows. Of the users, that is the default row."""
        return self.tables.get_trimmed_arrays(row_counts)

    def set_shared_rows(self, rows: Arrays) -> None:
        """Replace arrays with `rows`, as `get_shared_rows` returns them, and delete all users."""
        self.tables.replace(rows)
        self._rebase_trials()
        self._reset_users()

    def _rebase_trials(self) -> None:
        """Apply `exploration.trial_impressions` to rows that were saved under another value.

        The default row holds the saved value. A trial that has ended does not start again.
        """
        remaining = self.tables.arrays["features.trial_impressions"]
        trial_length = self.scenario.exploration.trial_impressions
        if change := trial_length - remaining[DEFAULT_ROW]:
            remaining[:] = np.where(remaining > 0, (remaining + change).clip(min=0), 0)
            remaining[DEFAULT_ROW] = trial_length

    def _reset_users(self) -> None:
        self.packer = RowPacker(self.tables.take("user", slice(1)))
        self._packed_users: dict[str | None, bytes] = {}
        self._open_users = Vocabulary("")

    def _close_users(self) -> None:
        if len(self._open_users) > 1:
            packed = self.packer.pack(self.tables.take("user", slice(1, len(self._open_users))))
            self._packed_users.update(zip(self._open_users.keys[1:], packed, strict=True))
            self.tables.replace(self.tables.take("user", slice(1)))
            self._open_users = Vocabulary("")

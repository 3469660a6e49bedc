"""Replication of a model from the learner to the replicas, which poll for changes by cursor."""

from collections import defaultdict, deque
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from localecb.core.tables import PUBLIC_ARRAYS, Arrays, ArraySelection, Scope, sort_unique
from localecb.features.clock import Clock
from localecb.model.catalogue import CatalogueEntry
from localecb.model.model import Model
from localecb.model.state import ModelState
from localecb.scenario import Scenario
from localecb_serve.state.shard_actor import RowChange, deduplicate_cells

_MAX_HISTORY = 256
"""A replica that is more publications behind than this receives the full state."""


class ReplicationCursor(NamedTuple):
    """How much of a model's changes a replica has applied."""

    sequence: int
    """The number of publications."""
    catalogue_revision: int
    segment_count: int


class ModelChanges(NamedTuple):
    """What a replica must apply to reach `cursor`."""

    cursor: ReplicationCursor
    catalogue_entries: list[CatalogueEntry]
    segment_keys: list[int]
    clock: Clock
    row_changes: list[RowChange]
    changed_user_ids: list[str | None]
    """For cache invalidation, so it is filled only for `PUBLIC_ARRAYS`: the composition."""
    full_state: tuple[Scenario, Arrays] | None = None
    """Replaces `row_changes` for a replica that is new or too far behind."""

    @property
    def changed_arm_count(self) -> int:
        """The number of arm rows in `row_changes`."""
        return sum(len(change.indices) for change in self.row_changes if change.scope == "arm")


class ChangePublisher:
    """The learner's log of changed rows. The model must not change during a call."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._history: deque[list[tuple[Scope, Any]]] = deque(maxlen=_MAX_HISTORY)
        self._model_arrays: dict[str, tuple[int, Any]] = {}
        """For each array of scope `model`, the sequence by which it last changed, and a copy."""
        self._compared_sequence = -1
        self.cursor = ReplicationCursor(0, model.catalogue.revision, len(model.segments))

    def publish(self, changed_keys: list[tuple[Scope, Any]]) -> None:
        """Advance the cursor if there are `changed_keys` or the catalogue has changed.

        Each of `changed_keys` is a scope with row indices, or with ids for the scope `user`.
        """
        revision, segment_count = self._model.catalogue.revision, len(self._model.segments)
        if changed_keys or revision != self.cursor.catalogue_revision:
            self._history.append(changed_keys)
            self.cursor = ReplicationCursor(self.cursor.sequence + 1, revision, segment_count)

    def get_changes_since(
        self, cursor: ReplicationCursor | None, selection: ArraySelection
    ) -> ModelChanges:
        """Return copies of the rows in `selection` that changed after `cursor`.

        If `cursor` is None or older than the history, the result has the full state.
        """
        if cursor is None or (lag := self.cursor.sequence - cursor.sequence) > len(self._history):
            return self._copy_full_state(selection)
        model, state = self._model, self._model.state
        changed_keys = defaultdict(list)
        for history_index in range(-lag, 0):
            for scope, keys in self._history[history_index]:
                changed_keys[scope].append(keys)
        user_id_lists = changed_keys.pop("user", ())
        user_ids = list(chain.from_iterable(user_id_lists)) if selection == PUBLIC_ARRAYS else []
        scopes = {spec.scope for spec in selection.select(state.layout.specs).values()}
        row_changes = []
        for scope in scopes.intersection(changed_keys):
            indices = _merge_indices(scope, changed_keys[scope])
            if scope == "model":
                rows = self._get_changed_model_arrays(cursor.sequence, selection)
            else:
                rows = state.tables.take(scope, indices, selection)
            row_changes.append(RowChange(scope, indices, rows))
        return ModelChanges(
            self.cursor,
            model.catalogue.get_changes_since(cursor.catalogue_revision),
            model.segments.keys[cursor.segment_count :],
            replace(model.clock),
            row_changes,
            user_ids,
        )

    def _get_changed_model_arrays(self, sequence: int, selection: ArraySelection) -> Arrays:
        """Return the arrays of scope `model` that may have changed after `sequence`.

        The largest ones change only if requests or items have features.
        """
        state, copies = self._model.state, self._model_arrays
        if self._compared_sequence != self.cursor.sequence:
            self._compared_sequence = self.cursor.sequence
            for name, spec in state.layout.specs.items():
                array = state.tables.arrays[name]
                is_same = name in copies and np.array_equal(copies[name][1], array)
                if spec.scope == "model" and not is_same:
                    copies[name] = self.cursor.sequence, array.copy()
        names = selection.select(state.layout.specs).keys() & copies.keys()
        return {name: copies[name][1] for name in names if copies[name][0] > sequence}

    def _copy_full_state(self, selection: ArraySelection) -> ModelChanges:
        model, state = self._model, self._model.state
        all_arrays = state.tables.get_trimmed_arrays(model.row_counts)
        arrays = {name: all_arrays[name].copy() for name in selection.select(state.layout.specs)}
        entries, segment_keys = model.catalogue.entries[1:], model.segments.keys[1:]
        full_state = model.scenario, arrays
        return ModelChanges(
            self.cursor, entries, segment_keys, replace(model.clock), [], [], full_state
        )


def _merge_indices(scope: Scope, index_arrays: list[Any]) -> Any:
    """Return the union of `index_arrays`. The scopes `model` and `published` have one row."""
    if len(index_arrays) == 1 or scope in ("model", "published"):
        return index_arrays[0]
    if scope == "cell":
        return deduplicate_cells(*map(np.concatenate, zip(*index_arrays, strict=True)))
    return sort_unique(np.concatenate(index_arrays))


def build_model(changes: ModelChanges, selection: ArraySelection) -> Model:
    """Return a replica's model with the arrays in `selection`, from `changes.full_state`."""
    assert changes.full_state is not None
    scenario, arrays = changes.full_state
    model = Model(scenario, ModelState(scenario, selection))
    model.state.set_shared_rows(arrays)
    apply_changes(model, changes)
    if selection == PUBLIC_ARRAYS:
        model.catalogue.listed_arms  # noqa: B018 - Builds the index now, not in the first ranking.
    return model


def reserve_rows(model: Model, changes: ModelChanges) -> None:
    """Grow the tables for the new arms and segments in `changes`, which may copy every row.

    Another thread may rank meanwhile: each array is replaced by one that starts with the same rows.
    """
    catalogue, tables = model.catalogue, model.state.tables
    new_arm_count = sum(
        entry.item_id not in catalogue.arms.rows for entry in changes.catalogue_entries
    )
    tables.grow("arm", len(catalogue) + new_arm_count)
    tables.grow("segment", len(model.segments) + len(changes.segment_keys))


def apply_changes(model: Model, changes: ModelChanges) -> None:
    """Bring a replica's `model` to `changes.cursor`."""
    model.put_entries(changes.catalogue_entries)
    model.add_segments(changes.segment_keys)
    model.clock = changes.clock
    for change in changes.row_changes:
        model.state.put_rows(*change)

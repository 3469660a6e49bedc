"""Reconciling a model that was trained on log files with the contents of a journal."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from localecb.core.coverage import ErasurePositions, JournalCoverage, JournalPosition
from localecb.core.tables import compute_stable_hash
from localecb.core.types import ItemStatus
from localecb.core.values import Attributes
from localecb.journal.records import Decision, Erasure, ItemChange, ProfileChange
from localecb.journal.store import Journal
from localecb.logs.log import Log
from localecb.model import updates
from localecb.model.model import Model


class AttributeUpdate(NamedTuple):
    """The attributes that an item or profile change set, and its journal time."""

    attributes: Attributes
    time: float


class JournalChanges(NamedTuple):
    """The latest erasure and attributes of each user and item in `journal`, as of `end`."""

    journal: Journal
    end: JournalPosition
    erasures: ErasurePositions
    items: dict[str, AttributeUpdate]
    profiles: dict[str, AttributeUpdate]


def read_journal_changes(journal: Journal, end: JournalPosition) -> JournalChanges:
    """Collect the changes up to `end`. An erasure drops the user's earlier profile."""
    erasures: dict[str, JournalPosition] = {}
    items, profiles = dict[str, AttributeUpdate](), dict[str, AttributeUpdate]()
    for batch in journal.iter_stored_batches(0, end.offset, permanent_only=True):
        for record in batch.records:
            match record:
                case ItemChange(item_id, dict(attributes)):
                    items[item_id] = AttributeUpdate(attributes, batch.time)
                case ProfileChange(user_id, attributes):
                    profiles[user_id] = AttributeUpdate(attributes, batch.time)
                case Erasure(user_id):
                    erasures[user_id] = batch.position
                    profiles.pop(user_id, None)
    return JournalChanges(journal, end, erasures, items, profiles)


def drop_erased_profiles(log: Log, erasures: ErasurePositions) -> Log:
    """Return `log` without the rows that the `users.path` table has for erased users."""
    erased_ids = log.profile_timestamps.keys() & erasures.keys()

    def drop_erased_users[Value](values: Mapping[str, Value]) -> dict[str, Value]:
        return {user_id: value for user_id, value in values.items() if user_id not in erased_ids}

    return replace(
        log,
        profiles=drop_erased_users(log.profiles),
        profile_timestamps=drop_erased_users(log.profile_timestamps),
    )


def reconcile_model(model: Model, log: Log, changes: JournalChanges) -> None:
    """Apply to `model` the `changes` that are newer than `log`'s tables, and record its coverage.

    `changes.erasures` must already have been applied to `log`. Items keep their status, since a
    learner reads statuses from the journal again.
    """
    for user_id in changes.erasures.keys() - set(log.user_ids):
        model.state.erase_user(user_id)
    newer_items = _select_newer_attributes(changes.items, log.item_timestamps)
    set_item_attributes(model, newer_items, ItemStatus.UNLISTED)
    set_profiles(model, _select_newer_attributes(changes.profiles, log.profile_timestamps))
    identity = changes.journal.identity
    coverage = model.journal_coverage.get(identity, JournalCoverage())
    hashes, last_offset = _find_overlap(log, changes, coverage.traffic)
    model.trained_decision_hashes = np.unique(np.array(hashes, np.int64))
    model.journal_coverage[identity] = msgspec.structs.replace(
        coverage, changes=changes.end, overlap_offset=last_offset
    )


def set_item_attributes(model: Model, items: Mapping[str, Attributes], new_status: int) -> None:
    """Set attributes by item id. Existing items keep their status; new ones get `new_status`."""
    catalogue = model.catalogue
    for item_id, attributes in items.items():
        arm = catalogue.arms.rows.get(item_id)
        if arm and catalogue.entries[arm].attributes == attributes:
            continue
        status = catalogue.entries[arm].status if arm else new_status
        updates.put_item(model, item_id, attributes)
        entry = catalogue.entries[catalogue.arms.rows[item_id]]
        model.put_entries([entry._replace(status=status)])


def set_profiles(model: Model, profiles: Mapping[str, Attributes]) -> None:
    """Encode `profiles`, which are keyed by user id, into the users' rows."""
    model.state.set_user_rows(
        list(profiles), model.encoder.encode_profiles(list(profiles.values()))
    )


def _select_newer_attributes(
    journal_updates: Mapping[str, AttributeUpdate], log_timestamps: Mapping[str, float]
) -> dict[str, Attributes]:
    return {
        key: attributes
        for key, (attributes, timestamp) in journal_updates.items()
        if timestamp > log_timestamps.get(key, -1.0)
    }


def _find_overlap(
    log: Log, changes: JournalChanges, covered_traffic: JournalPosition
) -> tuple[list[int], int]:
    """Find the journal's decisions after `covered_traffic` that `log` also has.

    Returns the hashes of their ids, and the offset of the last one, or 0 if there is none.
    """
    hashes, last_offset, journal = list[int](), 0, changes.journal
    if log.request_indices is None:
        return hashes, last_offset
    request_indices, first_rows = np.unique(log.request_indices, return_index=True)
    request_ids = map(log.request_ids.__getitem__, request_indices)
    row_by_request_id = dict(zip(request_ids, first_rows.tolist(), strict=True))
    start_offset = journal.find_common_offset(covered_traffic)
    for batch in journal.iter_stored_batches(start_offset, changes.end.offset):
        for record in batch.records:
            # Sequential request ids can collide, so the user and the item must match too.
            if (
                type(record) is Decision
                and (row := row_by_request_id.get(record.id)) is not None
                and log.user_ids[log.user_indices[row]] == (record.user_id or "")
                and log.item_ids[log.item_indices[row]] in record.item_ids
            ):
                hashes.append(compute_stable_hash(record.id))
                last_offset = batch.offset
    return hashes, last_offset

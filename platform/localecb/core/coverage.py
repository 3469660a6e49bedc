"""Describes which part of a journal a model or a snapshot has learned."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

TimeInterval = tuple[float, float]
"""A start and an end, as Unix timestamps in journal time."""


class JournalPosition(NamedTuple):
    """A point in a journal.

    A journal that loses commits, in a failover or a restore, reuses their offsets for other
    batches. Those have later timestamps, so `timestamp` distinguishes the two histories.
    """

    offset: int = 0
    timestamp: float | None = None
    """None if it is unknown."""


type ErasurePositions = Mapping[str, JournalPosition]
"""The position of each user's last erasure, by user id."""


class JournalCoverage(msgspec.Struct, frozen=True):
    """The part of one journal that a model includes, and that a learner must not apply again.

    The fields are stored by name in `model.json`.
    """

    traffic: JournalPosition = JournalPosition()
    """Decisions that closed by this offset, or whose reward window ended by this timestamp."""
    changes: JournalPosition = JournalPosition()
    """Item attributes, profiles and erasures up to this offset. Item statuses are read again."""
    exclusions: list[TimeInterval] = []
    """The intervals that were excluded from `traffic`."""
    overlap_offset: int = 0
    """The offset of the last decision that the training log also contained."""


def find_violated_exclusions(
    exclusions: Iterable[TimeInterval], applied: Iterable[TimeInterval], learned_until: float | None
) -> set[TimeInterval]:
    """Return the `exclusions` that are not in `applied` and that start by `learned_until`.

    `learned_until` is a timestamp. If it is None, the result is empty.
    """
    if learned_until is None:
        return set()
    unapplied = set(exclusions).difference(applied)
    return {interval for interval in unapplied if interval[0] <= learned_until}

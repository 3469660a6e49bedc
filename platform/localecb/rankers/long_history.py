"""A long, compact history of each user's positives, at 16 bytes per item.

An item counts at most about once a day, so that the size of one order is not taken for a habit.
"""

import math
from typing import NamedTuple

import numpy as np

from localecb.core.jit import Floats, Ints, inline_jit, shared_jit
from localecb.core.numerics import NEVER, compute_decay
from localecb.core.tables import DEFAULT_ROW, Arrays, ArraySpec

BYTES_PER_ITEM = 16
RECENT_COUNT = 16
LAST_DAY, SHORT_COUNT, LONG_COUNT = range(3)
"""The fields of an item. Both counts are as of its last day."""
SESSION_DAY, _SESSIONS, _REPEATS, _FIRST_USES = range(4)
SHORT_DECAY, LONG_DECAY = 1 / 20, 1 / 200
_SESSION_DECAY = 8.0
"""Halvings per day of the share by which a positive belongs to the same session as the last."""


class LongHistory(NamedTuple):
    """The arrays of all users. A user's items fill a prefix of their row."""

    history_arms: Ints
    history_entries: Floats
    history_totals: Floats
    recent_arms: Ints
    """The arms of the latest positives, newest first."""


def declare_history_arrays(history_bytes: int) -> dict[str, ArraySpec]:
    """Return the arrays of a `LongHistory` that holds `history_bytes` of items per user."""
    capacity = history_bytes // BYTES_PER_ITEM
    return {
        "history_arms": ArraySpec("user", (capacity,), np.int32),
        "history_entries": ArraySpec("user", (capacity, 3)),
        "history_totals": ArraySpec("user", (4,), initial=[NEVER, 0, 0, 0]),
        "recent_arms": ArraySpec("user", (RECENT_COUNT,), np.int32),
    }


def convert_rows(rows: Arrays, arms: Ints, day_shift: float) -> Arrays:
    """Return `rows` with each arm `a` replaced by `arms[a]`, and `day_shift` added to each day."""
    converted = {name: values.copy() for name, values in rows.items()}
    is_used = rows["history_arms"] != DEFAULT_ROW
    converted["history_entries"][..., LAST_DAY] += day_shift * is_used
    converted["history_totals"][:, SESSION_DAY] += day_shift * is_used[:, 0]
    return converted | {name: arms[rows[name]] for name in ("history_arms", "recent_arms")}


@inline_jit
def get_history_arms(history: LongHistory, user: int) -> Ints:
    """Return the arms in the history of `user`, by slot."""
    arms, count = history.history_arms[user], 0
    for arm in arms:
        count += arm != DEFAULT_ROW
    return arms[:count]


@inline_jit
def find_slot(arms: Ints, arm: int) -> int:
    """Return the index of `arm` in `arms`, which has no duplicates, or -1."""
    # With no early exit the loop is vectorised.
    slot_plus_one = np.int32(0)
    for slot in range(len(arms)):
        slot_plus_one |= np.int32(slot + 1) if arms[slot] == arm else np.int32(0)
    return -1 if arm == DEFAULT_ROW else int(slot_plus_one) - 1


@inline_jit
def get_novelty(history: LongHistory, user: int, slot: int, day: float) -> float:
    """Return the weight of a positive on `day` in `slot`: near 0 just after the last, else 1."""
    days = abs(day - history.history_entries[user, slot, LAST_DAY])
    return 1.0 - compute_decay(days, _SESSION_DECAY)


@inline_jit
def get_count(entry: Floats, field: int, day: float) -> float:
    """Return the count `field` of a history's `entry`, decayed to `day`."""
    decay_rate = SHORT_DECAY if field == SHORT_COUNT else LONG_DECAY
    return entry[field] * compute_decay(day - entry[LAST_DAY], decay_rate)


@inline_jit
def summarize_user(history: LongHistory, user: int, day: float) -> tuple[float, float, float]:
    """Return the logs of the user's sessions, of their distinct items and of repeats per item."""
    totals = history.history_totals[user]
    sessions = totals[_SESSIONS] * compute_decay(day - totals[SESSION_DAY], LONG_DECAY)
    log_item_count = math.log1p(totals[_FIRST_USES])
    return math.log1p(sessions), log_item_count, math.log1p(totals[_REPEATS]) - log_item_count


@shared_jit
def add_positive(history: LongHistory, user: int, arm: int, day: float, click: float) -> None:
    """Record a positive of weight `click`. In a full history, it replaces the lowest count."""
    totals, entries = history.history_totals[user], history.history_entries[user]
    days = day - totals[SESSION_DAY]
    totals[_SESSIONS] *= compute_decay(days, LONG_DECAY)
    totals[_SESSIONS] += 1.0 - compute_decay(abs(days), _SESSION_DECAY)
    totals[SESSION_DAY] = max(totals[SESSION_DAY], day)

    arms = get_history_arms(history, user)
    slot = find_slot(arms, arm)
    if slot >= 0:
        click *= get_novelty(history, user, slot, day)
        totals[_REPEATS] += click
    else:
        totals[_FIRST_USES] += click
        slot, min_count = len(arms), math.inf
        for other in range(len(arms) if len(arms) == len(entries) else 0):
            count = get_count(entries[other], LONG_COUNT, day)
            if count < min_count:
                slot, min_count = other, count
        history.history_arms[user, slot] = arm
        entries[slot, LAST_DAY] = day
        entries[slot, SHORT_COUNT] = entries[slot, LONG_COUNT] = 0.0
    entry = entries[slot]
    for field in (SHORT_COUNT, LONG_COUNT):
        entry[field] = get_count(entry, field, day) + click
    entry[LAST_DAY] = max(entry[LAST_DAY], day)

    recent_arms = history.recent_arms[user]
    last_index = find_slot(recent_arms, arm) % RECENT_COUNT
    for index in range(last_index, 0, -1):
        recent_arms[index] = recent_arms[index - 1]
    recent_arms[0] = arm

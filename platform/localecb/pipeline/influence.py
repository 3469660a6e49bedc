"""Bounds one user's effect on the others, by selecting the decisions that update shared rows.

A few slates with every item clicked already move the shared rows, so a cap on a user's decisions
is not enough. There are two tests: on the user's share of recent decisions, and a CUSUM test on
their rewards. A user who fails either in a block updates only their own rows in that block.
"""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from localecb.core.jit import Flags, Floats, Ints
from localecb.core.tables import Arrays
from localecb.core.types import Outcomes
from localecb.model.state import ModelState

MAX_UNLIMITED_USERS = 10
"""With at most this many users, each has a large share of the traffic, so none is limited."""
MAX_ANONYMOUS_EXCLUSIONS = 2048
"""An anomaly in anonymous traffic that lasts more decisions is learned as a real change."""

_ANONYMOUS = 0
_DOMINANCE_MARGIN, _DOMINANCE_RATIO = 16, 10
_SLOT_THRESHOLD, _DECISION_THRESHOLD = 3.0, 8.0
"""CUSUM thresholds, in clicks and in clicked decisions. Scores are in units of their threshold."""
_MAX_SCORE = 2.0
"""Scores are capped, so that they soon fall below 1 when an anomaly ends."""


def select_shared_decisions(
    state: ModelState, user_ids: Sequence[str | None], outcomes: Outcomes
) -> Flags:
    """Record a block's decisions, and return for each whether it may update shared rows."""
    arrays = dict(state.get_arrays())
    user_hashes = np.fromiter(map(_hash_user, user_ids), np.int32, len(user_ids))
    slot_counts = np.bincount(outcomes.request)
    clicks = np.bincount(outcomes.request, outcomes.reward * outcomes.weight)
    # Clicks and impressions: row 0 for arms with no earlier positive from the user, 1 for the rest.
    totals = arrays["history.overall_rates"][:, -1]

    decision_counts = Counter([*arrays["influence.recent_users"].tolist(), *user_hashes.tolist()])
    del decision_counts[_ANONYMOUS]
    max_rate = _get_max_plausible_rate(_estimate_rate(totals.sum(0)))
    excess = (clicks - slot_counts * max_rate) / _SLOT_THRESHOLD
    outliers = _find_dominant_users(decision_counts)
    outliers |= _update_user_scores(arrays, user_hashes, excess)
    is_excluded = (
        np.isin(user_hashes, list(outliers)) if outliers else np.zeros(len(user_hashes), np.bool_)
    )

    if (is_anonymous := user_hashes == _ANONYMOUS).any():
        impressions = np.bincount(outcomes.request, outcomes.weight)
        is_excluded[is_anonymous] = _update_anonymous_scores(
            arrays,
            clicks[is_anonymous],
            slot_counts[is_anonymous],
            impressions[is_anonymous],
            _estimate_rate(totals[0]),
        )
    # Counting users costs a round trip to the shards, so it is checked last.
    if is_excluded.any() and len(decision_counts) <= MAX_UNLIMITED_USERS:
        is_excluded &= state.count_users() > MAX_UNLIMITED_USERS
    return ~is_excluded


def _hash_user(user_id: str | None) -> int:
    """Return a 16-bit hash: enough to separate recent users, too short to identify erased ones."""
    return _ANONYMOUS if user_id is None else zlib.crc32(user_id.encode()) % 0xFFFF + 1


def _estimate_rate(totals: Floats) -> float:
    """Return the click rate of `totals` (clicks, impressions), smoothed with a prior of 3%."""
    return min(float((totals[0] + 0.3) / (totals[1] + 10.0)), 1.0)


def _get_max_plausible_rate[Rate: (float, Floats)](rate: Rate) -> Rate:
    """Return the highest plausible click rate, whose skip rate is a quarter of 1 - `rate`."""
    return 1 - (1 - rate) / 4


def _find_dominant_users(decision_counts: Counter[int]) -> set[int]:
    """Return the users whose decision count far exceeds the mean count of the other users."""
    total, other_user_count = decision_counts.total(), max(len(decision_counts) - 1, 1)
    return {
        user
        for user, count in decision_counts.items()
        if count > _DOMINANCE_MARGIN + _DOMINANCE_RATIO * (total - count) / other_user_count
    }


def _update_user_scores(arrays: Arrays, user_hashes: Ints, excess: Floats) -> set[int]:
    """Add each decision's `excess` to its user's score, and return the users who exceed 1."""
    recent_users, recent_scores = arrays["influence.recent_users"], arrays["influence.user_scores"]
    latest_scores = dict(zip(recent_users.tolist(), recent_scores.tolist(), strict=True))
    scores, outliers = [], set()
    for user, increment in zip(user_hashes.tolist(), excess.tolist(), strict=True):
        score = latest_scores.get(user, 0.0) + increment
        if score <= 0 or user == _ANONYMOUS:
            score = 0.0
        elif score > 1:
            score = min(score, _MAX_SCORE)
            outliers.add(user)
        latest_scores[user] = score
        scores.append(score)
    recent_users[:] = np.concatenate([recent_users, user_hashes])[len(user_hashes) :]
    recent_scores[:] = np.concatenate([recent_scores, scores])[len(user_hashes) :]
    return outliers


def _update_anonymous_scores(
    arrays: Arrays, clicks: Floats, slot_counts: Ints, impressions: Floats, rate: float
) -> Flags:
    """Add anonymous decisions to their three CUSUM scores, and return which decisions to exclude.

    Anonymous traffic can come from any number of people, so the test on its share does not apply.
    Unlike one user's click rate, its rate should be near the average `rate`, so it has two more
    reward tests: for too many clicked decisions, and for too few clicks.
    """
    scores = arrays["influence.anonymous_scores"]
    anomaly_length = arrays["influence.anomaly_length"]
    max_clicked_rate = _get_max_plausible_rate(1 - (1 - rate) ** slot_counts)
    excess = np.array(
        [
            (clicks - slot_counts * _get_max_plausible_rate(rate)) / _SLOT_THRESHOLD,
            (clicks.clip(max=1) - max_clicked_rate) / _DECISION_THRESHOLD,
            (impressions * rate / 8 - clicks) / _SLOT_THRESHOLD,
        ]
    )
    cumulative_sums = scores[:, None] + excess.cumsum(1)
    running_scores = cumulative_sums - np.minimum.accumulate(cumulative_sums.clip(max=0), axis=1)
    scores[:] = running_scores[:, -1].clip(max=_MAX_SCORE)
    if running_scores.max() <= 1:
        anomaly_length[:] = 0
        return np.zeros(len(clicks), np.bool_)
    is_excluded = anomaly_length + np.arange(len(clicks)) < MAX_ANONYMOUS_EXCLUSIONS
    anomaly_length += len(clicks)
    return is_excluded

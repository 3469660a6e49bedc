"""The streaming protocol of HyperBandit+ (section 6).

For each event, a policy chooses one candidate, and learns its reward before the next event.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Flags, Floats, Ints, kernel
from localecb.core.tables import DEFAULT_ROW
from localecb.errors import InputError
from localecb.evaluation.replay.resampling import draw_candidates_from_other_periods, resample_week
from localecb.features.clock import SECONDS_PER_DAY
from localecb.logs.log import Log


class Stream(NamedTuple):
    """Rows in time order: history rows, whose item policies see, and scored events."""

    log: Log
    """The item of a scored row is masked: its index is `DEFAULT_ROW`. No row has features."""
    is_scored: Flags
    candidates: Ints
    """Item indices, with shape (len(log), candidate_count). History rows have candidates too."""
    rewards: Flags
    """The reward for choosing each candidate, with the same shape."""

    def take(self, rows: slice) -> Stream:
        """Return the stream that consists of `rows`."""
        return Stream(
            self.log.take(rows), self.is_scored[rows], self.candidates[rows], self.rewards[rows]
        )


def is_after_history(log: Log) -> Flags:
    """Return whether each row is at least `replay.history_days` after its user's first row."""
    first_timestamps = np.full(len(log.user_ids), np.inf)
    np.minimum.at(first_timestamps, log.user_indices, log.timestamps)
    history_seconds = log.scenario.replay.history_days * SECONDS_PER_DAY
    return log.timestamps >= first_timestamps[log.user_indices] + history_seconds


def build_stream(log: Log) -> Stream:
    """Return the positives of `log` as a stream, according to the scenario's `replay` settings.

    Each row's candidates are its item and negative samples, which by default are drawn uniformly.
    Raises `InputError` if no positive is after its user's history.
    """
    settings, rng = log.scenario.replay, np.random.default_rng([log.scenario.seed, 1])
    if settings.resample_week:
        log = resample_week(
            log.select_positives(), settings.resample_week, settings.resample_weeks, rng
        )
    log, is_scored = log.select_positives(), is_after_history(log)[log.is_positive]
    if not is_scored.any():
        raise InputError(
            f"the log has no positive after its user's first {settings.history_days:g} days; "
            "lower replay.history_days",
            "replay.history_days",
        )
    item_count = len(log.item_ids) - 1
    candidate_count = min(settings.candidates, item_count)
    if settings.negatives == "uniform":
        candidates = _draw_uniform_candidates(log.item_indices, item_count, candidate_count, rng)
    else:
        candidates = draw_candidates_from_other_periods(log, candidate_count, rng)
    rewards = candidates == log.item_indices[:, None]
    # Negative samples have no candidate features, so a row's features would identify its item.
    masked_log = replace(
        log.without_candidate_features(),
        item_indices=np.where(is_scored, np.int32(DEFAULT_ROW), log.item_indices),
        amounts=None if log.amounts is None else np.where(is_scored, 0.0, log.amounts),
    )
    if not settings.context:
        masked_log = masked_log.without_context()
    return Stream(masked_log, is_scored, candidates, rewards)


@kernel
def _draw_uniform_candidates(
    positive_items: Ints, item_count: int, candidate_count: int, rng: Generator
) -> Ints:
    """Return a row of distinct items, from 1 to `item_count`, for each of `positive_items`.

    The positive item is at a random index. Every row uses exactly `candidate_count` random
    numbers, so a row's negative samples do not depend on the items of other rows.
    """
    candidates = np.empty((len(positive_items), candidate_count), np.int32)
    others = np.arange(1, item_count, dtype=np.int32)
    for row, positive_item in enumerate(positive_items):
        # A partial Fisher-Yates shuffle. Values from `positive_item` on are shifted to skip it.
        for i in range(candidate_count - 1):
            j = i + int(rng.random() * (len(others) - i))
            others[i], others[j] = others[j], others[i]
            candidates[row, i] = others[i] + (others[i] >= positive_item)
        index = int(rng.random() * candidate_count)
        candidates[row, -1] = candidates[row, index]
        candidates[row, index] = positive_item
    return candidates


def get_hits(stream: Stream, chosen_indices: Ints) -> Flags:
    """Return whether each scored event's chosen candidate was rewarded.

    `chosen_indices` has one index into the candidates for every row of `stream`, scored or not.
    """
    return stream.rewards[stream.is_scored, chosen_indices[stream.is_scored]]


def compute_normalised_reward(stream: Stream, chosen_indices: Ints) -> Floats:
    """Return the normalised accumulated reward (`nar`) after each scored event.

    It is the hit rate so far, divided by the expected hit rate of a uniformly random choice.
    """
    hits = get_hits(stream, chosen_indices)
    return hits.cumsum() / np.arange(1, len(hits) + 1) * stream.candidates.shape[1]

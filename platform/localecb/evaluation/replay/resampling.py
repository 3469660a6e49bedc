"""The resampling by which HyperBandit+ (section 6.2) builds a periodic stream from KuaiRec."""

from dataclasses import replace
from datetime import date

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Ints
from localecb.errors import InputError
from localecb.features.clock import SECONDS_PER_DAY
from localecb.features.context import ContextEncoder
from localecb.logs.log import Log


def compute_periods(log: Log) -> Ints:
    """Return each row's period of the week: its weekday and day part in local time."""
    local_seconds = log.timestamps + 60.0 * log.utc_offset_minutes
    return ContextEncoder(log.scenario).compute_periods(local_seconds)


def resample_week(log: Log, first_day: date, week_count: int, rng: Generator) -> Log:
    """Return the rows of the week from `first_day`, followed by `week_count` resampled weeks.

    Each resampled week is a bootstrap sample of the first, stratified by period. Raises
    `InputError` if the first week has no rows.
    """
    local_days = (log.timestamps + 60.0 * log.utc_offset_minutes) / SECONDS_PER_DAY
    days = local_days - (first_day - date(1970, 1, 1)).days
    week = log.take((days >= 0) & (days < 7))
    if not len(week):
        raise InputError(
            f"the log has no positives in the week from {first_day}", "replay.resample_week"
        )
    periods = compute_periods(week)
    order, counts = np.argsort(periods, kind="stable"), np.bincount(periods)
    starts = counts.cumsum() - counts
    samples = [
        np.sort(order[starts[periods] + rng.integers(counts[periods])]) for _ in range(week_count)
    ]
    resampled = week.take(np.concatenate([np.arange(len(week)), *samples]))
    shift_seconds = np.arange(week_count + 1).repeat(len(week)) * 7 * SECONDS_PER_DAY
    return replace(resampled, timestamps=resampled.timestamps + shift_seconds)


def draw_candidates_from_other_periods(log: Log, candidate_count: int, rng: Generator) -> Ints:
    """Return shuffled item indices of shape (len(log), candidate_count), including each row's item.

    The negative samples are items that are positives of the row's user only in other periods. If
    there are too few, items that are never the user's positives come next, and then any others.
    """
    item_count, periods = len(log.item_ids), compute_periods(log)
    candidates = np.empty((len(log), candidate_count), np.int32)
    order = np.argsort(log.user_indices, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(log.user_indices[order])) + 1):
        is_positive = np.zeros((periods.max() + 1, item_count), np.bool_)
        is_positive[periods[rows], log.item_indices[rows]] = True
        noise = rng.random((len(rows), item_count))
        priority = noise + is_positive.any(0) - 2.0 * is_positive[periods[rows]]
        # Never select the default row, and always select the row's item.
        priority[:, 0] = -np.inf
        priority[np.arange(len(rows)), log.item_indices[rows]] = np.inf
        candidates[rows] = np.argpartition(-priority, candidate_count - 1)[:, :candidate_count]
    return rng.permuted(candidates, axis=1)

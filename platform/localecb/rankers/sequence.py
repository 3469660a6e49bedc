"""sequence: scores an item by what the user chose in similar situations before.

It keeps each user's latest positives in order. A *similarity* weights each of them by how closely
its time and its predecessor match the request's. An item's signal is the log of its weighted share
of the positives over its unweighted share, so it is a kernel estimate of a likelihood ratio.
One more signal comes from all users: how often the item directly follows the user's last one.
"""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field

from localecb.core.component import get_decay_rate
from localecb.core.jit import Floats, Ints, dot, inline_jit, shared_jit
from localecb.core.numerics import (
    NEVER,
    compute_decay,
    compute_upper_bounds,
    log_float32,
    logit,
    sigmoid,
)
from localecb.core.tables import DEFAULT_ROW, Arrays, ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.rankers.base import RankerSettings
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.scenario.section import Changeable

_SIGNAL_PRIORS = {
    # One for each similarity.
    "time of day": (0.3, 0.03),
    "time of week": (0.1, 0.03),
    "interval": (0.1, 0.03),
    "follows the last item": (0.3, 0.03),
    "follows the last item, in a session": (0.1, 0.03),
    "follows the last but one": (0.1, 0.03),
    "precedes the last item, in a session": (0.1, 0.03),
    # Of the item of the user's last positive.
    "immediate repeat": (0.0, 0.3),
    # Of any item.
    "follows the last item, for all users": (0.2, 0.1),
}
_SIGNAL_COUNT = len(_SIGNAL_PRIORS)
_SIMILARITY_COUNT = _SIGNAL_COUNT - 2
_PRIOR_WEIGHTS = np.array([mean for mean, _ in _SIGNAL_PRIORS.values()])
_PRIOR_COUNT = np.float32(0.3)
"""Added to both weighted counts of a ratio."""
_DAY_BANDWIDTH, _WEEK_BANDWIDTH, _SESSION_BANDWIDTH = map(np.float32, (1 / 72, 1 / 12, 1 / 24))
"""The differences, in days, at which a similarity is one half."""
_MIN_INTERVAL, _MAX_INTERVAL = 0.004, 1.0
"""In days. Intervals outside this range are not distinguished."""
_MIN_AGE = 0.5
"""A positive of the last half day is close in time of day only because it is recent."""
_OTHER_DAY_TYPE_WEIGHT = np.float32(0.4)
_ONE, _SATURDAY = np.float32(1.0), 5
_DAY, _CLICKS, _VIEWS, _PREDECESSORS = range(4)
"""A counter ends with its clicks in a session, by the bucket of the arm that came before."""
_BUCKET_COUNT = 128
_MIN_SESSION_WEIGHT = 0.05
_RATE_PRIOR_VIEWS = 4.0
_UNTRIED_STD = 0.6
"""In log-odds, for an arm that the user has no positive with, so a first click is not final."""


class SequenceSettings(RankerSettings):
    length: int = Field(default=128, ge=4, le=4096)
    """Latest positives kept per user, at 12 bytes each."""
    alpha: Annotated[float, Changeable] = Field(default=1.0, ge=0)
    """Standard deviations of optimism, when it ranks alone."""


class SequenceKernel(NamedTuple):
    """The `RankerKernel` of `Sequence`. A user's positives fill a prefix, newest first.

    Its update inputs are the bucket of the user's last arm, and the session weight since then.
    """

    arms: Ints
    intervals: Floats
    """The days from the previous positive to each one."""
    week_times: Floats
    """The local days since the start of Monday."""
    last_day: Floats
    arm_counts: Floats
    total_counts: Floats
    day_part_count: float
    decay_rate: float
    alpha: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        """Write each arm's click rate, raised by the user's own count and by its signals."""
        signals = np.zeros((len(arms), _SIGNAL_COUNT + 1), np.float32)[:, 1:]
        _write_sequence_signals(self, request, arms, signals)
        own_arms = _get_own_arms(self, request.user)
        for index, arm in enumerate(arms):
            counts = self.arm_counts[arm]
            decay = compute_decay(request.day - counts[_DAY], self.decay_rate)
            views = decay * counts[_VIEWS] + _RATE_PRIOR_VIEWS
            log_odds = logit((decay * counts[_CLICKS] + 1.0) / views, 1e-4)
            own_count = _count_matches(own_arms, arm)
            log_odds += math.log1p(own_count) / 2
            mean[index] = rate = sigmoid(log_odds + dot(_PRIOR_WEIGHTS, signals[index]))
            own_std = 0.0 if own_count else _UNTRIED_STD * rate * (1.0 - rate)
            std[index] = math.sqrt(1.0 / views) + own_std

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        compute_upper_bounds(mean, std, self.alpha, scores)

    @inline_jit
    def write_signals(
        self, request: Request, arms: Ints, predictions: Floats, signals: Floats, bonuses: Floats
    ) -> None:
        _write_sequence_signals(self, request, arms, signals)

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        last_arm = self.arms[request.user, 0]
        weight = _get_session_weight(_get_interval(self, request))
        update_inputs[0], update_inputs[1] = last_arm % _BUCKET_COUNT, weight * (last_arm > 0)

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if ownership.arm:
            _add_to_counter(self.arm_counts[outcome.arm], self, request, outcome, update_inputs)
        if ownership.model:
            _add_to_counter(self.total_counts, self, request, outcome, update_inputs)
        if ownership.user and outcome.reward > 0:
            _prepend_positive(self, request, outcome.arm)


class Sequence(CompiledRanker):
    """Learns each user's routine: when they use each item, and in which order."""

    name = "sequence"
    sort_order = 8
    Settings = SequenceSettings
    kernel_class = SequenceKernel
    is_signal_source = True
    signal_priors = _SIGNAL_PRIORS
    update_input_count = 2
    extended_tuning_space = {"length": {"choice": [32, 128, 512]}}
    settings: SequenceSettings

    def declare_state(self) -> Mapping[str, ArraySpec]:
        shape, counter = (self.settings.length,), np.zeros(_PREDECESSORS + _BUCKET_COUNT)
        counter[_DAY] = NEVER
        return {
            "arms": ArraySpec("user", shape, np.int32),
            "intervals": ArraySpec("user", shape),
            "week_times": ArraySpec("user", shape),
            "last_day": ArraySpec("user", (), np.float64, NEVER),
            "arm_counts": ArraySpec("arm", counter.shape, np.float64, counter),
            "total_counts": ArraySpec("model", counter.shape, np.float64, counter),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {
            "day_part_count": len(self.scenario.features.day_parts),
            "decay_rate": get_decay_rate(self.scenario),
            "alpha": self.settings.alpha,
        }

    def convert_user_rows(self, rows: Arrays, arms: Ints, day_shift: float) -> Arrays:
        last_day = rows["last_day"] + day_shift * (rows["last_day"] != NEVER)
        return rows | {"arms": arms[rows["arms"]], "last_day": last_day}


@inline_jit
def _count_matches(own_arms: Ints, arm: int) -> int:
    count = np.int32(0)
    for i in range(len(own_arms)):
        count = np.int32(count + np.int32(own_arms[i] == np.int32(arm)))
    return int(count)


@inline_jit
def _get_own_arms(ranker: SequenceKernel, user: int) -> Ints:
    own_arms = ranker.arms[user]
    return own_arms[: len(own_arms) - _count_matches(own_arms, DEFAULT_ROW)]


@inline_jit
def _get_week_time(ranker: SequenceKernel, request: Request) -> np.float32:
    return np.float32(request.period // ranker.day_part_count + request.time_angle / math.tau)


@inline_jit
def _get_interval(ranker: SequenceKernel, request: Request) -> np.float32:
    days = abs(request.day - ranker.last_day[request.user])
    return np.float32(min(days, _MAX_INTERVAL) + _MIN_INTERVAL)


@inline_jit
def _add_to_counter(
    counts: Floats, ranker: SequenceKernel, request: Request, outcome: Outcome, inputs: Floats
) -> None:
    decay = compute_decay(request.day - counts[_DAY], ranker.decay_rate)
    for i in range(_CLICKS, len(counts)):
        counts[i] *= decay
    counts[_DAY], click = max(counts[_DAY], request.day), outcome.weight * outcome.reward
    counts[_CLICKS] += click
    counts[_VIEWS] += outcome.weight
    counts[_PREDECESSORS + int(inputs[0])] += click * inputs[1]


@shared_jit
def _prepend_positive(ranker: SequenceKernel, request: Request, arm: int) -> None:
    user = request.user
    arms, intervals, week_times = ranker.arms[user], ranker.intervals[user], ranker.week_times[user]
    for i in range(min(len(_get_own_arms(ranker, user)), len(arms) - 1), 0, -1):
        arms[i], intervals[i], week_times[i] = arms[i - 1], intervals[i - 1], week_times[i - 1]
    arms[0], intervals[0] = arm, _get_interval(ranker, request)
    week_times[0] = _get_week_time(ranker, request)
    ranker.last_day[user] = max(ranker.last_day[user], request.day)


@shared_jit
def _write_sequence_signals(
    ranker: SequenceKernel, request: Request, arms: Ints, signals: Floats
) -> None:
    own_arms = _get_own_arms(ranker, request.user)
    session_weight = _get_session_weight(_get_interval(ranker, request))
    if len(own_arms) and session_weight > _MIN_SESSION_WEIGHT:
        column, totals = _PREDECESSORS + own_arms[0] % _BUCKET_COUNT, ranker.total_counts
        share_of_clicks = totals[column] / (totals[_CLICKS] + 1.0)
        for index, arm in enumerate(arms):
            counts = ranker.arm_counts[arm]
            lift = (counts[column] + 1.0) / (share_of_clicks * counts[_CLICKS] + 1.0)
            signals[index, _SIMILARITY_COUNT + 1] = session_weight * log_float32(lift)

    similarities = np.empty((_SIMILARITY_COUNT, len(own_arms)), np.float32)
    is_computed = False
    for index, arm in enumerate(arms):
        if not _count_matches(own_arms, arm):
            continue
        if not is_computed:
            _write_time_similarities(ranker, request, similarities)
            _write_order_similarities(ranker, request, own_arms, similarities)
            is_computed = True
        share = np.float32(_count_matches(own_arms, arm) / len(own_arms))
        for row in range(_SIMILARITY_COUNT):
            count, total = np.float32(0.0), np.float32(0.0)
            for i in range(len(own_arms)):
                count += similarities[row, i] * np.float32(own_arms[i] == np.int32(arm))
                total += similarities[row, i]
            ratio = (count + _PRIOR_COUNT) / (share * total + _PRIOR_COUNT)
            signals[index, row] = log_float32(ratio)
        if arm == own_arms[0]:
            signals[index, _SIMILARITY_COUNT] = session_weight


@inline_jit
def _write_time_similarities(ranker: SequenceKernel, request: Request, output: Floats) -> None:
    """Write the first two rows of `output`, which has one column per positive."""
    week_times, week_time = ranker.week_times[request.user], _get_week_time(ranker, request)
    for i in range(output.shape[1]):
        difference = abs(week_times[i] - week_time)
        is_same_type = (week_times[i] >= _SATURDAY) == (week_time >= _SATURDAY)
        weight = _ONE if is_same_type else _OTHER_DAY_TYPE_WEIGHT
        day_distance = (difference - np.rint(difference)) / _DAY_BANDWIDTH
        week_distance = min(difference, np.float32(7.0) - difference) / _WEEK_BANDWIDTH
        output[0, i] = weight / (_ONE + day_distance * day_distance)
        output[1, i] = _ONE / (_ONE + week_distance * week_distance)
    age = request.day - ranker.last_day[request.user]
    for i in range(output.shape[1]):
        if age >= _MIN_AGE:
            break
        output[0, i] = output[1, i] = 0.0
        age += ranker.intervals[request.user, i] - _MIN_INTERVAL


@inline_jit
def _write_order_similarities(
    ranker: SequenceKernel, request: Request, own_arms: Ints, output: Floats
) -> None:
    """Write the other rows of `output`. The positive before the one at `i` is at `i + 1`."""
    intervals, interval = ranker.intervals[request.user], _get_interval(ranker, request)
    for i in range(len(own_arms)):
        mean_interval = (intervals[i] + interval) / np.float32(2.0)
        agreement = intervals[i] * interval / (mean_interval * mean_interval)
        output[2, i] = agreement * agreement * agreement
        output[3, i] = output[4, i] = output[5, i] = output[6, i] = 0.0
    previous_arms, earlier_arms, preceding = own_arms[1:], own_arms[2:], output[6, 1:]
    for i in range(len(previous_arms)):
        weight = _get_session_weight(interval) * _get_session_weight(intervals[i])
        output[3, i] = output[2, i] * np.float32(previous_arms[i] == own_arms[0])
        output[4, i] = weight * np.float32(previous_arms[i] == own_arms[0])
        preceding[i] = weight * np.float32(own_arms[i] == own_arms[0])
    for i in range(len(earlier_arms)):
        weight = np.float32(0.5) + np.float32(previous_arms[i] == own_arms[0])
        output[5, i] = weight * np.float32(earlier_arms[i] == own_arms[1])


@inline_jit
def _get_session_weight(interval: np.float32) -> np.float32:
    """Return the degree to which two positives that are `interval` apart are in one session."""
    return _SESSION_BANDWIDTH / (_SESSION_BANDWIDTH + interval)

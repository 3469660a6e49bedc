"""trending: each item's popularity over several half-lives, its age, and its recent click rate."""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from localecb.core.jit import Floats, Ints, inline_jit, shared_jit
from localecb.core.numerics import (
    NEVER,
    compute_decay,
    compute_upper_bounds,
    gather_by_arm,
    log_float32,
)
from localecb.core.tables import ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.rankers.base import RankerSettings
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.scenario.section import Changeable

_HALF_LIFE_COUNT, _HALF_LIFE_RATIO = 6, 4
"""Each half-life is `_HALF_LIFE_RATIO` times the one before."""
_DAY, _VIEWS = _HALF_LIFE_COUNT, _HALF_LIFE_COUNT + 1
"""A counter has the clicks at each half-life, its day, and then the views at each half-life."""
_RECENT, _LONG = 1, 3
"""The indices of the two half-lives whose click rates are compared."""
_PRIOR_CLICKS = 0.3
_RATE_PRIOR_CLICKS = 3.0
_TRIED_CLICKS = 3.0
"""Optimism ends at this many expected clicks, so that it never reorders established items."""
_MARGIN = 1e-4


class TrendingSettings(RankerSettings):
    half_life_days: PositiveFloat = 0.25
    """The shortest of six half-lives of popularity. Each is four times the one before."""
    alpha: Annotated[float, Changeable] = Field(default=1.0, ge=0)
    """Standard deviations of optimism, when it ranks alone."""


class TrendingKernel(NamedTuple):
    """The `RankerKernel` of `Trending`."""

    arm_counts: Floats
    first_day: Floats
    retrieval_score: Floats
    """The log of a product of decayed clicks, as of day 0, so that its order never changes."""
    total_counts: Floats
    decay_rate: float
    alpha: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        """Write the recent click rate, whose prior is the rate over a longer half-life."""
        for index, arm in enumerate(arms):
            decays = _compute_decays(request.day - self.arm_counts[arm, _DAY], self.decay_rate)
            mean[index], _, count = _estimate_rates(self, self.arm_counts[arm], decays)
            std[index] = math.sqrt(mean[index] * (1.0 - mean[index]) / count)

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        compute_upper_bounds(mean, std, self.alpha, scores)

    @inline_jit
    def score_for_retrieval(self, request: Request, arms: Ints, scores: Floats) -> None:
        gather_by_arm(self.retrieval_score, arms, scores)

    @inline_jit
    def write_signals(
        self, request: Request, arms: Ints, predictions: Floats, signals: Floats, bonuses: Floats
    ) -> None:
        # Time without any outcome is no evidence that an item has faded.
        _write_trend_signals(self, min(request.day, self.total_counts[_DAY]), arms, signals)

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if ownership.model:
            _add_to_counter(self.total_counts, request.day, outcome, self.decay_rate)
        if not ownership.arm:
            return
        counts, arm = self.arm_counts[outcome.arm], outcome.arm
        _add_to_counter(counts, request.day, outcome, self.decay_rate)
        # A negative sample may be drawn before its item existed.
        if self.first_day[arm] == NEVER and (outcome.reward > 0 or not outcome.is_sampled):
            self.first_day[arm] = request.day
        if outcome.reward > 0:
            score = 0.0
            for i in (_RECENT + 1, _LONG):
                halvings = counts[_DAY] * self.decay_rate / _HALF_LIFE_RATIO**i
                score += math.log2(counts[i] + 1e-30) + halvings
            self.retrieval_score[arm] = score


class Trending(CompiledRanker):
    """Gives the ensemble each item's trend, and ranks alone by its recent click rate."""

    name = "trending"
    sort_order = 7
    Settings = TrendingSettings
    kernel_class = TrendingKernel
    is_signal_source = True
    retrieval_share = 3.0
    signal_priors = {
        "recent click rate": (0.2, 0.03),
        **{f"popularity {i + 1}": (0.0, 0.03) for i in range(_HALF_LIFE_COUNT)},
        "popularity 3, squared": (0.0, 0.01),
        "age": (0.0, 0.03),
        # Optimism about an untried item, which outcomes correct.
        "few impressions": (1.0, 0.03),
    }
    extended_tuning_space = {"half_life_days": {"log_uniform": [0.02, 1]}}
    settings: TrendingSettings

    def declare_state(self) -> Mapping[str, ArraySpec]:
        counter = np.zeros(2 * _HALF_LIFE_COUNT + 1)
        counter[_DAY] = NEVER
        return {
            "arm_counts": ArraySpec("arm", counter.shape, np.float64, counter),
            "first_day": ArraySpec("arm", (), initial=NEVER),
            "retrieval_score": ArraySpec("arm", (), initial=-np.finfo(np.float32).max),
            "total_counts": ArraySpec("model", counter.shape, np.float64, counter),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {"decay_rate": 1 / self.settings.half_life_days, "alpha": self.settings.alpha}

    def is_retrieval_source(self) -> bool:
        return self.name in self.scenario.ranker_names


@inline_jit
def _compute_decays(days: float, decay_rate: float) -> tuple[float, ...]:
    """Return the decay at each half-life. Each is the fourth power of the next."""
    sixth = compute_decay(days, decay_rate / 1024)
    fifth = _raise_to_fourth(sixth)
    fourth = _raise_to_fourth(fifth)
    third = _raise_to_fourth(fourth)
    second = _raise_to_fourth(third)
    return _raise_to_fourth(second), second, third, fourth, fifth, sixth


@inline_jit
def _raise_to_fourth(decay: float) -> float:
    # Flushing to 0 avoids subnormal numbers, which are slow.
    return decay * decay * decay * decay if decay > 1e-4 else 0.0


@shared_jit
def _add_to_counter(counts: Floats, day: float, outcome: Outcome, decay_rate: float) -> None:
    decays = _compute_decays(day - counts[_DAY], decay_rate)
    late_decays = _compute_decays(counts[_DAY] - day, decay_rate)
    for i in range(_HALF_LIFE_COUNT):
        weight = outcome.weight * late_decays[i]
        counts[i] = decays[i] * counts[i] + weight * outcome.reward
        counts[_VIEWS + i] = decays[i] * counts[_VIEWS + i] + weight
    counts[_DAY] = max(counts[_DAY], day)


@inline_jit
def _get_mean_rate(ranker: TrendingKernel) -> float:
    totals = ranker.total_counts
    return min((totals[_LONG] + 1.0) / (totals[_VIEWS + _LONG] + 10.0), 1.0 - _MARGIN)


@inline_jit
def _estimate_rates(
    ranker: TrendingKernel, counts: Floats, decays: tuple[float, ...]
) -> tuple[float, float, float]:
    """Return an arm's recent and long click rates, and the impressions behind the recent one."""
    rate = _get_mean_rate(ranker)
    strength, prior_rate, count = _RATE_PRIOR_CLICKS / min(rate, 0.5), rate, 0.0
    for i in (_LONG, _RECENT):
        prior_rate, count = rate, decays[i] * counts[_VIEWS + i] + strength
        rate = min((decays[i] * counts[i] + strength * prior_rate) / count, 1.0 - _MARGIN)
    return rate, prior_rate, count


@shared_jit
def _write_trend_signals(ranker: TrendingKernel, day: float, arms: Ints, signals: Floats) -> None:
    totals, offsets = ranker.total_counts, np.empty(_HALF_LIFE_COUNT)
    total_decays = _compute_decays(day - totals[_DAY], ranker.decay_rate)
    for i in range(_HALF_LIFE_COUNT):
        # A share of all clicks does not drift as traffic grows. It is 0 at a share of e⁻⁵.
        offsets[i] = 5.0 - log_float32(total_decays[i] * totals[i] + 50.0)
    mean_rate = _get_mean_rate(ranker)
    for index, arm in enumerate(arms):
        counts = ranker.arm_counts[arm]
        decays = _compute_decays(day - counts[_DAY], ranker.decay_rate)
        recent_rate, long_rate, _ = _estimate_rates(ranker, counts, decays)
        signals[index, 0] = log_float32((recent_rate + _MARGIN) / (long_rate + _MARGIN))
        for i in range(_HALF_LIFE_COUNT):
            log_clicks = log_float32(decays[i] * counts[i] + _PRIOR_CLICKS)
            signals[index, 1 + i] = (log_clicks + offsets[i]) / 2
        signals[index, _HALF_LIFE_COUNT + 1] = signals[index, 3] * signals[index, 3] / 2
        age = day - ranker.first_day[arm] if ranker.first_day[arm] != NEVER else 0.0
        signals[index, _HALF_LIFE_COUNT + 2] = log_float32(1.0 + max(age, 0.0)) / 2
        # Its own clicks also show that an item has been tried, and are not sampled like its views.
        clicks = decays[-1] * max(mean_rate * counts[-1], counts[_HALF_LIFE_COUNT - 1])
        signals[index, _HALF_LIFE_COUNT + 3] = max(1.0 - clicks / _TRIED_CLICKS, 0.0)

"""semi-ts: Thompson sampling per segment and arm (LocalECB, sections 4.2.1 and 5)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from localecb.core.component import get_decay_rate
from localecb.core.jit import Floats, Ints, inline_jit
from localecb.core.numerics import NEVER, compute_decay, compute_shrinkage
from localecb.core.tables import DEFAULT_ROW, Arrays, ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.rankers.base import RankerSettings
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.scenario.section import FieldName

_PRIOR_RATE = 0.1
"""A segment's click rate before its first impression."""


class SemiTsSettings(RankerSettings):
    segment_by: list[FieldName] | None = None
    """Fields that make a segment. Unset: `time`, `familiar` and every categorical context field."""
    smoothing: PositiveFloat = 3.0
    """Strength of the prior, in clicks at the segment's average rate."""
    window_days: PositiveFloat | None = None
    """Forget outcomes older than this. Null: no sliding window."""
    window_buckets: int = Field(default=4, ge=2, le=32)
    """Steps in which the window slides."""
    cells: int = Field(default=4096, ge=2)
    """Maximum arms with separate counts in a segment. Past it, the most clicked ones keep them."""


class SemiTsKernel(NamedTuple):
    """The `RankerKernel` of `SemiTs`.

    A counter holds the day of its last update, and then clicks and impressions for each bucket of
    the window, newest first.
    """

    segment_counts: Floats
    arm_counts: Floats
    cell_counts: Floats
    cell_arm: Ints
    """The arm that each cell counts. In a wide catalogue, several arms collide on one cell."""
    smoothing: float
    decay_rate: float
    buckets_per_day: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        """Write each cell's Beta posterior. Its prior is the arm's rate, and that the segment's."""
        timing = request.day, self.decay_rate, self.buckets_per_day
        segment_rate, strength = _compute_segment_prior(self, request)
        cells, cell_arms = self.cell_counts[request.segment], self.cell_arm[request.segment]
        for index, arm in enumerate(arms):
            clicks, views = _read_counter(self.arm_counts[arm], *timing)
            arm_rate = _smooth_rate(clicks, views, segment_rate, strength)
            cell = _get_cell_index(arm, cell_arms)
            has_cell = cell_arms[cell] == arm
            clicks, views = _read_counter(cells[cell], *timing) if has_cell else (0.0, 0.0)
            rate = _smooth_rate(clicks, views, arm_rate, strength)
            mean[index] = rate
            std[index] = math.sqrt(rate * (1.0 - rate) / (views + strength + 1.0))

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        for i in range(len(mean)):
            rate = np.float64(mean[i])
            concentration = rate * (1.0 - rate) / std[i] ** 2 - 1.0
            scores[i] = rng.beta(rate * concentration, (1.0 - rate) * concentration)

    @inline_jit
    def score_for_retrieval(self, request: Request, arms: Ints, scores: Floats) -> None:
        """Write the posterior means, without decaying each counter since its last update."""
        segment_rate, strength = _compute_segment_prior(self, request)
        cells, cell_arms = self.cell_counts[request.segment], self.cell_arm[request.segment]
        arm_counts, has_collisions = self.arm_counts, len(self.arm_counts) > len(cell_arms)
        for index in range(len(arms)):
            arm = np.uint32(arms[index])
            cell_index = _get_cell_index(arms[index], cell_arms) if has_collisions else arm
            counter, cell = arm_counts[arm], cells[cell_index]
            has_cell = cell_arms[cell_index] == arm if has_collisions else True
            arm_clicks, arm_views = strength * segment_rate + counter[1], strength + counter[2]
            clicks, views = cell[1], cell[2]
            for i in range(3, len(cell), 2):
                arm_clicks, arm_views = arm_clicks + counter[i], arm_views + counter[i + 1]
                clicks, views = clicks + cell[i], views + cell[i + 1]
            clicks, views = has_cell * clicks, has_cell * views + strength
            scores[index] = (clicks * arm_views + strength * arm_clicks) / (views * arm_views)

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        timing = request.day, self.decay_rate, self.buckets_per_day
        if ownership.arm:
            _add_to_counter(self.arm_counts[outcome.arm], outcome, *timing)
        if ownership.segment:
            _add_to_counter(self.segment_counts[request.segment], outcome, *timing)
            cells, cell_arms = self.cell_counts[request.segment], self.cell_arm[request.segment]
            cell = _get_cell_index(outcome.arm, cell_arms)
            is_available = cell_arms[cell] == DEFAULT_ROW or cell_arms[cell] == outcome.arm
            if is_available or _subtract_collision(cells[cell], outcome, *timing):
                cell_arms[cell] = outcome.arm
                _add_to_counter(cells[cell], outcome, *timing)


class SemiTs(CompiledRanker):
    """Counts clicks and impressions per segment and arm, and samples from their posterior."""

    name = "semi-ts"
    sort_order = 1
    Settings = SemiTsSettings
    kernel_class = SemiTsKernel
    copies_similar_arms = True
    extended_tuning_space = {"smoothing": {"log_uniform": [0.5, 20]}}
    settings: SemiTsSettings

    @property
    def _bucket_count(self) -> int:
        return self.settings.window_buckets if self.settings.window_days else 1

    def declare_state(self) -> Mapping[str, ArraySpec]:
        counter, max_arms = np.r_[NEVER, np.zeros(2 * self._bucket_count)], self.settings.cells
        return {
            "segment_counts": ArraySpec("segment", counter.shape, np.float64, counter),
            "arm_counts": ArraySpec("arm", counter.shape, np.float64, counter),
            "cell_counts": ArraySpec("cell", counter.shape, np.float64, counter, max_arms=max_arms),
            "cell_arm": ArraySpec("cell", (), np.int32, max_arms=max_arms),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {
            "smoothing": self.settings.smoothing,
            "decay_rate": get_decay_rate(self.scenario),
            "buckets_per_day": self._bucket_count / (self.settings.window_days or math.inf),
        }

    def is_retrieval_source(self) -> bool:
        # Even with a weight of 0: its equal scores then fill the shortlist from a random start.
        return True

    def cap_observation_count(self, state: Arrays, max_count: float) -> None:
        for counts in (state["segment_counts"], state["arm_counts"], state["cell_counts"]):
            view_counts = counts[..., 2::2].sum(-1, keepdims=True)
            counts[..., 1:] *= compute_shrinkage(view_counts, max_count)


@inline_jit
def _get_cell_index(arm: int, cell_arms: Ints) -> np.uint32:
    # An unsigned index needs no check for negative wraparound.
    index, cell_count = np.uint32(arm), np.uint32(len(cell_arms))
    return index if index < cell_count else np.uint32(index % cell_count)


@inline_jit
def _subtract_collision(
    counter: Floats, outcome: Outcome, day: float, decay_rate: float, buckets_per_day: float
) -> bool:
    """Cancel a click in `counter` for a colliding arm's click, as in the majority vote algorithm.

    Returns whether the counter is now empty, so that the colliding arm can take the cell.
    """
    click = outcome.weight * outcome.reward
    if click <= 0:
        return False
    factor = 1.0 - click / max(_read_counter(counter, day, decay_rate, buckets_per_day)[0], click)
    for i in range(1, len(counter)):
        counter[i] *= factor
    return factor < 1e-9


@inline_jit
def _compute_segment_prior(ranker: SemiTsKernel, request: Request) -> tuple[float, float]:
    """Return the segment's average rate, and its strength as a prior, in impressions."""
    counter = ranker.segment_counts[request.segment]
    clicks, views = _read_counter(counter, request.day, ranker.decay_rate, ranker.buckets_per_day)
    rate = _smooth_rate(clicks, views, _PRIOR_RATE, ranker.smoothing / _PRIOR_RATE)
    return rate, ranker.smoothing / min(rate, 0.5)


@inline_jit
def _smooth_rate(clicks: float, views: float, prior_rate: float, strength: float) -> float:
    return min(max((clicks + strength * prior_rate) / (views + strength), 1e-6), 1.0 - 1e-6)


@inline_jit
def _read_counter(
    counter: Floats, day: float, decay_rate: float, buckets_per_day: float
) -> tuple[float, float]:
    """Return the clicks and impressions inside the window, decayed to `day`."""
    if counter[0] == NEVER:
        return 0.0, 0.0
    clicks, views = 0.0, 0.0
    expired_count = max(_count_buckets_between(counter[0], day, buckets_per_day), 0)
    for bucket in range(len(counter) // 2 - expired_count):
        clicks += counter[1 + 2 * bucket]
        views += counter[2 + 2 * bucket]
    decay = compute_decay(day - counter[0], decay_rate)
    return decay * clicks, decay * views


@inline_jit
def _add_to_counter(
    counter: Floats, outcome: Outcome, day: float, decay_rate: float, buckets_per_day: float
) -> None:
    if day > counter[0]:
        decay = compute_decay(day - counter[0], decay_rate)
        shift = 2 * _count_buckets_between(counter[0], day, buckets_per_day)
        for i in range(len(counter) - 1, 0, -1):
            counter[i] = decay * counter[i - shift] if i > shift else 0.0
        counter[0] = day
    bucket = _count_buckets_between(day, counter[0], buckets_per_day)
    if bucket < len(counter) // 2:
        weight = outcome.weight * compute_decay(counter[0] - day, decay_rate)
        counter[1 + 2 * bucket] += weight * outcome.reward
        counter[2 + 2 * bucket] += weight


@inline_jit
def _count_buckets_between(first_day: float, last_day: float, buckets_per_day: float) -> int:
    return math.floor(last_day * buckets_per_day) - math.floor(first_day * buckets_per_day)

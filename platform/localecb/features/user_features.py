"""The state that all rankers share: user and item embeddings, areas, profiles and trials."""

import math
from typing import NamedTuple

import numpy as np

from localecb.core.component import ComponentSpec
from localecb.core.jit import Floats, Ints, copy_vector, inline_jit
from localecb.core.numerics import NEVER, compute_decay
from localecb.core.tables import ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.features.entries import STORED_WIDTH
from localecb.features.regional_intent import VISIT_STATISTIC_COUNT, record_visit_time
from localecb.features.scaler import SCALER_SPEC
from localecb.scenario import Scenario

MAX_AREAS = 4
"""The number of areas kept per user from the profile, and the number kept by visits."""
SHARED_FIELDS = ("user_embedding", "item_embedding", "item_entries", "item_scaler")
"""The arrays that every ranker may read."""


class SharedFeatures(NamedTuple):
    """A `Component` whose update input is the arm's embedding."""

    user_embedding: Floats
    """The mean embedding of a user's positives, weighted by recency, frequency and money."""
    embedding_weight: Floats
    """That mean's total weight, and its day. An infinite weight freezes a supplied embedding."""
    visited_areas: Ints
    area_visits: Floats
    visit_times: Floats
    """The statistics from which the regional intent of each of `visited_areas` is classified."""
    item_embedding: Floats
    trial_impressions: Floats
    """The impressions that remain of a new arm's trial."""
    impression_count: Floats
    decay_rate: float

    @staticmethod
    def declare_spec(scenario: Scenario) -> ComponentSpec:
        """Return the arrays and constants for `scenario`."""
        size = scenario.embeddings.dimensions
        neutral_embedding = np.eye(size)[0] / 2
        trial_impressions = scenario.exploration.trial_impressions
        return ComponentSpec(
            arrays={
                "user_embedding": ArraySpec("user", (size,), initial=neutral_embedding),
                "embedding_weight": ArraySpec("user", (2,), initial=[1.0, NEVER]),
                "visited_areas": ArraySpec("user", (MAX_AREAS,), np.int64),
                "area_visits": ArraySpec("user", (MAX_AREAS,)),
                "visit_times": ArraySpec("user", (MAX_AREAS, VISIT_STATISTIC_COUNT)),
                "profile_entries": ArraySpec("user", (STORED_WIDTH,)),
                "profile_areas": ArraySpec("user", (MAX_AREAS,), np.int64),
                "profile_key": ArraySpec("user", (), np.int64),
                "profile_vector": ArraySpec("user", (scenario.features.context_dimensions,)),
                "item_embedding": ArraySpec("arm", (size,), initial=neutral_embedding),
                "item_entries": ArraySpec("arm", (STORED_WIDTH,)),
                "item_scaler": SCALER_SPEC,
                "request_scaler": SCALER_SPEC,
                "impression_count": ArraySpec("arm", (), np.float64),
                "trial_impressions": ArraySpec("arm", (), initial=trial_impressions),
            },
            constants={"decay_rate": 1 / scenario.features.taste_half_life_days},
            update_input_count=size,
        )

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        copy_vector(self.item_embedding[arm], update_inputs)

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if ownership.arm:
            self.impression_count[outcome.arm] += 1
            remaining = self.trial_impressions[outcome.arm]
            self.trial_impressions[outcome.arm] = max(remaining - 1.0, 0.0)
        if not ownership.user or outcome.reward <= 0:
            return
        user = request.user
        embedding, total = self.user_embedding[user], self.embedding_weight[user]
        weight = outcome.weight * outcome.reward * (1.0 + math.log1p(outcome.amount))
        # The first unit of weight is the average user's embedding, which does not decay.
        decay = compute_decay(request.day - total[1], self.decay_rate)
        total[0] = 1.0 + (total[0] - 1.0) * decay + weight
        total[1] = max(total[1], request.day)
        for i in range(len(embedding)):
            embedding[i] += weight / total[0] * (update_inputs[i] - embedding[i])
        if request.area:
            _record_visit(self, request)


@inline_jit
def _record_visit(features: SharedFeatures, request: Request) -> None:
    areas, visit_counts = features.visited_areas[request.user], features.area_visits[request.user]
    slot, is_replaced = count_visit(areas, visit_counts, request.area)
    if slot >= 0:
        statistics = features.visit_times[request.user, slot]
        for i in range(len(statistics) if is_replaced else 0):
            statistics[i] = 0.0
        record_visit_time(statistics, request.time_angle, request.is_weekend)


@inline_jit
def count_visit(areas: Ints, visit_counts: Floats, area: int) -> tuple[int, bool]:
    """Count a visit to `area`. A new area decrements the lowest count, and replaces it at 1.

    Return the slot of `area`, or -1 if it got none, and whether that slot's area was replaced.
    """
    min_slot = 0
    for slot in range(len(areas)):
        if areas[slot] == area:
            visit_counts[slot] += 1
            return slot, False
        if visit_counts[slot] < visit_counts[min_slot]:
            min_slot = slot
    if visit_counts[min_slot] > 1:
        visit_counts[min_slot] -= 1
        return -1, False
    areas[min_slot], visit_counts[min_slot] = area, 1
    return min_slot, True

"""The random baseline, and those that count positives (LocalECB, section 6.2)."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints, inline_jit
from localecb.core.types import Outcome, Request
from localecb.evaluation.baselines.base import ScorerSizes
from localecb.features.user_features import SharedFeatures

_AREA_HASH_SIZE = 4096
"""The number of rows into which areas are hashed."""


class Random(NamedTuple):
    """Chooses a candidate uniformly at random."""

    unused: int = 0

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> Random:
        """Return the scorer, which has no state."""
        return Random()

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write a uniform random score for each arm."""
        for index in range(len(arms)):
            scores[index] = rng.random()

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Do nothing."""


class Popular(NamedTuple):
    """Ranks items by their number of positives over all users."""

    positive_counts: Floats

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> Popular:
        """Return a scorer whose counts are all 0."""
        return Popular(np.zeros(sizes.arm_count))

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write each arm's count of positives."""
        for index, arm in enumerate(arms):
            scores[index] = self.positive_counts[arm]

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Add the weighted reward to the arm's count."""
        self.positive_counts[outcome.arm] += outcome.weight * outcome.reward


class Favourites(NamedTuple):
    """Ranks items by the user's positives, and ties by popularity: the paper's base_utm."""

    user_counts: Floats
    """Positives, with shape (user_count, arm_count)."""
    overall_counts: Floats

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> Favourites:
        """Return a scorer whose counts are all 0."""
        return Favourites(
            np.zeros((sizes.user_count, sizes.arm_count), np.float32), np.zeros(sizes.arm_count)
        )

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write each arm's count for the request's user, plus a tie-breaker."""
        _score_by_count(self.user_counts[request.user], self.overall_counts, arms, scores)

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Add the weighted reward to the user's count and to the overall count."""
        _increment_counts(self.user_counts[request.user], self.overall_counts, outcome)


class Specials(NamedTuple):
    """Ranks items by the area's positives, and ties by popularity: the paper's base_rsm."""

    area_counts: Floats
    """Positives, with shape (_AREA_HASH_SIZE, arm_count)."""
    overall_counts: Floats

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> Specials:
        """Return a scorer whose counts are all 0."""
        return Specials(
            np.zeros((_AREA_HASH_SIZE, sizes.arm_count), np.float32), np.zeros(sizes.arm_count)
        )

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write each arm's count for the request's area, plus a tie-breaker."""
        _score_by_count(
            self.area_counts[request.area % _AREA_HASH_SIZE], self.overall_counts, arms, scores
        )

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Add the weighted reward to the area's count and to the overall count."""
        _increment_counts(
            self.area_counts[request.area % _AREA_HASH_SIZE], self.overall_counts, outcome
        )


@inline_jit
def _score_by_count(counts: Floats, overall_counts: Floats, arms: Ints, scores: Floats) -> None:
    """Write each arm's entry of `counts`, plus a term below 0.5 that rises with its popularity."""
    for index, arm in enumerate(arms):
        scores[index] = counts[arm] + overall_counts[arm] / (overall_counts[arm] + 1.0) / 2


@inline_jit
def _increment_counts(counts: Floats, overall_counts: Floats, outcome: Outcome) -> None:
    counts[outcome.arm] += outcome.weight * outcome.reward
    overall_counts[outcome.arm] += outcome.weight * outcome.reward

"""LinUCB with one model per user over item embeddings (Li et al., 2010), and RestartUCB."""

import math
from typing import NamedTuple

from numpy.random import Generator

from localecb.core.jit import Floats, Ints, inline_jit
from localecb.core.types import Outcome, Request
from localecb.evaluation.baselines.base import (
    ALPHA,
    ScorerSizes,
    create_ridge_models,
    predict_reward,
    reset_regression,
)
from localecb.features.user_features import SharedFeatures
from localecb.rankers.ridge import Ridge, add_observation

_RESTART_INTERVAL = 100.0


class LinUcb(NamedTuple):
    """One ridge regression per user, from the item embedding to the reward."""

    user_models: Ridge
    restart_interval: float
    """A user's regression is reset when its outcomes have this total weight."""

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> LinUcb:
        """Return an untrained scorer that never restarts."""
        return LinUcb(create_ridge_models(sizes.user_count, sizes.dimensions), math.inf)

    @staticmethod
    def with_restarts(sizes: ScorerSizes) -> LinUcb:
        """Return an untrained RestartUCB scorer (Zhao et al., 2020)."""
        return LinUcb.from_sizes(sizes)._replace(restart_interval=_RESTART_INTERVAL)

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write each arm's upper confidence bound under the user's regression."""
        write_upper_bounds(self.user_models, request.user, features, arms, scores)

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Add `outcome` to the user's regression, after resetting it if a restart is due."""
        if self.user_models.counters[request.user, 0] >= self.restart_interval:
            reset_regression(self.user_models, request.user)
        add_outcome(self.user_models, request.user, features, outcome)


@inline_jit
def write_upper_bounds(
    models: Ridge, row: int, features: SharedFeatures, arms: Ints, scores: Floats
) -> None:
    """Write mean + `ALPHA` × std of regression `row` into `scores`, for each of `arms`."""
    for index, arm in enumerate(arms):
        mean, std = predict_reward(models, row, features.item_embedding[arm])
        scores[index] = mean + ALPHA * std


@inline_jit
def add_outcome(models: Ridge, row: int, features: SharedFeatures, outcome: Outcome) -> None:
    """Add `outcome` to regression `row`, with the arm's embedding as the feature vector."""
    add_observation(
        models, row, features.item_embedding[outcome.arm], outcome.reward, outcome.weight, 1.0, True
    )

"""The `Scorer` protocol of the baselines, its adapter to `OnlinePolicy`, and ridge helpers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints, compiled_method, inline_jit
from localecb.core.types import Outcome, Ownership, Request
from localecb.features.user_features import SharedFeatures
from localecb.model.model import Model
from localecb.rankers.ridge import Ridge, declare_ridge_arrays

ALPHA = PENALTY = 0.1
"""The exploration weight α and the regularisation λ that HyperBandit+ uses for every baseline."""


class ScorerSizes(NamedTuple):
    """The sizes of a scorer's arrays. Both counts include the default row."""

    user_count: int
    arm_count: int
    dimensions: int
    """The length of the user and item embeddings."""


class Scorer(Protocol):
    """A baseline's state, as a NamedTuple of arrays, with methods that kernels can call.

    `features` holds the same user and item embeddings that the project's rankers use.
    """

    @compiled_method
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write the score of each of `arms` into `scores`, which has the same length."""

    @compiled_method
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Update the scorer's arrays in place with one `outcome` of `request`."""


class Baseline(NamedTuple):
    """The `OnlinePolicy` that always chooses the arm to which `scorer` gives the highest score."""

    scorer: Scorer
    features: SharedFeatures

    @inline_jit
    def choose_arm(self, request: Request, arms: Ints, rng: Generator) -> int:
        """Return the index in `arms` of the first arm with the highest score."""
        scores = np.zeros(len(arms))
        self.scorer.score_arms(self.features, request, arms, rng, scores)
        return int(scores.argmax())

    @inline_jit
    def sample_negatives(
        self, request: Request, positive: Outcome, catalogue: Ints, rng: Generator
    ) -> list[Outcome]:
        """Return the outcomes for a history row: one uniform negative sample, then `positive`.

        The negative sample is omitted if it is the arm of `positive`.
        """
        arm = catalogue[int(rng.random() * len(catalogue))]
        return (
            [positive]
            if arm == positive.arm
            else [Outcome(arm, 0.0, 1.0, 0.0, True, 1.0), positive]
        )

    @inline_jit
    def learn_outcomes(self, request: Request, outcomes: list[Outcome]) -> None:
        """Update the scorer, and the user's features unless anonymous, with each of `outcomes`."""
        ownership = Ownership(request.user != 0, False, False, False, True)
        for outcome in outcomes:
            self.scorer.update_state(self.features, request, outcome)
            self.features.update(
                request, outcome, self.features.item_embedding[outcome.arm], ownership
            )


def build_baseline(
    create_scorer: Callable[[ScorerSizes], Scorer], model: Model, user_ids: list[str]
) -> Baseline:
    """Return an untrained baseline for `user_ids`, on the catalogue and features of `model`."""
    state = model.state
    # All users get their rows now, so that no row index changes during the replay.
    last_row = int(state.open_users(user_ids).max())
    sizes = ScorerSizes(last_row + 1, len(model.catalogue), model.scenario.embeddings.dimensions)
    return Baseline(
        create_scorer(sizes), state.layout.build_component("features", state.get_arrays())
    )


def create_ridge_models(model_count: int, dimensions: int) -> Ridge:
    """Return `model_count` ridge regressions at their prior, one per row, with λ = `PENALTY`."""
    arrays = {
        name: np.full((model_count, *spec.shape), spec.initial, spec.dtype)
        for name, spec in declare_ridge_arrays(dimensions, PENALTY).items()
    }
    return Ridge(**arrays, penalty=PENALTY, needs_std=1.0)


@inline_jit
def predict_reward(ridge: Ridge, row: int, x: Floats) -> tuple[float, float]:
    """Return the mean and the standard deviation of regression `row` at the feature vector `x`."""
    mean, variance = 0.0, 0.0
    for i in range(len(x)):
        mean += ridge.coefficients[row, i] * x[i]
        for j in range(len(x)):
            variance += x[i] * ridge.inverse[row, i, j] * x[j]
    return mean, max(variance, 0.0) ** 0.5


@inline_jit
def reset_regression(ridge: Ridge, row: int) -> None:
    """Reset regression `row` to its prior."""
    for i in range(ridge.moment.shape[1]):
        ridge.moment[row, i] = ridge.coefficients[row, i] = 0.0
        for j in range(ridge.moment.shape[1]):
            ridge.gram[row, i, j], ridge.inverse[row, i, j] = 0.0, (i == j) / ridge.penalty
    ridge.counters[row, 0] = 0.0

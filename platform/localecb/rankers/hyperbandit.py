"""hyperbandit: the bandit policy of HyperBandit+ (Algorithm 1, lines 11 to 26)."""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat, PositiveInt

from localecb.core.jit import Floats, Ints, copy_vector, dot, inline_jit
from localecb.core.numerics import compute_upper_bounds
from localecb.core.tables import Arrays, ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.rankers import ridge
from localecb.rankers.base import RankerSettings, Trainer
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.scenario import Scenario
from localecb.scenario.section import Changeable

_SKIP_FORGETTING_EXPONENT = 0.02
"""Sums decay mainly per click, so that a low click rate does not reduce them to noise."""


class HyperBanditSettings(RankerSettings):
    latent: int = Field(default=10, ge=0, le=64)
    """Item features learned by ridge regression. 0 switches that off."""
    observed: int = Field(default=15, ge=1, le=256)
    """Leading dimensions of the item embedding used as observed features."""
    rank: PositiveInt | None = None
    """Rank τ of the preference matrix. Null: full rank."""
    hidden: list[PositiveInt] = [64, 64]
    """Widths of the hypernetwork's hidden layers."""
    time_embedding: Literal["euler", "one-hot"] = "euler"
    """How a period enters the hypernetwork."""
    train_every: int | None = Field(default=2000, ge=10)
    """Events between trainings of the hypernetwork, T_n. Null: never train it."""
    balance_labels: bool = True
    """Scale down the label −1 of a skip when skips outnumber clicks. False follows the paper."""
    learning_rate: PositiveFloat = 0.003
    """Adam's step size."""
    max_epochs: PositiveInt = 12
    """Maximum passes over the buffer per training."""
    patience: PositiveInt = 2
    """Passes without a better validation loss before stopping early."""
    alpha: Annotated[float, Changeable] = Field(default=0.1, ge=0)
    """Width of the confidence bonus."""
    ridge: float = Field(default=0.1, ge=0.001)
    """Regularisation λ."""
    forgetting: float = Field(default=0.99, gt=0, le=1)
    """Factor on an arm's sums per click, since the hypernetwork moves their features."""


class HyperBanditKernel(NamedTuple):
    """The `RankerKernel` of `HyperBandit`. Its update inputs are P and then the observed score."""

    preference: Floats
    """Θ for each period, as last published: the rows of observed features, then of latent ones."""
    regression: ridge.Ridge
    """Its coefficients are the arms' latent features."""
    item_embedding: Floats
    user_embedding: Floats
    alpha: float
    forgetting: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        observed, latent = _compute_preferences(self, request)
        ridge.predict(self.regression, latent, arms, mean, std)
        for index, arm in enumerate(arms):
            mean[index] += dot(observed, self.item_embedding[arm])

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        compute_upper_bounds(mean, std, self.alpha, scores)

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        observed, latent = _compute_preferences(self, request)
        copy_vector(latent, update_inputs)
        update_inputs[-1] = dot(observed, self.item_embedding[arm])

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if ownership.arm:
            arm, reward, weight = outcome.arm, outcome.reward, outcome.weight
            latent, residual = update_inputs[:-1], reward - update_inputs[-1]
            decay = self.forgetting ** (weight * (reward + _SKIP_FORGETTING_EXPONENT))
            ridge.add_observation(
                self.regression, arm, latent, residual, weight, decay, ownership.is_last_for_arm
            )


class HyperBandit(CompiledRanker):
    """Scores with a preference matrix for each period of the week, from a hypernetwork."""

    name = "hyperbandit"
    sort_order = 4
    Settings = HyperBanditSettings
    kernel_class = HyperBanditKernel
    copies_similar_arms = True
    tuning_space = {
        "rank": {"choice": [1, 3, 5, 10, None]},
        "train_every": {"choice": [1000, 2000, 5000]},
    }
    extended_tuning_space = {
        "learning_rate": {"log_uniform": [0.0003, 0.01]},
        "ridge": {"log_uniform": [0.03, 3]},
    }
    settings: HyperBanditSettings

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.update_input_count = self.settings.latent + 1

    def declare_state(self) -> Mapping[str, ArraySpec]:
        settings, dimensions = self.settings, self.scenario.embeddings.dimensions
        period_count = 7 * len(self.scenario.features.day_parts)
        item_feature_count = min(settings.observed, dimensions) + settings.latent
        return {
            "preference": ArraySpec("published", (period_count, item_feature_count, dimensions)),
            **ridge.declare_ridge_arrays(settings.latent, settings.ridge),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {
            "penalty": self.settings.ridge,
            "alpha": self.settings.alpha,
            "forgetting": self.settings.forgetting,
        }

    def cap_observation_count(self, state: Arrays, max_count: float) -> None:
        ridge.cap_observation_count(self.build_kernel(state).regression, max_count)

    def create_trainer(self) -> Trainer:
        # Imported here, because only learning needs PyTorch, and importing it takes seconds.
        from localecb.rankers.hypernetwork import Hypernetwork

        return Hypernetwork(self)


@inline_jit
def _compute_preferences(ranker: HyperBanditKernel, request: Request) -> tuple[Floats, Floats]:
    """Return Θ c_u, split into the paper's Q (for observed features) and P (for latent ones)."""
    matrix, user_embedding = ranker.preference[request.period], ranker.user_embedding[request.user]
    preference = np.empty(len(matrix), np.float32)
    for i in range(len(matrix)):
        preference[i] = dot(matrix[i], user_embedding)
    observed_count = len(matrix) - ranker.regression.coefficients.shape[1]
    return preference[:observed_count], preference[observed_count:]

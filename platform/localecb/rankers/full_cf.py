"""full-cf: online logistic matrix factorisation (LocalECB, section 4.2.2).

The log-odds of a click are uᵀv + b. Each user's u, and each arm's v and b, have a Gaussian
posterior with diagonal precision. Every outcome updates each side with the other side fixed.
"""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from localecb.core.component import get_decay_rate
from localecb.core.jit import Floats, Ints, copy_vector, dot, inline_jit
from localecb.core.numerics import (
    NEVER,
    compute_decay,
    compute_shrinkage,
    compute_upper_bounds,
    gather_by_arm,
    logit,
    sigmoid,
    solve_logistic_step,
)
from localecb.core.tables import Arrays, ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.features.embeddings import fit_item_factors, make_default_factors
from localecb.rankers.base import RankerSettings
from localecb.rankers.batches import LogSummary
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.scenario import Scenario
from localecb.scenario.section import Changeable

_BIAS_VARIANCE = 1.0
_INITIAL_BIAS = -3.0


class FullCfSettings(RankerSettings):
    factors: int = Field(default=16, ge=1, le=256)
    """Length of the user and arm vectors."""
    alpha: Annotated[float, Changeable] = Field(default=0.5, ge=0)
    """Standard deviations of optimism."""
    user_variance: PositiveFloat = 0.7
    """Prior variance of each user factor."""
    arm_variance: PositiveFloat = 0.1
    """Prior variance of each arm factor."""
    forgetting: float = Field(default=0.99, gt=0, le=1)
    """Factor on a user's and an arm's gained precision per click, since the other side moves."""


class FullCfKernel(NamedTuple):
    """The `RankerKernel` of `FullCf`. Its update inputs are the user's and the arm's vectors.

    An arm's vector ends with its bias. A row of precision holds what was gained over the prior
    for each element of the vector, and then the day of its last update.
    """

    user_vector: Floats
    user_precision: Floats
    arm_vector: Floats
    arm_precision: Floats
    alpha: float
    user_variance: float
    arm_variance: float
    forgetting: float
    decay_rate: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        user_vector, precision = self.user_vector[request.user], self.user_precision[request.user]
        size = len(user_vector)
        decay = compute_decay(request.day - precision[size], self.decay_rate)
        variances = np.empty(size, np.float32)
        for i in range(size):
            variances[i] = 1.0 / (1.0 / self.user_variance + decay * precision[i])
        for index, arm in enumerate(arms):
            arm_vector = self.arm_vector[arm]
            variance = np.float32(1.0 / (1.0 / _BIAS_VARIANCE + self.arm_precision[arm, size]))
            for i in range(size):
                variance += variances[i] * arm_vector[i] * arm_vector[i]
            rate = sigmoid(dot(user_vector, arm_vector) + arm_vector[size])
            mean[index] = rate
            std[index] = rate * (1.0 - rate) * math.sqrt(variance)

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        compute_upper_bounds(mean, std, self.alpha, scores)

    @inline_jit
    def score_for_retrieval(self, request: Request, arms: Ints, scores: Floats) -> None:
        """Write the log-odds, from one matrix product over all arms."""
        user_vector = np.ones(self.arm_vector.shape[1], np.float32)
        copy_vector(self.user_vector[request.user], user_vector)
        gather_by_arm(self.arm_vector @ user_vector, arms, scores)

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        size = self.user_vector.shape[1]
        copy_vector(self.user_vector[request.user], update_inputs)
        update_inputs[size] = 1.0
        copy_vector(self.arm_vector[arm], update_inputs[size + 1 :])

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if not (ownership.user or ownership.arm):
            return
        size = self.user_vector.shape[1]
        user_input, arm_input = update_inputs[: size + 1], update_inputs[size + 1 :]
        # Each side's precision was gained against earlier values of the other, so it must decay.
        forgetting = self.forgetting ** (outcome.weight * outcome.reward)
        if ownership.user:
            vector, precision = self.user_vector[request.user], self.user_precision[request.user]
            bias, variance = np.float32(arm_input[size]), self.user_variance
            _decay_precision(precision, request.day, self.decay_rate, forgetting)
            _apply_laplace_step(vector, precision, arm_input, bias, outcome, variance, size)
        if ownership.arm:
            vector, precision = self.arm_vector[outcome.arm], self.arm_precision[outcome.arm]
            bias, variance = np.float32(0.0), self.arm_variance
            _decay_precision(precision, request.day, self.decay_rate, forgetting)
            _apply_laplace_step(vector, precision, user_input, bias, outcome, variance, size)


class FullCf(CompiledRanker):
    """Collaborative filtering, with arm vectors that start from a factorisation of the log."""

    name = "full-cf"
    sort_order = 2
    Settings = FullCfSettings
    kernel_class = FullCfKernel
    copies_similar_arms = True
    extended_tuning_space = {
        "factors": {"integer": [8, 48]},
        "user_variance": {"log_uniform": [0.1, 3]},
        "arm_variance": {"log_uniform": [0.01, 0.5]},
    }
    settings: FullCfSettings

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.update_input_count = 2 * (self.settings.factors + 1)

    def declare_state(self) -> Mapping[str, ArraySpec]:
        size = self.settings.factors
        zeros = np.zeros(size)
        return {
            "user_vector": ArraySpec("user", (size,)),
            "user_precision": ArraySpec("user", (size + 1,), initial=np.r_[zeros, NEVER]),
            "arm_vector": ArraySpec("arm", (size + 1,), initial=np.r_[zeros, _INITIAL_BIAS]),
            "arm_precision": ArraySpec("arm", (size + 2,), initial=np.r_[zeros, 0, NEVER]),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {
            "alpha": self.settings.alpha,
            "user_variance": self.settings.user_variance,
            "arm_variance": self.settings.arm_variance,
            "forgetting": self.settings.forgetting,
            "decay_rate": get_decay_rate(self.scenario),
        }

    def is_retrieval_source(self) -> bool:
        return self.name in self.scenario.ranker_names

    def fit(self, state: Arrays, log: LogSummary) -> None:
        state["arm_vector"][log.arms, :-1] = fit_item_factors(
            log.positive_counts, log.item_ids, self.settings.factors, self.scenario.seed
        )
        if log.mean_reward is not None:
            state["arm_vector"][:, -1] = logit(log.mean_reward, 1e-3)

    def initialize_arms(self, rows: Arrays, item_ids: list[str]) -> None:
        rows["arm_vector"][:, :-1] = make_default_factors(item_ids, self.settings.factors)

    def cap_observation_count(self, state: Arrays, max_count: float) -> None:
        # An impression adds at most ¼ to the precision of a bias, and about 1/25 at usual rates.
        precision = state["arm_precision"][:, :-1]
        precision *= compute_shrinkage(precision[:, -1:], max_count / 25)
        precision = state["user_precision"][:, :-1]
        precision *= compute_shrinkage(precision.sum(1, keepdims=True), max_count / 25)


@inline_jit
def _decay_precision(precision: Floats, day: float, decay_rate: float, forgetting: float) -> None:
    decay = forgetting * compute_decay(day - precision[-1], decay_rate)
    for i in range(len(precision) - 1):
        precision[i] *= decay
    precision[-1] = max(precision[-1], day)


@inline_jit
def _apply_laplace_step(
    vector: Floats,
    precision: Floats,
    x: Floats,
    bias: np.float32,
    outcome: Outcome,
    prior_variance: float,
    factor_count: int,
) -> None:
    """Update `vector` and its `precision` for an outcome whose log-odds are xᵀvector + bias."""
    gain = np.empty(len(vector))
    for i in range(len(vector)):
        variance = prior_variance if i < factor_count else _BIAS_VARIANCE
        gain[i] = x[i] / (1.0 / variance + precision[i])
    log_odds = float(dot(vector, x) + bias)
    step, curvature = solve_logistic_step(log_odds, dot(gain, x), outcome.reward, outcome.weight)
    for i in range(len(vector)):
        vector[i] += step * gain[i]
        precision[i] += curvature * x[i] * x[i]

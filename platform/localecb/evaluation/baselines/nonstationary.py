"""Baselines that detect changes in a user's preferences: dLinUCB and adaptive Thompson sampling."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints, dot, inline_jit
from localecb.core.types import Outcome, Request
from localecb.evaluation.baselines.base import (
    ALPHA,
    ScorerSizes,
    create_ridge_models,
    predict_reward,
    reset_regression,
)
from localecb.evaluation.baselines.linucb import add_outcome, write_upper_bounds
from localecb.features.user_features import SharedFeatures
from localecb.rankers.ridge import Ridge

_BASE_MODELS_PER_USER = 3
_WINDOW_SIZE = 20
"""The number of outcomes in dLinUCB's sliding window, and in each interval of `Adts`."""
_NOISE_STD = 0.5
"""An upper bound on the standard deviation of a binary reward."""
_NOISE_BOUND = 1.645 * _NOISE_STD
"""A prediction error up to this size is attributed to noise."""
_TOLERATED_ERROR_RATE = 0.1
"""The rate at which a correct model's errors still exceed `_NOISE_BOUND`."""
_CHANGE_THRESHOLD = 2.0
"""The Mahalanobis distance between two intervals' models above which a change is detected."""


class DLinUcb(NamedTuple):
    """Several LinUCB base models per user, selected by their recent error rate (Wu et al., 2018).

    The paper calls that rate "badness".
    """

    base_models: Ridge
    """`_BASE_MODELS_PER_USER` consecutive rows for each user."""
    errors: Floats
    """For each base model, a ring buffer of `_WINDOW_SIZE` flags: 1 for a wrong prediction."""
    outcome_counts: Ints
    """The number of outcomes on which each base model was evaluated, or -1 if it is inactive."""

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> DLinUcb:
        """Return an untrained scorer, in which each user has one active base model."""
        model_count = sizes.user_count * _BASE_MODELS_PER_USER
        outcome_counts = np.where(np.arange(model_count) % _BASE_MODELS_PER_USER, -1, 0)
        return DLinUcb(
            create_ridge_models(model_count, sizes.dimensions),
            np.zeros((model_count, _WINDOW_SIZE)),
            outcome_counts,
        )

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Score with the user's active base model whose error rate has the lowest lower bound."""
        best_row, min_bound = request.user * _BASE_MODELS_PER_USER, math.inf
        for row in range(best_row, best_row + _BASE_MODELS_PER_USER):
            error_rate, width = _estimate_error_rate(self, row)
            if self.outcome_counts[row] >= 0 and error_rate - width < min_bound:
                best_row, min_bound = row, error_rate - width
        write_upper_bounds(self.base_models, best_row, features, arms, scores)

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Evaluate and update the user's active base models, and deactivate the inaccurate ones.

        If no base model is accurate and a row is free, a new one starts in that row.
        """
        free_row, has_accurate_model = -1, False
        for row in range(
            request.user * _BASE_MODELS_PER_USER, (request.user + 1) * _BASE_MODELS_PER_USER
        ):
            if self.outcome_counts[row] >= 0:
                mean, std = predict_reward(
                    self.base_models, row, features.item_embedding[outcome.arm]
                )
                is_wrong = abs(mean - outcome.reward) > ALPHA * std + _NOISE_BOUND
                if not is_wrong or self.outcome_counts[row] < _WINDOW_SIZE:
                    add_outcome(self.base_models, row, features, outcome)
                self.errors[row, self.outcome_counts[row] % _WINDOW_SIZE] = is_wrong
                self.outcome_counts[row] += 1
                error_rate, width = _estimate_error_rate(self, row)
                has_accurate_model |= error_rate < _TOLERATED_ERROR_RATE + width / 2
                if error_rate >= _TOLERATED_ERROR_RATE + width:
                    self.outcome_counts[row] = -1
            if self.outcome_counts[row] < 0:
                free_row = row
        if not has_accurate_model and free_row >= 0:
            reset_regression(self.base_models, free_row)
            self.outcome_counts[free_row] = 0


@inline_jit
def _estimate_error_rate(model: DLinUcb, row: int) -> tuple[float, float]:
    """Return the recent error rate of base model `row`, and the width of a 90% Hoeffding bound."""
    count = min(max(model.outcome_counts[row], 0), _WINDOW_SIZE)
    error_count = model.errors[row, :count].sum()
    return error_count / max(count, 1), math.sqrt(math.log(10.0) / (2 * max(count, 1)))


class Adts(NamedTuple):
    """Linear Thompson sampling that discards data from before a change (Hariri et al., 2015)."""

    models: Ridge
    """Three rows per user: the main model, fitted to all outcomes since the last change, and two
    that alternate as the models of the current and the previous interval."""
    outcome_counts: Ints
    """The number of outcomes of each user."""

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> Adts:
        """Return a scorer whose models are all at their prior."""
        return Adts(
            create_ridge_models(3 * sizes.user_count, sizes.dimensions),
            np.zeros(sizes.user_count, np.int64),
        )

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Score with one sample of coefficients from the posterior of the user's main model."""
        row = 3 * request.user
        cholesky = np.linalg.cholesky(self.models.inverse[row])
        noise, sample = np.empty(len(cholesky)), np.empty(len(cholesky))
        for i in range(len(cholesky)):
            noise[i] = rng.standard_normal()
            sample[i] = self.models.coefficients[row, i] + ALPHA * dot(noise[: i + 1], cholesky[i])
        for index, arm in enumerate(arms):
            scores[index] = dot(sample, features.item_embedding[arm])

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Add `outcome` to the main model and to the current interval's.

        At the end of an interval, its model replaces the main one if its distance from the
        previous interval's model exceeds `_CHANGE_THRESHOLD`.
        """
        models, main, count = self.models, 3 * request.user, self.outcome_counts[request.user]
        parity = count // _WINDOW_SIZE % 2
        current, previous = main + 1 + parity, main + 2 - parity
        add_outcome(models, main, features, outcome)
        add_outcome(models, current, features, outcome)
        self.outcome_counts[request.user] += 1
        if (count + 1) % _WINDOW_SIZE:
            return
        if (
            count >= _WINDOW_SIZE
            and _compute_distance(models, current, previous) > _CHANGE_THRESHOLD
        ):
            for i in range(models.moment.shape[1]):
                models.moment[main, i] = models.moment[current, i]
                models.coefficients[main, i] = models.coefficients[current, i]
                for j in range(models.moment.shape[1]):
                    models.gram[main, i, j] = models.gram[current, i, j]
                    models.inverse[main, i, j] = models.inverse[current, i, j]
        reset_regression(models, previous)


@inline_jit
def _compute_distance(models: Ridge, first_row: int, second_row: int) -> float:
    """Return the Mahalanobis distance between the coefficients of two regressions.

    Their covariances are treated as diagonal, and the rewards' variance as `_NOISE_STD`².
    """
    size, total = models.moment.shape[1], 0.0
    for i in range(size):
        difference = models.coefficients[first_row, i] - models.coefficients[second_row, i]
        variance = (models.inverse[first_row, i, i] + models.inverse[second_row, i, i]) / 2
        total += difference * difference / (_NOISE_STD**2 * variance)
    return math.sqrt(total)

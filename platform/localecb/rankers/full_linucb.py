"""full-linucb: LinUCB per arm on the user's features and context (LocalECB, section 4.2.3).

Every arm has a ridge regression on the user embedding and a short projection of the context. For
a request with context or profile fields, a `FeatureModel` on all of them refines its estimate.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field

from localecb.core.component import get_decay_rate
from localecb.core.jit import Floats, Ints, copy_vector, dot, inline_jit, shared_jit
from localecb.core.numerics import NEVER, compute_decay, compute_upper_bounds, logit, sigmoid
from localecb.core.tables import Arrays, ArraySpec
from localecb.core.types import Outcome, Ownership, Request, has_context_features
from localecb.features.scaler import MAX_COLUMNS, trim_categories
from localecb.rankers import feature_model, ridge
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.rankers.feature_model import (
    ARM_TERM,
    OWNER_TERM,
    SHARED_KEY,
    TERM_COUNT,
    VARIANCE,
    FeatureModel,
    FeatureModelSettings,
    FeatureVector,
)
from localecb.scenario import Scenario
from localecb.scenario.section import Changeable, FieldName

_DECAY_THRESHOLD = 0.98
"""Sums decay only once the pending factor is below this, since each decay costs an inversion."""
_MAX_LOG_ODDS = 12.0
"""Keeps a float32 rate precise enough to recover its log-odds."""
_RIDGE_MARGIN = 0.01
_SHARED_SHARE = 0.02
"""The share of the prior in weights common to all arms. They cannot change the arms' order, and a
larger share would attribute the first arm's outcomes to the untried ones."""
_STD_SCALE = 6.0
"""Converts a deviation of log-odds to the scale on which `alpha` acts."""


class FullLinUcbSettings(FeatureModelSettings):
    context: list[FieldName] | None = None
    """Context and profile fields in the feature vector. Unset: all."""
    taste_dimensions: int = Field(default=16, ge=0, le=256)
    """Leading dimensions of the user embedding in the feature vector."""
    alpha: Annotated[float, Changeable] = Field(default=0.2, ge=0)
    """Width of the confidence bonus."""
    ridge: float = Field(default=2.0, ge=0.001)
    """Regularisation λ."""
    whole_context: bool = True
    """Learn from every field, and not only from their projection. False follows the paper."""


class FullLinUcbKernel(NamedTuple):
    """The `RankerKernel` of `FullLinUcb`. Its update inputs are x, then the ridge's estimate."""

    regression: ridge.Ridge
    last_decay_day: Floats
    context_model: FeatureModel
    user_embedding: Floats
    whole_context: float
    alpha: float
    decay_rate: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        features = np.empty(self.regression.coefficients.shape[1], np.float32)
        _write_features(request, self.user_embedding, features)
        ridge.predict(self.regression, features, arms, mean, std)
        if self.whole_context and has_context_features(request):
            _refine_predictions(self.context_model, request, arms, mean, std)

    @inline_jit
    def write_signals(
        self, request: Request, arms: Ints, predictions: Floats, signals: Floats, bonuses: Floats
    ) -> None:
        if self.whole_context and has_context_features(request):
            base_log_odds = logit(feature_model.get_base_rate(self.context_model), 1e-9)
            for index, rate in enumerate(predictions[0]):
                arm_lift = feature_model.get_key_lift(self.context_model, arms[index] + 1)
                signals[index, 0] = logit(rate, 1e-9) - base_log_odds - arm_lift
                signals[index, 1] = arm_lift
                bonuses[index] += self.alpha * predictions[1, index] / (rate * (1.0 - rate))

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        compute_upper_bounds(mean, std, self.alpha, scores)

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        _write_features(request, self.user_embedding, update_inputs[:-1])
        update_inputs[-1] = dot(self.regression.coefficients[arm], update_inputs)

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if ownership.model and self.whole_context and has_context_features(request):
            _update_context_model(self.context_model, request, outcome, update_inputs[-1])
        if not ownership.arm:
            return
        decay = compute_decay(request.day - self.last_decay_day[outcome.arm], self.decay_rate)
        if decay < _DECAY_THRESHOLD:
            self.last_decay_day[outcome.arm] = request.day
        else:
            decay = 1.0
        arm, reward, weight = outcome.arm, outcome.reward, outcome.weight
        ridge.add_observation(
            self.regression,
            arm,
            update_inputs[:-1],
            reward,
            weight,
            decay,
            ownership.is_last_for_arm,
        )


class FullLinUcb(CompiledRanker):
    """Fits one ridge regression per arm, and ranks by its upper confidence bound."""

    name = "full-linucb"
    sort_order = 3
    Settings = FullLinUcbSettings
    kernel_class = FullLinUcbKernel
    copies_similar_arms = True
    signal_priors = {"lift from the context": (1.0, 0.1), "arm rate, with context": (0.0, 0.1)}
    extended_tuning_space = {
        "alpha": {"uniform": [0, 1]},
        "ridge": {"log_uniform": [0.1, 10]},
        **feature_model.TUNING_SPACE,
    }
    settings: FullLinUcbSettings

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        embedding_size = min(self.settings.taste_dimensions, scenario.embeddings.dimensions)
        self.update_input_count = 2 + scenario.features.context_dimensions + embedding_size

    def declare_state(self) -> Mapping[str, ArraySpec]:
        return {
            **ridge.declare_ridge_arrays(self.update_input_count - 1, self.settings.ridge),
            **feature_model.declare_feature_arrays(self.settings, owner_weight=0.1),
            "last_decay_day": ArraySpec("arm", (), np.float64, NEVER, is_private=True),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {
            "penalty": self.settings.ridge,
            "alpha": self.settings.alpha,
            "whole_context": self.settings.whole_context,
            "number_variance": self.settings.number_variance,
            "category_variance": self.settings.category_variance,
            "decay_rate": get_decay_rate(self.scenario),
        }

    def cap_observation_count(self, state: Arrays, max_count: float) -> None:
        ridge.cap_observation_count(self.build_kernel(state).regression, max_count)


@inline_jit
def _get_feature_vector(request: Request) -> FeatureVector:
    return FeatureVector(request.numbers, trim_categories(request.categories), request.numbers[:0])


@shared_jit
def _refine_predictions(
    model: FeatureModel, request: Request, arms: Ints, mean: Floats, std: Floats
) -> None:
    """Replace the ridge regression's `mean` and `std` with those of `model`."""
    features = _get_feature_vector(request)
    buffer, shared_terms = np.empty(MAX_COLUMNS, np.float32), np.zeros(TERM_COUNT)
    feature_model.add_key_terms(model, SHARED_KEY, _SHARED_SHARE, features, shared_terms, buffer)
    terms = np.empty(TERM_COUNT)
    for index, arm in enumerate(arms):
        copy_vector(shared_terms, terms)
        terms[OWNER_TERM], terms[VARIANCE] = logit(mean[index], _RIDGE_MARGIN), 0.0
        terms[ARM_TERM] = feature_model.get_key_lift(model, arm + 1)
        feature_model.add_key_terms(model, arm + 1, 1.0, features, terms, buffer)
        log_odds, deviation = feature_model.combine_terms(model, terms)
        rate = sigmoid(min(max(log_odds, -_MAX_LOG_ODDS), _MAX_LOG_ODDS))
        mean[index], std[index] = rate, _STD_SCALE * deviation * rate * (1.0 - rate)


@shared_jit
def _update_context_model(
    model: FeatureModel, request: Request, outcome: Outcome, ridge_mean: float
) -> None:
    feature_model.apply_pending_decay(model, request.day)
    features = _get_feature_vector(request)
    buffer, terms = np.empty(MAX_COLUMNS, np.float32), np.zeros(TERM_COUNT)
    terms[OWNER_TERM] = logit(ridge_mean, _RIDGE_MARGIN)
    terms[ARM_TERM] = feature_model.get_key_lift(model, outcome.arm + 1)
    keys = (SHARED_KEY, _SHARED_SHARE), (outcome.arm + 1, 1.0)
    for key, share in keys:
        feature_model.add_key_terms(model, key, share, features, terms, buffer)
    step = feature_model.update_combination(model, terms, outcome)
    for key, share in keys:
        feature_model.update_key(model, key, share, features, outcome, step)


@inline_jit
def _write_features(request: Request, user_embeddings: Floats, features: Floats) -> None:
    """Write a constant, the projected context and the user embedding's leading dimensions."""
    features[0] = 1.0
    copy_vector(request.context, features[1:])
    embedding_part = features[1 + len(request.context) :]
    copy_vector(user_embeddings[request.user, : len(embedding_part)], embedding_part)

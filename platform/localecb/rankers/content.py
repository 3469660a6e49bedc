"""content: weights on item attributes and candidate features, shared by all items.

A `FeatureModel` crosses an item's features with the request's categories. Two further sets of
weights cross its numbers with the request's numbers, and its features with the user.
"""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from localecb.core.component import get_decay_rate
from localecb.core.jit import Floats, Ints, copy_vector, inline_jit, shared_jit
from localecb.core.numerics import NEVER, compute_decay, compute_upper_bounds, logit, sigmoid
from localecb.core.tables import ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.features.entries import KIND_COUNT
from localecb.features.scaler import (
    MAX_COLUMNS,
    MAX_ITEM_CATEGORIES,
    count_columns,
    encode_item,
    is_bin,
    trim_categories,
)
from localecb.rankers import feature_model
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.rankers.feature_model import (
    LOG_ODDS,
    OWNER_TERM,
    SHARED_KEY,
    TERM_COUNT,
    VARIANCE,
    FeatureModel,
    FeatureModelSettings,
    FeatureVector,
)
from localecb.scenario.section import Changeable

_MAX_KEYS = 24
"""The number of a request's categories that are crossed with each item's features."""
_BIN_SHARE = 0.25
"""The prior share of all keys that are bins. The interactions model their numbers too."""
_USER_CATEGORY_COLUMNS = 47
_USER_SIZE = MAX_COLUMNS + _USER_CATEGORY_COLUMNS
"""A user has a weight for each column of numbers, and then weights for hashed categories."""
_MIN_USER_FREQUENCY = 0.01
"""A rarer category is left out of the user's weights, where it would only add collisions."""
_INTERACTION_VARIANCE = 0.05
_COLD_VIEWS = 20.0
_MAX_RETRIEVED = 32
_MIN_RATE = 1e-6

# The update inputs: five scalars, the numbers, and each category's hash, value and user column.
_COLUMN_COUNT, _CATEGORY_COUNT, _IS_NEW_ITEM, _SHARED_LOG_ODDS, _USER_LOG_ODDS, _NUMBERS = range(6)
_CATEGORIES = _NUMBERS + MAX_COLUMNS
_VALUES = _CATEGORIES + MAX_ITEM_CATEGORIES
_USER_COLUMNS = _VALUES + MAX_ITEM_CATEGORIES


class ContentSettings(FeatureModelSettings):
    user_variance: PositiveFloat = 0.05
    """Prior variance of a user's own weight on a feature."""
    alpha: Annotated[float, Changeable] = Field(default=0.3, ge=0)
    """Standard deviations of optimism."""


class _ItemVectors(NamedTuple):
    """Buffers for one item's encoded features, and for the terms of its prediction."""

    numbers: Floats
    categories: Ints
    category_values: Floats
    terms: Floats
    buffer: Floats


class ContentKernel(NamedTuple):
    """The `RankerKernel` of `Content`. Every weight is followed by its gained precision."""

    model: FeatureModel
    interactions: Floats
    """By the request's column and the item's column."""
    user_weights: Floats
    user_day: Floats
    arm_counts: Floats
    """Clicks and views."""
    item_entries: Floats
    item_scaler: Floats
    user_variance: float
    alpha: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        """Write each arm's click rate, raised by the lift from its features."""
        base_rate = feature_model.get_base_rate(self.model)
        lifts = _predict_lifts(self, request, arms)
        for index, arm in enumerate(arms):
            clicks, views = self.arm_counts[arm]
            count = views + _COLD_VIEWS
            arm_log_odds = logit((clicks + _COLD_VIEWS * base_rate) / count, _MIN_RATE)
            mean[index] = rate = sigmoid(arm_log_odds + lifts[0, index])
            std[index] = lifts[1, index] * rate * (1.0 - rate) + 4.0 / math.sqrt(count)

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        compute_upper_bounds(mean, std, self.alpha, scores)

    @inline_jit
    def score_for_retrieval(self, request: Request, arms: Ints, scores: Floats) -> None:
        """Score only the last arms that have attributes and too few views for other sources."""
        indices, count = np.empty(_MAX_RETRIEVED, np.int64), 0
        cold_arms = np.empty(_MAX_RETRIEVED, np.int32)
        for index in range(len(arms)):
            scores[index] = -np.inf
        for index in range(len(arms) - 1, -1, -1):
            arm = arms[index]
            if self.arm_counts[arm, 1] < _COLD_VIEWS and self.item_entries[arm, 0]:
                indices[count], cold_arms[count] = index, arm
                count = count + 1
                if count == _MAX_RETRIEVED:
                    break
        lifts = _predict_lifts(self, request, cold_arms[:count])
        for i in range(count):
            scores[indices[i]] = lifts[0, i]

    @inline_jit
    def write_signals(
        self, request: Request, arms: Ints, predictions: Floats, signals: Floats, bonuses: Floats
    ) -> None:
        lifts = _predict_lifts(self, request, arms)
        for index, arm in enumerate(arms):
            signals[index, 0] = lifts[0, index]
            signals[index, 1] = lifts[0, index] / (1.0 + self.arm_counts[arm, 1] / _COLD_VIEWS)
            signals[index, 2] = lifts[2, index]
            bonuses[index] += self.alpha * lifts[1, index]

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        update_inputs[_COLUMN_COUNT] = 0
        if _has_features(self, request, arm, 0):
            _write_item_inputs(self, request, arm, update_inputs)

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if ownership.arm:
            counts = self.arm_counts[outcome.arm]
            counts[0] += outcome.weight * outcome.reward
            counts[1] += outcome.weight
        if update_inputs[_COLUMN_COUNT] and ownership.user:
            _update_user(self, request, outcome, update_inputs)
        if update_inputs[_COLUMN_COUNT] and ownership.model:
            _update_shared_weights(self, request, outcome, update_inputs)


class Content(CompiledRanker):
    """Predicts from an item's features, so it can rank an item that has never been shown."""

    name = "content"
    sort_order = 5
    Settings = ContentSettings
    kernel_class = ContentKernel
    is_signal_source = True
    retrieval_share = 0.7
    signal_priors = {
        "lift": (0.5, 0.1),
        "lift of a new item": (0.4, 0.1),
        "user's own weights": (0.0, 0.1),
    }
    update_input_count = _USER_COLUMNS + MAX_ITEM_CATEGORIES
    extended_tuning_space = {
        **feature_model.TUNING_SPACE,
        "user_variance": {"log_uniform": [0.005, 0.5]},
    }
    settings: ContentSettings

    def declare_state(self) -> Mapping[str, ArraySpec]:
        return {
            **feature_model.declare_feature_arrays(self.settings, owner_weight=0.7),
            "interactions": ArraySpec("model", (MAX_COLUMNS, MAX_COLUMNS, 2), np.float64),
            "user_weights": ArraySpec("user", (_USER_SIZE, 2)),
            "user_day": ArraySpec("user", (), initial=NEVER),
            "arm_counts": ArraySpec("arm", (2,), np.float64),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {
            "number_variance": self.settings.number_variance,
            "category_variance": self.settings.category_variance,
            "user_variance": self.settings.user_variance,
            "alpha": self.settings.alpha,
            "decay_rate": get_decay_rate(self.scenario),
        }

    def is_retrieval_source(self) -> bool:
        return self.name in self.scenario.ranker_names


@inline_jit
def _has_features(ranker: ContentKernel, request: Request, arm: int, index: int) -> bool:
    entries = request.candidate_entries
    return ranker.item_entries[arm, 0] != 0 or (entries.size > 0 and entries[index, 0] != 0)


@inline_jit
def _get_base_log_odds(ranker: ContentKernel) -> float:
    return logit(feature_model.get_base_rate(ranker.model), _MIN_RATE)


@inline_jit
def _allocate_vectors(column_count: int) -> _ItemVectors:
    return _ItemVectors(
        np.empty(column_count, np.float32),
        np.empty(MAX_ITEM_CATEGORIES, np.int32),
        np.empty(MAX_ITEM_CATEGORIES, np.float32),
        np.empty(TERM_COUNT),
        np.empty(MAX_COLUMNS, np.float32),
    )


@shared_jit
def _predict_lifts(ranker: ContentKernel, request: Request, arms: Ints) -> Floats:
    """Return each arm's log-odds minus the average's, their deviation, and the user's part.

    The result has shape (3, arm_count), with zeros for an arm that has no features.
    """
    lifts = np.zeros((3, len(arms)), np.float32)
    base_log_odds = _get_base_log_odds(ranker)
    vectors = _allocate_vectors(count_columns(ranker.item_scaler))
    for index, arm in enumerate(arms):
        if not _has_features(ranker, request, arm, index):
            continue
        count = _encode_arm(ranker, request, arm, index, vectors)
        is_informative = len(vectors.numbers) > 1
        for value in vectors.category_values[:count]:
            is_informative |= value > 0
        if is_informative:
            _compute_shared_terms(ranker, request, vectors, count)
            lifts[2, index] = _compute_user_term(ranker, request.user, vectors, count)
            vectors.terms[OWNER_TERM] = lifts[2, index]
            log_odds, lifts[1, index] = feature_model.combine_terms(ranker.model, vectors.terms)
            lifts[0, index] = log_odds - base_log_odds
    return lifts


@inline_jit
def _encode_arm(
    ranker: ContentKernel, request: Request, arm: int, index: int, vectors: _ItemVectors
) -> int:
    """Write the features of the arm at `index` of the call, and return its number of categories."""
    numbers, categories, values = vectors.numbers, vectors.categories, vectors.category_values
    scaler, entries = ranker.item_scaler, ranker.item_entries[arm]
    count = encode_item(scaler, entries, request.candidate_entries, index, numbers, categories)
    for i in range(count):
        # What one or two items with an attribute did is mostly their own, and may not generalise.
        is_attribute, categories[i] = categories[i] < 0, abs(categories[i])
        item_count = feature_model.get_item_count(ranker.model, categories[i])
        values[i] = max(item_count - 1.0, 0.0) / (item_count + 2.0) if is_attribute else 1.0
    return count


@inline_jit
def _get_user_column(ranker: ContentKernel, category: int) -> int:
    """Return the column of `category` among a user's weights, or -1 if it is too rare for one."""
    if feature_model.get_frequency(ranker.model, category) < _MIN_USER_FREQUENCY:
        return -1
    return MAX_COLUMNS + category // KIND_COUNT % _USER_CATEGORY_COLUMNS


@inline_jit
def _compute_user_term(
    ranker: ContentKernel, user: int, vectors: _ItemVectors, category_count: int
) -> float:
    weights, log_odds = ranker.user_weights[user], 0.0
    for column, number in enumerate(vectors.numbers):
        log_odds += weights[column, 0] * number
    for category in vectors.categories[:category_count]:
        column = _get_user_column(ranker, category)
        log_odds += weights[column, 0] if column >= 0 else 0.0
    return log_odds


@shared_jit
def _compute_shared_terms(
    ranker: ContentKernel, request: Request, vectors: _ItemVectors, category_count: int
) -> None:
    """Overwrite `vectors.terms` with those of all weights but the user's."""
    numbers, categories, values, terms, buffer = vectors
    features, keys = FeatureVector(numbers, categories[:category_count], values), _get_keys(request)
    for term in range(TERM_COUNT):
        terms[term] = 0.0
    for index in range(-1, len(keys)):
        key, share = _get_key(keys, index)
        feature_model.add_key_terms(ranker.model, key, share, features, terms, buffer)
    for i in range(1, len(request.numbers)):
        for j in range(1, len(numbers) if request.numbers[i] else 0):
            x, (weight, precision) = request.numbers[i] * numbers[j], ranker.interactions[i, j]
            terms[LOG_ODDS] += weight * x
            terms[VARIANCE] += x * x / (1.0 / _INTERACTION_VARIANCE + precision)


@inline_jit
def _get_keys(request: Request) -> Ints:
    return trim_categories(request.categories[:_MAX_KEYS])


@inline_jit
def _get_key(keys: Ints, index: int) -> tuple[int, float]:
    """Return the key at `index`, or the shared key for -1, and its share of the prior."""
    if index < 0:
        return SHARED_KEY, 1.0
    same_kind_count = 0
    for key in keys:
        same_kind_count += is_bin(key) == is_bin(keys[index])
    return int(keys[index]), (_BIN_SHARE if is_bin(keys[index]) else 1.0) / same_kind_count


@shared_jit
def _write_item_inputs(
    ranker: ContentKernel, request: Request, arm: int, update_inputs: Floats
) -> None:
    vectors = _allocate_vectors(count_columns(ranker.item_scaler))
    count = _encode_arm(ranker, request, arm, 0, vectors)
    _compute_shared_terms(ranker, request, vectors, count)
    update_inputs[_COLUMN_COUNT], update_inputs[_CATEGORY_COUNT] = len(vectors.numbers), count
    update_inputs[_IS_NEW_ITEM] = ranker.arm_counts[arm, 1] == 0
    update_inputs[_SHARED_LOG_ODDS] = vectors.terms[LOG_ODDS]
    update_inputs[_USER_LOG_ODDS] = _compute_user_term(ranker, request.user, vectors, count)
    copy_vector(vectors.numbers, update_inputs[_NUMBERS:])
    copy_vector(vectors.categories[:count], update_inputs[_CATEGORIES:])
    copy_vector(vectors.category_values[:count], update_inputs[_VALUES:])
    for i in range(count):
        update_inputs[_USER_COLUMNS + i] = _get_user_column(ranker, vectors.categories[i])


@shared_jit
def _update_user(
    ranker: ContentKernel, request: Request, outcome: Outcome, update_inputs: Floats
) -> None:
    """Learn the residual of the shared weights."""
    weights, x = ranker.user_weights[request.user], np.zeros(_USER_SIZE, np.float32)
    copy_vector(update_inputs[_NUMBERS:][: int(update_inputs[_COLUMN_COUNT])], x)
    for column in update_inputs[_USER_COLUMNS:][: int(update_inputs[_CATEGORY_COUNT])]:
        x[max(int(column), 0)] += column >= 0
    decay = compute_decay(request.day - ranker.user_day[request.user], ranker.model.decay_rate)
    ranker.user_day[request.user] = max(ranker.user_day[request.user], request.day)
    log_odds, variance = float(update_inputs[_SHARED_LOG_ODDS]), 0.0
    for column in range(_USER_SIZE):
        weights[column, 1] *= decay
        log_odds += weights[column, 0] * x[column]
        variance += x[column] ** 2 / (1.0 / ranker.user_variance + weights[column, 1])
    step = feature_model.compute_laplace_step(log_odds, variance, outcome)
    for column in range(_USER_SIZE):
        if x[column]:
            feature_model.update_weight(weights[column], ranker.user_variance, x[column], step)


@shared_jit
def _update_shared_weights(
    ranker: ContentKernel, request: Request, outcome: Outcome, update_inputs: Floats
) -> None:
    model, vectors = ranker.model, _allocate_vectors(int(update_inputs[_COLUMN_COUNT]))
    decay = feature_model.apply_pending_decay(model, request.day)
    if decay < 1:
        for i in range(MAX_COLUMNS):
            for j in range(MAX_COLUMNS):
                ranker.interactions[i, j, 1] *= decay
    numbers, categories = vectors.numbers, vectors.categories[: int(update_inputs[_CATEGORY_COUNT])]
    copy_vector(update_inputs[_NUMBERS:][: len(numbers)], numbers)
    copy_vector(update_inputs[_CATEGORIES:][: len(categories)], categories)
    copy_vector(update_inputs[_VALUES:][: len(categories)], vectors.category_values)
    _compute_shared_terms(ranker, request, vectors, len(categories))
    features = FeatureVector(numbers, categories, vectors.category_values)
    vectors.terms[OWNER_TERM], keys = update_inputs[_USER_LOG_ODDS], _get_keys(request)
    step = feature_model.update_combination(model, vectors.terms, outcome)
    for index in range(-1, len(keys)):
        key, share = _get_key(keys, index)
        feature_model.update_key(model, key, share, features, outcome, step)
    if update_inputs[_IS_NEW_ITEM]:
        feature_model.count_item(model, outcome.arm, features)
    for i in range(1, len(request.numbers)):
        for j in range(1, len(numbers) if request.numbers[i] else 0):
            x = request.numbers[i] * numbers[j]
            feature_model.update_weight(ranker.interactions[i, j], _INTERACTION_VARIANCE, x, step)

"""A click model on encoded features, with separate parameters for each *key*.

`full-linucb` uses arms as keys of a request's features. `content` uses a request's categories as
keys of an item's features. A prediction adds up its keys' terms of three estimators:

- Bayesian logistic regression, with a full covariance over numbers and a diagonal one over
  categories.
- The likelihood ratio of the numbers, under Student's t distributions of clicks and of skips.
- The likelihood ratio of the categories, by naive Bayes.

The ratios learn from far fewer clicks, and the regression is right when features are correlated.
A small logistic regression learns how to combine them. The state has a fixed size: the keys with
the most clicks hold the slots for numbers, and the most frequent categories hold the cells.
"""

import math
from typing import NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

from localecb.core.jit import Floats, Ints, dot, inline_jit, shared_jit
from localecb.core.numerics import (
    compute_decay,
    logit,
    solve_logistic_step,
    update_logistic_regression,
)
from localecb.core.tables import ArraySpec
from localecb.core.types import Outcome
from localecb.features.scaler import MAX_COLUMNS, mix_hashes
from localecb.rankers import cholesky
from localecb.rankers.base import RankerSettings

SHARED_KEY = -1
"""The key that every prediction has. No other key may be 0 or negative."""
LOG_ODDS, _NUMBER_RATIO, _CATEGORY_RATIO, OWNER_TERM, ARM_TERM, _CONSTANT, VARIANCE = range(7)
"""The terms of a prediction. The ranker sets the fourth and fifth. `VARIANCE` is of `LOG_ODDS`."""
TERM_COUNT = 7

_INITIAL_COMBINATION = 0.5, 0.4, 0.4
_COMBINATION_VARIANCES = np.array([0.05, 0.05, 0.05, 0.05, 0.1, 2.0])
_CELL_HASH, _WEIGHT, _PRECISION, _CLICKS, _VIEWS, _ITEM_COUNT = range(6)
_INTERCEPT = 0
"""The category that every prediction has."""
_INTERCEPT_VARIANCE = 1.0
_COUNTED_ARMS_KEY = -2
_REGRESSION, _SKIP_DENSITY, _CLICK_DENSITY = range(3)
_MEAN_PRIOR_COUNT, _COVARIANCE_PRIOR_COUNT, _DEGREES_OF_FREEDOM = 0.5, 0.7, 10.0
_CATEGORY_PRIOR_CLICKS, _KEY_PRIOR_CLICKS = 5.0, 3.0
_DECAY_THRESHOLD = 0.98
"""The state decays only once the pending factor is below this, since a decay visits all of it."""
_MAX_FACTOR_COUNT = 1e5
"""A factor decays at this count, above which float32 would lose single outcomes."""


TUNING_SPACE = {
    "number_variance": {"log_uniform": [0.03, 3]},
    "category_variance": {"log_uniform": [0.02, 2]},
}


class FeatureModelSettings(RankerSettings):
    number_variance: PositiveFloat = 1.0
    """Prior variance of the weight of a standardised number, in log-odds."""
    category_variance: PositiveFloat = 0.4
    """Prior variance of the weight of a category."""
    number_slots: int = Field(default=64, ge=2, le=1024)
    """Keys with their own full covariance over numbers, at 10 KB each."""
    category_cells: int = Field(default=32768, ge=16, le=2**24)
    """Pairs of a key and a category with their own weight, at 48 bytes each."""


class FeatureVector(NamedTuple):
    """One encoded request or item."""

    numbers: Floats
    categories: Ints
    category_values: Floats
    """A scale in [0, 1] for each category. If it is empty, each is 1."""


class LaplaceStep(NamedTuple):
    """The update of the regression's log-odds for one outcome, which all its weights share."""

    gradient: float
    curvature: float
    total_variance: float


class FeatureModel(NamedTuple):
    """The state of the model. Its arrays have the scope `model`."""

    cells: Floats
    """A hash table by key and category, in which each hash may take one of two rows."""
    slot_keys: Ints
    slot_priorities: Floats
    slot_coefficients: Floats
    slot_factors: Floats
    """For each slot, the Cholesky factors of the regression, the skips and the clicks."""
    combination_weights: Floats
    combination_covariance: Floats
    feature_decay_day: Floats
    number_variance: float
    category_variance: float
    decay_rate: float


def declare_feature_arrays(
    settings: FeatureModelSettings, owner_weight: float
) -> dict[str, ArraySpec]:
    """Return the arrays of a `FeatureModel`. `owner_weight` is the initial one of `OWNER_TERM`."""
    weights = [*_INITIAL_COMBINATION, owner_weight, 0.0, 0.0]
    cell_count, slot_count = settings.category_cells, settings.number_slots
    factor_shape = slot_count, 3, cholesky.get_packed_length(MAX_COLUMNS)
    covariance = np.diag(_COMBINATION_VARIANCES)
    return {
        "cells": ArraySpec("model", (cell_count // 2 * 2, 6), np.float64),
        "slot_keys": ArraySpec("model", (slot_count,), np.int32),
        "slot_priorities": ArraySpec("model", (slot_count,), np.float64),
        "slot_coefficients": ArraySpec("model", (slot_count, MAX_COLUMNS)),
        "slot_factors": ArraySpec("model", factor_shape),
        "combination_weights": ArraySpec("model", (VARIANCE,), np.float64, weights),
        "combination_covariance": ArraySpec("model", covariance.shape, np.float64, covariance),
        "feature_decay_day": ArraySpec("model", (1,), np.float64),
    }


@shared_jit
def add_key_terms(
    model: FeatureModel,
    key: int,
    share: float,
    features: FeatureVector,
    terms: Floats,
    buffer: Floats,
) -> None:
    """Add the terms of `key` to `terms`. `buffer` is overwritten, and has `MAX_COLUMNS` floats.

    `share` scales the key's prior variance and its ratios, so that many keys weigh as much as one.
    """
    cells, scale, (numbers, categories, values) = model.cells, math.sqrt(share), features
    weight, precision, key_clicks, _ = _read_cell(cells, key, _INTERCEPT)
    log_odds, variance = weight, 1.0 / (1.0 / _INTERCEPT_VARIANCE + precision)
    ratio = 0.0
    for i, category in enumerate(categories):
        value = values[i] if len(values) else 1.0
        weight, precision, clicks, _ = _read_cell(cells, key, category)
        log_odds += value * weight
        variance += value * value / (1.0 / model.category_variance + precision)
        if key_clicks > 0:
            smoothed_clicks = clicks / get_frequency(model, category) + _CATEGORY_PRIOR_CLICKS
            ratio += value * math.log(smoothed_clicks / (key_clicks + _CATEGORY_PRIOR_CLICKS))
    terms[_CATEGORY_RATIO] += share * ratio

    if len(numbers) > 1:
        slot = _find_slot(model.slot_keys, key)
        if slot >= 0:
            factors = model.slot_factors[slot]
            log_odds += dot(numbers, model.slot_coefficients[slot])
            variance += cholesky.solve_lower(factors[_REGRESSION], numbers, buffer)[0]
            terms[_NUMBER_RATIO] += share * (
                _compute_log_density(factors[_CLICK_DENSITY], numbers, buffer)
                - _compute_log_density(factors[_SKIP_DENSITY], numbers, buffer)
            )
        elif model.slot_keys[-1] == 0:
            variance += model.number_variance * dot(numbers, numbers)
    terms[LOG_ODDS] += scale * log_odds
    terms[VARIANCE] += share * variance


@inline_jit
def combine_terms(model: FeatureModel, terms: Floats) -> tuple[float, float]:
    """Return the log-odds of a click, and their standard deviation. This overwrites `terms`."""
    # The ratios assume independence or normality, so their extreme values are too confident.
    for term in (_NUMBER_RATIO, _CATEGORY_RATIO):
        terms[term] = 2.0 * math.asinh(terms[term] / 2.0)
    terms[_CONSTANT] = 1.0
    weights = model.combination_weights
    return dot(weights, terms), abs(weights[LOG_ODDS]) * math.sqrt(terms[VARIANCE])


@inline_jit
def get_base_rate(model: FeatureModel) -> float:
    """Return the smoothed click rate of all outcomes."""
    _, _, clicks, views = _read_cell(model.cells, SHARED_KEY, _INTERCEPT)
    return (clicks + 0.5) / (views + 1.0)


@inline_jit
def get_key_lift(model: FeatureModel, key: int) -> float:
    """Return the log-odds of the smoothed click rate of `key`, minus those of all outcomes."""
    base_rate, (_, _, clicks, views) = (
        get_base_rate(model),
        _read_cell(model.cells, key, _INTERCEPT),
    )
    rate = (clicks + _KEY_PRIOR_CLICKS) / (views + _KEY_PRIOR_CLICKS / base_rate)
    return logit(rate, 1e-4) - logit(base_rate, 1e-4)


@inline_jit
def get_item_count(model: FeatureModel, category: int) -> float:
    """Return the number of distinct items that have been learned with `category`."""
    cell_hash, row = _find_cell(model.cells, SHARED_KEY, category)
    return model.cells[row, _ITEM_COUNT] if model.cells[row, _CELL_HASH] == cell_hash else 0.0


@inline_jit
def count_item(model: FeatureModel, arm: int, features: FeatureVector) -> None:
    """Count a new `arm` for each of its categories, once even if it recurs in the same block."""
    cells = model.cells
    if _read_cell(cells, _COUNTED_ARMS_KEY, arm)[3] > 0:
        return
    row = _allocate_cell(cells, _COUNTED_ARMS_KEY, arm, 1.0)
    if row >= 0:
        cells[row, _VIEWS] = 1.0
    for category in features.categories:
        cell_hash, row = _find_cell(cells, SHARED_KEY, category)
        cells[row, _ITEM_COUNT] += cells[row, _CELL_HASH] == cell_hash


@inline_jit
def get_frequency(model: FeatureModel, category: int) -> float:
    """Return the smoothed share of all impressions that had `category`."""
    total_views = _read_cell(model.cells, SHARED_KEY, _INTERCEPT)[3]
    return (_read_cell(model.cells, SHARED_KEY, category)[3] + 1.0) / (total_views + 2.0)


@shared_jit
def update_combination(model: FeatureModel, terms: Floats, outcome: Outcome) -> LaplaceStep:
    """Learn the combination of the `terms` of all keys, and return the step for `update_key`."""
    combine_terms(model, terms)
    weights, covariance = model.combination_weights, model.combination_covariance
    update_logistic_regression(weights, covariance, _COMBINATION_VARIANCES, terms, outcome)
    return compute_laplace_step(terms[LOG_ODDS], terms[VARIANCE], outcome)


@inline_jit
def compute_laplace_step(log_odds: float, variance: float, outcome: Outcome) -> LaplaceStep:
    """Return the step for `outcome`, from a prediction of `log_odds` with `variance`."""
    gradient, curvature = solve_logistic_step(log_odds, variance, outcome.reward, outcome.weight)
    return LaplaceStep(gradient, curvature, variance)


@inline_jit
def update_weight(parameters: Floats, prior_variance: float, x: float, step: LaplaceStep) -> None:
    """Update `parameters`, an independent weight and its gained precision, for input `x`."""
    variance = 1.0 / (1.0 / prior_variance + parameters[1])
    parameters[0] += step.gradient * variance * x
    parameters[1] += x * x * _get_marginal_curvature(step, x * x * variance)


@shared_jit
def update_key(
    model: FeatureModel,
    key: int,
    share: float,
    features: FeatureVector,
    outcome: Outcome,
    step: LaplaceStep,
) -> None:
    """Learn `outcome` for one of its keys."""
    numbers, categories, values = features
    scale, clicks = math.sqrt(share), outcome.weight * outcome.reward
    for index in range(-1, len(categories)):
        category = categories[index] if index >= 0 else _INTERCEPT
        row = _allocate_cell(model.cells, key, category, outcome.weight)
        if row >= 0:
            cell = model.cells[row]
            prior_variance = model.category_variance if index >= 0 else _INTERCEPT_VARIANCE
            value = values[index] if len(values) and index >= 0 else 1.0
            update_weight(cell[_WEIGHT:], prior_variance, scale * value, step)
            cell[_CLICKS] += clicks
            cell[_VIEWS] += outcome.weight

    slot = _allocate_slot(model, key, clicks) if len(numbers) > 1 else -1
    if slot < 0:
        return
    factors, gain = model.slot_factors[slot], np.empty(len(numbers), np.float32)
    variance = cholesky.solve_lower(factors[_REGRESSION], numbers, gain)[0]
    cholesky.solve_upper(factors[_REGRESSION], gain)
    for i in range(len(gain)):
        model.slot_coefficients[slot, i] += scale * step.gradient * gain[i]
    precision = share * _get_marginal_curvature(step, share * variance)
    for kind, weight in enumerate((precision, outcome.weight - clicks, clicks)):
        if weight > 0:
            cholesky.add_outer_product(factors[kind], numbers, weight)
        if factors[kind, 0] ** 2 > _MAX_FACTOR_COUNT:
            cholesky.decay_factor(factors[kind], len(numbers), 0.9, *_get_penalties(model, kind))


@inline_jit
def _get_marginal_curvature(step: LaplaceStep, own_variance: float) -> float:
    """Return the precision that one group of weights gains, given the uncertainty of the others."""
    return step.curvature / (1.0 + step.curvature * max(step.total_variance - own_variance, 0.0))


@shared_jit
def apply_pending_decay(model: FeatureModel, day: float) -> float:
    """Decay all counts and precisions to `day` if that is due, and return the factor applied."""
    last_day = model.feature_decay_day
    if _read_cell(model.cells, SHARED_KEY, _INTERCEPT)[3] == 0 or day < last_day[0] - 365:
        last_day[0] = day
    decay = compute_decay(day - last_day[0], model.decay_rate)
    if decay >= _DECAY_THRESHOLD:
        return 1.0
    last_day[0] = day
    for cell in model.cells:
        for column in (_PRECISION, _CLICKS, _VIEWS):
            cell[column] *= decay
    for slot, key in enumerate(model.slot_keys):
        model.slot_priorities[slot] *= decay
        for kind in range(3 if key else 0):
            factor = model.slot_factors[slot, kind]
            cholesky.decay_factor(factor, MAX_COLUMNS, decay, *_get_penalties(model, kind))
    return decay


@inline_jit
def _compute_log_density(factor: Floats, numbers: Floats, buffer: Floats) -> float:
    """Return the log density of `numbers[1:]`, up to a constant.

    Eliminating the constant column leaves the scatter matrix about the mean in the other rows.
    """
    squared_norm, determinant = cholesky.solve_lower(factor, numbers, buffer)
    size = len(numbers) - 1
    count = factor[0] ** 2 - _MEAN_PRIOR_COUNT + _COVARIANCE_PRIOR_COUNT
    distance = count * max(squared_norm - buffer[0] ** 2, 0.0)
    log_determinant = 2 * math.log(determinant / factor[0]) - size * math.log(count)
    tail = (_DEGREES_OF_FREEDOM + size) * math.log1p(distance / _DEGREES_OF_FREEDOM)
    return -0.5 * (tail + log_determinant)


@inline_jit
def _get_penalties(model: FeatureModel, kind: int) -> tuple[float, float]:
    if kind == _REGRESSION:
        return 1.0 / model.number_variance, 1.0 / model.number_variance
    return _MEAN_PRIOR_COUNT, _COVARIANCE_PRIOR_COUNT


@inline_jit
def _find_cell(cells: Floats, key: int, category: int) -> tuple[int, int]:
    """Return a cell's hash, and its row, or else the first of the two rows that it may take."""
    cell_hash = mix_hashes(key, category) + 1
    row = 2 * ((cell_hash & 0xFFFFFFFF) * (len(cells) // 2) >> 32)
    return cell_hash, row + (cells[row + 1, _CELL_HASH] == cell_hash)


@inline_jit
def _read_cell(cells: Floats, key: int, category: int) -> tuple[float, float, float, float]:
    """Return a cell's weight, precision, clicks and views, which are 0 if it is not held."""
    cell_hash, row = _find_cell(cells, key, category)
    if cells[row, _CELL_HASH] != cell_hash:
        return 0.0, 0.0, 0.0, 0.0
    return cells[row, _WEIGHT], cells[row, _PRECISION], cells[row, _CLICKS], cells[row, _VIEWS]


@inline_jit
def _allocate_cell(cells: Floats, key: int, category: int, view_count: float) -> int:
    """Return the row of a cell, or -1. A new cell cancels views of the less frequent resident."""
    cell_hash, row = _find_cell(cells, key, category)
    if cells[row, _CELL_HASH] == cell_hash:
        return row
    row += cells[row + 1, _VIEWS] < cells[row, _VIEWS]
    cell = cells[row]
    if cell[_VIEWS] > view_count:
        cell[_CLICKS] *= 1.0 - view_count / cell[_VIEWS]
        cell[_VIEWS] -= view_count
        return -1
    for column in range(len(cell)):
        cell[column] = 0.0
    cell[_CELL_HASH] = cell_hash
    return row


@inline_jit
def _find_slot(slot_keys: Ints, key: int) -> int:
    for slot, slot_key in enumerate(slot_keys):
        if slot_key == key:
            return slot
    return -1


@inline_jit
def _allocate_slot(model: FeatureModel, key: int, clicks: float) -> int:
    """Return the slot of `key`, or -1. A new key cancels clicks of the slot that has the fewest."""
    priorities = model.slot_priorities
    slot = _find_slot(model.slot_keys, key)
    if slot < 0:
        slot = _find_slot(model.slot_keys, 0)
        if slot < 0:
            slot = int(priorities.argmin())
            if priorities[slot] >= clicks:
                priorities[slot] -= clicks
                return -1
        model.slot_keys[slot], priorities[slot] = key, 0.0
        for i in range(MAX_COLUMNS):
            model.slot_coefficients[slot, i] = 0.0
        for kind in range(3):
            factor = model.slot_factors[slot, kind]
            cholesky.reset_factor(factor, MAX_COLUMNS, *_get_penalties(model, kind))
    priorities[slot] += clicks
    return slot

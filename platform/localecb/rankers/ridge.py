"""One ridge regression per arm, with forgetting.

Updates keep the raw sums apart from the regulariser, so forgetting never erases the prior.
Predictions read the coefficients and the inverse's upper triangle in float32, so that an arm's
mean and variance are two dot products.
"""

import math
from typing import NamedTuple

import numpy as np

from localecb.core.jit import Floats, Ints, dot, inline_jit, kernel
from localecb.core.numerics import compute_shrinkage
from localecb.core.tables import ArraySpec

_MAX_RANK_ONE_UPDATES = 128


class Ridge(NamedTuple):
    """The state of the regressions. Each array has one row per arm."""

    coefficients: Floats
    triangle: Floats
    gram: Floats
    """Σ w x xᵀ."""
    moment: Floats
    """Σ w y x."""
    inverse: Floats
    """(λI + gram)⁻¹."""
    counters: Floats
    """Σ w, and the number of updates since the inverse was last recomputed."""
    penalty: float
    needs_std: float
    """If it is 0, `predict` leaves `std` unchanged, which saves most of its time."""


def declare_ridge_arrays(size: int, penalty: float) -> dict[str, ArraySpec]:
    """Return the arrays of a `Ridge` with `size` features and regularisation `penalty`."""
    inverse = np.eye(size) / penalty
    return {
        "coefficients": ArraySpec("arm", (size,)),
        "triangle": ArraySpec(
            "arm", (size * (size + 1) // 2,), initial=inverse[np.triu_indices(size)]
        ),
        "gram": ArraySpec("arm", (size, size), np.float64, is_private=True),
        "moment": ArraySpec("arm", (size,), np.float64, is_private=True),
        "inverse": ArraySpec("arm", (size, size), np.float64, inverse, is_private=True),
        "counters": ArraySpec("arm", (2,), np.float64, is_private=True),
    }


@inline_jit
def predict(ridge: Ridge, x: Floats, arms: Ints, mean: Floats, std: Floats) -> None:
    """Write xᵀθ into `mean` and (xᵀA⁻¹x)^½ into `std`. Both have the shape of `arms`."""
    for index, arm in enumerate(arms):
        mean[index] = dot(x, ridge.coefficients[arm])
    if not ridge.needs_std:
        return
    products = np.empty(ridge.triangle.shape[1], np.float32)
    start = 0
    for i in range(len(x)):
        tail, row = x[i:], products[start:]
        for j in range(len(tail)):
            row[j] = np.float32(2.0) * x[i] * tail[j]
        row[0] = x[i] * x[i]
        start += len(tail)
    for index, arm in enumerate(arms):
        std[index] = math.sqrt(max(dot(products, ridge.triangle[arm]), 0.0))


@inline_jit
def add_observation(
    ridge: Ridge,
    arm: int,
    x: Floats,
    target: float,
    weight: float,
    decay: float,
    is_last_for_arm: bool,
) -> None:
    """Scale the arm's sums by `decay`, then add the observation of `target` at features `x`.

    Unless `is_last_for_arm`, the coefficients stay stale until a later observation that is.
    """
    gram, moment, counters = ridge.gram[arm], ridge.moment[arm], ridge.counters[arm]
    for i in range(len(x)):
        moment[i] = decay * moment[i] + weight * target * x[i]
        row, scaled = gram[i], weight * x[i]
        for j in range(len(x)):
            row[j] = decay * row[j] + scaled * x[j]
    counters[0] = decay * counters[0] + weight
    counters[1] += 1
    # Rank-one updates accumulate rounding error, and cannot follow a change of scale.
    if not is_last_for_arm:
        counters[1] = _MAX_RANK_ONE_UPDATES
    elif decay < 1.0 or counters[1] >= _MAX_RANK_ONE_UPDATES:
        solve_regression(ridge, arm)
    else:
        _apply_sherman_morrison(ridge.inverse[arm], x, weight)
        _write_public_arrays(ridge, arm)


@inline_jit
def solve_regression(ridge: Ridge, arm: int) -> None:
    """Invert λI + gram in place by Gauss-Jordan, which needs no pivoting on such a matrix."""
    gram, inverse = ridge.gram[arm], ridge.inverse[arm]
    size = len(gram)
    for i in range(size):
        for j in range(size):
            inverse[i, j] = gram[i, j]
        inverse[i, i] += ridge.penalty
    pivot_row = np.empty(size)
    for pivot in range(size):
        scale = 1.0 / inverse[pivot, pivot]
        inverse[pivot, pivot] = 1.0
        for j in range(size):
            pivot_row[j] = inverse[pivot, j] * scale
        for i in range(size):
            factor = inverse[i, pivot]
            inverse[i, pivot] = 0.0
            for j in range(size):
                inverse[i, j] -= factor * pivot_row[j]
        for j in range(size):
            inverse[pivot, j] = pivot_row[j]
    ridge.counters[arm, 1] = 0
    _write_public_arrays(ridge, arm)


@inline_jit
def _apply_sherman_morrison(inverse: Floats, x: Floats, weight: float) -> None:
    gain = np.empty(len(x))
    for i in range(len(x)):
        gain[i] = dot(inverse[i], x)
    scale = weight / (1.0 + weight * dot(gain, x))
    for i in range(len(x)):
        row, scaled = inverse[i], scale * gain[i]
        for j in range(len(x)):
            row[j] -= scaled * gain[j]


@inline_jit
def _write_public_arrays(ridge: Ridge, arm: int) -> None:
    inverse, start = ridge.inverse[arm], 0
    for i in range(len(inverse)):
        ridge.coefficients[arm, i] = dot(inverse[i], ridge.moment[arm])
        tail, row = inverse[i, i:], ridge.triangle[arm, start:]
        for j in range(len(tail)):
            row[j] = tail[j]
        start += len(tail)


def cap_observation_count(ridge: Ridge, max_count: float) -> None:
    """Scale the sums of each arm to a total weight of at most `max_count`."""
    factors = compute_shrinkage(ridge.counters[:, 0], max_count)
    ridge.gram[:] *= factors[:, None, None]
    ridge.moment[:] *= factors[:, None]
    ridge.counters[:, 0] *= factors
    _solve_all(ridge)


@kernel
def _solve_all(ridge: Ridge) -> None:
    for arm in range(len(ridge.gram)):
        solve_regression(ridge, arm)

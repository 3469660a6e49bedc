"""Numerical functions that several rankers share."""

import math

import numpy as np

from localecb.core.jit import Floats, Ints, dot, inline_jit, shared_jit
from localecb.core.types import Outcome

NEVER = -1e6
"""The day of an event that has not happened."""
_DRIFT = 1e-6
"""The share of its prior variance that a weight regains per outcome, so learning never stops."""
_SQRT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)


@inline_jit
def sigmoid(log_odds: float) -> float:
    """Return the probability for `log_odds`, which is clipped to [−30, 30]."""
    return 1.0 / (1.0 + math.exp(-min(max(log_odds, -30.0), 30.0)))


@inline_jit
def logit(rate: float, margin: float) -> float:
    """Return the log-odds of `rate`, clipped to [0, 1]. `margin` keeps the result finite."""
    return math.log(_compute_odds(rate, margin))


@inline_jit
def log_float32(x: float | np.floating) -> np.float32:
    """Return the natural logarithm of a positive `x`, to the precision of a float32.

    Signals take hundreds of logarithms per request. Unlike `math.log`, this is inlined and can be
    vectorised. It splits `x` into 2ᵉm with m in [√½, √2), and sums a series for log m.
    """
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> 23)
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    z = (mantissa - np.float32(1.0)) / (mantissa + np.float32(1.0))
    series = np.float32(2 / 3) + z * z * (np.float32(2 / 5) + z * z * np.float32(2 / 7))
    return z * (np.float32(2.0) + z * z * series) + np.float32(exponent) * np.float32(math.log(2.0))


@inline_jit
def logit_float32(rate: float, margin: float) -> np.float32:
    """Return `logit(rate, margin)` to the precision of a float32, and faster."""
    return log_float32(_compute_odds(rate, margin))


@inline_jit
def _compute_odds(rate: float, margin: float) -> float:
    rate = min(max(rate, 0.0), 1.0)
    return (rate + margin) / (1.0 - rate + margin)


@inline_jit
def compute_decay(days: float, halvings_per_day: float) -> float:
    """Return the exponential decay factor after `days`. It is 1 for negative `days`."""
    return math.exp(-math.log(2.0) * min(max(days, 0.0) * halvings_per_day, 60.0))


@inline_jit
def compute_upper_bounds(mean: Floats, std: Floats, alpha: float, scores: Floats) -> None:
    """Write `mean + alpha * std` into `scores`. The arrays have shape (arm_count,)."""
    for i in range(len(mean)):
        scores[i] = mean[i] + alpha * std[i]


@inline_jit
def solve_logistic_step(
    log_odds: float, variance: float, reward: float, weight: float
) -> tuple[float, float]:
    """Compute the Laplace update of a Gaussian over log-odds for one weighted outcome.

    Solves g = weight (reward − σ(log_odds + variance g)), and returns g and the likelihood's
    curvature at g. A single Newton step would overshoot after a confident misprediction.
    """
    low, high = weight * (reward - 1.0), weight * reward
    step = min(max(0.0, low), high)
    curvature = 0.0
    for _ in range(40):
        rate = sigmoid(log_odds + variance * step)
        curvature = weight * rate * (1.0 - rate)
        residual = step - weight * (reward - rate)
        if abs(residual) < 1e-6 * weight:
            break
        if residual > 0:
            high = step
        else:
            low = step
        step -= residual / (1.0 + variance * curvature)
        if not low < step < high:
            step = (low + high) / 2
    return step, curvature


@shared_jit
def update_logistic_regression(
    weights: Floats, covariance: Floats, prior_variances: Floats, x: Floats, outcome: Outcome
) -> None:
    """Apply the Laplace update for `outcome` at features `x` to a Gaussian over `weights`."""
    # The covariance is symmetric, and about half of the signals are 0.
    gain = np.zeros(len(weights))
    for i in range(len(weights)):
        row, value = covariance[i], np.float64(x[i])
        for j in range(len(row) if value else 0):
            gain[j] += value * row[j]
    variance, log_odds, weight = dot(gain, x), dot(weights, x), outcome.weight
    if outcome.is_sampled:
        # Noise-contrastive estimation: an offset corrects for the sampling of negatives.
        # Importance weights would instead discount the rare, informative samples.
        log_odds, weight = log_odds + np.log(outcome.sampling_odds), 1.0
    step, curvature = solve_logistic_step(log_odds, variance, outcome.reward, weight)
    shrinkage = curvature / (1.0 + curvature * variance)
    for i in range(len(weights)):
        weights[i] += step * gain[i]
        row, row_gain = covariance[i], gain[i]
        for j in range(len(row) if row_gain else 0):
            row[j] -= shrinkage * (row_gain * gain[j])
        covariance[i, i] += _DRIFT * max(prior_variances[i] - covariance[i, i], 0.0)


def compute_shrinkage(counts: Floats, max_count: float) -> Floats:
    """Return the factors in (0, 1] that reduce each of `counts` to at most `max_count`."""
    return max_count / np.maximum(counts, max_count)


@inline_jit
def gather_by_arm(values_by_arm: Floats, arms: Ints, output: Floats) -> None:
    """Write `values_by_arm[arms]` into `output`, without a temporary array."""
    for index in range(len(arms)):
        output[index] = values_by_arm[np.uint32(arms[index])]

"""Position bias: the probability that a user examines each slot of a slate."""

import numpy as np

from localecb.core.jit import Floats, Ints

_PRIOR_CLICKS = 10.0
"""Pseudo-clicks that shrink each position's estimate towards no bias."""


def estimate_position_bias(arms: Ints, positions: Ints, rewards: Floats) -> list[float]:
    """Return each position's examination probability, which is 1 at first and never increases.

    The arguments have one element per impression, and the fitted model is
    reward ≈ relevance[arm] × examination[position]. Comparing positions within each arm corrects
    for a logging policy that ranks better arms first.
    """
    # Only training needs this import, which would add 0.25 seconds to every process's start.
    from scipy.optimize import isotonic_regression

    position_clicks = np.bincount(positions, rewards)
    arm_clicks = np.bincount(arms, rewards)
    is_shown = np.bincount(positions) > 0
    examination = np.ones(len(position_clicks))
    for _ in range(50):
        relevance = arm_clicks / np.maximum(np.bincount(arms, examination[positions]), 1e-9)
        expected_clicks = np.bincount(positions, relevance[arms])
        examination = (position_clicks + _PRIOR_CLICKS) / (expected_clicks + _PRIOR_CLICKS)
    weights = (expected_clicks + _PRIOR_CLICKS)[is_shown]
    monotonic = isotonic_regression(examination[is_shown], weights=weights, increasing=False).x
    examination = np.interp(
        np.arange(len(is_shown)), np.flatnonzero(is_shown), monotonic / monotonic[0]
    )
    return examination.clip(0.01, 1.0).round(4).tolist()


def get_examination_probabilities(position_bias: list[float] | None, positions: Ints) -> Floats:
    """Return the examination probability of each of `positions`.

    Positions past the end of `position_bias` get its last value. If it is None, all get 1.
    """
    return np.take(np.array(position_bias or [1.0]), positions, mode="clip")

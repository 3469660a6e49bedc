"""Confidence intervals that are clustered by user, since one user's decisions are correlated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from localecb.core.jit import Floats, Ints
from localecb.core.tables import compute_stable_hash

CLUSTER_COUNT = 4096
"""Users are hashed into this many clusters, so that memory use is independent of the user count."""
_MAX_SKEW = 0.4
_TYPICAL_EFFECT = 0.1
"""The relative effect near which a confidence sequence is narrowest."""


class Interval(NamedTuple):
    """A point estimate `value`, with its lower and upper confidence bounds."""

    value: float
    low: float
    high: float

    def divide_by(self, divisor: float) -> Interval:
        """Return all three fields divided by `abs(divisor)`, or unchanged if `divisor` is 0."""
        return Interval(*(field / (abs(divisor) or 1.0) for field in self))

    def clip(self, low: float, high: float) -> Interval:
        """Return all three fields limited to the range from `low` to `high`."""
        return Interval(*(min(max(field, low), high) for field in self))


def assign_clusters(user_ids: Sequence[str | None], first_index: int) -> Ints:
    """Return the cluster of each decision, from the hash of its user id.

    An anonymous decision is clustered by its own index, as if it had a user of its own.
    `first_index` is the number of decisions that precede these.
    """
    keys = (
        compute_stable_hash(user_id) if user_id else index
        for index, user_id in enumerate(user_ids, first_index)
    )
    return np.array([key % CLUSTER_COUNT for key in keys])


def sum_by_cluster(clusters: Ints, values: Floats | None = None) -> Floats:
    """Return each cluster's sum of `values`, or its row count if `values` is None."""
    return np.bincount(clusters, values, CLUSTER_COUNT).astype(np.float64)


def estimate_ratio(totals: Floats, weights: Floats) -> tuple[float, Floats]:
    """Return Σ `totals` / Σ `weights`, and each cluster's contribution to that ratio's error.

    Both arguments hold one sum per cluster. The ratio is 0 if the weights sum to 0.
    """
    total_weight = float(weights.sum()) or np.inf
    value = float(totals.sum() / total_weight)
    return value, (totals - value * weights) / total_weight


def compute_confidence_interval(
    value: float, errors: Floats, cluster_count: int, confidence: float, min_variance: float = 0.0
) -> Interval:
    """Return Student's interval around `value`, corrected for skew by Hall's (1992) transformation.

    The correction is needed because importance-weighted clicks are skewed. `errors` holds each
    cluster's contribution to the error, and `cluster_count` is the number of non-empty clusters.
    """
    cluster_count = max(cluster_count, 2)
    squared_error = float((errors**2).sum())
    std = np.sqrt(max(squared_error * cluster_count / (cluster_count - 1), min_variance))
    quantiles = stdtrit(cluster_count - 1, (1 + confidence) / 2) * np.array([1.0, -1.0])
    skew = np.clip((errors**3).sum() / (squared_error**1.5 or 1.0), -_MAX_SKEW, _MAX_SKEW)
    if abs(skew) > 1e-6:
        quantiles = 3 / skew * (np.cbrt(1 + skew * (quantiles - skew / 6)) - 1)
    return Interval(value, *(value - std * quantiles).tolist())


def compute_confidence_sequence(
    value: float, errors: Floats, confidence: float, scale: float = 1.0
) -> Interval:
    """Return an anytime-valid interval: `confidence` applies jointly to all interim analyses.

    It is Robbins's (1970) normal mixture, with the variance estimated from the clusters' `errors`.
    The mixture's standard deviation is `_TYPICAL_EFFECT` times `scale`.
    """
    variance = max(float((errors**2).sum()), 1e-300)
    ratio = 1 + variance / (_TYPICAL_EFFECT * scale) ** 2
    information = np.log(ratio * (_TYPICAL_EFFECT * scale) ** 2) - np.log(variance)
    radius = float(np.sqrt(variance * ratio * (information - 2 * np.log(1 - confidence))))
    return Interval(value, value - radius, value + radius)


def get_verdict(lift: Interval, margin: float) -> str:
    """Classify a relative `lift` as "better", "no worse", "worse" or "cannot tell".

    `margin` is the non-inferiority margin: the maximum relative loss that counts as "no worse".
    """
    if lift.low > 0:
        return "better"
    if lift.low > -margin:
        return "no worse"
    return "worse" if lift.high < 0 else "cannot tell"

"""Off-policy estimators of reward per slot: IPS, self-normalised IPS, direct and doubly robust.

For slates they assume a position-based click model: a slot's expected reward is the item's
relevance times the position's examination probability. An item's exposure is its expected
examination probability under the target policy, divided by the number of slots. The target's value
is then Σ exposure(item) × relevance(item), a total over items, and a slate is a sample of items
drawn without replacement.

Des Raj's (1956) estimator of such a total needs only each draw's probability given the earlier
draws: for any slot l, give weight 1 to the items before l, and 1 / propensity to the item at l.
It needs no product of propensities over slots. With one slot it equals IPS.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from localecb.core.jit import Flags, Floats, Ints
from localecb.evaluation.intervals import (
    CLUSTER_COUNT,
    Interval,
    compute_confidence_interval,
    compute_confidence_sequence,
    estimate_ratio,
    sum_by_cluster,
)

ESTIMATORS = ("ips", "snips", "dm", "dr")
_MIN_EFFECTIVE_SAMPLE_SIZE, _MIN_CLUSTERS, _MIN_REWARDED_DECISIONS = 100, 10, 10
_MIN_OVERLAP, _MAX_OVERLAP = 0.8, 1.25


class SlateBatch(NamedTuple):
    """Logged slates, as arrays of shape (slate_count, max_slate_length).

    Shorter slates are padded with slots whose examination probability is 0.
    """

    clusters: Ints
    """The cluster of each slate's user, with shape (slate_count,)."""
    examination_probabilities: Floats
    propensities: Floats
    rewards: Floats
    is_sampled: Flags
    """Whether the slot's item was drawn at random. False for pinned slots and for padding."""


class TargetPredictions(NamedTuple):
    """What a target policy and its reward model predict for a `SlateBatch`."""

    exposure: Floats
    """Each logged item's exposure under the target, with shape (slate_count, max_slate_length)."""
    relevance: Floats
    """The reward model's relevance of each logged item, with the same shape."""
    slate_values: Floats
    """Σ exposure × relevance over all eligible items, with shape (slate_count,)."""


def compute_sampling_weights(slates: SlateBatch, exposure: Floats) -> Floats:
    """Return the Des Raj weight of every slot of `slates`. `exposure` has the same shape.

    Each sampled slot defines one estimator. They are averaged in proportion to the inverse mean
    square of the fraction of exposure that the earlier slots do not cover.
    """
    examination = slates.examination_probabilities
    slot_counts = (examination > 0).sum(1, keepdims=True)
    total_exposure = examination.sum(1, keepdims=True) / slot_counts
    remaining_fraction = 1 - (exposure.cumsum(1) - exposure) / total_exposure
    shares = slates.is_sampled / np.maximum((remaining_fraction**2).mean(0), 1e-3)
    shares /= np.maximum(shares.sum(1, keepdims=True), 1e-300)
    later_shares = shares.sum(1, keepdims=True) - shares.cumsum(1)
    return np.where(slates.is_sampled, later_shares + shares / slates.propensities, examination > 0)


def _compute_reward_scale(rewards: Floats) -> float:
    """Return Σr² / Σ|r|, which is 1 for binary rewards. Return 1 if all `rewards` are 0."""
    return float((rewards**2).sum() / (abs(rewards).sum() or 1.0)) or 1.0


class OffPolicyEstimates:
    """Running sums per cluster for one target policy, and the estimates that follow from them.

    Intervals have the level `confidence`, and those of rewards are clipped to `reward_range`.
    """

    def __init__(self, confidence: float, reward_range: tuple[float, float] = (0.0, 1.0)) -> None:
        self._confidence, self._reward_range = confidence, reward_range
        self._sums: dict[str, Floats] = defaultdict(lambda: np.zeros(CLUSTER_COUNT))
        self._squared_weight_sum = 0.0
        self._rewarded_count = 0
        self._expected_square_sum = 0.0
        """The sum of the squared IPS terms, in expectation under the reward model."""

    def add(
        self, slates: SlateBatch, predictions: TargetPredictions, sampling_weights: Floats
    ) -> None:
        """Add a batch of `slates`. `sampling_weights` comes from `compute_sampling_weights`."""
        examination = slates.examination_probabilities
        slot_counts = (examination > 0).sum(1)
        nonzero_examination = np.where(examination > 0, examination, 1.0)
        weighted_exposure = sampling_weights * predictions.exposure
        observed_relevance = slates.rewards / nonzero_examination
        importance_weights = weighted_exposure.sum(1) / (examination.sum(1) / slot_counts)
        ips = (weighted_exposure * observed_relevance).sum(1)
        predicted_ips = (weighted_exposure * predictions.relevance).sum(1)
        columns = {
            "count": None,
            "logged": slates.rewards.sum(1) / slot_counts,
            "weight": importance_weights,
            "ips": ips,
            "dm": predictions.slate_values,
            "dr": predictions.slate_values + ips - predicted_ips,
        }
        for name, values in columns.items():
            self._sums[name] += sum_by_cluster(slates.clusters, values)
        self._squared_weight_sum += float(importance_weights @ importance_weights)
        squares = weighted_exposure**2 * predictions.relevance / nonzero_examination
        self._expected_square_sum += float(squares.sum()) * _compute_reward_scale(slates.rewards)
        self._rewarded_count += int(np.count_nonzero(ips))

    @property
    def decision_count(self) -> int:
        """The number of slates added so far."""
        return int(self._sums["count"].sum())

    @property
    def effective_sample_size(self) -> float:
        """(Σw)² / Σw² over the slates' importance weights w."""
        return float(self._sums["weight"].sum() ** 2 / (self._squared_weight_sum or np.inf))

    @property
    def overlap(self) -> float:
        """The mean importance weight: near 1 if the log covers what the target would show."""
        return self._estimate_mean("weight")[0]

    def find_unreliability_reason(self) -> str | None:
        """Return why the intervals are unreliable (poor overlap or a small sample), or None."""
        if not _MIN_OVERLAP <= self.overlap <= _MAX_OVERLAP:
            return (
                f"the log does not cover what the target shows (overlap {self.overlap:.2f}, not 1)"
            )
        if self.effective_sample_size < _MIN_EFFECTIVE_SAMPLE_SIZE:
            return f"the effective sample size is only {self.effective_sample_size:.0f} decisions"
        if self._cluster_count < _MIN_CLUSTERS or self._rewarded_count < _MIN_REWARDED_DECISIONS:
            return (
                f"the estimate is based on only {self._rewarded_count} rewarded decisions "
                f"and {self._cluster_count} users"
            )
        return None

    def estimate_reward(self, estimator: str) -> Interval:
        """Return the reward per slot by one of `ESTIMATORS`, or the log's mean for "logged"."""
        # The few slots with large weights often all have reward 0, so that the sample variance
        # is too low. The variance that the reward model predicts is therefore a lower bound.
        is_weighted = estimator not in ("dm", "logged")
        min_variance = self._expected_square_sum / max(self.decision_count, 1) ** 2 * is_weighted
        interval = compute_confidence_interval(
            *self._estimate_mean(estimator), self._cluster_count, self._confidence, min_variance
        ).clip(*self._reward_range)
        if estimator != "dm":
            return interval
        # The direct method's error is nearly all the reward model's bias. The doubly robust
        # estimator measures that bias, so the interval is widened to contain that estimator's.
        robust = self.estimate_reward("dr")
        return Interval(
            interval.value, min(interval.low, robust.low), max(interval.high, robust.high)
        )

    def estimate_lift(
        self, reference: OffPolicyEstimates | None = None, *, is_single_look: bool = True
    ) -> Interval:
        """Return the doubly robust relative lift over `reference`, or over the logged mean if None.

        `reference` must hold the same decisions. Unless `is_single_look`, the interval is widened
        to contain a confidence sequence's, so that it stays valid under repeated evaluation.
        """
        value, errors = self._estimate_mean("dr")
        base, base_errors = (
            reference._estimate_mean("dr") if reference else self._estimate_mean("logged")
        )
        difference = compute_confidence_interval(
            value - base, errors - base_errors, self._cluster_count, self._confidence
        )
        if not is_single_look:
            _, low, high = compute_confidence_sequence(
                value - base, errors - base_errors, self._confidence, abs(base) or 1.0
            )
            difference = Interval(
                value - base, min(low, difference.low), max(high, difference.high)
            )
        return difference.divide_by(base)

    @property
    def _cluster_count(self) -> int:
        return int(np.count_nonzero(self._sums["count"]))

    def _estimate_mean(self, name: str) -> tuple[float, Floats]:
        """Return the mean of the column or estimator `name`, and each cluster's error."""
        if name == "snips":
            return estimate_ratio(self._sums["ips"], self._sums["weight"])
        return estimate_ratio(self._sums[name], self._sums["count"])

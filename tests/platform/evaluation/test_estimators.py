"""The bias of the off-policy sampling weights, and the coverage of clustered intervals."""

from itertools import permutations

import numpy as np
import pytest

from localecb.evaluation.intervals import (
    assign_clusters,
    compute_confidence_interval,
    estimate_ratio,
    sum_by_cluster,
)
from localecb.evaluation.off_policy.estimators import SlateBatch, compute_sampling_weights


@pytest.mark.parametrize("has_pin", [False, True])
def test_sampling_weights_are_exactly_unbiased_for_any_total_over_items(has_pin):
    """Every slate of three items is enumerated, so the expectation is exact."""
    item_weights, values = np.array([8, 4, 2, 1, 0.5]), np.array([0.3, 0.1, 0.9, 0.5, 0.7])
    items = np.array([slate for slate in permutations(range(5), 3) if not has_pin or slate[1] == 4])
    is_sampled = np.tile([True, not has_pin, True], (len(items), 1))
    sampled_weights = item_weights[items] * is_sampled
    removed_weights = sampled_weights.cumsum(1) - sampled_weights + has_pin * item_weights[4]
    propensities = np.where(
        is_sampled, item_weights[items] / (item_weights.sum() - removed_weights), 1.0
    )
    slates = SlateBatch(
        np.zeros(len(items), int), np.ones(items.shape), propensities, values[items], is_sampled
    )
    weights = compute_sampling_weights(slates, np.array([0.1, 0.4, 0.2, 0.2, 0.1])[items])
    slate_probabilities = propensities.prod(1)
    assert slate_probabilities.sum() == pytest.approx(1)
    assert slate_probabilities @ (weights * values[items]).sum(1) == pytest.approx(values.sum())


def test_clustered_interval_keeps_its_coverage_when_a_users_rewards_are_correlated():
    rng, is_covered = np.random.default_rng(0), []
    clusters = assign_clusters([f"user {n // 50}" for n in range(10_000)], 0)
    for _ in range(400):
        clicks = rng.random(10_000) < rng.beta(1, 9, 200).repeat(50)
        mean, errors = estimate_ratio(
            sum_by_cluster(clusters, 1.0 * clicks), sum_by_cluster(clusters)
        )
        _, low, high = compute_confidence_interval(mean, errors, 200, 0.95)
        is_covered.append(low <= 0.1 <= high)
    assert 0.92 <= np.mean(is_covered) <= 0.98

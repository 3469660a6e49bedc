"""The top-k selection that builds a shortlist."""

import numpy as np
import pytest

from localecb.ensemble.retrieval import _select_top


@pytest.mark.parametrize("distinct_score_count", [1, 5, 10**6])
@pytest.mark.parametrize("arm_count", [20, 700])
def test_top_k_selection_equals_stable_sort_from_start_index(arm_count, distinct_score_count):
    rng = np.random.default_rng(arm_count)
    for _ in range(10):
        scores = rng.integers(distinct_score_count, size=arm_count).astype(np.float32)
        start_index = rng.integers(arm_count)
        selected = np.r_[rng.choice(arm_count, 3, replace=False), np.zeros(12, int)]
        rotated_indices = np.roll(np.arange(arm_count), -start_index)
        unselected = [index for index in rotated_indices if index not in selected[:3]]
        expected = sorted(unselected, key=lambda index: -scores[index])[:12]
        assert _select_top(scores.copy(), start_index, selected, 3, 15) == 15
        assert selected[3:].tolist() == expected

"""The feature model, trending and item-knn against direct NumPy and SciPy calculations."""

from collections import Counter

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import multivariate_t

from localecb.core.tables import Tables
from localecb.core.types import Outcome
from localecb.features.scaler import MAX_COLUMNS
from localecb.rankers import cholesky, feature_model, item_knn, trending
from localecb.rankers.feature_model import FeatureModel, FeatureModelSettings, FeatureVector
from support.data import learn_impression, make_recommender

KEY = 7


@pytest.fixture(autouse=True)
def allow_hash_overflow():
    with np.errstate(over="ignore"):
        yield


def unpack_factor(factor, size):
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = factor[: cholesky.get_packed_length(size)]
    return lower


def make_factor(size, first_penalty=0.5, penalty=2.0):
    """Return a packed factor after 30 updates, its penalty matrix and its Σ w x xᵀ."""
    rng, factor = np.random.default_rng(size), np.ones(cholesky.get_packed_length(size))
    cholesky.reset_factor(factor, size, first_penalty, penalty)
    rows, weights = rng.normal(size=(30, size)), rng.uniform(0.1, 3, 30)
    for x, weight in zip(rows, weights, strict=True):
        cholesky.add_outer_product(factor, x, weight)
    return factor, np.diag([first_penalty, *[penalty] * (size - 1)]), rows.T * weights @ rows


@pytest.mark.parametrize("size", [1, 2, 9])
def test_packed_factor_and_its_solutions_match_numpy(size):
    factor, penalties, gram = make_factor(size)
    matrix, x, y = penalties + gram, np.arange(1.0, size + 1), np.empty(size)
    np.testing.assert_allclose(unpack_factor(factor, size), np.linalg.cholesky(matrix))
    squared_norm, determinant = cholesky.solve_lower(factor, x, y)
    assert squared_norm == pytest.approx(x @ np.linalg.solve(matrix, x))
    assert determinant**2 == pytest.approx(np.linalg.det(matrix))
    cholesky.solve_upper(factor, y)
    np.testing.assert_allclose(y, np.linalg.solve(matrix, x))


def test_decay_scales_the_observations_and_keeps_the_penalties():
    factor, penalties, gram = make_factor(6)
    cholesky.decay_factor(factor, 6, 0.3, 0.5, 2.0)
    expected = np.linalg.cholesky(penalties + 0.3 * gram)
    np.testing.assert_allclose(unpack_factor(factor, 6), expected, atol=1e-6)


def test_factor_of_growing_vectors_equals_that_of_zero_padded_ones():
    rng, factor = np.random.default_rng(0), np.empty(cholesky.get_packed_length(5))
    cholesky.reset_factor(factor, 5, 1.0, 1.0)
    matrix = np.eye(5)
    for size in np.repeat([2, 3, 5], 10):
        x = rng.normal(size=size)
        cholesky.add_outer_product(factor, x, 1.0)
        matrix[:size, :size] += np.outer(x, x)
    np.testing.assert_allclose(unpack_factor(factor, 5), np.linalg.cholesky(matrix))


def compute_terms(model, numbers):
    terms, features = np.zeros(feature_model.TERM_COUNT), make_features(numbers)
    feature_model.add_key_terms(model, KEY, 1.0, features, terms, np.empty(MAX_COLUMNS))
    return terms


def make_features(numbers):
    return FeatureVector(np.asarray(numbers, float), np.empty(0, np.int32), np.empty(0))


@pytest.fixture(scope="module")
def fitted():
    """A model that has learned one key, its rows of correlated numbers, and their rewards."""
    specs = feature_model.declare_feature_arrays(FeatureModelSettings(category_cells=16), 0.0)
    arrays = Tables(specs).arrays
    model = FeatureModel(**arrays, number_variance=1.0, category_variance=1.0, decay_rate=0.0)
    rng = np.random.default_rng(0)
    rows = np.c_[np.ones(1500), rng.normal(size=(1500, 3)) @ [[1, 0.6, 0], [0, 0.8, 0], [0, 0, 1]]]
    rewards = (rng.random(1500) < expit(rows @ [-1.0, 1.0, -0.7, 0.0])).astype(float)
    with np.errstate(over="ignore"):
        for x, reward in zip(rows, rewards, strict=True):
            outcome = Outcome(1, reward, 1.0, 0.0, False, 0.0)
            step = feature_model.update_combination(model, compute_terms(model, x), outcome)
            feature_model.update_key(model, KEY, 1.0, make_features(x), outcome, step)
    return model, rows, rewards


def test_number_ratio_is_that_of_two_multivariate_t_distributions(fitted):
    model, rows, rewards = fitted

    def fit_distribution(points):
        total, prior_count = points.sum(0), feature_model._COVARIANCE_PRIOR_COUNT
        mean = total / (len(points) + feature_model._MEAN_PRIOR_COUNT)
        scatter = points.T @ points - np.outer(total, mean) + prior_count * np.eye(3)
        shape = scatter / (len(points) + prior_count)
        return multivariate_t(mean, shape, feature_model._DEGREES_OF_FREEDOM)

    clicks, skips = (fit_distribution(rows[rewards == reward, 1:]) for reward in (1, 0))
    ratios = [compute_terms(model, x)[feature_model._NUMBER_RATIO] for x in rows[:20]]
    expected = clicks.logpdf(rows[:20, 1:]) - skips.logpdf(rows[:20, 1:])
    assert ratios == pytest.approx(expected, abs=1e-3)


def test_regression_with_one_key_approximates_batch_logistic_regression(fitted):
    model, rows, rewards = fitted
    # The intercept is the sum of the constant column's weight and a cell's weight.
    prior_variances = np.r_[1.0 + feature_model._INTERCEPT_VARIANCE, np.ones(3)]

    def compute_loss(weights):
        penalty = weights**2 @ (0.5 / prior_variances)
        return np.logaddexp(0, rows @ weights).sum() - rewards @ rows @ weights + penalty

    weights = minimize(compute_loss, np.zeros(4)).x
    rates = expit(rows @ weights)
    covariance = np.linalg.inv(rows.T * rates * (1 - rates) @ rows + np.diag(1 / prior_variances))
    for x in rows[:20]:
        terms, variance = compute_terms(model, x), x @ covariance @ x
        assert terms[feature_model.LOG_ODDS] == pytest.approx(x @ weights, abs=np.sqrt(variance))
        assert 0.5 < terms[feature_model.VARIANCE] / variance < 3


def get_rows(recommender, item_ids):
    return recommender.model.state.get_arm_rows(recommender.model.catalogue.arms.find(item_ids))


def test_trending_counts_are_exponentially_weighted_sums():
    recommender = make_recommender("trending", {"trending.half_life_days": 0.5}, items="abc")
    rng = np.random.default_rng(0)
    # The days are slightly out of order, as those of real outcomes are.
    days = np.sort(rng.uniform(1, 10, 200)) - rng.random(200) / 2
    item_ids, rewards = rng.choice(list("abc"), 200), (rng.random(200) < 0.4).astype(float)
    for item_id, reward, day in zip(item_ids.tolist(), rewards, days, strict=True):
        learn_impression(recommender, item_id, reward, day=day)
    half_lives = 0.5 * trending._HALF_LIFE_RATIO ** np.arange(trending._HALF_LIFE_COUNT)
    totals = recommender.model.state.get_arrays()["trending.total_counts"]
    counters = [totals, *get_rows(recommender, "abc")["trending.arm_counts"]]
    masks = [np.full(200, True), *(item_ids == item_id for item_id in "abc")]
    for counter, mask in zip(counters, masks, strict=True):
        weights = 0.5 ** ((days[mask].max() - days[mask]) / half_lives[:, None])
        assert counter[: trending._DAY] == pytest.approx(weights @ rewards[mask], rel=1e-5)
        assert counter[trending._VIEWS :] == pytest.approx(weights.sum(1), rel=1e-5)


def test_item_knn_counts_and_cooccurrences_match_brute_force():
    item_ids, rng = list("abcdefgh"), np.random.default_rng(0)
    recommender = make_recommender("item-knn", items=item_ids)
    half_life_days = recommender.model.scenario.reward.half_life_days
    impressions = [
        (f"u{rng.integers(4)}", item_ids[rng.integers(8)], day, float(rng.random() < 0.6))
        for day in np.sort(rng.uniform(0, 9, 150))
    ]
    for user, item_id, day, reward in impressions:
        learn_impression(recommender, item_id, reward, user, day)

    def count_outcomes(rows, item_id):
        """Return the item's clicks and views as of its last impression, and that day."""
        _, _, days, rewards = zip(*(row for row in rows if row[1] == item_id), strict=True)
        weights = 0.5 ** ((days[-1] - np.array(days)) / half_life_days)
        return weights @ rewards, weights.sum(), days[-1]

    expected = Counter()
    for index, (user, item_id, day, reward) in enumerate(impressions):
        earlier_rows, last_day = impressions[:index], count_outcomes(impressions, item_id)[2]
        weight = reward * 0.5 ** ((last_day - day) / half_life_days)
        recent_ids = dict.fromkeys(r[1] for r in reversed(earlier_rows) if r[0] == user and r[3])
        for rank, recent_id in enumerate(recent_ids, 1):
            count = count_outcomes(earlier_rows, recent_id)[0] + item_knn._SHRINKAGE
            expected[item_id, recent_id] += weight * (recent_id != item_id) / np.sqrt(rank * count)

    rows, arms = get_rows(recommender, item_ids), recommender.model.catalogue.arms.find(item_ids)
    for index, item_id in enumerate(item_ids):
        counts = rows["item-knn.arm_counts"][index, [item_knn._CLICKS, item_knn._VIEWS]]
        assert counts == pytest.approx(count_outcomes(impressions, item_id)[:2], rel=1e-5)
        neighbours, weights = (rows[f"item-knn.neighbour_{x}"][index] for x in ("arms", "weights"))
        actual = [weights[neighbours == arm].sum() for arm in arms]
        assert actual == pytest.approx([expected[item_id, other] for other in item_ids], rel=1e-4)

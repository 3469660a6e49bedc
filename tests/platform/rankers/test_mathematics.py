"""Each ranker against a direct NumPy, SciPy or PyTorch implementation of its formulas."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, minimize
from scipy.special import expit

from localecb.core.jit import kernel
from localecb.core.messages import RankRequest
from localecb.core.numerics import solve_logistic_step
from localecb.core.types import Outcome, Ownership
from localecb.evaluation.baselines.base import create_ridge_models
from localecb.features.clock import REQUIRED_VOTES
from localecb.features.context import hash_to_unit_vector
from localecb.pipeline import ranking
from localecb.rankers import ridge
from localecb.rankers.hyperbandit import HyperBandit
from localecb.rankers.hypernetwork import (
    Hypernetwork,
    ListExamples,
    compute_listnet_loss,
    make_time_embedding,
)
from support.data import format_day, learn_impression, make_recommender, make_scenario

NO_DECAY = {"reward.half_life_days": None}


def predict_rewards(recommender, ranker_name, items, user="u", day=0.5, **fields):
    """Return one ranker's means and standard deviations, with shape (2, len(items))."""
    model, rng = recommender.model, np.random.default_rng(0)
    request = RankRequest(user_id=user, candidates=list(items), timestamp=format_day(day), **fields)
    user_rows = model.state.get_user_rows([user])
    plan = ranking.plan_ranking(model, [request], user_rows, 0, rng, ranker_name)
    return ranking.predict_rewards(model, ranker_name, plan.scoring_request)


def get_user_embedding(recommender, user="u"):
    return recommender.model.state.get_user_rows([user])["features.user_embedding"][0].astype(float)


def get_arm_row(recommender, array_name, item):
    arms = recommender.model.catalogue.arms.find([item])
    return recommender.model.state.get_arm_rows(arms)[array_name][0].astype(float)


def compute_beta_posterior(impressions, item, city, get_weight):
    """Return α and β for `item` in `city`. An impression is (item, city, day, reward)."""

    def count_clicks_and_views(rows):
        clicks = sum(get_weight(day) * reward for _, _, day, reward in rows)
        return clicks, sum(get_weight(day) for _, _, day, _ in rows)

    clicks, views = count_clicks_and_views([row for row in impressions if row[1] == city])
    segment_rate = (clicks + 3) / (views + 30)
    strength = 3 / min(segment_rate, 0.5)
    clicks, views = count_clicks_and_views([row for row in impressions if row[0] == item])
    arm_rate = (clicks + strength * segment_rate) / (views + strength)
    clicks, views = count_clicks_and_views([row for row in impressions if row[:2] == (item, city)])
    return clicks + strength * arm_rate, views - clicks + strength * (1 - arm_rate)


@pytest.mark.parametrize("window_days", [None, 8])
def test_semi_ts_is_a_discounted_smoothed_beta_posterior(window_days):
    settings = {
        "reward.half_life_days": 5,
        "semi_ts.window_days": window_days,
        "semi_ts.segment_by": ["city"],
    }
    recommender, rng = make_recommender("semi-ts", settings), np.random.default_rng(0)
    recommender.model.clock.origin = np.datetime64("2024-01-01", "s").astype(float)
    # The days are slightly out of order, as those of real outcomes are.
    days = np.sort(rng.uniform(1, 20, 300)) - rng.random(300)
    impressions = [
        ("ab"[rng.integers(2)], "xy"[rng.integers(2)], day, float(rng.random() < 0.3))
        for day in days
    ]
    for item, city, day, reward in impressions:
        learn_impression(recommender, item, reward, day=day, context={"city": city})

    def get_weight(day):
        return 0.5 ** ((21 - day) / 5) * (window_days is None or day // 2 > 21 // 2 - 4)

    mean, std = predict_rewards(recommender, "semi-ts", "abc", day=21, context={"city": "x"})
    for index, item in enumerate("abc"):
        a, b = compute_beta_posterior(impressions, item, "x", get_weight)
        assert mean[index] == pytest.approx(a / (a + b), rel=1e-5)
        assert std[index] ** 2 == pytest.approx(a * b / (a + b) ** 2 / (a + b + 1), rel=1e-4)


def test_semi_ts_assigns_a_cell_to_the_colliding_arm_with_more_clicks():
    recommender, impressions = make_recommender("semi-ts", NO_DECAY | {"semi_ts.cells": 4}), []

    def compute_posterior_mean(item, cell_clicks, cell_views):
        rewards = [reward for _, reward in impressions]
        item_rewards = [reward for shown_item, reward in impressions if shown_item == item]
        segment_rate = (sum(rewards) + 3) / (len(rewards) + 30)
        strength = 3 / min(segment_rate, 0.5)
        arm_rate = (sum(item_rewards) + strength * segment_rate) / (len(item_rewards) + strength)
        return (cell_clicks + strength * arm_rate) / (cell_views + strength)

    # With four cells, the first arm "a" and the fifth arm "e" collide. Each step lists its new
    # impressions, and then the expected (clicks, views) in the cell for "a" and for "e".
    for new_impressions, a_counts, e_counts in (
        ([("a", 1), ("a", 1), ("a", 0), ("a", 0), ("e", 0)], (2, 4), (0, 0)),
        ([("e", 1)], (1, 2), (0, 0)),
        ([("e", 1), ("e", 0), ("a", 0)], (0, 0), (1, 2)),
    ):
        for item, reward in new_impressions:
            learn_impression(recommender, item, reward)
        impressions += new_impressions
        expected = [compute_posterior_mean("a", *a_counts), compute_posterior_mean("e", *e_counts)]
        assert predict_rewards(recommender, "semi-ts", "ae")[0] == pytest.approx(expected, rel=1e-5)
    assert recommender.model.state.get_arrays()["semi-ts.cell_counts"].shape[1] == 4


def test_thompson_samples_follow_the_posterior_and_their_variance_decreases_with_data():
    recommender, variances = make_recommender("semi-ts", NO_DECAY), []
    for impression_count in (10, 200):
        for i in range(impression_count):
            learn_impression(recommender, "a", float(i % 4 == 0))
        slates = recommender.rank_batch(
            [{"candidates": ["a"], "timestamp": format_day(0.5)}] * 4000
        )
        samples = np.array([slate.items[0]["score"] for slate in slates])
        (mean,), (std,) = predict_rewards(recommender, "semi-ts", "a")
        assert samples.mean() == pytest.approx(mean, rel=0.03)
        assert samples.std() == pytest.approx(std, rel=0.05)
        variances.append(samples.var())
    assert variances[1] < variances[0] / 3


@pytest.mark.parametrize("penalty", [0.1, 1, 10])
@pytest.mark.parametrize("outcome_count", [0, 1, 150])
def test_full_linucb_is_ridge_regression(penalty, outcome_count):
    settings = NO_DECAY | {"full_linucb.ridge": penalty, "full_linucb.context": ["city"]}
    settings["full_linucb.whole_context"] = False
    recommender, rng = make_recommender("full-linucb", settings), np.random.default_rng(0)

    def make_features(user, city):
        context_vector = hash_to_unit_vector(f"city={city}", 12) / 2
        return np.r_[1, context_vector, get_user_embedding(recommender, user)[:16]]

    gram, moment = penalty * np.eye(29), np.zeros(29)
    for _ in range(outcome_count):
        user, city = f"u{rng.integers(3)}", "xyz"[rng.integers(3)]
        reward = float(rng.random() < 0.4)
        x = make_features(user, city)
        gram, moment = gram + np.outer(x, x), moment + reward * x
        learn_impression(recommender, "a", reward, user, context={"city": city})
    x = make_features("u1", "y")
    (mean,), (std,) = predict_rewards(recommender, "full-linucb", "a", "u1", context={"city": "y"})
    assert mean == pytest.approx(x @ np.linalg.solve(gram, moment), abs=1e-5)
    assert std == pytest.approx(np.sqrt(x @ np.linalg.solve(gram, x)), rel=1e-3)
    slate = recommender.rank(
        "u1", candidates=["a"], context={"city": "y"}, timestamp=format_day(0.5)
    )
    alpha = recommender.model.scenario.full_linucb.alpha
    assert slate.items[0]["score"] == pytest.approx(mean + alpha * std, abs=1e-5)


def test_ridge_matches_a_direct_solution_after_a_million_collinear_updates():
    rng = np.random.default_rng(0)
    base = rng.normal(size=(1_000_003, 1))
    columns = [1000 * base, base + 1e-4 * rng.normal(size=base.shape), 1e-3 * base**2]
    features = np.hstack(columns).astype(np.float32)
    targets = rng.random(len(features))
    model = create_ridge_models(1, 3)

    @kernel
    def add_observations(model, features, targets):
        for i in range(len(features)):
            ridge.add_observation(model, 0, features[i], targets[i], 1.0, 1.0, True)

    add_observations(model, features, targets)
    x = features.astype(np.float64)
    expected = np.linalg.solve(x.T @ x + model.penalty * np.eye(3), x.T @ targets)
    assert x[:100] @ model.coefficients[0] == pytest.approx(x[:100] @ expected, abs=2e-3)


def test_full_linucb_decays_to_its_prior_after_a_long_idle_period():
    trained, untrained = (
        make_recommender("full-linucb", {"reward.half_life_days": 5}) for _ in range(2)
    )
    for _ in range(50):
        learn_impression(trained, "a", 1, user=None)
    for recommender in (trained, untrained):
        # Fewer than `REQUIRED_VOTES` decisions would not advance the clock.
        request = {"k": 1, "candidates": ["a"], "timestamp": format_day(365.5)}
        recommender.learn_batch(
            recommender.rank_batch([request] * REQUIRED_VOTES), [{}] * REQUIRED_VOTES
        )
    assert predict_rewards(trained, "full-linucb", "a", day=366) == pytest.approx(
        predict_rewards(untrained, "full-linucb", "a", day=366), abs=1e-6
    )


def test_discounting_does_not_depend_on_the_block_size():
    rng = np.random.default_rng(0)
    recommenders = [make_recommender(settings={"reward.half_life_days": 2}) for _ in range(2)]
    requests = [
        {"k": 1, "candidates": ["abc"[rng.integers(3)]], "timestamp": format_day(i / 10)}
        for i in range(120)
    ]
    slates = recommenders[0].rank_batch(requests)
    rewards = [{slate.item_ids[0]: float(rng.random() < 0.3)} for slate in slates]
    for recommender, block_size in zip(recommenders, (1, 40), strict=True):
        for start in range(0, 120, block_size):
            block = slice(start, start + block_size)
            recommender.learn_batch(slates[block], rewards[block])
    first_rows, second_rows = (
        recommender.model.state.get_shared_rows(recommender.model.row_counts)
        for recommender in recommenders
    )
    for name in (
        "semi-ts.cell_counts",
        "full-linucb.gram",
        "full-linucb.moment",
        "history.arm_rates",
    ):
        assert first_rows[name] == pytest.approx(second_rows[name], rel=1e-12)


def compute_laplace_posterior(mean, precision, x, offset, reward):
    """Return the posterior's mode, by numerical optimisation, and its diagonal precision."""

    def compute_loss(w):
        log_odds = w @ x + offset
        return precision @ (w - mean) ** 2 / 2 + np.logaddexp(0, log_odds) - reward * log_odds

    mode = minimize(compute_loss, mean, method="BFGS", tol=1e-9).x
    rate = expit(mode @ x + offset)
    return mode, precision + rate * (1 - rate) * x**2


def test_full_cf_applies_laplace_updates_to_the_user_and_arm_vectors():
    recommender = make_recommender(
        "full-cf", NO_DECAY | {"full_cf.factors": 3, "full_cf.forgetting": 1}
    )
    settings = recommender.model.scenario.full_cf
    user, user_precision = np.zeros(3), np.full(3, 1 / settings.user_variance)
    arm = get_arm_row(recommender, "full-cf.arm_vector", "a")
    arm_precision = np.r_[[1 / settings.arm_variance] * 3, 1]
    for reward in (1, 0, 1, 1, 0):
        learn_impression(recommender, "a", reward, context={"ignored": "yes"})
        (user, user_precision), (arm, arm_precision) = (
            compute_laplace_posterior(user, user_precision, arm[:3], arm[3], reward),
            compute_laplace_posterior(arm, arm_precision, np.r_[user, 1], 0, reward),
        )
    rate = expit(user @ arm[:3] + arm[3])
    log_odds_std = np.sqrt(arm[:3] ** 2 @ (1 / user_precision) + 1 / arm_precision[3])
    assert predict_rewards(recommender, "full-cf", "a")[:, 0] == pytest.approx(
        [rate, rate * (1 - rate) * log_odds_std], rel=1e-3
    )


@pytest.mark.parametrize(
    ("log_odds", "variance", "reward", "weight"),
    [(0, 1, 1, 1), (12, 40, 0, 1), (-9, 5, 3, 0.3), (2, 0.01, 0, 8)],
)
def test_logistic_step_solves_its_implicit_equation(log_odds, variance, reward, weight):
    expected = brentq(lambda g: g - weight * (reward - expit(log_odds + variance * g)), -50, 50)
    step, _ = solve_logistic_step(log_odds, variance, reward, weight)
    assert step == pytest.approx(expected, abs=1e-5)


def test_stacking_model_approximates_batch_logistic_regression():
    state, rng = make_recommender().model.state, np.random.default_rng(0)
    stacking = state.build_policy().stacking
    prior, precision = stacking.weights.copy(), np.linalg.inv(stacking.covariance)
    signals = rng.normal(0, 0.4, (400, len(state.layout.signal_names)))
    rewards = (rng.random(400) < expit(signals @ (prior + rng.normal(0, 0.3, len(prior))))).astype(
        float
    )
    ownership = Ownership(False, False, False, True, True)
    for x, reward in zip(signals, rewards, strict=True):
        stacking.update(None, Outcome(1, reward, 1.0, 0.0, False, 1.0), x, ownership)

    def compute_loss(w):
        log_loss = (np.logaddexp(0, signals @ w) - rewards * (signals @ w)).sum()
        return (w - prior) @ precision @ (w - prior) / 2 + log_loss

    assert stacking.weights == pytest.approx(minimize(compute_loss, prior).x, abs=0.05)


def test_fixed_ensemble_is_a_weighted_sum_of_normalised_scores():
    weights = {"semi-ts": 0, "full-cf": 1, "full-linucb": 3, "hyperbandit": 4}
    recommender = make_recommender(settings={"ensemble": {"kind": "fixed", "weights": weights}})
    for item, reward in zip("abcabd", (1, 0, 1, 1, 0, 0), strict=True):
        learn_impression(recommender, item, reward)
    scenario, expected = recommender.model.scenario, np.zeros(4)
    for ranker_name in scenario.ranker_names:
        mean, std = predict_rewards(recommender, ranker_name, "abcd")
        scores = mean + scenario.get_ranker_settings(ranker_name).alpha * std
        expected += weights[ranker_name] / 8 * (scores - scores.min()) / np.ptp(scores)
    slate = recommender.rank("u", candidates=list("abcd"), timestamp=format_day(0.5))
    scores_by_id = {item["item_id"]: item["score"] for item in slate.items}
    assert [scores_by_id[item_id] for item_id in "abcd"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("forgetting", [1, 0.9])
def test_hyperbandit_follows_algorithm_1(rank, forgetting):
    recommender = make_recommender(
        "hyperbandit", {"hyperbandit.rank": rank, "hyperbandit.forgetting": forgetting}
    )
    network = recommender.model.trainers["hyperbandit"]
    matrices = network.compute_matrices().detach().numpy().astype(float)
    assert np.linalg.matrix_rank(matrices[0], 1e-5) == (rank or 25)
    observed = get_arm_row(recommender, "features.item_embedding", "a")[:15]
    # Monday morning, Tuesday afternoon and Sunday night.
    periods_by_day = {9 / 24: 0, 1 + 15 / 24: 7, 6 + 23 / 24: 34}
    phi, b = np.zeros((10, 10)), np.zeros(10)
    for (day, period), reward in zip(
        [*periods_by_day.items()] * 2, (1, 0, 0, 1, 1, 0), strict=True
    ):
        q, p = np.split(matrices[period] @ get_user_embedding(recommender), [15])
        decay = forgetting ** (reward + 0.02)
        phi, b = decay * phi + np.outer(p, p), decay * b + p * (reward - q @ observed)
        learn_impression(recommender, "a", reward, day=day)
    psi = 0.1 * np.eye(10) + phi
    q, p = np.split(matrices[7] @ get_user_embedding(recommender), [15])
    expected = (
        q @ observed + p @ np.linalg.solve(psi, b) + 0.1 * np.sqrt(p @ np.linalg.solve(psi, p))
    )
    slate = recommender.rank("u", candidates=["a"], timestamp=format_day(8 + 15 / 24))
    assert slate.items[0]["score"] == pytest.approx(expected, abs=1e-5)


def test_euler_embedding_matches_the_papers_example():
    week_angle, day_angle = 2 * np.pi * 2 / 7, 2 * np.pi * 3 / 5
    expected = [np.cos(week_angle), np.sin(week_angle), np.cos(day_angle), np.sin(day_angle)]
    assert make_time_embedding(5, "euler")[7] == pytest.approx(expected, abs=1e-6)


def test_listnet_loss_and_gradient_match_autograd():
    torch.manual_seed(0)
    matrices = torch.randn(3, 4, 5, requires_grad=True)
    item_features, user_embeddings = torch.randn(9, 4), torch.randn(20, 5)
    periods, arms = torch.randint(3, (20,)), torch.randint(1, 9, (20, 6))
    targets = torch.randint(-1, 2, (20, 6)).float().softmax(1)
    scores = torch.einsum("eai,eij,ej->ea", item_features[arms], matrices[periods], user_embeddings)
    expected_loss = -(targets * scores.log_softmax(1)).sum(1).mean()
    expected_loss.backward()
    gradient = np.zeros((3, 4, 5), np.float32)
    examples = ListExamples(
        user_embeddings.numpy(), periods.int().numpy(), arms.int().numpy(), targets.numpy()
    )
    loss = compute_listnet_loss(
        matrices.detach().numpy(), item_features.numpy(), examples, gradient
    )
    assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
    assert gradient == pytest.approx(matrices.grad.numpy(), abs=1e-5)


def test_hypernetwork_learns_a_different_preference_for_each_period():
    scenario = make_scenario({"embeddings.dimensions": 2, "hyperbandit.latent": 0})
    network = Hypernetwork(HyperBandit(scenario))
    item_features = np.array([[0, 0], [1, 0], [0, 1]], np.float32)
    periods, arms = np.tile(np.int32([0, 17]), 100), np.tile(np.int32([1, 2]), (200, 1))
    labels = np.where((periods == 0)[:, None], [1, -1], [-1, 1]).astype(np.float32)
    for _ in range(10):
        network.add_examples(ListExamples(np.ones((200, 2), np.float32), periods, arms, labels))
        network.fit_buffer(item_features)
    scores = network.compute_matrices().detach().numpy().sum(2)
    score_gaps = [scores[0, 0] - scores[0, 1], scores[17, 1] - scores[17, 0]]
    assert score_gaps == pytest.approx([2, 2], abs=0.3)

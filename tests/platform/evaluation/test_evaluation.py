"""The replay protocols (streaming, next-day, online and regret) and the baselines."""

import numpy as np
import pyarrow as pa
import pytest

from localecb import City, InputError, read_log
from localecb.core.types import Outcome, Request
from localecb.evaluation.baselines import BASELINES
from localecb.evaluation.baselines.base import ScorerSizes
from localecb.evaluation.baselines.hybrid_linucb import HybridLinUcb
from localecb.evaluation.replay.next_day import evaluate_next_day, evaluate_online
from localecb.evaluation.replay.policies import ORIGINAL_HYPERBANDIT
from localecb.evaluation.replay.regret import compute_regrets, simulate_stream
from localecb.evaluation.replay.runner import run_replay
from localecb.evaluation.replay.streaming import build_stream, compute_normalised_reward, get_hits
from localecb.simulation.city import START_TIMESTAMP
from support.data import (
    NYC_LOG_PATH,
    format_day,
    make_check_in_log,
    make_recommender,
    make_scenario,
    requires_public_data,
)

FREQUENT_TRAINING_SCENARIO = make_scenario({"hyperbandit.train_every": 300})
POLICY_NAMES = [*make_scenario().policy_names, ORIGINAL_HYPERBANDIT, *BASELINES]
NON_PERSONALISED_POLICIES = ("random", "popular", "specials", "semi-ts", "trending")
FEATURE_POLICIES = ("content", "full-linucb", "localecb")
FEATURE_SETTINGS = {
    "replay.context": True,
    "columns.context": ["temperature", "area"],
    "columns.numeric": ["temperature"],
    "columns.item_attributes": ["genre", "price"],
}


def measure_nar(log, policy):
    stream = build_stream(log)
    return compute_normalised_reward(stream, run_replay(stream, policy).chosen_indices)[-1]


def test_stream_masks_scored_items_among_distinct_candidates():
    log = read_log(make_check_in_log())
    stream = build_stream(log)
    first_timestamps = {
        user: log.timestamps[log.user_indices == user][0] for user in set(log.user_indices)
    }
    assert stream.is_scored.tolist() == [
        timestamp >= first_timestamps[user] + 7 * 86400
        for user, timestamp in zip(log.user_indices, log.timestamps, strict=True)
    ]
    assert (stream.candidates[stream.rewards] == log.item_indices).all()
    assert all(len(set(row)) == 25 for row in stream.candidates.tolist())
    assert not stream.log.item_indices[stream.is_scored].any()
    assert np.bincount(stream.rewards.argmax(1)).min() > 110


def test_all_items_of_a_small_catalogue_are_candidates():
    log = read_log(make_check_in_log(item_count=6))
    assert build_stream(log).candidates.shape[1] == 6
    assert measure_nar(log, "random") == pytest.approx(1, abs=0.1)


def test_log_without_scored_events_raises_an_error_that_names_the_setting():
    with pytest.raises(InputError, match=r"replay\.history_days"):
        build_stream(read_log(make_check_in_log(days=3)))


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_nar_is_about_one_on_a_random_log(policy):
    rng = np.random.default_rng(0)
    columns = {"user_id": rng.integers(50, size=15_000), "item_id": rng.integers(80, size=15_000)}
    log = read_log(pa.table(columns | {"timestamp": START_TIMESTAMP + 600.0 * np.arange(15_000)}))
    assert measure_nar(log, policy) == pytest.approx(1, abs=0.15)


def add_feature_columns(table):
    """Add context and item attributes that say nothing about a row's choice of item."""
    rng, item_ids = np.random.default_rng(2), table["item_id"].to_numpy()
    columns = {
        "temperature": rng.normal(size=len(table)),
        "area": rng.choice(["north", "south", "east"], len(table)),
        "genre": np.array(["jazz", "rock", "folk", "pop"])[item_ids % 4],
        "price": item_ids % 7 + 0.5,
    }
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values))
    return table


@pytest.mark.parametrize("policy", FEATURE_POLICIES)
def test_nar_is_about_one_on_a_random_log_with_features(policy):
    rng = np.random.default_rng(0)
    columns = {"user_id": rng.integers(50, size=15_000), "item_id": rng.integers(80, size=15_000)}
    table = pa.table(columns | {"timestamp": START_TIMESTAMP + 600.0 * np.arange(15_000)})
    log = read_log(add_feature_columns(table), make_scenario(FEATURE_SETTINGS))
    assert log.item_attributes
    assert measure_nar(log, policy) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "policy", [name for name in POLICY_NAMES if name not in NON_PERSONALISED_POLICIES]
)
def test_personalised_policies_learn_user_preferences(policy):
    table = make_check_in_log()
    if policy == "content":
        # It distinguishes items only by their attributes.
        table = table.append_column(
            "genre", pa.array(map("g{}".format, table["item_id"].to_numpy() % 20))
        )
    assert measure_nar(read_log(table, FREQUENT_TRAINING_SCENARIO), policy) > 2


@pytest.mark.parametrize(
    ("policy", "has_features"),
    [*((name, False) for name in POLICY_NAMES), *((name, True) for name in FEATURE_POLICIES)],
)
def test_choices_do_not_depend_on_later_rows_or_unobserved_rewards(policy, has_features):
    scenario = FREQUENT_TRAINING_SCENARIO.with_settings(FEATURE_SETTINGS if has_features else {})
    table, split_row, rng = make_check_in_log(), 2500, np.random.default_rng(1)
    # Some users start late, so that history rows occur throughout the stream.
    table = table.set_column(
        0, "user_id", pa.array(table["user_id"].to_numpy() + 40 * (np.arange(4000) // 1500))
    )
    table = add_feature_columns(table) if has_features else table
    stream = build_stream(read_log(table, scenario))
    choices = run_replay(stream, policy).chosen_indices

    later_columns = {
        name: rng.permutation(table[name].to_numpy()[split_row:]) for name in ("user_id", "item_id")
    }
    later_columns["timestamp"] = table["timestamp"].to_numpy()[split_row:] + np.timedelta64(
        12345, "s"
    )
    later_table = pa.table(later_columns)
    later_table = add_feature_columns(later_table) if has_features else later_table
    altered_table = pa.concat_tables([table[:split_row], later_table])
    altered_stream = build_stream(read_log(altered_table, scenario))
    assert (altered_stream.candidates[:split_row] == stream.candidates[:split_row]).all()
    # Where the policy missed, move the reward to another candidate that it did not choose.
    is_hit = stream.rewards[np.arange(split_row), choices[:split_row]]
    missed_rows = np.flatnonzero(stream.is_scored[:split_row] & ~is_hit)
    rewards = altered_stream.rewards.copy()
    rewards[missed_rows] = (
        np.arange(25)
        == (choices[missed_rows, None] + rng.integers(1, 25, (len(missed_rows), 1))) % 25
    )
    altered_choices = run_replay(altered_stream._replace(rewards=rewards), policy).chosen_indices
    assert (altered_choices[:split_row] == choices[:split_row]).all()
    assert (altered_choices[split_row:] != choices[split_row:]).any()


def test_hybrid_linucb_equals_one_joint_ridge_regression():
    rng = np.random.default_rng(0)
    state = make_recommender(settings={"embeddings.dimensions": 2}).model.state
    features = state.build_policy().features._replace(
        user_embedding=rng.normal(size=(3, 2)), item_embedding=rng.normal(size=(5, 2))
    )
    scorer = HybridLinUcb.from_sizes(ScorerSizes(3, 5, 2))
    gram, moment = 0.1 * np.eye(10), np.zeros(10)

    def make_request(user):
        return Request(user, *[0] * (len(Request._fields) - 1))

    def make_joint_features(user, arm):
        shared = np.outer(features.user_embedding[user], features.item_embedding[arm])
        per_user = np.outer(np.eye(3)[user], features.item_embedding[arm])
        return np.r_[shared.ravel(), per_user.ravel()]

    for user, arm, reward in rng.integers([3, 5, 2], size=(30, 3)):
        scorer.update_state(
            features, make_request(user), Outcome(arm, reward, 1.0, 0.0, False, 1.0)
        )
        x = make_joint_features(user, arm)
        gram, moment = gram + np.outer(x, x), moment + reward * x
    scores, x = np.zeros(1), make_joint_features(1, 4)
    scorer.score_arms(features, make_request(1), [4], rng, scores)
    assert scores[0] == pytest.approx(
        x @ np.linalg.solve(gram, moment) + 0.1 * np.sqrt(x @ np.linalg.solve(gram, x))
    )


def test_next_day_metrics_match_a_worked_example():
    history = [("ana", "a", 0), ("ana", "a", 0), ("ana", "b", 0), ("bo", "c", 0)]
    history += [("cy", f"x{n}", 0) for n in range(17)]
    rows = [*history, ("ana", "a", 1), ("ana", "b", 1), ("bo", "a", 1), ("bo", "b", 2)]
    table = pa.Table.from_pylist(
        [
            {"user_id": user_id, "item_id": item_id, "timestamp": format_day(day + 0.5)}
            for user_id, item_id, day in rows
        ]
    )
    log = read_log(table, make_scenario({"replay.training_days": 1}))
    metrics = evaluate_next_day(log, "favourites")
    assert (metrics["precision@1"], metrics["recall@1"], metrics["diversity@1"]) == (0.5, 0.25, 0.1)
    assert metrics["precision@5"] == pytest.approx(0.3)
    assert (metrics["recall@5"], metrics["events"]) == (1, 2)
    online_metrics = evaluate_online(log, "favourites")
    assert online_metrics["initial precision@1"] == 0.5
    assert online_metrics["deploy precision@1"] == 0.25


def test_learning_bucket_outperforms_the_frozen_one_after_a_change_of_preferences():
    before, after = make_check_in_log(2000, days=5), make_check_in_log(1500, days=2, seed=1)
    after = after.set_column(
        2, "timestamp", pa.array(after["timestamp"].to_numpy() + np.timedelta64(5, "D"))
    )
    log = read_log(pa.concat_tables([before, after]), make_scenario({"replay.training_days": 5}))
    metrics = evaluate_online(log, "localecb")
    assert metrics["learn recall@10"] > metrics["deploy recall@10"] + 0.1
    assert metrics["variation recall@10"] > 0


def test_regret_decreases_on_the_simulator_with_default_drift():
    stream, click_rates = simulate_stream(City(users=100), make_scenario(), 200_000, 56)
    regrets = compute_regrets(stream, click_rates, "localecb")
    first_quarter, *_, last_quarter = regrets.reshape(4, -1).mean(1)
    assert last_quarter < 0.6 * first_quarter


def test_regret_recovers_after_an_abrupt_change():
    city = City(users=100, drift=0, change_day=28)
    stream, click_rates = simulate_stream(city, make_scenario(), 210_000, 84)
    weekly_regrets = compute_regrets(stream, click_rates, "localecb").reshape(12, -1).mean(1)
    before_change, after_change = weekly_regrets[2:4].mean(), weekly_regrets[4]
    final = weekly_regrets[10:].mean()
    assert after_change > 1.2 * before_change
    assert final - before_change < (after_change - before_change) / 2


@requires_public_data
def test_ensemble_outperforms_each_ranker_on_nyc_check_ins():
    stream = build_stream(read_log(NYC_LOG_PATH, "foursquare").take(slice(30_000)))
    *ranker_hit_rates, ensemble_hit_rate = (
        get_hits(stream, run_replay(stream, policy).chosen_indices).mean()
        for policy in stream.log.scenario.policy_names
    )
    assert ensemble_hit_rate > 1.1 * max(ranker_hit_rates)

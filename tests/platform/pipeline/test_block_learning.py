"""Large blocks are stable, and one user's effect on the others is bounded."""

import numpy as np
import pytest

from localecb import Recommender
from support.city_traffic import (
    LOG_DAYS,
    count_shared_impressions,
    learn_in_blocks,
    make_recommender,
    measure_clicks,
    simulate_traffic,
)
from support.data import assert_same_state, format_day

CLICKED_SLOTS = {"all": slice(None), "last": slice(-1, None), "none": slice(0)}


def make_burst(
    recommender, user_id, clicked_slots, k=10, candidate_count=0, days=0, request_count=1024
):
    """Return one user's slates and rewards, with timestamps evenly spaced over `days`."""
    fields = {"user_id": user_id, "k": k, "context": {"area": "area-1"}}
    if candidate_count:
        fields["candidates"] = [f"item-{item}" for item in range(candidate_count)]
    slates = recommender.rank_batch(
        fields | {"timestamp": format_day(LOG_DAYS + 0.5 + days * i / request_count)}
        for i in range(request_count)
    )
    return slates, [
        dict.fromkeys(slate.item_ids[CLICKED_SLOTS[clicked_slots]], 1) for slate in slates
    ]


@pytest.mark.parametrize(
    ("model_kind", "user_id", "clicked_slots", "burst_options"),
    [
        ("small_log", "new", "all", {}),
        ("small_log", "user-0", "none", {}),
        ("small_log", None, "none", {"k": 3, "days": 60}),
        ("small_log", None, "last", {}),
        ("small_log", "new", "all", {"k": 1, "candidate_count": 1}),
        ("large_log", "user-0", "all", {"candidate_count": 10}),
        ("large_log", "new", "last", {"days": 300}),
        ("large_log", None, "all", {"k": 3, "candidate_count": 25}),
        ("positives", "user-0", "all", {"k": 3}),
        ("positives", None, "all", {}),
    ],
)
def test_burst_in_one_block_does_not_reduce_clicks_of_other_users(
    model_kind, user_id, clicked_slots, burst_options
):
    recommender = make_recommender(model_kind)
    clicks_before = measure_clicks(recommender)
    recommender.learn_batch(*make_burst(recommender, user_id, clicked_slots, **burst_options))
    assert measure_clicks(recommender) > 0.97 * clicks_before


@pytest.mark.parametrize(
    ("user_id", "clicked_slots", "block_length"),
    [("new", "all", 1), ("user-0", "last", 4), ("user-0", "none", 32), (None, "all", 4)],
)
def test_burst_over_many_blocks_does_not_reduce_clicks_of_other_users(
    user_id, clicked_slots, block_length
):
    recommender = make_recommender("small_log")
    clicks_before = measure_clicks(recommender)
    learn_in_blocks(recommender, *make_burst(recommender, user_id, clicked_slots), block_length)
    assert measure_clicks(recommender) > 0.97 * clicks_before


def test_burst_is_excluded_and_interleaved_normal_traffic_is_learned():
    mixed, control = make_recommender("small_log"), make_recommender("small_log")
    traffic = simulate_traffic(control, 1024)
    burst = make_burst(control, "new", "all", request_count=256)
    order = np.argsort(np.r_[np.arange(1024), 4 * np.arange(256)], kind="stable")
    slates, rewards = ([(a + b)[i] for i in order] for a, b in zip(traffic, burst, strict=True))
    learn_in_blocks(mixed, slates, rewards, 20)
    learn_in_blocks(control, *traffic, 16)
    assert count_shared_impressions(mixed) == pytest.approx(
        count_shared_impressions(control), rel=1e-6
    )
    assert measure_clicks(mixed) == pytest.approx(measure_clicks(control), rel=0.01)


def test_excluded_user_updates_only_their_user_rows():
    recommender = make_recommender("small_log")
    impression_count = count_shared_impressions(recommender)
    recommender.learn_batch(*make_burst(recommender, "new", "all", k=1, candidate_count=1))
    assert count_shared_impressions(recommender) == impression_count
    assert recommender.model.state.get_user_rows(["new"])["history.user_totals"][0, 0] == 1024
    slates = recommender.rank_batch([{"user_id": "new", "k": 1, "timestamp": format_day(15)}] * 100)
    assert sum(slate.item_ids == ["item-0"] for slate in slates) > 80


def test_arms_are_solved_when_their_last_outcome_in_a_block_is_excluded():
    mixed, control = make_recommender("small_log"), make_recommender("small_log")
    traffic = simulate_traffic(control, 100)
    burst = make_burst(control, "new", "all", request_count=100)
    control.learn_batch(*traffic)
    mixed.learn_batch(traffic[0] + burst[0], traffic[1] + burst[1])
    actual, expected = (recommender.model.state.get_arrays() for recommender in (mixed, control))
    for name in ("full-linucb.coefficients", "hyperbandit.coefficients", "stacking.weights"):
        assert np.array_equal(actual[name], expected[name]), name


def test_excluded_user_updates_shared_rows_again_after_normal_traffic():
    recommender = make_recommender("small_log")
    recommender.learn_batch(*make_burst(recommender, "new", "all"))
    recommender.learn_batch(*simulate_traffic(recommender, 256))
    impression_count = count_shared_impressions(recommender)
    recommender.learn_batch(*make_burst(recommender, "new", "none", k=1, request_count=5))
    assert count_shared_impressions(recommender) - impression_count == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("user_ids", [[None], ["only"], ["ana", "bo", "cy"]])
def test_model_with_few_users_learns_every_decision(user_ids):
    recommender = make_recommender("untrained")
    for user_id in user_ids:
        recommender.learn_batch(*make_burst(recommender, user_id, "all", k=2, request_count=200))
    assert count_shared_impressions(recommender) == 400 * len(user_ids)


@pytest.mark.parametrize("fields", [{}, {"user_id": None}])
@pytest.mark.parametrize("model_kind", ["small_log", "positives"])
def test_normal_small_blocks_have_no_exclusions_and_are_not_split(model_kind, fields):
    recommender = make_recommender(model_kind)
    learn_in_blocks(recommender, *simulate_traffic(recommender, 1200, **fields), 400)
    assert recommender.model.block_count == 3
    assert recommender.model.state.get_arrays()["learning.decision_count"][0] == 1200


def test_persistent_anomaly_in_anonymous_traffic_is_learned():
    recommender = make_recommender("small_log")
    impression_count = count_shared_impressions(recommender)
    burst = make_burst(recommender, None, "all", k=1)
    for _ in range(2):
        recommender.learn_batch(*burst)
    assert count_shared_impressions(recommender) == impression_count
    recommender.learn_batch(*burst)
    assert count_shared_impressions(recommender) == pytest.approx(impression_count + 1024, rel=0.01)


@pytest.mark.parametrize("model_kind", ["untrained", "small_log"])
def test_large_block_approximates_sequential_learning(model_kind):
    single_block, sequential = make_recommender(model_kind), make_recommender(model_kind)
    traffic = simulate_traffic(single_block, 4096, k=3)
    single_block.learn_batch(*traffic)
    learn_in_blocks(sequential, *traffic, 1)
    assert measure_clicks(single_block) == pytest.approx(measure_clicks(sequential), rel=0.02)


def test_warmed_up_model_does_not_split_a_large_block():
    recommender = make_recommender("small_log")
    traffic = simulate_traffic(recommender, 4096, k=1)
    for _ in range(5):
        block_count = recommender.model.block_count
        recommender.learn_batch(*traffic)
    assert recommender.model.block_count == block_count + 1


def test_influence_limits_persist_across_save_and_load(tmp_path):
    uninterrupted = make_recommender("small_log")
    slates, rewards = make_burst(uninterrupted, "new", "last", request_count=40)
    learn_in_blocks(uninterrupted, slates[:10], rewards[:10], 1)
    uninterrupted.save(tmp_path / "model")
    resumed = Recommender.load(tmp_path / "model")
    for recommender in (uninterrupted, resumed):
        learn_in_blocks(recommender, slates[10:], rewards[10:], 1)
    assert_same_state(uninterrupted.model, resumed.model)
    assert resumed.model.state.get_arrays()["learning.decision_count"][0] == 16

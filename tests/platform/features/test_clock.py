"""One request cannot move the model's clock, and consistent traffic can."""

import numpy as np
import pyarrow as pa
import pytest

from localecb import Recommender
from localecb.features.clock import SECONDS_PER_DAY, Clock
from localecb.simulation.city import START_TIMESTAMP
from support.city_traffic import (
    LOG_DAYS,
    count_shared_impressions,
    learn_in_blocks,
    make_recommender,
    measure_clicks,
    simulate_traffic,
)
from support.data import format_day

LIVE_DAY = 700


def get_last_day(recommender):
    return recommender.model.state.get_arrays()["history.overall_day"][0]


def test_stale_first_decision_does_not_affect_later_rankings():
    recommender = make_recommender("large_log")
    clicks_before = measure_clicks(recommender, LIVE_DAY)
    recommender.learn_batch(*simulate_traffic(recommender, 1, day=200))
    assert measure_clicks(recommender, LIVE_DAY) == pytest.approx(clicks_before, rel=0.01)


@pytest.mark.parametrize("block_length", [1, 61])
@pytest.mark.parametrize("outlier_index", [0, 1, 15, 40])
@pytest.mark.parametrize(
    ("model_kind", "traffic_day", "outlier_day"),
    [
        ("small_log", LIVE_DAY, 200),
        ("small_log", LIVE_DAY, LIVE_DAY - 5),
        ("small_log", LOG_DAYS, LIVE_DAY),
        ("small_log", 200, LIVE_DAY),
        ("untrained", 200, LIVE_DAY),
        ("untrained", LIVE_DAY, 200),
    ],
)
def test_one_outlier_timestamp_causes_no_decay(
    model_kind, traffic_day, outlier_day, outlier_index, block_length
):
    control, affected = make_recommender(model_kind), make_recommender(model_kind)
    slates, rewards = simulate_traffic(control, 60, traffic_day, k=1)
    learn_in_blocks(control, slates, rewards, block_length)
    (slate,), (reward,) = simulate_traffic(affected, 1, outlier_day, k=1)
    slates.insert(outlier_index, slate)
    rewards.insert(outlier_index, reward)
    learn_in_blocks(affected, slates, rewards, block_length)

    expected_impressions = pytest.approx(count_shared_impressions(control), rel=0.01, abs=1.5)
    assert count_shared_impressions(affected) == expected_impressions
    last_timestamp = np.array([START_TIMESTAMP + (traffic_day + 1) * SECONDS_PER_DAY])
    assert affected.model.clock.to_days(last_timestamp)[0] == pytest.approx(
        get_last_day(affected), abs=0.5
    )


@pytest.mark.parametrize("block_length", [1, 40])
def test_clock_skips_the_gap_after_the_log_and_counts_later_gaps(block_length):
    recommender = make_recommender("small_log")
    for day, expected_day in ((200, LOG_DAYS + 1), (260, LOG_DAYS + 61)):
        learn_in_blocks(recommender, *simulate_traffic(recommender, 40, day), block_length)
        assert get_last_day(recommender) == pytest.approx(expected_day, abs=0.5)


@pytest.mark.parametrize(
    ("paused_day", "resumed_day", "expected_days"),
    [(None, None, [5, 11, 50, 101]), (10, None, [5, 11, 10, 10]), (10, 100, [5, 10, 10, 11])],
)
def test_clock_stored_without_vote_fields_returns_the_same_days(
    paused_day, resumed_day, expected_days
):
    paused_at, resumed_at = (
        day and START_TIMESTAMP + day * SECONDS_PER_DAY for day in (paused_day, resumed_day)
    )
    clock = Clock(
        origin=START_TIMESTAMP, usual_offset=0, paused_at=paused_at, resumed_at=resumed_at
    )
    assert (
        clock.to_days(START_TIMESTAMP + SECONDS_PER_DAY * np.array([5, 11, 50, 101])).tolist()
        == expected_days
    )


def test_request_utc_offset_overrides_the_log_utc_offset():
    timestamps = [f"2024-01-0{day}T12:00:00+09:00" for day in range(1, 9)]
    log = pa.table({"user_id": ["u"] * 8, "item_id": list("abababab"), "timestamp": timestamps})
    recommender = Recommender.train(log)
    assert recommender.rank("u", timestamp=format_day(9)).utc_offset_minutes == 0
    assert recommender.rank("u").utc_offset_minutes == 540

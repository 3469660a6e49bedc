"""Time, context and profile encoding, position bias, embeddings, cold starts and the simulator."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from localecb import City, InputError, Recommender, read_log
from localecb.features.clock import SECONDS_PER_DAY, Clock
from localecb.features.context import ContextEncoder
from localecb.features.position_bias import estimate_position_bias
from localecb.scenario import load_scenario
from localecb.simulation.city import START_TIMESTAMP
from support.data import (
    format_day,
    learn_impression,
    make_check_in_log,
    make_impression_log,
    make_recommender,
    make_scenario,
)


def compute_segment_key(recommender, user_id="u", **context):
    model = recommender.model
    user_rows = model.state.get_user_rows([user_id])
    contexts = model.encoder.encode_contexts([context])
    scaler, is_learned = model.state.get_arrays()["features.request_scaler"], np.zeros(1, np.bool_)
    requests = model.encoder.encode_requests(
        contexts, np.zeros(1), np.zeros(1), np.zeros(1, np.int32), user_rows, scaler, is_learned
    )
    return requests.segment[0]


def test_default_periods_match_the_paper():
    hours = np.array([8, 11.49, 11.5, 14, 17.5, 22, 3, 24 + 15, 6 * 24 + 23])
    periods = ContextEncoder(make_scenario()).compute_periods(START_TIMESTAMP + 3600 * hours)
    assert periods.tolist() == [0, 0, 1, 2, 3, 4, 4, 7, 34]


def test_utc_offset_comes_from_timezone_then_request_then_log():
    clock = Clock(usual_offset=-300)
    summer_timestamp = START_TIMESTAMP + 200 * SECONDS_PER_DAY
    assert clock.resolve_utc_offset(summer_timestamp, 60, "America/New_York") == -240
    utc_offsets = [
        clock.resolve_utc_offset(START_TIMESTAMP, request_offset_minutes, None)
        for request_offset_minutes in (540, 0, None)
    ]
    assert utc_offsets == [540, 0, -300]


def test_clock_skips_the_gap_after_training():
    clock = Recommender.train(make_check_in_log(), seed=0).model.clock
    log_end = np.array([clock.paused_at])
    live_start = log_end + 700 * SECONDS_PER_DAY
    assert clock.to_days(live_start) == clock.to_days(log_end)
    clock.advance(live_start)
    day_after_gap = clock.to_days(live_start + SECONDS_PER_DAY)
    day_before_gap = clock.to_days(log_end - SECONDS_PER_DAY)
    assert day_after_gap - day_before_gap == pytest.approx(2)


def test_nearby_coordinates_share_an_area():
    recommender = make_recommender()
    key = compute_segment_key(recommender, latitude=37.5665, longitude=126.978)
    nearby_key = compute_segment_key(recommender, latitude=37.5666, longitude=126.9781)
    distant_key = compute_segment_key(recommender, latitude=35.1, longitude=129.0)
    assert key == nearby_key != distant_key
    with pytest.raises(InputError, match=r"context\.latitude"):
        recommender.rank(context={"latitude": 91, "longitude": 0})


def test_area_becomes_familiar_by_visits_or_by_profile():
    recommender = make_recommender()
    unfamiliar_key = compute_segment_key(recommender, area="soho")
    recommender.put_user("resident", {"familiar_areas": ["noho", "soho"]})
    for _ in range(3):
        assert compute_segment_key(recommender, area="soho") == unfamiliar_key
        learn_impression(recommender, "a", 1, context={"area": "soho"})
    visitor_key = compute_segment_key(recommender, area="soho")
    resident_key = compute_segment_key(recommender, "resident", area="soho")
    assert visitor_key == resident_key != unfamiliar_key


@pytest.mark.parametrize(("preset", "uses_profile"), [("menu", False), ("theme", True)])
def test_preset_segments_match_the_paper(preset, uses_profile):
    recommender = Recommender(preset)
    for age in (21, 29, 45):
        recommender.put_user(f"age-{age}", {"age": age, "gender": "f"})
    key = compute_segment_key(recommender, "age-21", area="x")
    same_decade_key = compute_segment_key(recommender, "age-29", area="x")
    other_area_key = compute_segment_key(recommender, "age-29", area="y")
    other_decade_key = compute_segment_key(recommender, "age-45", area="x")
    assert key == same_decade_key != other_area_key
    assert (key != other_decade_key) == uses_profile


def test_user_embedding_is_weighted_by_recency_frequency_and_amount():
    columns = {
        "user_id": ["u"] * 4,
        "item_id": list("abbc"),
        "amount": [0, 0, 0, np.e**2 - 1],
        "timestamp": [format_day(day) for day in (0, 90, 90, 90)],
    }
    state = Recommender.train(pa.table(columns)).model.state
    prior, a, b, c = state.get_arm_rows(np.arange(4, dtype=np.int32))["features.item_embedding"]
    # In 90 days the running mean is unchanged, and its weight above the prior's 1 halves.
    expected = (1.5 * (prior + a) / 2 + 2 * b + 3 * c) / 6.5
    user_embedding = state.get_user_rows(["u"])["features.user_embedding"][0]
    assert user_embedding == pytest.approx(expected, abs=1e-5)


def test_position_bias_is_recovered_when_better_items_rank_first():
    rng = np.random.default_rng(0)
    relevance = np.linspace(0.5, 0.1, 20)
    arms = np.argsort(np.arange(20) + rng.normal(0, 4, (20_000, 20)), 1)[:, :4]
    rewards = rng.random(arms.shape) < relevance[arms] * [1, 0.7, 0.5, 0.3]
    estimated = estimate_position_bias(arms.ravel(), np.tile(np.arange(4), 20_000), rewards.ravel())
    assert estimated == pytest.approx([1, 0.7, 0.5, 0.3], abs=0.03)


def test_training_estimates_position_bias():
    model = Recommender.train(make_impression_log(20_000, k=4)).model
    assert model.scenario.reward.position_bias == pytest.approx(0.85 ** np.arange(4), abs=0.08)


def test_arm_scores_are_corrected_for_position_bias():
    recommender = make_recommender(
        "semi-ts", {"reward.position_bias": [1, 0.25], "reward.half_life_days": None}
    )
    timestamp = format_day(0.5)
    pinned = [{"item_id": "a", "position": 0}, {"item_id": "b", "position": 1}]
    slates = recommender.rank_batch([{"k": 2, "pinned": pinned, "timestamp": timestamp}] * 2000)
    recommender.learn_batch(slates, [{"a": i % 5 == 0, "b": i % 10 == 0} for i in range(2000)])
    slate = recommender.rank(k=8, timestamp=timestamp)
    scores = {item["item_id"]: item["score"] for item in slate.items}
    assert [scores["a"], scores["b"]] == pytest.approx([0.2, 0.4], abs=0.07)


def test_new_user_gets_the_ranking_of_their_segment():
    recommender = make_recommender()
    clicked_id_by_area = {"x": "a", "y": "b"}
    for user_index in range(60):
        for area, clicked_id in clicked_id_by_area.items():
            for item_id in "ab":
                reward, user_id = float(item_id == clicked_id), f"{area}{user_index}"
                learn_impression(recommender, item_id, reward, user_id, context={"area": area})
    for area, clicked_id in clicked_id_by_area.items():
        request = {
            "user_id": "new",
            "k": 1,
            "candidates": ["a", "b"],
            "context": {"area": area},
            "timestamp": format_day(0.5),
        }
        slates = recommender.rank_batch([request] * 100)
        assert np.mean([slate.item_ids == [clicked_id] for slate in slates]) > 0.9


def test_new_arm_is_initialized_from_similar_arms():
    recommender = make_recommender(items=[])
    for index in range(6):
        recommender.put_item(f"i{index}", {"cuisine": "thai" if index < 3 else "diner"})
        for impression in range(40):
            reward = float(impression % 10 < (6 if index < 3 else 1))
            learn_impression(recommender, f"i{index}", reward, user=None)
    recommender.put_item("new thai", {"cuisine": "thai"})
    recommender.put_item("new diner", {"cuisine": "diner"})
    slate = recommender.rank(timestamp=format_day(0.5))
    scores = {item["item_id"]: item["score"] for item in slate.items}
    assert scores["new thai"] > scores["new diner"] + 0.5


def test_derived_embeddings_are_similar_for_items_with_the_same_users():
    rng = np.random.default_rng(0)
    user_ids = rng.integers(60, size=3000)
    item_ids = user_ids % 2 * 10 + 10 + rng.integers(10, size=3000)
    timestamps = START_TIMESTAMP + np.arange(3000.0)
    log = pa.table({"user_id": user_ids, "item_id": item_ids, "timestamp": timestamps})
    model = Recommender.train(log, load_scenario(None, ["embeddings.dimensions=4"])).model
    embeddings = model.state.get_arm_rows(model.catalogue.listed_arms)["features.item_embedding"]
    similarity = embeddings @ embeddings.T
    assert similarity[:10, :10].mean() > similarity[:10, 10:].mean() + 0.3


def test_embeddings_from_files_are_not_changed_by_training(tmp_path):
    for entity, count in (("user", 40), ("item", 60)):
        embeddings = np.eye(3)[np.arange(count) % 3].tolist()
        table = pa.table({f"{entity}_id": range(count), "embedding": embeddings})
        pq.write_table(table, tmp_path / entity)
    user_path, item_path = str(tmp_path / "user"), str(tmp_path / "item")
    scenario = make_scenario({"embeddings.users": user_path, "embeddings.items": item_path})
    model = Recommender.train(make_check_in_log(), scenario).model
    assert model.state.get_user_rows(["4"])["features.user_embedding"].tolist() == [[0, 1, 0]]
    arm_rows = model.state.get_arm_rows(model.catalogue.arms.find(["5"]))
    assert arm_rows["features.item_embedding"].tolist() == [[0, 0, 1]]
    with pytest.raises(InputError, match="item_id"):
        Recommender.train(make_check_in_log(), make_scenario({"embeddings.items": user_path}))


def test_impressions_outweigh_the_prior_from_a_log_of_positives():
    recommender, timestamp = Recommender.train(make_check_in_log(), seed=0), format_day(41)
    top_id = recommender.rank(0, 1, timestamp=timestamp).item_ids[0]
    for _ in range(25):
        pinned = [{"item_id": top_id, "position": 0}]
        slate = recommender.rank(0, 10, timestamp=timestamp, pinned=pinned)
        recommender.learn(slate, {slate.item_ids[1]: 1})
    slates = recommender.rank_batch([{"user_id": 0, "timestamp": timestamp}] * 50)
    assert [slate.item_ids[0] for slate in slates].count(top_id) < 5


def test_simulator_is_seeded_and_its_logs_match_its_true_click_rates():
    city, rng = City(users=50, items=20), np.random.default_rng(0)
    visits = city.visits(40_000, 0, 14, rng)
    log = read_log(city.log(visits, 2, rng))
    true_rate = city.compute_click_rates(visits, np.tile(np.arange(20), (40_000, 1))).mean()
    logged_rates = [log.rewards[log.positions == position].mean() for position in (0, 1)]
    assert logged_rates == pytest.approx([true_rate, 0.85 * true_rate], rel=0.07)
    assert make_impression_log().equals(make_impression_log())
    assert not make_impression_log().equals(make_impression_log(seed=1))

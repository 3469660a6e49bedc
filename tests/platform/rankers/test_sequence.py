"""The sequence ranker: its signals against a direct calculation, and the routines it learns."""

import numpy as np
import pytest

from localecb.core.numerics import log_float32
from localecb.core.types import ArmLists
from localecb.ensemble.kernels import compute_list_signals
from localecb.pipeline.refitting import copy_catalogue, copy_histories
from localecb.simulation.city import START_TIMESTAMP
from support.data import format_day, learn_impression, make_recommender

ITEM_IDS = list("abcde")
SESSION_DAYS = 1 / 24


def get_signals(recommender, user_id, day):
    """Return the sequence signals of `ITEM_IDS`, with shape (item_count, signal_count)."""
    model = recommender.model
    layout, user_rows = model.state.layout, model.state.get_user_rows([user_id])
    requests = model.encode_requests(
        model.encoder.encode_contexts([None]),
        np.array([START_TIMESTAMP + 86400 * day]),
        np.zeros(1, int),
        np.zeros(1, np.int32),
        user_rows,
    )
    lists = ArmLists(model.catalogue.arms.find(ITEM_IDS), np.array([0, len(ITEM_IDS)]))
    policy = layout.build_policy(model.state.get_arrays(user_rows))
    predictions = np.zeros((len(layout.rankers), 2, len(ITEM_IDS)), np.float32)
    is_own = [name.startswith("sequence") for name in layout.signal_names]
    return compute_list_signals(policy, requests, lists, predictions)[:, is_own]


def compute_intervals(days):
    """Return the interval that ends at each of `days`, as the ranker limits it."""
    return np.minimum(np.diff(days, prepend=-np.inf), 1) + 0.004


def compute_expected_signals(items, days, day, length):
    """Return the signals for one user's positives, which are in time order."""
    *intervals, interval = compute_intervals([*days, day])
    weights = SESSION_DAYS / (SESSION_DAYS + np.array(intervals))
    weight = SESSION_DAYS / (SESSION_DAYS + interval)
    follower_weights = weights[1:] * (items[:-1] == items[-1])
    global_lifts = [
        (follower_weights @ (items[1:] == item) + 1)
        / (follower_weights.sum() / (len(items) + 1) * (items == item).sum() + 1)
        for item in ITEM_IDS
    ]

    items, days, weights = items[-length:], days[-length:], weights[-length:]
    is_old, is_same_type = day - days >= 0.5, (days % 7 >= 5) == (day % 7 >= 5)
    day_distances, week_distances = ((day - days + p / 2) % p - p / 2 for p in (1, 7))
    agreements = np.cosh(np.log(np.array(intervals[-length:]) / interval) / 2) ** -6
    follows = np.r_[False, items[:-1] == items[-1]]
    similarities = np.array(
        [
            is_old * np.where(is_same_type, 1, 0.4) / (1 + (72 * day_distances) ** 2),
            is_old / (1 + (12 * week_distances) ** 2),
            agreements,
            follows * agreements,
            follows * weight * weights,
            np.r_[False, False, items[:-2] == items[-2]] * (0.5 + follows),
            np.r_[(items == items[-1])[1:] * weight * weights[1:], 0],
        ]
    )
    matches = np.equal.outer(ITEM_IDS, items)
    expected_counts = np.outer(matches.mean(1), similarities.sum(1))
    log_ratios = np.log((matches @ similarities.T + 0.3) / (expected_counts + 0.3))
    repeats = weight * np.equal(ITEM_IDS, items[-1])
    return np.c_[log_ratios, repeats, weight * np.log(global_lifts)]


@pytest.mark.parametrize("length", [16, 128])
def test_signals_match_a_direct_calculation(length):
    settings = {"sequence.length": length, "reward.half_life_days": None}
    recommender, rng = make_recommender(settings=settings, items=ITEM_IDS), np.random.default_rng(0)
    items = rng.choice(ITEM_IDS[:-1], 90)
    days = rng.choice([0.01, 0.03, 0.3, 0.97], len(items)).cumsum()
    for item_id, day in zip(items.tolist(), days, strict=True):
        learn_impression(recommender, item_id, 1, day=day)
        learn_impression(recommender, ITEM_IDS[-1], 0, day=day)
    for day in days[-1] + np.array([0.005, 0.06, 0.7]):
        expected = compute_expected_signals(items, days, day, length)
        np.testing.assert_allclose(get_signals(recommender, "u", day), expected, atol=1e-4)
    assert not get_signals(recommender, "unknown", days[-1]).any()


def measure_accuracy(weight, draw_visits):
    """Return the late top-1 accuracy for 30 users, each with their own order of eight items.

    `draw_visits(rng)` returns one day's pairs of a time, in days, and an index into that order.
    """
    recommender = make_recommender(settings={"ensemble.weights.sequence": weight})
    rng, hits = np.random.default_rng(0), []
    orders = np.array([rng.permutation(list("abcdefgh")) for _ in range(30)])
    for day in range(25):
        for time, index in draw_visits(rng):
            requests = [{"user_id": u, "timestamp": format_day(day + time)} for u in range(30)]
            slates, answers = recommender.rank_batch(requests), orders[:, index].tolist()
            recommender.learn_batch(slates, [{answer: 1} for answer in answers])
            hits.append(np.equal([slate.item_ids[0] for slate in slates], answers))
    return np.mean(hits[-len(hits) // 4 :])


def draw_consecutive_items_at_any_time(rng):
    first_index, start = rng.integers(5), rng.uniform(0, 0.8)
    return [(start + index / 48, index) for index in range(first_index, first_index + 4)]


def draw_one_item_at_its_own_half_hour(rng):
    index = rng.integers(8)
    return [(0.3 + index / 48, index)]


@pytest.mark.parametrize(
    "draw_visits", [draw_consecutive_items_at_any_time, draw_one_item_at_its_own_half_hour]
)
def test_ensemble_learns_a_routine_only_with_the_ranker(draw_visits):
    assert measure_accuracy(0.25, draw_visits) > 0.6
    assert measure_accuracy(0, draw_visits) < 0.45


def test_rebuilt_model_keeps_each_users_sequence():
    source, target = make_recommender(items=ITEM_IDS), make_recommender(items=ITEM_IDS[::-1])
    for step, item_id in enumerate("abcabcabdab"):
        learn_impression(source, item_id, 1, day=step * 0.33)
    target.model.clock.origin = source.model.clock.origin - 40 * 86400
    copy_catalogue(source.model, target.model)
    copy_histories(source.model, target.model, (), START_TIMESTAMP + 4 * 86400)
    expected, actual = (get_signals(each, "u", 3.31)[:, :-1] for each in (source, target))
    assert np.abs(expected).max() > 0.5
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_log_float32_matches_numpy():
    values = np.exp(np.random.default_rng(0).uniform(-40, 40, 2000)).astype(np.float32)
    actual = [log_float32(value) for value in values]
    np.testing.assert_allclose(actual, np.log(values.astype(float)), rtol=2e-7, atol=2e-7)

"""The signal sources in the ensemble: membership, retrieval and quality."""

import numpy as np
import pytest

from localecb import Recommender, Scenario
from localecb.core.messages import RankRequest
from localecb.core.types import ItemStatus
from localecb.model.catalogue import CatalogueEntry
from localecb.model.updates import initialize_new_arms
from localecb.pipeline import ranking
from support.data import format_day, learn_impression, make_recommender, make_scenario
from support.feature_traffic import get_scores, make_rates, simulate_requests

PAPER_RANKERS = {"semi-ts", "full-cf", "full-linucb", "hyperbandit"}
SIGNAL_SOURCES = {"content", "item-knn", "trending", "sequence"}


def test_fixed_ensemble_has_only_the_papers_rankers_unless_others_are_named():
    assert set(Scenario().ranker_names) == PAPER_RANKERS | SIGNAL_SOURCES
    assert set(make_scenario({"ensemble.kind": "fixed"}).ranker_names) == PAPER_RANKERS
    scenario = make_scenario({"ensemble.kind": "fixed", "ensemble.weights.trending": 0.1})
    assert set(scenario.ranker_names) == PAPER_RANKERS | {"trending"}
    assert scenario.with_settings({"ensemble.kind": "fixed"}) == scenario
    recommender = Recommender(scenario, seed=0)
    learn_impression(recommender, "a", 1)
    assert len(recommender.rank("u", candidates=["a", "b"]).items) == 2


def make_large_recommender(settings):
    """Return a recommender with 3,000 items, of which "i0" to "i149" have clicks on day 0."""
    recommender = make_recommender(settings=settings, items="")
    entries = [CatalogueEntry(f"i{index}", ItemStatus.LISTED, {}) for index in range(3000)]
    initialize_new_arms(recommender.model, entries)
    learn_clicks(recommender, [(None, f"i{index}") for index in range(150)] * 10, day=0)
    return recommender


def learn_clicks(recommender, pairs, day, reward=1):
    """Learn `reward` for each pair of a user id and an item id, in one block."""
    timestamp = format_day(day)
    slates = recommender.rank_batch(
        {"user_id": user_id, "candidates": [item_id], "timestamp": timestamp}
        for user_id, item_id in pairs
    )
    recommender.learn_batch(slates, [{item_id: reward} for _, item_id in pairs])


def get_shortlist_ids(recommender, user_id, day):
    model, request = recommender.model, RankRequest(user_id=user_id, timestamp=format_day(day))
    user_rows, rng = model.state.get_user_rows([user_id]), np.random.default_rng(0)
    arms = ranking.plan_ranking(model, [request], user_rows, 0, rng).scoring_request.shortlists.arms
    assert len(set(arms)) == len(arms) <= model.scenario.ensemble.shortlist
    return {model.catalogue.arms.keys[arm] for arm in arms}


def select_source(name, is_active):
    """Return settings in which `name` is the only retrieval source beside semi-ts, or absent."""
    weights = dict.fromkeys(PAPER_RANKERS | SIGNAL_SOURCES, 0.0)
    weights |= {"semi-ts": 1.0, name: float(is_active)}
    return {"ensemble.weights": weights, "reward.half_life_days": None}


@pytest.mark.parametrize("is_active", [True, False])
def test_trending_retrieves_an_item_with_few_but_recent_clicks(is_active):
    recommender = make_large_recommender(select_source("trending", is_active))
    # The skips come first, since the clock needs several decisions to confirm a jump.
    learn_clicks(recommender, [(None, "i2000")] * 30, day=60, reward=0)
    learn_clicks(recommender, [(None, "i2000")] * 3, day=60)
    assert ("i2000" in get_shortlist_ids(recommender, None, 60)) == is_active


@pytest.mark.parametrize("is_active", [True, False])
def test_content_retrieves_a_new_item_by_its_attribute(is_active):
    recommender = make_large_recommender(select_source("content", is_active))
    for genre, reward in (("jazz", 1), ("rock", 0)):
        for index in range(10):
            recommender.put_item(f"{genre}{index}", {"genre": genre})
            learn_clicks(recommender, [(None, f"{genre}{index}")] * 3, 0, reward)
    recommender.put_item("new", {"genre": "jazz"})
    assert ("new" in get_shortlist_ids(recommender, None, 0)) == is_active


@pytest.mark.parametrize(
    ("own_id", "expected_id"), [("i2001", "i2000"), ("i2000", "i2001")], ids=["before", "after"]
)
def test_item_knn_retrieves_the_item_that_others_used_before_or_after(own_id, expected_id):
    recommender = make_large_recommender(select_source("item-knn", True))
    for day, item_id in ((1, "i2000"), (2, "i2001")):
        learn_clicks(recommender, [(f"u{index}", item_id) for index in range(5)], day)
    learn_clicks(recommender, [("ana", own_id)], 3)
    assert expected_id not in get_shortlist_ids(recommender, "unknown", 3)
    assert expected_id in get_shortlist_ids(recommender, "ana", 3)


def test_item_knn_retrieves_own_items_beyond_the_short_history():
    recommender = make_large_recommender(
        select_source("item-knn", True) | {"ensemble.habit_arms": 4}
    )
    own_ids = [f"i{2000 + index}" for index in range(30)]
    for day, item_id in enumerate(own_ids, 1):
        learn_clicks(recommender, [("ana", item_id)], day)
    assert get_shortlist_ids(recommender, "ana", 31) >= set(own_ids)


@pytest.mark.parametrize("policy", ["trending", "localecb"])
def test_trending_item_overtakes_a_formerly_popular_one(policy):
    recommender, rng = make_recommender(policy, items=["old", "new"]), np.random.default_rng(0)
    for day in range(25):
        rates = {"old": 0.6, "new": 0.1} if day < 20 else {"old": 0.15, "new": 0.5}
        item_ids = list(rates) * 20
        slates = recommender.rank_batch(
            {"candidates": [item_id], "timestamp": format_day(day)} for item_id in item_ids
        )
        recommender.learn_batch(slates, [{i: float(rng.random() < rates[i])} for i in item_ids])
        if day in (19, 24):
            scores = get_scores(recommender, day=day)
            assert (scores["new"] > scores["old"]) == (day == 24)


@pytest.mark.parametrize("uses_context", [False, True])
def test_untrained_ensemble_is_close_to_its_best_ranker(uses_context):
    def make_request(rng):
        city = int(rng.integers(3)) if uses_context else 0
        fields = {"context": {"city": f"city {city}"}} if uses_context else {}
        return {"user_id": int(rng.integers(50)), **fields}, make_rates("abcdefgh", "abc"[city])

    *ranker_rates, ensemble_rate = (
        simulate_requests(make_recommender(policy), make_request, 600).mean()
        for policy in Scenario().policy_names
    )
    assert ensemble_rate > 0.9 * max(ranker_rates)

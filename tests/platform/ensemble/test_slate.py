"""Slates have exact propensities, and follow the business rules of their requests."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from localecb import InputError
from support.data import format_day, learn_impression, make_recommender


@pytest.fixture(scope="module")
def recommender():
    """A recommender with the items `i0` to `i13`, where item `i<n>` has category n % 3."""
    settings = {
        "exploration": {"sharpness": 1, "uniform": 0.1, "trial_impressions": 3},
        "ensemble.shortlist": 8,
    }
    recommender = make_recommender(settings=settings, items=[])
    for index in range(14):
        tags = ["vegan", "hot"][: index % 3]
        recommender.put_item(f"i{index}", {"category": index % 3, "tags": tags, "open": index < 12})
        for impression in range(2 + index):
            # Distinct times avoid ties in retrieval, which would make the shortlist random.
            reward = float(impression < index * index / 20)
            learn_impression(recommender, f"i{index}", reward, day=0.4 + index / 100)
    return recommender


def get_categories(item_ids):
    return [int(item_id[1:]) % 3 for item_id in item_ids]


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"max_per_category": 1},
        {"pinned": [{"item_id": "i5", "position": 1}], "max_per_category": 2},
    ],
)
def test_item_frequencies_match_propensities(recommender, rules):
    request = {"user_id": "u", "k": 3, "timestamp": format_day(0.6), **rules}
    counts_by_prefix, propensities = defaultdict(Counter), {}
    for slate in recommender.rank_batch([request] * 30_000):
        for item in slate.items:
            prefix = tuple(slate.item_ids[: item["position"]])
            counts_by_prefix[prefix][item["item_id"]] += 1
            expected = propensities.setdefault((prefix, item["item_id"]), item["propensity"])
            assert item["propensity"] == expected
    assert sum(propensities[(), item_id] for item_id in counts_by_prefix[()]) == pytest.approx(1)
    for prefix, counts in counts_by_prefix.items():
        for item_id, count in counts.items():
            probability, total = propensities[prefix, item_id], counts.total()
            std = np.sqrt(total * probability * (1 - probability))
            assert abs(count - probability * total) <= 5 * std + 3


def test_every_slate_satisfies_business_rules(recommender):
    pinned = [{"item_id": "i13", "position": 2}, {"item_id": "advert", "position": 0}]
    request = {
        "k": 6,
        "filter": {"open": True},
        "exclude": ["i11"],
        "pinned": pinned,
        "max_per_category": 2,
    }
    for slate in recommender.rank_batch([request] * 500):
        first_id, *other_ids = slate.item_ids
        assert (first_id, other_ids[1], slate.items[2]["propensity"]) == ("advert", "i13", 1)
        assert not {"i11", "i12"}.intersection(other_ids)
        assert max(Counter(get_categories(other_ids)).values()) == 2


def test_filter_matches_any_value_in_a_list(recommender):
    slate = recommender.rank(k=14, filter={"tags": "hot"})
    assert set(get_categories(slate.item_ids)) == {2}
    slate = recommender.rank(k=14, filter={"category": [0, "1"]})
    assert set(get_categories(slate.item_ids)) == {0, 1}
    assert recommender.rank(filter={"colour": "red"}).items == []


@pytest.mark.parametrize(
    "fields",
    [
        {"pinned": [{"item_id": "a", "position": 10}]},
        {"pinned": [{"item_id": "a", "position": 0}], "exclude": ["a"]},
        {"pinned": [{"item_id": "a", "position": 0}, {"item_id": "b", "position": 0}]},
    ],
)
def test_unsatisfiable_pins_raise_input_error(recommender, fields):
    with pytest.raises(InputError, match="pinned"):
        recommender.rank(**fields)


def test_exploration_is_distributed_over_slots():
    recommender = make_recommender(items=[f"i{index}" for index in range(60)])
    for index in range(60):
        for impression in range(20):
            learn_impression(recommender, f"i{index}", float(impression < index / 4), user=None)
    slates = recommender.rank_batch([{"timestamp": format_day(0.5)}] * 3000)
    is_exploratory = np.array(
        [[item["propensity"] < 0.01 for item in slate.items] for slate in slates]
    )
    assert is_exploratory.mean(0).min() > 0.003
    assert is_exploratory.sum(1).max() <= 5


def test_favourites_retrieval_returns_only_top_items_of_user_and_area():
    settings = {"rules.retrieval": "favourites", "ensemble.shortlist": 8}
    recommender = make_recommender(settings=settings, items=[f"i{index}" for index in range(50)])
    learn_impression(recommender, "i40", 1)
    area_item_ids = [f"i{index}" for index in range(7)]
    for item_id in area_item_ids:
        for _ in range(5):
            learn_impression(recommender, item_id, 1, user=None, context={"area": "soho"})
    request = {"user_id": "u", "context": {"area": "soho"}, "timestamp": format_day(0.5)}
    slates = recommender.rank_batch([request] * 50)
    assert {item_id for slate in slates for item_id in slate.item_ids} == {"i40", *area_item_ids}

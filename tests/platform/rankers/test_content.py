"""Learning from item attributes and candidate features, through `Recommender`."""

import itertools

import numpy as np
import pandas as pd
import pytest

from localecb import Recommender
from localecb.features.entries import hash_fields
from localecb.rankers import feature_model
from support.data import format_day, make_recommender, make_scenario
from support.feature_plugin import write_distribution
from support.feature_traffic import HIGH_RATE, LOW_RATE, get_scores, make_rates, simulate_requests
from support.plugins import use_plugins


def make_candidates(features_by_id):
    return [{"item_id": item_id, "features": each} for item_id, each in features_by_id.items()]


@pytest.mark.parametrize(
    "values", [(0.5, 4.5, 5.5, 6.5), ("red", "green", "blue", "grey")], ids=["number", "category"]
)
def test_candidate_features_rank_items_with_new_ids(values):
    counter = itertools.count()

    def make_request(rng):
        features = {f"i{next(counter)}": {"x": value} for value in values}
        candidates = make_candidates(features)
        rng.shuffle(candidates)
        return {"candidates": candidates}, make_rates(features, next(iter(features)))

    assert simulate_requests(make_recommender(items=""), make_request, 400)[-150:].mean() > 0.62


def test_training_learns_the_candidate_feature_columns_of_a_log():
    rng = np.random.default_rng(0)
    distances = rng.uniform(0, 10, 1500)
    columns = {
        "user_id": rng.integers(30, size=1500),
        "item_id": rng.integers(20, size=1500),
        "timestamp": [format_day(row / 1500) for row in range(1500)],
        "reward": (rng.random(1500) < 0.8 - 0.07 * distances).astype(int),
        "candidate_feature_distance": distances,
    }
    recommender = Recommender.train(pd.DataFrame(columns), seed=0)
    for near_id, far_id in [*itertools.permutations("123", 2), ("new", "newer")]:
        candidates = make_candidates({near_id: {"distance": 1.5}, far_id: {"distance": 8.5}})
        scores = get_scores(recommender, 1, candidates=candidates)
        assert scores[near_id] > scores[far_id]


def make_vector_catalogue(item_count):
    """Return a recommender whose items have unit vectors in 3 dimensions, and the vectors."""
    vectors = np.random.default_rng(0).normal(size=(item_count, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    recommender = make_recommender(items="")
    for index, vector in enumerate(vectors.tolist()):
        recommender.put_item(index, {"vector": vector})
    return recommender, vectors


def compute_vector_rates(vectors, preference, rng):
    """Return the click rates of 6 random items, which are high on the side of `preference`."""
    indices = rng.choice(len(vectors), 6, replace=False).tolist()
    return {str(i): HIGH_RATE if vectors[i] @ preference > 0 else LOW_RATE for i in indices}


def test_users_learn_opposite_preferences_over_a_vector_attribute():
    recommender, vectors = make_vector_catalogue(400)
    preferences = np.r_[np.eye(3)[:2], -np.eye(3)[:2]]

    def make_request(rng):
        user = int(rng.integers(4))
        rates = compute_vector_rates(vectors, preferences[user], rng)
        return {"user_id": user, "candidates": list(rates)}, rates

    assert simulate_requests(recommender, make_request, 1000)[-300:].mean() > 0.6


def test_model_learns_the_product_of_a_context_vector_and_an_item_vector():
    recommender, vectors = make_vector_catalogue(400)

    def make_request(rng):
        query = rng.normal(size=3)
        rates = compute_vector_rates(vectors, query, rng)
        return {"context": {"query": query.tolist()}, "candidates": list(rates)}, rates

    assert simulate_requests(recommender, make_request, 1000)[-300:].mean() > 0.6


@pytest.mark.parametrize("number_count", [0, 15])
def test_model_learns_a_profile_category_by_item_category_beside_context_numbers(number_count):
    recommender, counter = make_recommender(items=""), itertools.count()
    for user in range(1000):
        recommender.put_user(user, {"diet": ["vegan", "meat"][user % 2]})

    def make_request(rng):
        user = int(rng.integers(1000))
        features = {f"i{next(counter)}": {"kind": kind} for kind in ("vegan", "meat")}
        context = {f"x{index}": float(rng.normal()) for index in range(number_count)}
        fields = {"user_id": user, "context": context, "candidates": make_candidates(features)}
        return fields, make_rates(features, list(features)[user % 2])

    assert simulate_requests(recommender, make_request, 1000)[-300:].mean() > 0.6


def test_item_shown_repeatedly_in_one_block_counts_as_one_item():
    recommender = make_recommender(items="")
    recommender.put_item("a", {"colour": "red"})
    slates = recommender.rank_batch([{"timestamp": format_day(0)}] * 20)
    recommender.learn_batch(slates, [{"a": 1}] * 20)
    state = recommender.model.state
    model = state.layout.build_component("content", state.get_arrays()).model
    with np.errstate(over="ignore"):
        assert feature_model.get_item_count(model, int(hash_fields({"colour": "red"})[0])) == 1


@pytest.mark.parametrize("attribute", ["price", "brand"])
def test_irrelevant_attribute_costs_new_items_under_two_percent(attribute):
    def measure_accuracy(names):
        """Return how often the pick among three new items has the category of the context."""
        recommender, rng = make_recommender(items=""), np.random.default_rng(0)

        def put_items(prefix):
            for category in range(3):
                values = {"price": rng.integers(100) + 0.99, "brand": f"b{rng.integers(30)}"}
                attributes = {"category": f"c{category}"} | {name: values[name] for name in names}
                recommender.put_item(f"{prefix}-{category}", attributes)
            return [f"{prefix}-{category}" for category in range(3)]

        def make_request(item_ids, category):
            fields = {"context": {"interest": f"c{category}"}, "candidates": item_ids}
            return fields, make_rates(item_ids, item_ids[category])

        known_ids = [put_items(f"known-{index}") for index in range(15)]
        simulate_requests(
            recommender,
            lambda rng: make_request(known_ids[rng.integers(15)], rng.integers(3)),
            1500,
        )
        hits = []
        for index in range(300):
            fields, rates = make_request(put_items(f"new-{index}"), index % 3)
            (item_id,) = recommender.rank(k=1, timestamp=format_day(4), **fields).item_ids
            hits.append(rates[item_id] == HIGH_RATE)
        return np.mean(hits)

    assert measure_accuracy([attribute]) > 0.98 * measure_accuracy([]) > 0.9


def test_explanation_names_the_fields_behind_a_score():
    recommender, counter = make_recommender(items=""), itertools.count()

    def make_request(rng):
        features = {
            f"i{next(counter)}": {"distance": distance + rng.random(), "noise": rng.random()}
            for distance in (1, 9)
        }
        return {"candidates": make_candidates(features)}, make_rates(features, next(iter(features)))

    simulate_requests(recommender, make_request, 600)
    fields = make_request(np.random.default_rng(1))[0] | {"timestamp": format_day(2)}
    _, far = recommender.rank(explain=True, **fields).items
    assert next(iter(far["feature_contributions"])) == "features.distance"
    assert far["feature_contributions"]["features.distance"] < -0.5

    # A contribution is the difference from the same request without that field.
    del fields["candidates"][1]["features"]["distance"]
    fields["candidates"] = fields["candidates"][1:]
    (without,) = recommender.rank(explain=True, **fields).items
    scores = [item["score"] - item["explanation"]["exploration"] for item in (far, without)]
    difference = far["feature_contributions"]["features.distance"]
    assert difference == pytest.approx(scores[0] - scores[1], abs=1e-3)


def test_only_the_first_candidates_of_an_empty_model_skip_their_trial():
    recommender = make_recommender(items="", settings={"exploration.trial_impressions": 50})
    simulate_requests(recommender, lambda rng: ({"candidates": ["early"]}, {"early": 0.5}), 20)
    simulate_requests(recommender, lambda rng: ({"candidates": ["filler"]}, {"filler": 0.5}), 300)
    recommender.learn(recommender.rank(candidates=["late"], timestamp=format_day(1)))
    arms = recommender.model.catalogue.arms.find(["early", "late", "never shown"])
    remaining = recommender.model.state.get_arrays()["features.trial_impressions"][arms]
    assert remaining.tolist() == [0, 49, 50]


def test_plugin_reads_context_features_and_encoded_items(tmp_path):
    def make_request(rng):
        x = float(rng.normal())
        candidates = ["a", {"item_id": "b", "features": {"size": 9.5}}]
        return {"context": {"x": x}, "candidates": candidates}, make_rates("ab", "ab"[x > 0])

    write_distribution(tmp_path)
    with use_plugins(tmp_path):
        recommender = Recommender(make_scenario(policy="feature-product"), seed=0)
        for item_id in "ab":
            recommender.put_item(item_id, {"size": 1.5})
        assert simulate_requests(recommender, make_request, 400)[-200:].mean() > 0.6

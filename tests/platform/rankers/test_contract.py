"""The public contract tests on the built-in rankers, and further tests of every policy."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from localecb import InputError, Recommender, Scenario
from localecb.scenario.ranker_registry import get_builtin_ranker_names
from localecb.testing import RankerContract, make_click_rate, simulate_clicks
from support.data import (
    assert_same_state,
    format_day,
    get_user_ids,
    learn_impression,
    make_recommender,
)


class TestBuiltinRankers(RankerContract):
    @pytest.fixture(autouse=True, params=get_builtin_ranker_names())
    def builtin_name(self, request):
        self.ranker_name = request.param
        self.settings = {"exploration.trial_impressions": 0}
        if "resuming" in request.node.name:
            self.settings["hyperbandit.train_every"] = 70


@pytest.fixture(params=Scenario().policy_names)
def policy(request):
    return request.param


def test_policy_recovers_after_the_best_arm_changes(policy):
    recommender = make_recommender(policy, {"reward.half_life_days": 0.5})
    simulate_clicks(recommender, make_click_rate("c"), 1000)
    click_rates = simulate_clicks(recommender, make_click_rate("f"), 4000, first_day=2.5)
    assert click_rates[-300:].mean() > 0.55


# `trending` reads neither the user nor the context.
@pytest.mark.parametrize("policy", [name for name in Scenario().policy_names if name != "trending"])
def test_policy_learns_opposite_preferences(policy):
    def get_click_rate(request, item_id):
        # These rankers read the user and not the context.
        is_by_user = policy in ("full-cf", "hyperbandit", "item-knn", "sequence")
        group = int(request.user_id) % 2 if is_by_user else request.context["city"] == "x"
        return 0.7 if item_id == "ab"[group] else 0.1

    recommender = make_recommender(policy, items="abcd")
    if policy == "content":
        # It distinguishes items only by their attributes.
        for item_id, vector in zip("abcd", np.eye(4).tolist(), strict=True):
            recommender.put_item(item_id, {"vector": vector})
    assert simulate_clicks(recommender, get_click_rate, 3000)[-400:].mean() > 0.6


def test_resumed_model_has_the_same_state_users_and_catalogue(policy, tmp_path):
    original = make_recommender(policy, {"hyperbandit.train_every": 70})
    simulate_clicks(original, make_click_rate("c"), 200, k=3)
    original.save(tmp_path / "model")
    resumed = Recommender.load(tmp_path / "model", seed=1)
    for recommender in (Recommender(original.model, seed=1), resumed):
        simulate_clicks(recommender, make_click_rate("c"), 200, first_day=1, k=3)
    assert_same_state(original.model, resumed.model)


def test_two_loaded_copies_explore_differently(policy, tmp_path):
    make_recommender(policy, items=[f"i{n}" for n in range(40)]).save(tmp_path / "model")
    first, second = (Recommender.load(tmp_path / "model").rank_batch([{}] * 200) for _ in range(2))
    assert [slate.item_ids for slate in first] != [slate.item_ids for slate in second]


@pytest.mark.parametrize("value", [float("nan"), "NaN", float("inf"), 1e308, [[1]], {"a": 1}])
def test_rank_rejects_an_invalid_context_value_by_field_name(policy, value):
    with pytest.raises(InputError) as error:
        make_recommender(policy).rank("u", context={"heat": value})
    assert error.value.field == "context.heat"


def test_ids_are_kept_as_written(policy):
    recommender = make_recommender(policy, items=[])
    slate = recommender.rank(7, 10, candidates=[7, "7", "007", 2**53 + 1, "김밥"])
    assert sorted(slate.item_ids) == sorted(["7", "007", "9007199254740993", "김밥"])
    recommender.learn(slate, {7: 1})
    assert get_user_ids(recommender.model) == ["7"]


@pytest.mark.parametrize("eligible_count", [0, 1, 2])
def test_slate_has_every_eligible_item_once_and_no_excluded_one(policy, eligible_count):
    recommender = make_recommender(policy)
    simulate_clicks(recommender, make_click_rate("a"), 200)
    eligible_ids = list("bc"[:eligible_count])
    slate = recommender.rank(1, 3, candidates=["a", *eligible_ids, *eligible_ids], exclude=["a"])
    assert sorted(slate.item_ids) == eligible_ids
    slate = recommender.rank(1, 3, exclude=list(set("abcdefgh") - set(eligible_ids)))
    assert sorted(slate.item_ids) == eligible_ids


def test_ties_do_not_depend_on_candidate_order(policy):
    slates = make_recommender(policy).rank_batch([{"k": 1, "candidates": list("uvwxyz")}] * 3000)
    counts = Counter(slate.item_ids[0] for slate in slates)
    assert 420 < min(counts.values()) <= max(counts.values()) < 580


def test_retiring_and_restoring_an_arm_leaves_other_rows_unchanged(policy):
    recommender = make_recommender(policy)
    simulate_clicks(recommender, make_click_rate("c"), 200)
    slate = recommender.rank(1, 1, candidates=["c"], timestamp=format_day(1))
    other_arms = recommender.model.catalogue.arms.find("abd")
    expected = recommender.model.state.get_arm_rows(other_arms)
    recommender.retire_item("c")
    assert "c" not in recommender.rank(1, 8).item_ids
    assert "c" not in recommender.rank(1, 8, candidates=["c", "a"]).item_ids
    recommender.learn(slate, {"c": 1})
    recommender.put_item("c")
    assert "c" in recommender.rank(1, 8).item_ids
    for name, rows in recommender.model.state.get_arm_rows(other_arms).items():
        assert np.array_equal(rows, expected[name])


def test_new_arm_is_shown_within_500_slots(policy):
    item_ids = [f"i{n}" for n in range(200)]
    recommender = make_recommender(policy, {"exploration.trial_impressions": 5}, items=item_ids)
    requests = [{"k": 1, "candidates": [i], "timestamp": format_day(0)} for i in item_ids] * 5
    recommender.learn_batch(recommender.rank_batch(requests), [{}] * 1000)
    simulate_clicks(recommender, make_click_rate("i3"), 1500, k=10)
    recommender.put_item("new")
    slates = recommender.rank_batch([{"user_id": 1, "k": 10}] * 50)
    assert any("new" in slate.item_ids for slate in slates)


def test_rewards_must_be_in_the_declared_range(policy):
    recommender = make_recommender(policy)
    learn_impression(recommender, "a", 0.3)
    for reward in (-1, 250):
        with pytest.raises(InputError, match=r"range \[0, 1\]"):
            learn_impression(recommender, "a", reward)
    recommender = make_recommender(policy, {"reward.range": [-1, 250]}, items="ab")
    for _ in range(30):
        learn_impression(recommender, "a", -1)
        learn_impression(recommender, "b", 250)
    slates = recommender.rank_batch([{"user_id": "u", "timestamp": format_day(0.5)}] * 50)
    assert Counter(slate.item_ids[0] for slate in slates)["b"] > 40


def test_new_process_ranks_identically_without_importing_ray(tmp_path):
    recommender = make_recommender()
    simulate_clicks(recommender, make_click_rate("c"), 100)
    recommender.save(tmp_path / "model")
    program = (
        "import sys, localecb\n"
        "recommender = localecb.Recommender.load(sys.argv[1], seed=3)\n"
        f"print(recommender.rank(1, timestamp={format_day(1)!r}).items)\n"
        "assert 'ray' not in sys.modules"
    )
    stdout = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"], text=True)
    expected = Recommender(recommender.model, seed=3).rank(1, timestamp=format_day(1)).items
    assert stdout.strip() == str(expected)

"""Ranker plug-ins in one process: scenarios, training, replay, storage and errors."""

import json
import pickle
from typing import ClassVar

import numpy as np
import pytest

from localecb import InputError, Recommender, Scenario, load_scenario, read_log
from localecb.core.jit import compute_cache_key
from localecb.errors import RankerError
from localecb.evaluation.replay.runner import run_replay
from localecb.evaluation.replay.streaming import build_stream, compute_normalised_reward
from localecb.model.serialization import load_model
from localecb.model.state import ModelState
from localecb.pipeline.health import check_rankers
from localecb.scenario.ranker_registry import get_builtin_ranker_names, load_ranker_class
from localecb.scenario.reference import describe_settings, select_changeable_settings
from localecb.testing import RankerContract, get_state_arrays, make_click_rate, simulate_clicks
from support.data import (
    format_day,
    learn_impression,
    make_check_in_log,
    make_impression_log,
    make_recommender,
    make_scenario,
)
from support.plugins import use_plugins

WITH_FAULTY = {"ensemble.weights.faulty": 0.25}


@pytest.fixture(autouse=True)
def plugins(plugin_directory, fault_file):
    with use_plugins(plugin_directory):
        yield


class TestRankerWithSegmentAndModelArrays(RankerContract):
    ranker_name: ClassVar[str] = "faulty"


def get_scores(recommender):
    slate = recommender.rank(1, 8, timestamp=format_day(1))
    return {item["item_id"]: item["score"] for item in slate.items}


def test_installed_plugins_do_not_change_the_default_scenario():
    assert Scenario().stored_ranker_names == get_builtin_ranker_names()
    assert load_scenario(None, ["reward.threshold=3"]).plugin_names == []
    assert make_scenario({"affinity.smoothing": 3}).plugin_names == []


def test_plugin_settings_are_validated_described_and_serialised():
    scenario = load_scenario(None, ["ensemble.weights.two-tower=1", "two_tower.width=4"])
    assert (scenario.plugin_names, scenario.two_tower.width) == (["two-tower"], 4)
    assert Scenario.model_validate_json(scenario.model_dump_json()) == scenario
    assert pickle.loads(pickle.dumps(scenario)) == scenario
    assert describe_settings(scenario)["two_tower.width"] == "Length of each tower's output."
    assert "two_tower.width" in scenario.get_tuning_space(is_extended=False)
    settings = {"two_tower.width": 4, "serving.replicas.two-tower": [1, 2], "full_cf.alpha": 1}
    assert list(select_changeable_settings(settings)) == list(settings)[1:]
    assert scenario.with_settings(settings).serving.get_replica_range("two-tower") == (1, 2)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("affinity.smoothing=-1", "affinity.smoothing: Input should be greater than 0"),
        ("affinity.smothing=1", "did you mean 'affinity.smoothing'"),
        (
            "ensemble.weights.afinity=1",
            "ranker 'afinity' is not installed.*did you mean 'affinity'",
        ),
        ("ensemble.weights.unimportable=1", "'unimportable' cannot be loaded.*localecb_absent"),
        ("ensemble.weights.misnamed=1", "'misnamed' cannot be loaded.*its `name` is 'faulty'"),
        ("ensemble.weights.reward=1", "ranker 'reward' has a reserved name"),
    ],
)
def test_bad_plugin_settings_raise_an_error_that_names_them(assignment, message):
    with pytest.raises(InputError, match=message):
        load_scenario(None, [assignment])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("declare_state", "declare_state: ZeroDivisionError: injected fault"),
        ("dtype", "declare_state: .*'counts' must be float32"),
        ("fit", "fit: ZeroDivisionError"),
        ("update", "update: ZeroDivisionError"),
        ("predict", "predict: ZeroDivisionError"),
        ("nan", "predict: .*the mean must be finite"),
        ("shape", r"predict: .*the mean must have shape \(8,\), not \(8, 1\)"),
        ("write", "predict: .*read-only"),
    ],
)
def test_training_with_a_faulty_plugin_raises_an_error_that_names_it(fault_file, fault, message):
    fault_file.write_text(fault)
    with pytest.raises(RankerError, match=f"^ranker 'faulty' failed in {message}"):
        Recommender.train(read_log(make_impression_log(100), make_scenario(WITH_FAULTY)))


@pytest.mark.parametrize(
    ("fault", "test_name"),
    [
        ("other rows", "test_sharded_update_equals_a_single_process"),
        ("batch", "test_prediction_does_not_depend_on_the_batch"),
    ],
)
def test_contract_rejects_a_ranker_that_breaks_it(fault_file, fault, test_name):
    recommender = make_recommender(settings=WITH_FAULTY)
    simulate_clicks(recommender, make_click_rate("c"), 100)
    fault_file.write_text(fault)
    with pytest.raises(AssertionError, match="Not equal"):
        getattr(TestRankerWithSegmentAndModelArrays(), test_name)(recommender)


def test_check_rankers_changes_no_state():
    recommender = make_recommender(settings=WITH_FAULTY | {"ensemble.weights.two-tower": 1})
    simulate_clicks(recommender, make_click_rate("c"), 100)
    expected = {name: array.copy() for name, array in get_state_arrays(recommender.model).items()}
    check_rankers(recommender.model)
    np.testing.assert_equal(get_state_arrays(recommender.model), expected)


def test_affinity_matches_a_plain_calculation():
    recommender = make_recommender("affinity", items="ab")
    embeddings = recommender.model.state.get_arrays()["features.item_embedding"][1:3].astype(float)
    clicks, impressions, residuals = np.ones(2), np.full(2, 10.0), 0
    for arm, reward in [(0, 1), (0, 0), (1, 1), (0, 1)]:
        residuals += (reward - clicks[arm] / impressions[arm]) * embeddings[arm]
        clicks[arm] += reward
        impressions[arm] += 1
        learn_impression(recommender, "ab"[arm], reward, user=1)
    expected = clicks / impressions + embeddings @ residuals / 14 + 0.5 / np.sqrt(impressions)
    assert get_scores(recommender) == pytest.approx(
        dict(zip("ab", expected, strict=True)), abs=1e-5
    )


def test_minibatch_training_gives_a_plugin_every_outcome_once():
    table = make_impression_log(700)
    arrays = get_state_arrays(Recommender.train(read_log(table, make_scenario(WITH_FAULTY))).model)
    click_count = table["reward"].to_numpy().sum()
    assert arrays["faulty.total_clicks"].sum() == pytest.approx(click_count, rel=1e-4)
    assert arrays["faulty.segment_clicks"].sum() == pytest.approx(click_count, rel=1e-4)
    assert (arrays["faulty.counts"][:, 0] - 1).sum() == pytest.approx(click_count, rel=1e-4)


def test_replay_with_plugins_earns_as_much_as_the_compiled_loop():
    def compute_reward(policy, settings):
        stream = build_stream(read_log(make_check_in_log(6000), make_scenario(settings)))
        return compute_normalised_reward(stream, run_replay(stream, policy).chosen_indices)[-1]

    weights = {"ensemble.weights.affinity": 0.25, "ensemble.weights.two-tower": 0.25}
    assert compute_reward("localecb", weights) > 0.97 * compute_reward("localecb", {})
    assert compute_reward("affinity", {}) > 2


def test_ensemble_learns_the_weight_of_a_plugin():
    weights = dict.fromkeys(get_builtin_ranker_names(), 0) | {"semi-ts": 1, "faulty": 0.01}
    recommender = make_recommender(settings={"ensemble": {"weights": weights, "habits": False}})
    initial_weight = recommender.weights["faulty"]
    simulate_clicks(recommender, make_click_rate("c"), 400, k=4)
    assert recommender.weights["faulty"] > initial_weight + 0.1


def test_loading_rejects_another_state_version(tmp_path, monkeypatch):
    make_recommender(settings=WITH_FAULTY).save(tmp_path / "model")
    manifest = json.loads((tmp_path / "model/model.json").read_text())
    assert manifest["rankers"]["faulty"] == {"type": "localecb_faulty:Faulty", "state_version": 1}
    monkeypatch.setattr(load_ranker_class("faulty"), "state_version", 2)
    with pytest.raises(RankerError, match=r"'faulty' has state_version 2, .* saved with 1"):
        Recommender.load(tmp_path / "model")


def test_stored_model_loads_with_equal_scores_into_a_layout_with_another_ranker(tmp_path):
    """This is what happens to stored models when a release adds a built-in ranker."""
    recommender = make_recommender()
    simulate_clicks(recommender, make_click_rate("c"), 200, k=3)
    recommender.save(tmp_path / "model")
    scenario = recommender.model.scenario.with_settings({"ensemble.weights.affinity": 0.25})
    extended = Recommender(load_model(tmp_path / "model", ModelState(scenario)))
    assert extended.weights == recommender.weights | {"affinity": 0}
    assert get_scores(extended) == pytest.approx(get_scores(recommender), abs=1e-5)
    simulate_clicks(extended, make_click_rate("c"), 40, first_day=1)
    assert extended.model.state.get_user_rows(["1"])["affinity.user_impressions"] > 0


def test_kernel_cache_key_follows_only_plugins_with_compiled_code(plugin_directory):
    path = plugin_directory / "localecb_faulty.py"
    source, keys = path.read_text(), []
    try:
        for suffix in (
            "",
            "# a comment",
            "# inline_jit\nCONSTANT = 1",
            "# inline_jit\nCONSTANT = 2",
        ):
            path.write_text(source + suffix)
            keys.append(compute_cache_key())
    finally:
        path.write_text(source)
    assert keys[0] == keys[1]
    assert len(set(keys[1:])) == 3

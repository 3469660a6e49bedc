"""The built-in search spaces, space files, and the settings of ranker plug-ins in both."""

import json
import os
import subprocess
import sys

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from localecb import InputError
from localecb_tune.space import SearchSpace
from support.data import make_scenario

WEIGHT_KEYS = [
    f"ensemble.weights.{name}" for name in ("semi-ts", "full-cf", "full-linucb", "hyperbandit")
]
SMALL_DISTRIBUTIONS = {
    "hyperbandit.rank": CategoricalDistribution(["1", "3", "5", "10", "null"]),
    "hyperbandit.train_every": CategoricalDistribution(["1000", "2000", "5000"]),
    "ensemble.kind": CategoricalDistribution(['"fixed"', '"learned"']),
    **dict.fromkeys(WEIGHT_KEYS, FloatDistribution(0.001, 0.999)),
}
FULL_DISTRIBUTIONS = SMALL_DISTRIBUTIONS | {
    "hyperbandit.learning_rate": FloatDistribution(0.0003, 0.01, log=True),
    "hyperbandit.ridge": FloatDistribution(0.03, 3, log=True),
    "ensemble.optimism": FloatDistribution(0, 1.5),
    "reward.half_life_days": FloatDistribution(7, 365, log=True),
    "semi_ts.smoothing": FloatDistribution(0.5, 20, log=True),
    "full_cf.factors": IntDistribution(8, 48),
    "full_cf.user_variance": FloatDistribution(0.1, 3, log=True),
    "full_cf.arm_variance": FloatDistribution(0.01, 0.5, log=True),
    "full_linucb.alpha": FloatDistribution(0, 1),
    "full_linucb.ridge": FloatDistribution(0.1, 10, log=True),
    "full_linucb.number_variance": FloatDistribution(0.03, 3, log=True),
    "full_linucb.category_variance": FloatDistribution(0.02, 2, log=True),
    "content.number_variance": FloatDistribution(0.03, 3, log=True),
    "content.category_variance": FloatDistribution(0.02, 2, log=True),
    "content.user_variance": FloatDistribution(0.005, 0.5, log=True),
    "item_knn.history_bytes": CategoricalDistribution(["1024", "4096", "16384"]),
    "item_knn.neighbours": CategoricalDistribution(["64", "256", "1024"]),
    "trending.half_life_days": FloatDistribution(0.02, 1, log=True),
    "sequence.length": CategoricalDistribution(["32", "128", "512"]),
}
PLUGIN_SOURCE = """
from localecb.rankers.base import Ranker, RankerSettings


class TunableSettings(RankerSettings):
    alpha: float = 0.5
    depth: int = 2


class TunableRanker(Ranker):
    name = "tunable-ranker"
    Settings = TunableSettings
    tuning_space = {"alpha": {"uniform": [0, 1]}}
    extended_tuning_space = {"depth": {"integer": [1, 4]}}
"""
LIST_KEYS_SCRIPT = """
import json, sys
from localecb import load_scenario
from localecb_tune.space import SearchSpace

scenario = load_scenario(None, sys.argv[2:])
spaces = (SearchSpace.from_source(source, scenario) for source in ("small", "full", sys.argv[1]))
print(json.dumps([list(space.distributions) for space in spaces]))
"""


def list_keys_with_plugin(directory, *assignments):
    """Return the keys of `small`, `full` and a space file, in a process that has the plug-in."""
    (directory / "tunable_ranker.py").write_text(PLUGIN_SOURCE)
    metadata_directory = directory / "tunable_ranker-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: tunable-ranker\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[localecb.rankers]\ntunable-ranker = tunable_ranker:TunableRanker\n"
    )
    space_path = directory / "space.yaml"
    space_path.write_text("tunable_ranker.depth: {choice: [1, 2]}")
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(
        [sys.executable, "-c", LIST_KEYS_SCRIPT, space_path, *assignments],
        env=os.environ | {"PYTHONPATH": python_path},
    )
    return [set(keys) for keys in json.loads(output)]


@pytest.mark.parametrize(
    ("name", "expected"), [("small", SMALL_DISTRIBUTIONS), ("full", FULL_DISTRIBUTIONS)]
)
def test_builtin_space_includes_the_builtin_rankers_distributions(name, expected):
    assert SearchSpace.from_source(name, make_scenario()).distributions == expected


def test_builtin_spaces_include_a_plugin_that_is_in_the_scenario(tmp_path):
    small_keys, full_keys, file_keys = list_keys_with_plugin(
        tmp_path, "ensemble.weights.tunable-ranker=0.25"
    )
    plugin_keys = {"tunable_ranker.alpha", "ensemble.weights.tunable-ranker"}
    assert small_keys == {*SMALL_DISTRIBUTIONS, *plugin_keys}
    assert full_keys == {*FULL_DISTRIBUTIONS, *plugin_keys, "tunable_ranker.depth"}
    assert file_keys == {"tunable_ranker.depth"}


def test_builtin_spaces_exclude_a_plugin_that_is_only_installed(tmp_path):
    small_keys, full_keys, _ = list_keys_with_plugin(tmp_path)
    assert (small_keys, full_keys) == (set(SMALL_DISTRIBUTIONS), set(FULL_DISTRIBUTIONS))


def test_decoded_point_has_parsed_choices_and_weights_that_sum_to_one():
    space = SearchSpace.from_source("small", make_scenario())
    point = {"hyperbandit.rank": "null", "ensemble.kind": '"fixed"'}
    settings = space.decode_point(
        point | dict(zip(WEIGHT_KEYS, (0.5, 0.5, 0.75, 0.9375), strict=True))
    )
    assert (settings["hyperbandit.rank"], settings["ensemble.kind"]) == (None, "fixed")
    assert [settings[key] for key in WEIGHT_KEYS] == [0.125, 0.125, 0.25, 0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "must map dotted setting names"),
        ("seed: {integer: [0, 9]}", "seed cannot be tuned"),
        ("ensemble.optimism: {normal: [0, 1]}", "ensemble.optimism: expected .* not {'normal'"),
        ("full_cf.factors: {integer: [0, 8]}", "full_cf.factors"),
        ("full_cf.factor: {integer: [1, 8]}", "unknown setting 'full_cf.factor'"),
    ],
)
def test_invalid_space_file_raises_an_input_error(tmp_path, text, message):
    (tmp_path / "space.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        SearchSpace.from_source(str(tmp_path / "space.yaml"), make_scenario())

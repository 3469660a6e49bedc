"""Loading and validating scenarios, and the file format of a saved model."""

import pytest

from localecb import InputError, Recommender, Scenario, load_scenario
from localecb.scenario import list_preset_names
from support.data import make_recommender


@pytest.mark.parametrize("preset", list_preset_names())
def test_presets_load_and_round_trip_through_json(preset):
    scenario = load_scenario(preset)
    assert Scenario.model_validate_json(scenario.model_dump_json()) == scenario != Scenario()


def test_overrides_apply_and_ids_and_times_are_not_parsed_as_numbers(tmp_path):
    path = tmp_path / "scenario.yaml"
    path.write_text("rules: {exclude: [007, 7]}\nfeatures: {day_parts: [06:00, 11:30]}\nseed: 3")
    scenario = load_scenario(path, ["seed=4", "reward.range=[-1, 1e3]", "hyperbandit.rank=null"])
    assert scenario.rules.exclude == ["007", "7"]
    assert scenario.seed == 4
    assert scenario.reward.range == (-1, 1000)
    day_parts = [start.isoformat("minutes") for start in scenario.features.day_parts]
    assert day_parts == ["06:00", "11:30"]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("reward.windw_seconds=1", "did you mean 'reward.window_seconds'"),
        ("shards=0", "shards: Input should be greater"),
        ("reward.range=[1, 5]", "default 0 is outside"),
        ("timezone=Mars/Olympus", "unknown time zone"),
        ("seed", "KEY=VALUE"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_invalid_setting_raises_input_error_with_the_cause(assignment, message):
    with pytest.raises(InputError, match=message):
        load_scenario(None, [assignment])


def test_saved_model_has_only_data_files_and_is_verified(tmp_path):
    recommender, model_directory = make_recommender(), tmp_path / "model"
    recommender.put_user("u", {"age": 30})
    for _ in range(2):
        recommender.save(model_directory)
    suffixes = {path.suffix for path in model_directory.iterdir()}
    assert suffixes == {".json", ".parquet", ".safetensors"}
    (model_directory / "items.parquet").write_text("corrupt")
    with pytest.raises(InputError, match=r"items\.parquet"):
        Recommender.load(model_directory)
    with pytest.raises(InputError, match="not a saved model"):
        recommender.save(tmp_path)

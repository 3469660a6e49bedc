"""From a log to a version: `init`, `prepare`, `replay`, `train`, `tune` and `reproduce`."""

import gc
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from localecb import Scenario, read_log
from support.data import (
    DATA_DIRECTORY,
    format_day,
    make_check_in_log,
    make_impression_log,
    requires_public_data,
)
from support.processes import LOCALECB_COMMAND


@pytest.fixture
def check_in_csv(tmp_path):
    csv.write_csv(make_check_in_log(), tmp_path / "log.csv")
    return tmp_path / "log.csv"


def list_artifact_paths(registry, run_id):
    return {entry.path for entry in registry.client.list_artifacts(run_id)}


def list_child_runs(registry, run_id):
    experiment_id = registry.client.get_run(run_id).info.experiment_id
    return registry.client.search_runs([experiment_id], f"tags.mlflow.parentRunId = '{run_id}'")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["train", "missing.csv"], "missing.csv"),
        (["train", "LOG", "--set", "columns.item_id=sku"], "'sku'"),
        (["train", "LOG", "--set", "shard=3"], "'shard'"),
        (["train", "LOG", "--scenario", "fourquare"], "'foursquare'"),
        (["replay", "LOG", "--policy", "semi_ts"], "'semi-ts'"),
        (["tune", "LOG", "--metric", "recall"], "'recall@5'"),
        (["evaluate", "LOG", "--target", "uniform"], "no reward column"),
        (["serve"], "localecb train"),
        (["promote"], "localecb train"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(
    run_command, check_in_csv, arguments, expected_text
):
    arguments = [check_in_csv if token == "LOG" else token for token in arguments]
    assert expected_text in run_command(*arguments, code=2)["error"]["message"]


@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_help_imports_no_slow_library(flag):
    program = f"""
import contextlib, sys
from localecb_jobs.cli.main import main
with contextlib.suppress(SystemExit):
    main([{flag!r}])
assert not {{"numba", "numpy", "pydantic", "rich"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "replay" in subprocess.check_output([*LOCALECB_COMMAND, flag], text=True)
    assert "--policy" in subprocess.check_output([*LOCALECB_COMMAND, "replay", flag], text=True)


def test_replay_reports_every_policy(run_command, check_in_csv, registry):
    result = run_command("replay", check_in_csv, "--seeds", 2)
    assert [row["policy"] for row in result["results"]] == list(Scenario().policy_names)
    assert all(
        set(row) == {"policy", "events", "nar", "nar_std", "seconds"} for row in result["results"]
    )
    assert result["results"][-1]["nar"] > 10
    assert "Normalised accumulated reward.png" in list_artifact_paths(registry, result["run_id"])
    ensemble, popular = run_command(
        "replay", check_in_csv, "--protocol", "next-day", "--policy", "localecb", "popular"
    )["results"]
    assert ensemble["recall@10"] > 2 * popular["recall@10"]


def test_train_registers_a_version_that_mlflow_can_rank_with(run_command, check_in_csv, registry):
    import mlflow

    first = run_command("train", check_in_csv)
    second = run_command("train", check_in_csv, "--set", "seed=1")
    assert (first["version"], second["version"]) == (1, 2)
    status = run_command("status")
    assert status["aliases"] == {"champion": 1, "challenger": 2}
    assert status["journal"] == {"offset": 0, "decisions": 0, "feedback": 0}
    mlflow_run = registry.client.get_run(first["run_id"])
    assert mlflow_run.data.params["hyperbandit.train_every"] == "2000"
    assert mlflow_run.data.metrics["rows"] == 4000
    dataset = mlflow_run.inputs.dataset_inputs[0].dataset
    assert dataset.digest == registry.get_version_tags("1")["data digest"]
    assert not list(registry.home.rglob("*.pkl"))

    model = mlflow.pyfunc.load_model("models:/localecb@champion")
    requests = pd.DataFrame({"user_id": range(40), "k": 3, "timestamp": format_day(41)})
    rows = make_check_in_log().to_pandas().astype(str)
    frequent_items = [
        set(rows[rows.user_id == str(user)].item_id.value_counts()[:4].index) for user in range(40)
    ]
    hits = [
        ranking["items"][0]["item_id"] in item_ids
        for ranking, item_ids in zip(model.predict(requests), frequent_items, strict=True)
    ]
    assert np.mean(hits) > 0.9


def test_init_proposes_a_scenario_that_reads_the_log(run_command, tmp_path):
    column_names = {
        "user_id": "Customer ID",
        "item_id": "SKU",
        "timestamp": "Created at",
        "reward": "Clicked",
    }
    log_path, scenario_path = tmp_path / "shop.csv", tmp_path / "shop.yaml"
    csv.write_csv(make_impression_log(200).rename_columns(column_names), log_path)
    run_command("init", log_path, "--output", scenario_path)
    log = read_log(log_path, scenario_path)
    assert (len(log), log.scenario.columns.context, log.rewards.max()) == (600, ["area"], 1)
    assert "# Column of item ids." in scenario_path.read_text()
    run_command("init", log_path, "--output", scenario_path, code=2)


def test_prepare_accounts_for_every_row_and_reuses_its_output(ray, run_command, tmp_path, registry):
    log_directory = tmp_path / "logs"
    log_directory.mkdir()
    for part in range(2):
        csv.write_csv(make_impression_log(300, seed=part), log_directory / f"{part}.csv")
    with (log_directory / "1.csv").open("a") as file:
        file.write("cut,short\n")
    result = run_command("prepare", log_directory)
    assert [result[f"rows_{kind}"] for kind in ("read", "kept", "rejected")] == [1801, 1800, 1]
    rejected_row = json.loads(Path(result["rejected_file"]).read_text())
    assert rejected_row == {"file": "1.csv", "line": 902, "reason": "has 2 fields, not 10"}
    assert pq.read_table(result["output"]).num_rows == 1800
    with pytest.warns(match="1 rows were rejected"):
        raw_log = read_log(log_directory)
    assert (read_log(result["output"]).item_indices == raw_log.item_indices).all()
    artifact_paths = list_artifact_paths(registry, result["run_id"])
    assert {"data report.json", "Context check.png"} <= artifact_paths
    assert run_command("prepare", log_directory)["reused"]

    strict_options = ["--set", "files.max_rejected=0", "--output", tmp_path / "out"]
    error = run_command("prepare", log_directory, *strict_options, code=2)["error"]
    assert "line 902" in error["message"]
    assert {path.name for path in tmp_path.iterdir()} == {"home", "logs"}


@requires_public_data
@pytest.mark.parametrize(
    ("path", "preset", "kept_count", "rejected_count"),
    [
        ("foursquare/tky-head.csv.gz", "foursquare", 8261, 1),
        ("kuairand/log.csv.gz", "kuairand", 94_784, 0),
        ("open-bandit/bts.csv.gz", "open-bandit", 10_000, 0),
    ],
)
def test_prepare_and_train_accept_public_logs(
    ray, run_command, path, preset, kept_count, rejected_count
):
    result = run_command("prepare", DATA_DIRECTORY / path, "--scenario", preset)
    assert (result["rows_kept"], result["rows_rejected"]) == (kept_count, rejected_count)
    assert run_command("train", result["output"], "--scenario", preset)["version"] == 1


@requires_public_data
def test_prepare_keeps_every_slot_of_the_dsjson_samples(ray, run_command):
    paths = sorted((DATA_DIRECTORY / "dsjson").glob("*.json"))
    assert paths
    for path in paths:
        result = run_command("prepare", path, "--scenario", "dsjson")
        decisions = map(json.loads, path.read_text().strip().splitlines())
        slot_count = sum(len(decision.get("_outcomes", [decision])) for decision in decisions)
        assert (result["rows_kept"], result["rows_rejected"]) == (slot_count, 0)


def test_reproduce_nests_its_runs_and_compares_its_variants(
    ray, run_command, check_in_csv, registry
):
    result = run_command("reproduce", check_in_csv, "--only", "updates", "--seeds", 3)
    full, *_, neither = result["experiments"]["updates"]
    assert full["p"] is None
    assert full["nar"] > 2 * neither["nar"]
    assert neither["p"] < 0.05
    (experiment_run,) = list_child_runs(registry, result["run_id"])
    run_id = experiment_run.info.run_id
    assert len(list_child_runs(registry, run_id)) == 4
    assert {"table.json", "Over time.png"} <= list_artifact_paths(registry, run_id)


def test_interrupted_sweep_resumes_without_repeating_trials(
    ray, run_command, check_in_csv, registry, monkeypatch
):
    from localecb_jobs.training import tune

    log_trial = tune._log_trial

    def log_and_interrupt(job, trial_number, *arguments):
        log_trial(job, trial_number, *arguments)
        if trial_number == 2:
            signal.raise_signal(signal.SIGINT)

    run_command("train", check_in_csv)
    with monkeypatch.context() as patch:
        patch.setattr(tune, "_log_trial", log_and_interrupt)
        run_command("tune", check_in_csv, "--trials", 6, code=130)
    # A real command exits here. In this process, Tune frees its trials' CPUs only when collected.
    gc.collect()
    result = run_command("tune", check_in_csv, "--trials", 6)
    assert (result["trials"], result["trials_resumed"], result["alias"]) == (6, 2, "challenger")
    trial_ids = [
        child_run.data.tags["trial"]
        for child_run in list_child_runs(registry, result["run_id"])
        if "trial" in child_run.data.tags
    ]
    assert len(trial_ids) == len(set(trial_ids)) == 6
    total_weight = sum(value for key, value in result["settings"].items() if "weights" in key)
    assert total_weight == pytest.approx(1, abs=1e-3)
    artifact_paths = list_artifact_paths(registry, result["run_id"])
    assert {"Accuracy against diversity.png", "Effect of hyperbandit rank.png"} <= artifact_paths
    assert registry.get_version_tags("2")["sweep run"] == result["run_id"]

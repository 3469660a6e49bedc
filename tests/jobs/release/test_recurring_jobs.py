"""`snapshot` and `retrain`, and the checks on a job that is submitted to Ray."""

import time

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from localecb import City
from localecb.journal import compaction
from localecb.journal.records import Erasure, ProfileChange
from localecb.model.serialization import load_model
from localecb.online.learner import Learner
from localecb.storage.registry import Registry
from localecb_jobs.cli.main import main
from support.data import assert_same_state, get_user_ids
from support.homes import load_current_learner
from support.traffic import add_traffic

CITY = City(users=100, items=20, venues=60)


@pytest.fixture
def registry(run_command, tmp_path):
    """The registry of a home with one version, trained on `log.csv`."""
    rng = np.random.default_rng(0)
    csv.write_csv(CITY.log(CITY.visits(300, 0, 7, rng), 2, rng), tmp_path / "log.csv")
    run_command("train", tmp_path / "log.csv")
    return Registry(tmp_path / "home", "localecb")


def test_chained_snapshots_equal_a_single_pass_over_the_journal(run_command, registry, journal):
    assert run_command("snapshot")["version"] is None
    for week, version in enumerate((2, 3, 4), 1):
        clicks = add_traffic(journal, CITY, 200, first_day=7 * week)
        journal.append([Erasure(f"user-{week}")])
        old_directory = registry.fetch_files("2") if version == 4 else None
        result = run_command("snapshot", "--keep", 1)
        assert (result["version"], result["decisions"]) == (version, 200)
        assert result["reward per slot"] == pytest.approx(clicks.mean())
    assert (result["deleted"], old_directory.exists()) == ([2], False)
    assert run_command("snapshot")["version"] is None
    assert registry.get_aliases() == {"champion": "1"}

    single_pass_learner = Learner.from_model(load_model(registry.fetch_files("1")), journal)
    latest_snapshot = load_model(registry.fetch_files("4"))
    single_pass_learner.replay_journal(journal)
    assert_same_state(single_pass_learner.model, latest_snapshot)
    assert "user-3" not in get_user_ids(latest_snapshot)


def test_retraining_is_gated_and_idempotent(run_command, registry, journal, tmp_path):
    assert run_command("retrain")["version"] is None
    rng = np.random.default_rng(0)
    csv.write_csv(CITY.generate_links(rng), tmp_path / "links.csv")
    pq.write_table(
        CITY.generate_interface_log(CITY.visits(99, 8, 1, rng), 3, rng), tmp_path / "a.parquet"
    )
    transfer_arguments = (
        "--other-interfaces",
        tmp_path / "a.parquet",
        "--set",
        "interfaces.links=links.csv",
    )
    add_traffic(journal, CITY, 500)
    first = run_command("retrain", *transfer_arguments)
    second = run_command("retrain", *transfer_arguments)
    assert (first["version"], first["verdict"], first["decisions"]) == (2, "cannot tell", 100)
    assert (first["added"] > 0, second["added"], second["version"]) == (True, 0, 2)
    assert registry.get_aliases() == {"champion": "1"}

    add_traffic(journal, CITY, 80_000, first_day=15)
    assert run_command("retrain", tmp_path / "log.csv")["promoted"]
    assert not run_command("retrain", tmp_path / "log.csv")["promoted"]
    assert registry.get_aliases() == {"champion": "3", "previous": "1"}

    compaction.set_reader_offset(journal, "a learner", journal.get_totals().offset)
    assert compaction.trim_journal(journal, time.time() - 0.01) > 0
    assert run_command("transfer", *transfer_arguments[1:])["added"] == 0


def test_retraining_keeps_profiles_from_the_first_log_and_the_journal(
    run_command, registry, journal
):
    add_traffic(journal, CITY, 300)
    journal.append([ProfileChange("newcomer", {"age": 31}), Erasure("user-1")])
    result = run_command("retrain", "--set", "features.context_dimensions=8", code=2)
    assert "profiles would be lost" in result["error"]["message"]
    assert run_command("retrain")["version"] == 2

    first = load_model(registry.fetch_files("1"))
    second = load_current_learner(registry.home, 2).model

    def get_profiles(model, user_ids):
        return model.state.get_user_rows(user_ids)["features.profile_vector"]

    retained_user_ids = [user_id for user_id in get_user_ids(first) if user_id != "user-1"]
    assert get_profiles(first, retained_user_ids).any(1).all()
    assert np.array_equal(
        get_profiles(first, retained_user_ids), get_profiles(second, retained_user_ids)
    )
    assert get_profiles(second, ["newcomer", "user-1"]).any(1).tolist() == [True, False]


def test_ray_job_rejects_relative_home_and_output(run_command, monkeypatch, tmp_path, capsys):
    assert run_command("export", "--submit", code=2)["error"]["field"] == "output"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert main(["status"]) == 2
    assert "MLFLOW_TRACKING_URI" in capsys.readouterr().err

"""A home's stored data: relocation, erasure of users, retention and format checks."""

import hashlib
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import csv
from safetensors.numpy import load_file, save_file

from localecb import City, InputError, Recommender, read_log
from localecb.filesystem.directories import create_temp_directory
from localecb.journal import compaction
from localecb.journal.records import Decision, Erasure, FeedbackRecord, ItemChange, Watermark
from localecb.journal.store import Journal
from localecb.model import serialization
from localecb.simulation.city import START_TIMESTAMP
from localecb_serve.config.service_config import create_service_config
from support.data import assert_same_state, get_user_ids, make_impression_log
from support.homes import enforce_retention, load_current_learner, save_snapshot
from support.lifecycle import find_files_with_users
from support.processes import reserve_port, run_server, wait_until
from support.traffic import add_traffic

CITY = City(users=100, items=20)


@pytest.fixture
def log_path(run_command, tmp_path):
    rng = np.random.default_rng(0)
    csv.write_csv(CITY.log(CITY.visits(600, 0, 7, rng), 2, rng), tmp_path / "log.csv")
    run_command("train", tmp_path / "log.csv")
    return tmp_path / "log.csv"


def make_decision(decision_id, user_id="u"):
    return Decision(
        decision_id, user_id, START_TIMESTAMP + 9 * 86400, 0, None, None, None, ["item-1"], [1.0]
    )


def make_click(decision_id, *, final=True):
    return FeedbackRecord(decision_id, None, [("item-1", 1.0)], None, final)


def hash_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def test_decision_in_a_batch_with_a_change_is_trimmed_with_its_feedback(
    run_command, log_path, journal, tmp_path
):
    journal.append([make_decision("old"), ItemChange("new", {})], 1000)
    journal.append([make_click("old")], 1001)
    journal.append([Watermark()], 1002)
    journal.append([make_decision("recent"), make_click("recent")])
    compaction.set_reader_offset(journal, "a learner", 4)
    compaction.trim_journal(journal, 2000)
    run_command("train", log_path)
    run_command("promote", "--force")
    run_command("export", "--output", tmp_path / "export.parquet")
    assert pq.read_table(tmp_path / "export.parquet")["reward"].to_pylist() == [1]
    assert "new" in read_log(tmp_path / "export.parquet").item_attributes


@pytest.mark.parametrize("failure", ["later format", "corruption", "transient error"])
def test_unreadable_snapshot_is_skipped_and_kept(log_path, journal, home, monkeypatch, failure):
    for day in (8, 15):
        add_traffic(journal, CITY, 100, first_day=day)
        expected = save_snapshot(home)
    newest_path = max(home.glob("snapshots/*/*/0*"))
    manifest = json.loads((newest_path / "model.json").read_text())
    if failure == "later format":
        (newest_path / "model.json").write_text(json.dumps(manifest | {"format_version": 99}))
    elif failure == "corruption":
        (newest_path / "statistics.safetensors").write_bytes(b"damaged")
    else:
        compute_checksum = serialization.compute_checksum

        def compute_checksum_or_fail(path):
            if path.parent == newest_path:
                raise OSError("Input/output error")
            return compute_checksum(path)

        monkeypatch.setattr(serialization, "compute_checksum", compute_checksum_or_fail)
    assert_same_state(load_current_learner(home).model, expected.model)
    enforce_retention(home)
    assert (newest_path / "items.parquet").exists()


def test_read_only_commands_append_nothing_despite_clock_skew(
    run_command, log_path, journal, tmp_path, monkeypatch
):
    run_command("train", log_path)
    run_command("buckets", "main=50%:champion", "canary=50%:challenger")
    add_traffic(journal, CITY, 200)
    journal.append([make_decision("open")])
    expected_totals, get_time = journal.get_totals(), time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: get_time() + 3600)
        for command in (["status"], ["evaluate", "--target", "champion"]):
            run_command(*command)
        assert run_command("export", "--output", tmp_path / "export.parquet")["rows"] == 400
        assert journal.get_totals() == expected_totals
        offset = journal.append([Watermark()])
    assert journal.get_position(offset).timestamp == pytest.approx(time.time(), abs=600)


def test_window_that_ended_with_no_service_is_exported_and_learned_once(
    run_command, log_path, journal, home, tmp_path
):
    journal.append(
        [make_decision("expired"), make_click("expired", final=False)], time.time() - 700
    )
    assert run_command("export", "--output", tmp_path / "export.parquet")["rows"] == 1
    version = run_command("train", tmp_path / "export.parquet")["version"]
    journal.append([Watermark()])
    assert load_current_learner(home, version).model.block_count == 0


@pytest.mark.parametrize("operation", [shutil.copytree, shutil.move])
def test_copied_or_moved_home_uses_its_own_files(
    run_command, log_path, journal, home, tmp_path, operation
):
    for day in (8, 15, 22):
        add_traffic(journal, CITY, 100, first_day=day)
        run_command("snapshot")
    expected = save_snapshot(home)
    with journal.begin_transaction() as connection:
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
    operation(home, new_home := tmp_path / "other home")
    original_hashes = hash_files(home)

    assert run_command("snapshot", "--keep", 1, home=new_home)["deleted"] == [2]
    assert run_command("train", log_path, home=new_home)["version"] == 5
    assert hash_files(home) == original_hashes
    shutil.rmtree(home, ignore_errors=True)
    assert_same_state(save_snapshot(new_home).model, expected.model)
    assert len(list(new_home.glob("snapshots/*/*/"))) == 1


def test_compaction_leaves_no_file_with_an_erased_user(
    ray, run_command, log_path, journal, home, tmp_path
):
    (tmp_path / "users.csv").write_text("user_id,age\nuser-1,30\nuser-7,40\n")
    profile_arguments = "--set", "users.path=users.csv"
    prepared_path = run_command("prepare", log_path, *profile_arguments)["output"]
    run_command("train", log_path, *profile_arguments)
    run_command("promote", "--force")
    add_traffic(journal, CITY, 500)
    journal.append([make_decision("open", "user-1")])
    run_command("snapshot")
    save_snapshot(home)
    program = (
        "import os, shutil, sys, pathlib\n"
        "from localecb.filesystem.directories import create_temp_directory\n"
        "with create_temp_directory(pathlib.Path(sys.argv[1])) as directory:\n"
        "    shutil.copytree(sys.argv[2], directory / 'copy')\n"
        "    os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program, home, prepared_path])
    assert len(find_files_with_users(home, ["user-1"])) > 7

    journal.append([Erasure("user-1")])
    add_traffic(journal, CITY, 500, first_user=1000, first_day=15)
    run_command("retrain", log_path, "--set", "full_cf.factors=8")
    run_command("train", log_path, *profile_arguments)
    with create_temp_directory(home) as locked_directory:
        run_command("compact")
        assert locked_directory.exists()
    assert find_files_with_users(home, ["user-1"]) == []
    assert (Path(prepared_path) / "_tables/users.csv").read_text().split()[1:] == ['"user-7","40"']
    for version in range(1, 6):
        assert "user-2" in get_user_ids(load_current_learner(home, version).model)
    assert run_command("compact") == {"batches_rewritten": 0, "files_rewritten": 0}


def test_erasure_reaches_versions_in_a_remote_artifact_store(
    run_command, journal, home, tmp_path, monkeypatch
):
    url, store = f"http://127.0.0.1:{(port := reserve_port())}", tmp_path / "store"
    options = f"--backend-store-uri sqlite:///{tmp_path}/server.db --artifacts-destination {store}"
    command = f"{sys.executable} -m mlflow server {options} --port {port} --workers 1"

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with run_server(command, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        wait_until(is_ready, 120, "MLflow")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        pq.write_table(make_impression_log(300), tmp_path / "log.parquet")
        run_command("train", tmp_path / "log.parquet")
        for day in (15, 22, 29):
            add_traffic(journal, CITY, 300, first_day=day)
            deleted = run_command("snapshot", "--keep", 1)["deleted"]
        assert (deleted, len(find_files_with_users(store, ["user-1"]))) == ([2], 3)
        journal.append([Erasure("user-1")])
        run_command("compact")
        assert find_files_with_users(tmp_path / "store", ["user-1"]) == []
        assert find_files_with_users(home, ["user-1"]) == []
        assert "user-2" in get_user_ids(load_current_learner(home).model)
        assert run_command("promote", "--target", 3, "--force")["promoted"]


def test_user_who_returns_after_erasure_keeps_later_history(
    run_command, log_path, journal, home, tmp_path
):
    journal.append([make_decision("before", "user-1"), make_click("before")])
    journal.append([Erasure("user-1")])
    for decision_id in ("first", "second"):
        journal.append([make_decision(decision_id, "user-1"), make_click(decision_id)])
    add_traffic(journal, CITY, 500, first_user=1000)
    journal.append([Watermark()])
    run_command("export", "--output", tmp_path / "export.parquet")
    versions = [1, run_command("retrain")["version"], run_command("train", log_path)["version"]]
    versions.append(run_command("train", tmp_path / "export.parquet")["version"])
    run_command("compact")
    for version in versions:
        rows = load_current_learner(home, version).model.state.get_user_rows(["user-1"])
        assert rows["history.user_totals"][0, 0] == 2


def test_unserved_versions_do_not_suspend_retention(
    run_command, log_path, journal, home, monkeypatch
):
    clock = [time.time()]
    monkeypatch.setattr(Journal, "clock", lambda: clock[0])
    run_command("train", log_path)
    run_command("promote", "--force")
    run_command("train", log_path)
    for week in range(12):
        clock[0] += 7 * 86400
        add_traffic(journal, CITY, 100, first_day=7 * (week + 1))
        journal.append([ItemChange("item-1", {"week": week})])
        served_learner = save_snapshot(home)
        enforce_retention(home)
        enforce_retention(home)
    assert journal.get_trimmed_totals().decision_count >= 600
    assert len(list(home.glob("snapshots/*/*/0*"))) <= 12
    permanent_batches = journal.iter_stored_batches(0, 999, permanent_only=True)
    assert sum(len(batch.records) for batch in permanent_batches) < 8
    for alias in ("previous", "challenger"):
        assert_same_state(load_current_learner(home, alias).model, served_learner.model)


def test_snapshot_job_keeps_a_clusters_versions_loadable(
    run_command, log_path, journal, home, registry, monkeypatch
):
    clock = [time.time()]
    monkeypatch.setattr(Journal, "clock", lambda: clock[0])
    run_command("train", log_path)
    run_command("promote", "--force")
    for week in range(12):
        clock[0] += 7 * 86400
        add_traffic(journal, CITY, 100, first_day=7 * (week + 1))
        run_command("snapshot", "--keep", 1)
        enforce_retention(home, is_local=False)
    assert journal.get_trimmed_totals().decision_count >= 500
    assert len(registry.list_versions()) <= 2 + 2 * 5
    assert_same_state(
        load_current_learner(home, "previous").model, load_current_learner(home).model
    )
    interval = [datetime.fromtimestamp(clock[0] - days * 86400, UTC).isoformat() for days in (8, 6)]
    run_command("rollback", "--to", "champion", "--leave-out", *interval)
    assert load_current_learner(home).model.block_count == 11


def test_rejected_retrained_versions_are_deleted(run_command, log_path, journal, registry):
    for day in range(8, 13):
        add_traffic(journal, CITY, 200, first_day=day)
        assert not run_command("retrain")["promoted"]
    assert list(registry.list_versions()) == ["1", "4", "5", "6"]
    assert len(list(registry.home.rglob("model.json"))) == 4


def test_existing_home_becomes_private_and_stores_no_secret(run_command, log_path, home, registry):
    home.chmod(0o755)
    run_command("train", log_path, "--set", "augment.endpoint=https://llm.example/v1?key=hunter2")
    assert home.stat().st_mode & 0o077 == 0
    files = (path for path in home.rglob("*") if path.is_file())
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert registry.read_scenario("2").augment.endpoint == "https://llm.example/v1"


@pytest.mark.parametrize("change", ["renamed array", "other order"])
def test_model_with_another_layout_is_rejected(tmp_path, change):
    Recommender().save(tmp_path / "model")
    manifest = json.loads((tmp_path / "model/model.json").read_text())
    if change == "renamed array":
        arrays = load_file(path := tmp_path / "model/statistics.safetensors")
        arrays["history.renamed"] = arrays.pop("history.arm_history")
        save_file(arrays, path)
        manifest["files"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    else:
        manifest["user_arrays"].reverse()
    (tmp_path / "model/model.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"another layout.*history\.arm_history"):
        Recommender.load(tmp_path / "model")


def test_long_serving_settings_reach_jobs_with_mlflow_on_postgresql(
    run_command, tmp_path, home, journal, postgres, monkeypatch
):
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", postgres.url.replace("postgresql", "postgresql+psycopg")
    )
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    csv.write_csv(CITY.log(CITY.visits(100, 0, 7, rng), 2, rng), "log.csv")
    run_command("train", "log.csv")
    excluded_ids = [f"item-{number}" for number in range(2, 2000)]
    url = f"sqlite:///{home}/localecb.journal.db"
    create_service_config(home, "localecb", {"rules.exclude": excluded_ids}, url, "127.0.0.1")
    add_traffic(journal, CITY, 200)
    assert run_command("evaluate", "--target", "champion")["diversity"] <= 2 / 20


def test_deleted_mlflow_experiment_error_names_the_restore_command(run_command, log_path, registry):
    registry.client.delete_experiment(
        registry.client.get_experiment_by_name("localecb").experiment_id
    )
    assert (
        "mlflow experiments restore" in run_command("train", log_path, code=2)["error"]["message"]
    )


def test_export_has_no_columns_for_unused_context_fields(run_command, log_path, journal, tmp_path):
    add_traffic(journal, CITY, 300)
    for number in range(200):
        decision = make_decision(f"wide {number}")
        decision.context = {f"name_{number}_{index}": "x" for index in range(64)}
        decision.context |= {"device": "phone"}
        journal.append([decision, make_click(decision.id)])
    run_command("export", "--output", tmp_path / "export.parquet")
    assert pq.read_schema(tmp_path / "export.parquet").names[8:] == ["area", "device"]

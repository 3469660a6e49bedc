"""Building a service: its secrets, its wait for MLflow, and versions that fail to load."""

import json
import pickle
import sqlite3
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from localecb import InputError
from localecb.errors import RankerError
from localecb.journal.records import Erasure, Watermark
from localecb.journal.store import Journal, get_default_journal_url
from localecb.model.serialization import MANIFEST
from localecb.storage.version_store import VersionStore
from localecb_serve.config.service_config import create_service_config
from support.data import make_impression_log
from support.processes import wait_until


@pytest.fixture(autouse=True)
def trained_champion(run_command, tmp_path):
    pq.write_table(make_impression_log(100), tmp_path / "log.parquet")
    run_command("train", tmp_path / "log.parquet")


def test_secrets_are_read_at_start_and_are_not_in_the_bound_config(home, postgres, monkeypatch):
    url = postgres.url.replace("localecb@", "localecb:old-password@")
    monkeypatch.setenv("LOCALECB_API_KEY", "old key")
    checkpoint = pickle.dumps(create_service_config(home, "localecb", {}, url, None))
    assert b"old-password" not in checkpoint

    monkeypatch.setenv("LOCALECB_API_KEY", "new key")
    config = pickle.loads(checkpoint)
    assert not config.api_keys.get_permissions(b"Bearer old key")[0]
    assert config.api_keys.get_permissions(b"Bearer new key")[0]
    with pytest.raises(InputError, match="set LOCALECB_JOURNAL_URL on every node"):
        config.open_journal()
    monkeypatch.setenv("LOCALECB_JOURNAL_URL", rotated_url := url.replace("old", "new"))
    assert config.journal_url.resolve_url() == rotated_url
    monkeypatch.delenv("LOCALECB_API_KEY")
    with pytest.raises(InputError, match="needs a key"):
        config.api_keys  # noqa: B018


def test_deployment_waits_until_mlflow_is_available(ray, home, monkeypatch):
    from localecb_serve import deploy

    def rename_table(old_name, new_name):
        with sqlite3.connect(home / "mlflow.db") as database:
            database.execute(f"ALTER TABLE {old_name} RENAME TO {new_name}")
        table_names.append(new_name)

    table_names = []
    monkeypatch.setenv("LOCALECB_API_KEY", "key")
    rename_table("registered_models", "unavailable")
    monkeypatch.setattr(deploy, "sleep", lambda _: rename_table("unavailable", "registered_models"))
    assert deploy.build(deploy.Arguments(home=home))
    assert table_names == ["unavailable", "registered_models"]


def test_backoff_doubles_its_delay_and_resets_after_a_success():
    from localecb_serve.runtime.backoff import Backoff

    backoff = Backoff()
    attempt_times = [now for now in range(1000) if backoff.is_due(now)]
    assert attempt_times == [5, 16, 37, 78, 159, 320, 621, 922]
    assert backoff.is_due(1223)
    assert backoff.is_due(2000, uptime_seconds=600)
    assert not backoff.is_due(2001)
    assert backoff.is_due(2006)


def test_failing_version_leaves_no_model_in_the_shards(ray, home, registry):
    from ray import get

    from localecb_serve.learner.actor import get_learner_handle
    from localecb_serve.runtime.named_actors import kill_actors
    from localecb_serve.state.shard_actor import get_shard_handle

    def get_failures():
        return get(learner.get_status.remote())["failures"]

    url = get_default_journal_url(home, "localecb")
    config = create_service_config(home, "localecb", {"shards": 1}, url, "127.0.0.1")
    Path(registry.fetch_files("1"), "items.parquet").write_text("damaged")
    learner, shard = get_learner_handle(config), get_shard_handle(config, 0)
    try:
        wait_until(get_failures, description="the failure")
        wait_until(lambda: not get(shard.retain_states.remote(None)), 20, "an empty shard")
        assert "damaged" in wait_until(get_failures)["1"]
    finally:
        kill_actors(config)


def test_version_with_a_missing_plugin_breaks_neither_watcher_nor_maintenance(
    home, registry, run_command, tmp_path, monkeypatch, caplog
):
    from localecb_serve.learner.maintenance import run_maintenance
    from localecb_serve.learner.registry_watcher import RegistryWatcher

    run_command("train", tmp_path / "log.parquet")
    manifest_path = registry.fetch_files("2") / MANIFEST
    manifest = json.loads(manifest_path.read_text())
    manifest["scenario"]["ensemble"]["weights"]["uninstalled"] = 0.25
    manifest["rankers"]["uninstalled"] = {"type": "uninstalled:Ranker", "state_version": 1}
    manifest_path.write_text(json.dumps(manifest))
    url = get_default_journal_url(home, "localecb")
    config = create_service_config(home, "localecb", {}, url, "127.0.0.1")
    journal = config.open_journal()
    store = VersionStore(home, "localecb", journal, config.open_registry)
    watcher = RegistryWatcher(config, store)
    watcher.refresh()
    champion, challenger = (table := watcher.desired_table).protected
    with pytest.raises(RankerError, match="'uninstalled'"):
        store.get_scenario(challenger.version)

    # In a year the challenger blocks trimming, so maintenance tries to load and advance it.
    journal.append([Watermark()])
    monkeypatch.setattr(Journal, "clock", lambda: time.time() + 365 * 86_400)
    journal.append([Erasure("user-1")])
    run_maintenance(config, store, {champion}, table.protected)
    assert "'uninstalled'" in caplog.text
    run_maintenance(config, store, {champion, challenger}, table.protected)
    assert store.find_start_offset(challenger.version) is not None

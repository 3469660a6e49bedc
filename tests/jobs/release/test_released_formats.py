"""Models and homes that release 0.1.0 wrote still load, with the same counts and scores."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from typing import get_args

import mlflow
import msgspec
import pytest
import sqlalchemy as sql

from localecb import Recommender
from localecb.journal import records
from localecb.journal.store import IdempotencyRecord, Journal
from support.homes import get_version, load_current_learner, open_store
from support.processes import Service

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "release-0.1.0.json").read_text())
EXPECTED_COUNTS = {
    name: value for name, value in EXPECTED["status"].items() if isinstance(value, int | float)
}


@pytest.fixture(autouse=True)
def extracted_fixture(tmp_path):
    """The directories `model` and `home` of release 0.1.0, in `tmp_path`."""
    with tarfile.open(FIXTURE_DIRECTORY / "release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path)


def assert_scores(slates, expected):
    scores = [{item["item_id"]: item["score"] for item in items} for items in slates]
    # Kernels use the processor's own vector instructions, which round differently.
    assert scores == [pytest.approx(slate, abs=1e-4) for slate in expected]


def rank_requests(model):
    return [slate.items for slate in Recommender(model).rank_batch(EXPECTED["requests"])]


def test_saved_model_gives_the_same_scores_before_and_after_saving_again(tmp_path):
    Recommender.load(tmp_path / "model").save(tmp_path / "again")
    for name in ("model", "again"):
        model = Recommender.load(tmp_path / name).model
        assert_scores(rank_requests(model), EXPECTED["model_scores"])


@pytest.mark.parametrize("source", ["local snapshot", "registered snapshot", "version"])
def test_every_stored_state_reproduces_the_served_counts_and_scores(home, source):
    store = open_store(home)
    assert len(store.list_local_snapshots(get_version(store))) == 2
    if source != "local snapshot":
        store.get_snapshot_path(get_version(store)).rename(home / "elsewhere")
    if source == "version":
        store.registry.delete_version("3")
    learner = load_current_learner(home)
    counts = msgspec.structs.asdict(learner.join.counts)
    assert {name: counts[name] for name in counts.keys() & EXPECTED_COUNTS} == {
        name: EXPECTED_COUNTS[name] for name in counts.keys() & EXPECTED_COUNTS
    }
    assert_scores(rank_requests(learner.model), EXPECTED["served_scores"])


def test_home_is_served_with_equal_counts_and_scores(home, run_command):
    with Service(home, *EXPECTED["serving_settings"]) as service:
        status = service.wait_until_learned()
        assert {name: status[name] for name in EXPECTED_COUNTS if name != "coverage"} == {
            name: value for name, value in EXPECTED_COUNTS.items() if name != "coverage"
        }
        rankings = service.client.rank_batch(EXPECTED["requests"])
        assert_scores([ranking["items"] for ranking in rankings], EXPECTED["served_scores"])
        retried_ranking = service.client.rank(
            "user-1", 2, decision_id="open", timestamp="2024-01-10T00:00:00+00:00"
        )
        assert service.client.status()["decisions"] == EXPECTED_COUNTS["decisions"] + len(rankings)
        assert retried_ranking["decision_id"] == "open"


def test_commands_run_on_a_home_of_the_earlier_release(home, run_command, tmp_path):
    assert run_command("status")["aliases"] == {"champion": 1, "challenger": 2}
    assert len(mlflow.pyfunc.load_model("models:/localecb/3").predict({"k": 2})[0]["items"]) == 2
    journal = open_store(home).journal
    assert (len(journal.get_exclusions()), list(journal.get_erasures())) == (1, ["user-3"])
    assert float(journal.get_serving_settings()["reward.window_seconds"]) == 3600
    assert run_command("export", "--output", tmp_path / "export.parquet")["rows"] > 150
    assert run_command("retrain")["version"] == 4
    assert run_command("compact")["files_rewritten"] > 0
    assert run_command("snapshot")["decisions"] == 45


@pytest.mark.parametrize("name", ["short", "a-scenario-whose-name-is-longer-than-forty-characters"])
def test_journal_is_migrated_on_postgresql(home, postgres, name):
    """The fixture's rows are copied into tables of schema 1, without the batches before 4."""
    path, metadata = home / "localecb.journal.db", sql.MetaData()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM localecb_batches WHERE batch < 4")
    source = sql.create_engine(f"sqlite:///{path}")
    target = sql.create_engine(postgres.url.replace("postgresql", "postgresql+psycopg"))
    metadata.reflect(source)
    with source.connect() as source_connection, target.begin() as target_connection:
        for table in metadata.sorted_tables:
            columns = [
                sql.Column(
                    c.name, c.type.as_generic(), primary_key=c.primary_key, index=c.name == "time"
                )
                for c in table.columns
            ]
            table_copy = sql.Table(
                table.name.replace("localecb", name[:40]), sql.MetaData(), *columns
            )
            table_copy.create(target_connection)
            for row in source_connection.execute(table.select()).mappings():
                target_connection.execute(table_copy.insert(), row)

    journal, sqlite_journal = Journal(postgres.url, name), Journal(f"sqlite:///{path}", "localecb")
    for migrated_journal in (journal, sqlite_journal):
        migrated_journal.create_tables()
    batches = list(journal.iter_stored_batches(0, 999))
    assert batches == list(sqlite_journal.iter_stored_batches(0, 999))
    types = {type(record) for batch in batches for record in batch.records}
    assert types == {
        record_type
        for record_type in get_args(records.Record)
        if record_type.__struct_config__.tag <= 8
    }
    assert journal.identity == sqlite_journal.identity
    assert journal.get_totals() == (
        batches[-1].offset,
        EXPECTED_COUNTS["decisions"],
        EXPECTED_COUNTS["feedback"],
    )
    assert (journal.get_trimmed_totals().offset, list(journal.get_erasures())) == (4, ["user-3"])
    assert journal.append_idempotent(
        [(records.Watermark(), IdempotencyRecord("decision open"))]
    ) != [None]
    assert journal.append([records.Watermark()]) == batches[-1].offset + 1

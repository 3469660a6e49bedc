"""Fixtures for running commands in the test's process."""

import json
import sqlite3
from contextlib import closing

import pytest
from mlflow.store.db import utils as mlflow_database

from localecb.journal.store import Journal, get_default_journal_url
from localecb.storage.registry import Registry
from localecb_jobs.cli.main import main
from localecb_jobs.runtime.ray_cluster import connect_to_ray


@pytest.fixture(scope="session", autouse=True)
def reuse_mlflow_schema():
    """Copy MLflow's empty tables into each new SQLite database of this process.

    Its migrations take two seconds, so they run only for the first one.
    """
    initialize_tables, has_template = mlflow_database._initialize_tables, False

    def copy_or_initialize_tables(engine):
        nonlocal has_template
        is_new = engine.name == "sqlite" and mlflow_database._is_empty_database(engine)
        with closing(engine.raw_connection()) as connection:
            if is_new and has_template:
                template.backup(connection.driver_connection)
                return
            initialize_tables(engine)
            if is_new:
                connection.driver_connection.backup(template)
                has_template = True

    with (
        closing(sqlite3.connect(":memory:", check_same_thread=False)) as template,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(mlflow_database, "_initialize_tables", copy_or_initialize_tables)
        yield


@pytest.fixture(scope="module")
def ray():
    """One cluster for all the commands of a module."""
    with connect_to_ray():
        yield


@pytest.fixture
def run_command(tmp_path, capsys):
    """A function that runs a command, asserts its exit `code`, and returns its JSON document."""

    def run_in_process(*arguments, code=0, home=tmp_path / "home"):
        capsys.readouterr()
        exit_code = main([*map(str, arguments), "--home", str(home), "--json"])
        captured = capsys.readouterr()
        assert exit_code == code, captured.err
        return json.loads(captured.out or "null")

    return run_in_process


@pytest.fixture
def home(tmp_path):
    """The default home of `run_command`. The directory does not exist yet."""
    return tmp_path / "home"


@pytest.fixture
def registry(home):
    """The registry of the default scenario in `home`."""
    return Registry(home, "localecb")


@pytest.fixture
def journal(home):
    """The empty journal of the default scenario in `home`."""
    home.mkdir(exist_ok=True)
    journal = Journal(get_default_journal_url(home, "localecb"), "localecb")
    journal.create_tables()
    return journal

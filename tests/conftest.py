"""Fixtures that all test directories share."""

import gc

import pytest

from support.plugins import EXAMPLE_PACKAGES, FAULTY_PACKAGE, install_packages
from support.processes import Postgres

pytest.register_assert_rewrite("support.data", "support.faults", "support.lifecycle")

# As in the commands. At the default threshold, full collections slow every import and simulation.
gc.set_threshold(50_000)

SLOW_FILES = {
    *("test_tutorial.py", "test_write_a_ranker.py", "test_lifecycle.py", "test_recovery.py"),
    *("test_commands.py", "test_release.py", "test_handlers.py", "test_plugins.py"),
    *("test_stored_data.py", "test_evaluation.py", "test_ab_test.py"),
}


@pytest.fixture(scope="session")
def postgres():
    """A running PostgreSQL server. The test is skipped if PostgreSQL is not installed."""
    server = Postgres()
    if not server.bin_directory:
        pytest.skip("PostgreSQL is not installed")
    with server:
        yield server


@pytest.fixture(scope="session")
def plugin_directory(tmp_path_factory):
    """A directory in which pip has installed the example rankers and the faulty ones."""
    packages = [*EXAMPLE_PACKAGES, FAULTY_PACKAGE]
    return install_packages(tmp_path_factory.mktemp("plugins"), packages)


@pytest.fixture
def fault_file(tmp_path, monkeypatch):
    """The file whose text is the fault of the ranker `faulty`. It starts empty."""
    (path := tmp_path / "fault.txt").touch()
    monkeypatch.setenv("RANKER_FAULT_FILE", str(path))
    return path


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker begins one when the other is finishing."""
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)

"""Migration of a home that was moved, copied or written by an earlier release."""

import hashlib
import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from localecb.journal.records import Exclusion, ServingSettings
from localecb.journal.store import IdempotencyRecord, Journal

if TYPE_CHECKING:
    from localecb.storage.version_store import VersionStore

_LOCATION_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
"""By table, the column in which MLflow stores absolute paths. Its client cannot change them."""


def relocate_artifacts(home: Path) -> None:
    """Update the paths in `home`'s MLflow database to `home/artifacts`, after a move or a copy."""
    artifacts = home / "artifacts"
    if not (artifacts.is_dir() and (home / "mlflow.db").is_file()):
        return
    with closing(sqlite3.connect(home / "mlflow.db", timeout=30)) as database, database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone():
            return
        query = "SELECT artifact_location, experiment_id FROM experiments"
        for old_uri, experiment_id in database.execute(query).fetchall():
            if old_uri == artifacts.as_uri() or not old_uri.endswith("/artifacts"):
                continue
            # Another home that shares this database has its runs' artifacts elsewhere.
            query = "SELECT run_uuid FROM runs WHERE experiment_id = ?"
            run_ids = database.execute(query, [experiment_id]).fetchall()
            if any((artifacts / run_id).exists() for (run_id,) in run_ids):
                _replace_prefix(database, old_uri, artifacts.as_uri())


def _replace_prefix(database: sqlite3.Connection, old_prefix: str, new_prefix: str) -> None:
    for table, column in _LOCATION_COLUMNS.items():
        database.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
            {"old": old_prefix, "new": new_prefix},
        )


def migrate_home(store: VersionStore) -> None:
    """Migrate release 0.1.0's MLflow tags to the journal, and rename its snapshot directories."""
    _copy_tags_to_journal(store, store.journal)
    _rename_snapshot_directories(store)


def _copy_tags_to_journal(store: VersionStore, journal: Journal) -> None:
    """Append the exclusions and serving settings that MLflow's tags have and `journal` lacks.

    The tags are kept, in case `journal` is not the one that the service uses.
    """
    existing_exclusions = journal.get_exclusions()
    for entry in store.registry.list_versions().values():
        for start, end in json.loads(entry.tags.get("left out", "[]")):
            if (start, end) not in existing_exclusions:
                idempotency = IdempotencyRecord(f"exclusion {start} {end}")
                journal.append_idempotent([(Exclusion(start, end), idempotency)])
    settings = json.loads(store.registry.get_model_tags().get("serving settings", "{}"))
    if settings and not journal.find_directives(ServingSettings):
        journal.append([ServingSettings(settings)])


def _rename_snapshot_directories(store: VersionStore) -> None:
    """Rename the directories of release 0.1.0 to `VersionStore.get_snapshot_path`.

    Their names had a hash of the version's absolute path, which may be in the home's old location.
    """
    directories = list(store.snapshot_root.glob("[0-9]*-" + "[0-9a-f]" * 8))
    directories = [path for path in directories if path.name.count("-") == 1]
    if not directories:
        return
    home_paths, version_numbers = {str(store.home)}, store.registry.list_versions()
    with suppress(OSError, ValueError):
        champion_directory = json.loads((store.snapshot_root / "served.json").read_bytes())[0][1]
        home_paths.add(champion_directory.rpartition("/artifacts/models/")[0])
    for directory in directories:
        number, _, digest = directory.name.partition("-")
        if number not in version_numbers:
            continue
        version = store.registry.fetch_version(number)
        for home_path in home_paths:
            old_path = version.directory.replace(str(store.home), home_path, 1)
            hash_input = json.dumps([old_path, store.journal.identity]).encode()
            if hashlib.sha256(hash_input).hexdigest().startswith(digest):
                # Another process may have renamed it concurrently.
                with suppress(OSError):
                    directory.rename(store.get_snapshot_path(version))

"""Removing erased users from stored files: versions, snapshots, prepared logs and temp files."""

import json
import logging
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from localecb.core.coverage import ErasurePositions, JournalCoverage, JournalPosition
from localecb.errors import InputError
from localecb.filesystem.atomic_output import write_file_atomically
from localecb.filesystem.directories import (
    DATA_DIRECTORIES,
    STAGING_PATTERN,
    TEMP_PATTERN,
    create_temp_directory,
    delete_unlocked_directories,
    lock_directory,
    sync_paths,
)
from localecb.filesystem.paths import parse_location
from localecb.journal.records import encode_msgpack
from localecb.journal.reward_join import RewardJoin
from localecb.logs.filters import drop_erased_rows
from localecb.logs.side_tables import SIDE_TABLES_DIRECTORY, read_side_table
from localecb.model import serialization
from localecb.model.migrations import Manifest
from localecb.model.serialization import MANIFEST
from localecb.online.learner import PENDING_DECISIONS_FILE, PendingDecisions, parse_header
from localecb.scenario import Scenario
from localecb.storage.version_store import VersionStore

logger = logging.getLogger(__name__)

_USERS_PREFIX = "users-"
_PENDING_PREFIX = f"{Path(PENDING_DECISIONS_FILE).stem}."


def erase_from_home(store: VersionStore, scenario: Scenario) -> int:
    """Rewrite the home's files that have data of erased users, and return their count.

    `scenario` names the profile table. Temporary directories of killed jobs are deleted. A file
    that cannot be rewritten is logged and skipped.
    """
    home, erasures, rewritten_count = store.home, store.journal.get_erasures(), 0
    roots = [home / name for name in DATA_DIRECTORIES]
    delete_unlocked_directories(home.glob(TEMP_PATTERN))
    delete_unlocked_directories(
        path for root in roots for path in root.rglob(f"{STAGING_PATTERN}/")
    )
    for path in [path for root in roots for path in root.rglob("*")] if erasures else ():
        if any(part.startswith(".") for part in path.relative_to(home).parts):
            continue
        try:
            if path.name == MANIFEST:
                with lock_directory(path.parent.parent):
                    rewritten_count += _erase_from_model(path.parent, store, erasures)
            elif path.parent.name == SIDE_TABLES_DIRECTORY:
                rewritten_count += _erase_from_profiles(path, scenario, erasures)
            elif path.suffix == ".parquet" and not path.with_name(MANIFEST).exists():
                rewritten_count += _erase_from_table(path, erasures)
        except (InputError, OSError, pa.ArrowException) as error:
            # Another process may have deleted the file concurrently.
            if path.exists():
                logger.warning("Erased users may remain in %s: %s", path, error)
    return rewritten_count


def erase_from_remote_versions(store: VersionStore) -> int:
    """Rewrite the files of versions stored outside the home, and return their count."""
    registry, erasures, rewritten_count = store.registry, store.journal.get_erasures(), 0
    for number in registry.list_versions() if erasures else ():
        if registry.is_in_home(number):
            continue
        if _find_unerased_users(registry.read_manifest(number), store, erasures):
            with (
                create_temp_directory(store.home) as temp_directory,
                registry.edit_files(number, temp_directory) as directory,
            ):
                rewritten_count += _erase_from_model(directory, store, erasures)
    return rewritten_count


def _find_unerased_users(
    manifest: Manifest, store: VersionStore, erasures: ErasurePositions
) -> list[str]:
    """Return the ids of the users whose last erasure has not been applied to the model.

    Any data that the model has of other erased users is from after their erasure, and is kept.
    """
    coverage = serialization.parse_coverage(manifest).get(store.journal.identity, JournalCoverage())
    applied_positions = [coverage.changes, JournalPosition(*manifest.get("erased_until", ()))]
    if manifest.get("snapshot"):
        header = parse_header(manifest)
        applied_positions.append(JournalPosition(header.cursor.position.offset, header.time))
    return [
        user_id
        for user_id, (offset, timestamp) in erasures.items()
        if not any(
            applied.offset >= offset and (applied.timestamp or 0) >= (timestamp or 0)
            for applied in applied_positions
        )
    ]


def _erase_from_model(directory: Path, store: VersionStore, erasures: ErasurePositions) -> int:
    """Apply `erasures` to the model or snapshot in `directory`. Return the rewritten file count.

    Changed files get new names and the manifest is replaced last, so a crash leaves a valid model.
    """
    manifest = serialization.read_manifest(directory)
    if manifest["scenario"]["name"] != store.name:
        return 0
    checksums, new_names = manifest["files"], dict[str, str]()
    if user_ids := _find_unerased_users(manifest, store, erasures):
        last_erasure = max(erasures.values())
        for name, checksum in checksums.items():
            if not name.startswith((_USERS_PREFIX, _PENDING_PREFIX)):
                continue
            # Rewriting a corrupt file would give it a valid checksum.
            if serialization.compute_checksum(directory / name) != checksum:
                raise InputError(f"{name} is damaged: its checksum differs from the manifest's")
            target = (
                directory / f"{name.partition('.')[0]}.{last_erasure.offset}{Path(name).suffix}"
            )
            is_users_file = name.startswith(_USERS_PREFIX)
            erase_users = _erase_from_users if is_users_file else _erase_from_pending_decisions
            if erase_users(directory / name, target, user_ids):
                new_names[name] = target.name
        for name, new_name in new_names.items():
            del checksums[name]
            checksums[new_name] = serialization.compute_checksum(directory / new_name)
        staging_path = directory / f"{MANIFEST}.new"
        staging_path.write_text(json.dumps(manifest | {"erased_until": last_erasure}, indent=1))
        sync_paths([staging_path, *(directory / name for name in new_names.values())])
        staging_path.replace(directory / MANIFEST)
        sync_paths([directory])
    for path in [*directory.glob(f"{_USERS_PREFIX}*"), *directory.glob(f"{_PENDING_PREFIX}*")]:
        if path.name not in checksums:
            path.unlink()
    return len(new_names)


def _erase_from_users(source: Path, target: Path, user_ids: list[str]) -> bool:
    """If `source` has rows of `user_ids`, write the other rows to `target` and return True."""
    users = pq.ParquetFile(source).read()
    remaining = users.filter(pc.invert(pc.is_in(users["user_id"], pa.array(user_ids))))
    if is_changed := len(remaining) < len(users):
        serialization.write_users(remaining, target)
    return is_changed


def _erase_from_pending_decisions(source: Path, target: Path, user_ids: list[str]) -> bool:
    """If `source` has decisions of `user_ids`, write the others to `target` and return True."""
    pending = msgspec.msgpack.decode(source.read_bytes(), type=PendingDecisions)
    join, erased_ids = RewardJoin(Scenario()), set(user_ids)
    join.restore_state(pending.join_state)
    original_count = len(join) + len(pending.block)
    join.erase_users(*user_ids)
    block = [decision for decision in pending.block if decision.user_id not in erased_ids]
    if is_changed := len(join) + len(block) < original_count:
        target.write_bytes(encode_msgpack(PendingDecisions(block, join.serialize_state())))
    return is_changed


def _erase_from_table(path: Path, erasures: ErasurePositions) -> bool:
    """Drop the erased users' rows from the Parquet log at `path`. Return whether it changed."""
    file = pq.ParquetFile(path)
    if "user_id" not in file.schema_arrow.names:
        return False
    user_ids = file.read(["user_id"])["user_id"].cast(pa.string())
    if not pc.any(pc.is_in(user_ids, pa.array(erasures.keys(), pa.string()))).as_py():
        return False
    table = file.read()
    remaining = drop_erased_rows(table, erasures)
    if is_changed := len(remaining) < len(table):
        with write_file_atomically(parse_location(path)) as staging_path:
            pq.write_table(remaining, staging_path)
    return is_changed


def _erase_from_profiles(path: Path, scenario: Scenario, erasures: ErasurePositions) -> bool:
    """Drop the erased users from a prepared log's copy of `users.path`. Return whether it changed.

    The file keeps its format, compression and encoding.
    """
    users, source = scenario.users, parse_location(path)
    if not users.path or parse_location(users.path).name != path.name:
        return False
    table = read_side_table(source, scenario, [users.id])
    remaining = table.filter(
        pc.invert(pc.is_in(table[users.id], pa.array(erasures.keys(), pa.string())))
    )
    if len(remaining) == len(table):
        return False
    with (
        write_file_atomically(source) as staging_path,
        pa.output_stream(staging_path, source.compression) as stream,
    ):
        if source.format == "parquet":
            pq.write_table(remaining, stream)
        elif source.format == "json":
            stream.write(msgspec.json.Encoder().encode_lines(remaining.to_pylist()))
        else:
            csv.write_csv(remaining, buffer := pa.BufferOutputStream())
            stream.write(buffer.getvalue().to_pybytes().decode().encode(scenario.files.encoding))
    return True

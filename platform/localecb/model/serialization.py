"""A model on disk: JSON, Parquet and safetensors, with checksums and no pickle."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from localecb.core.coverage import JournalCoverage
from localecb.core.tables import Arrays
from localecb.errors import InputError
from localecb.features.clock import Clock
from localecb.filesystem.atomic_output import check_replaceable
from localecb.filesystem.directories import replace_directory_atomically
from localecb.filesystem.paths import parse_location
from localecb.model.catalogue import CatalogueEntry
from localecb.model.migrations import MIGRATIONS, Manifest
from localecb.model.model import Model
from localecb.model.state import ModelState
from localecb.model.stored_layout import (
    check_ranker_classes,
    convert_arrays,
    create_user_converter,
    describe_layout,
    find_unused_arrays,
    rename_arrays,
)
from localecb.scenario import Scenario

FORMAT_VERSION = 2
MANIFEST = "model.json"
_DECISION_HASHES_FILE = "decisions.safetensors"


def save_model(
    model: Model,
    directory: Path,
    extra_files: Mapping[str, bytes] | None = None,
    snapshot_header: dict[str, Any] | None = None,
) -> None:
    """Write `model` to `directory` atomically, with the content of `extra_files` beside it."""
    check_replaceable(parse_location(directory), MANIFEST, "a saved model")
    with replace_directory_atomically(directory) as staging_directory:
        shared_rows = model.state.get_shared_rows(model.row_counts)
        unused_names = find_unused_arrays(model, shared_rows)
        shared_rows = {name: rows for name, rows in shared_rows.items() if name not in unused_names}
        _save_arrays(shared_rows, staging_directory / "statistics.safetensors")
        layout_entries = describe_layout(model)
        for name, trainer_state in model.get_trainer_states().items():
            file_name = layout_entries["rankers"][name]["trainer_file"] = (
                f"trainer-{name}.safetensors"
            )
            _save_arrays(trainer_state, staging_directory / file_name)
        if len(model.trained_decision_hashes):
            _save_arrays(
                {"hashes": model.trained_decision_hashes}, staging_directory / _DECISION_HASHES_FILE
            )
        for part, (user_ids, packed) in enumerate(model.state.iterate_users()):
            users = pa.table({"user_id": user_ids, "packed": pa.array(packed, pa.large_binary())})
            write_users(users, staging_directory / f"users-{part:05}.parquet")
        entries = model.catalogue.entries[1:]
        items = {
            "item_id": pa.array([entry.item_id for entry in entries], pa.string()),
            "standing": pa.array([entry.status for entry in entries], pa.int8()),
            "attributes": pa.array([json.dumps(e.attributes) for e in entries], pa.string()),
        }
        pq.write_table(pa.table(items), staging_directory / "items.parquet")
        for name, content in (extra_files or {}).items():
            (staging_directory / name).write_bytes(content)
        manifest = {
            "format_version": FORMAT_VERSION,
            "scenario": model.scenario.redact_secrets().model_dump(mode="json"),
            "clock": asdict(model.clock),
            "blocks": model.block_count,
            "journal_coverage": msgspec.to_builtins(model.journal_coverage),
            "snapshot": snapshot_header,
            **layout_entries,
            "initial_arrays": unused_names,
            "segments": model.segments.keys[1:],
            "files": {
                path.name: compute_checksum(path) for path in sorted(staging_directory.iterdir())
            },
        }
        (staging_directory / MANIFEST).write_text(json.dumps(manifest, indent=1))


def write_users(users: pa.Table, path: Path) -> None:
    """Write a table of user ids and packed rows to `path`."""
    pq.write_table(users, path, use_dictionary=False, write_statistics=False)


def find_file(directory: Path, manifest: Manifest, name: str) -> Path:
    """Return the path of the file saved as `name`. Erasure adds a number before its suffix."""
    stem = name.partition(".")[0]
    return next(
        directory / stored for stored in manifest["files"] if stored.partition(".")[0] == stem
    )


def parse_coverage(manifest: Manifest) -> dict[str, JournalCoverage]:
    """Return the part of each journal that the model has learned, by the journal's identity."""
    return msgspec.convert(manifest["journal_coverage"], dict[str, JournalCoverage])


def read_scenario(directory: Path) -> Scenario:
    """Return the saved model's scenario. Raises `RankerError` if a ranker of it is missing."""
    manifest = read_manifest(directory)
    check_ranker_classes(directory, manifest)
    try:
        return Scenario.model_validate(manifest["scenario"])
    except ValidationError as error:
        cause = InputError.from_validation_error(error)
        message = f"the model in {directory} has an invalid scenario: {cause}"
        raise InputError(message, cause.field) from None


def read_catalogue(directory: Path) -> list[CatalogueEntry]:
    """Return the saved model's items, in the order of their arms."""
    items = pq.read_table(directory / "items.parquet").to_pydict()
    return list(
        map(
            CatalogueEntry,
            items["item_id"],
            items["standing"],
            map(json.loads, items["attributes"]),
            strict=True,
        )
    )


def verify_model(directory: Path) -> dict[str, Any]:
    """Return the manifest. Raises `InputError` if a file does not match its checksum."""
    manifest = read_manifest(directory)
    for name, checksum in manifest["files"].items():
        if not (directory / name).is_file() or compute_checksum(directory / name) != checksum:
            raise InputError(f"the model in {directory} is damaged: {name} is missing or altered")
    return manifest


def load_model(directory: Path, state: ModelState | None = None) -> Model:
    """Load the model in `directory`. With a `state`, load into it and use its scenario."""
    manifest = verify_model(directory)
    check_ranker_classes(directory, manifest)
    model = Model(state.scenario if state else read_scenario(directory), state)
    model.clock = Clock(**manifest["clock"])
    model.block_count, model.journal_coverage = manifest["blocks"], parse_coverage(manifest)
    if _DECISION_HASHES_FILE in manifest["files"]:
        model.trained_decision_hashes = load_file(directory / _DECISION_HASHES_FILE)["hashes"]
    for name, entry in manifest["rankers"].items():
        if "trainer_file" in entry:
            trainer_state = load_file(directory / entry["trainer_file"])
            model.saved_trainer_states[name] = rename_arrays(trainer_state, manifest)
    model.segments.add(manifest["segments"])
    model.put_entries(read_catalogue(directory))
    stored_arrays = load_file(directory / "statistics.safetensors")
    model.state.set_shared_rows(convert_arrays(directory, manifest, stored_arrays, model))
    convert_users = create_user_converter(directory, manifest, stored_arrays, model)
    for name in sorted(manifest["files"]):
        if name.startswith("users-"):
            columns = pq.ParquetFile(directory / name).read().columns
            user_ids, packed = (column.to_numpy().tolist() for column in columns)
            model.state.set_packed_users(user_ids, convert_users(packed))
    return model


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest, migrated to `FORMAT_VERSION`."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        version = manifest["format_version"]
        while manifest["format_version"] in MIGRATIONS:
            MIGRATIONS[manifest["format_version"]](manifest, directory)
            manifest["format_version"] += 1
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(f"{directory} is not a saved model: no readable {MANIFEST}") from None
    if manifest["format_version"] != FORMAT_VERSION:
        raise InputError(f"{directory} has model format {version}; upgrade localecb to open it")
    return manifest


def _save_arrays(arrays: Arrays, path: Path) -> None:
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    # safetensors creates the file with mode 0600, unlike the files beside it.
    path.chmod(path.parent.stat().st_mode & 0o666)


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Atomic output to a disk or an object store: readers never use a partial result."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from pyarrow import fs

from localecb.errors import InputError
from localecb.filesystem.directories import create_temp_directory, replace_directory_atomically
from localecb.filesystem.paths import UNFINISHED_MARKER, StoragePath, parse_location

_STAGING_PREFIX = "_staging-"


def check_replaceable(directory: StoragePath, marker_name: str, description: str) -> None:
    """Raise `InputError` unless `directory` is absent, empty or earlier output of the same type.

    Earlier output contains a file named `marker_name`, or the marker of an interrupted write.
    `description` names the type in the message, such as "a prepared log".
    """
    has_marker = any(
        directory.get_child(name).exists() for name in (marker_name, UNFINISHED_MARKER)
    )
    if directory.get_info().is_file or (not has_marker and _list_files(directory)):
        raise InputError(
            f"{directory.path} exists and is not {description}; choose another path", "output"
        )


@contextmanager
def write_directory_atomically(directory: StoragePath) -> Iterator[StoragePath]:
    """Yield a staging directory whose files replace those of `directory` if the block succeeds."""
    if directory.is_local:
        with replace_directory_atomically(Path(directory.path)) as local_staging_directory:
            yield parse_location(local_staging_directory)
        return
    # An object store cannot rename a directory, so the files are moved one by one. Readers
    # reject the directory while it contains `UNFINISHED_MARKER`.
    filesystem, marker = directory.filesystem, directory.get_child(UNFINISHED_MARKER)
    staging_directory = directory.get_child(f"{_STAGING_PREFIX}{uuid.uuid4().hex[:8]}")
    filesystem.create_dir(staging_directory.path)
    try:
        yield staging_directory
        previous_names = [name for name in _list_files(directory) if name != UNFINISHED_MARKER]
        marker.write_bytes(b"")
        for name in previous_names:
            filesystem.delete_file(directory.get_child(name).path)
        for name in _list_files(staging_directory):
            filesystem.move(staging_directory.get_child(name).path, directory.get_child(name).path)
        filesystem.delete_file(marker.path)
    finally:
        filesystem.delete_dir(staging_directory.path)


@contextmanager
def write_file_atomically(target: StoragePath) -> Iterator[Path]:
    """Yield a local temporary path whose file replaces `target` if the block succeeds."""
    # A rename is atomic only within one file system, so a local file is staged next to `target`.
    parent = Path(target.path).parent if target.is_local else Path(tempfile.gettempdir())
    with create_temp_directory(parent, ".localecb.") as temp_directory:
        temp_path = temp_directory / "output"
        yield temp_path
        if target.is_local:
            temp_path.replace(target.path)
        else:
            parse_location(temp_path).copy_to(target)


def _list_files(directory: StoragePath) -> list[str]:
    """Return the relative paths of all files under `directory`, except staged ones."""
    selector = fs.FileSelector(directory.path, allow_not_found=True, recursive=True)
    paths = (info.path for info in directory.filesystem.get_file_info(selector) if info.is_file)
    names = (str(PurePosixPath(path).relative_to(directory.path)) for path in paths)
    return [name for name in names if not name.startswith(_STAGING_PREFIX)]

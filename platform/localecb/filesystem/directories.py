"""Local directories: the home, locks, temporary directories and atomic replacement."""

import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_HEX_SUFFIX = "[0-9a-f]" * 8
STAGING_PATTERN = f".*.{_HEX_SUFFIX}"
"""Matches the staging directories of `replace_directory_atomically`."""
TEMP_PATTERN = "tmp" + "[a-z0-9_]" * 8
"""Matches the directories of `create_temp_directory`, and those of `tempfile`."""
DATA_DIRECTORIES = ("artifacts", "augmented", "prepared", "snapshots", "versions")
"""The subdirectories of a home that can contain users' data."""


def get_home_directory(path: str | Path | None) -> Path:
    """Return `path` if it is set, else `$LOCALECB_HOME`, else `.localecb`."""
    return Path(path or os.environ.get("LOCALECB_HOME") or ".localecb")


def create_home_directory(home: Path) -> None:
    """Create `home` if needed, and restrict it to its owner, since it contains users' data.

    A directory that is sticky, like `/tmp`, or that has another owner keeps its mode. The data
    directories and databases in it are restricted instead.
    """
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    home_stat, paths = home.stat(), [home]
    if home_stat.st_mode & stat.S_ISVTX or home_stat.st_uid != os.geteuid():
        paths = [home / name for name in DATA_DIRECTORIES]
        for path in paths:
            path.mkdir(exist_ok=True, mode=0o700)
        paths += [*home.glob("mlflow.db*"), *home.glob("*.journal.db*"), *home.glob("llm-*.jsonl")]
    for path in paths:
        # A file system that is read-only or has no POSIX modes must not fail the command.
        with suppress(OSError):
            if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
                path.chmod(mode & ~0o077)


@contextmanager
def lock_directory(directory: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, which the kernel releases if the process is killed.

    Unless `blocking`, raises `BlockingIOError` if the directory is already locked.
    """
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def create_temp_directory(parent: Path, prefix: str = "tmp", mode: int = 0o700) -> Iterator[Path]:
    """Yield a new directory in `parent`, and delete it on exit.

    It is locked while in use, so `delete_unlocked_directories` deletes it only if this process
    was killed.
    """
    with ExitStack() as stack:
        while True:
            directory = parent / f"{prefix}{uuid.uuid4().hex[:8]}"
            directory.mkdir(mode, parents=True)
            # `delete_unlocked_directories` can delete the directory before it is locked.
            with suppress(FileNotFoundError):
                stack.enter_context(lock_directory(directory))
            if directory.exists():
                break
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        yield directory


def delete_unlocked_directories(directories: Iterable[Path]) -> None:
    """Delete those of the temporary `directories` that no running process has locked."""
    for directory in list(directories):
        with (
            suppress(BlockingIOError, FileNotFoundError),
            lock_directory(directory, blocking=False),
        ):
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def replace_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a staging directory that is renamed to `directory` if the block succeeds."""
    directory = directory.absolute()
    with create_temp_directory(directory.parent, f".{directory.name}.", 0o777) as staging_directory:
        yield staging_directory
        previous_directory = staging_directory.with_name(f"{staging_directory.name}.old")
        if directory.exists():
            directory.rename(previous_directory)
        staging_directory.rename(directory)
        shutil.rmtree(previous_directory, ignore_errors=True)


def sync_paths(paths: Iterable[Path]) -> None:
    """Flush each file or directory in `paths` to the disk with `fsync`."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""A version's local snapshots, each in a directory that is named by its journal offset."""

import logging
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from localecb.errors import InputError
from localecb.filesystem.directories import (
    STAGING_PATTERN,
    delete_unlocked_directories,
    lock_directory,
    sync_paths,
)
from localecb.model.serialization import read_manifest
from localecb.online.learner import Learner, SnapshotHeader, parse_header

logger = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """The header and location of a saved learner."""

    header: SnapshotHeader
    location: Path | str
    """A directory, or the number of the version under which it is registered."""

    @property
    def offset(self) -> int:
        """The offset of the last batch that the learner had read."""
        return self.header.cursor.position.offset


class SnapshotDirectory:
    """The directory of one version's snapshots. Several processes may write to it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def list_snapshots(self) -> list[Snapshot]:
        """Return the snapshots, oldest first.

        One whose manifest cannot be read is logged and skipped, and is therefore never deleted.
        """
        snapshots = []
        for path in sorted(self._directory.glob("[0-9]*")):
            try:
                snapshots.append(Snapshot(parse_header(read_manifest(path)), path))
            except (InputError, OSError) as error:
                logger.warning("Skipping snapshot %s: %s", path, error)
        return snapshots

    def save_snapshot(self, learner: Learner) -> None:
        """Save `learner` durably. If its offset already has a snapshot, both are kept."""
        self._directory.mkdir(parents=True, exist_ok=True)
        delete_unlocked_directories(self._directory.glob(STAGING_PATTERN))
        with lock_directory(self._directory):
            path = self._directory / f"{learner.offset:012}"
            if path.exists():
                path = path.with_name(f"{path.name}-{uuid.uuid4().hex[:8]}")
            learner.save_snapshot(path)
            # Earlier traffic may be trimmed, so it must be on disk before an older one is deleted.
            sync_paths([*path.iterdir(), path, self._directory])

    def delete_snapshots(self, snapshots: Sequence[Snapshot]) -> None:
        """Delete the files of `snapshots`, ignoring any that no longer exist."""
        if snapshots:
            with lock_directory(self._directory):
                for snapshot in snapshots:
                    shutil.rmtree(snapshot.location, ignore_errors=True)

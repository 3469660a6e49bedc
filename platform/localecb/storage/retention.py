"""Retention: deleting the traffic and snapshots that no version needs, to bound disk use.

A checkpoint is an older snapshot that is kept, so that a version can relearn the traffic after it
without a newly excluded interval.
"""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from localecb.errors import RankerError
from localecb.features.clock import SECONDS_PER_DAY
from localecb.journal import compaction
from localecb.journal.store import JournalGapError, compute_fingerprint
from localecb.model.state import ModelState
from localecb.online.learner import Learner
from localecb.online.snapshots import Snapshot, SnapshotDirectory
from localecb.storage.version_store import StoredVersion, VersionStore

logger = logging.getLogger(__name__)

_READER_FILE = "reader"
"""The file in the home that has the random part of its name as a journal reader."""
_CHECKPOINTS_PER_RETENTION_PERIOD = 4


def select_checkpoints[Item](
    items: Sequence[Item],
    get_time: Callable[[Item], float],
    period_seconds: float,
    base_time: float | None,
) -> list[Item]:
    """Return each of `items`, oldest first, that is `period_seconds` after the last one selected.

    `base_time` is the time of an older state that is kept anyway. If it is None, the first item is
    selected.
    """
    checkpoints = []
    for item in items:
        if base_time is None or get_time(item) >= base_time + period_seconds:
            checkpoints.append(item)
            base_time = get_time(item)
    return checkpoints


def has_local_learner(store: VersionStore) -> bool:
    """Return whether a service on this machine maintains the home, and keeps checkpoints there."""
    return (store.home / _READER_FILE).exists()


class Retention:
    """Keeps `retention_days` of traffic, and the snapshots that keep versions loadable."""

    def __init__(self, store: VersionStore, retention_days: float, *, is_local: bool) -> None:
        """If `is_local`, the home's snapshots are durable; otherwise only registered ones are."""
        self._store, self._journal, self._is_local = store, store.journal, is_local
        self._retention_seconds = retention_days * SECONDS_PER_DAY
        self.checkpoint_period_seconds = self._retention_seconds / _CHECKPOINTS_PER_RETENTION_PERIOD

    def save_snapshot(self, version: StoredVersion, learner: Learner) -> None:
        """Save `learner` in the home, and delete the superseded snapshots of `version`."""
        directory = SnapshotDirectory(self._store.get_snapshot_path(version))
        directory.save_snapshot(learner)
        # A snapshot supersedes only those that violate the same exclusions.
        equivalent = [
            snapshot
            for snapshot in self._store.list_local_snapshots(version)
            if snapshot.header.find_violations(learner.reader.exclusions) == learner.violations
        ]
        retained = (
            self.select_retained_snapshots(version, equivalent)
            if self._is_local
            else equivalent[-2:]
        )
        trimmed_offset = self._journal.get_trimmed_totals().offset
        expired = [
            snapshot for snapshot in directory.list_snapshots() if snapshot.offset < trimmed_offset
        ]
        directory.delete_snapshots(
            [snapshot for snapshot in (*equivalent, *expired) if snapshot not in retained]
        )

    def select_retained_snapshots(
        self, version: StoredVersion, snapshots: list[Snapshot]
    ) -> list[Snapshot]:
        """Return the checkpoints among `snapshots`, and the newest two in case one is corrupt."""
        start_offset, base_time = self._store.find_start_offset(version), None
        if start_offset is not None:
            base_time = self._journal.get_position(start_offset + 1).timestamp
        checkpoints = select_checkpoints(
            snapshots,
            lambda snapshot: snapshot.header.time,
            self.checkpoint_period_seconds,
            base_time,
        )
        return [*checkpoints, *snapshots[-2:]]

    def list_durable_snapshots(self, version: StoredVersion) -> list[Snapshot]:
        """Return the durable snapshots that `load_learner` would choose from, oldest first."""
        store, exclusions = self._store, self._journal.get_exclusions()
        if self._is_local:
            snapshots = store.list_local_snapshots(version)
        else:
            snapshots = store.list_registered_snapshots(version)
        compliant = [
            snapshot for snapshot in snapshots if not snapshot.header.find_violations(exclusions)
        ]
        return compliant if compliant or store.find_start_offset(version) is not None else snapshots

    def advance_version(self, version: StoredVersion) -> Learner | None:
        """If the unserved `version` blocks trimming, return an advanced learner to save for it.

        The learner stops one checkpoint period inside the retained traffic, so that later intervals
        can still be excluded. Returns None if no snapshot is needed, if the version has a gap, or
        if one of its ranker plug-ins is missing or fails.
        """
        journal, snapshots = self._journal, self.list_durable_snapshots(version)
        cutoff_time = journal.get_time() - self._retention_seconds
        required_offset = self._find_required_offset(version, snapshots)
        end_offset = journal.find_totals_before(cutoff_time + self.checkpoint_period_seconds).offset
        is_blocking = (
            required_offset is not None
            and required_offset < journal.find_totals_before(cutoff_time).offset
        )
        if not is_blocking or end_offset in [snapshot.offset for snapshot in snapshots]:
            return None
        try:
            state = ModelState(self._store.get_scenario(version))
            learner = self._store.load_learner(version, state, journal.get_exclusions(), end_offset)
            learner.replay_journal(journal, end_offset)
        except JournalGapError:
            return None
        except RankerError as error:
            logger.warning(
                "Cannot advance version %s, which blocks trimming: %s", version.number, error
            )
            return None
        return learner

    def enforce_retention(
        self,
        served: Collection[StoredVersion],
        protected: Collection[StoredVersion],
        frozen: Collection[StoredVersion] = (),
    ) -> None:
        """Trim what no `served` or `protected` version needs, and delete other versions' files.

        A `frozen` version reads no traffic, so it keeps its files but does not limit trimming.
        """
        for version in set(protected).difference(served) if self._is_local else ():
            if learner := self.advance_version(version):
                self.save_snapshot(version, learner)
        versions = {*served, *protected}
        required_offsets = [
            self._find_required_offset(version, self.list_durable_snapshots(version))
            for version in versions
        ]
        min_offset = min((offset for offset in required_offsets if offset is not None), default=0)
        compaction.set_reader_offset(self._journal, self._get_reader_name(), min_offset)
        compaction.trim_journal(self._journal, self._journal.get_time() - self._retention_seconds)
        self._delete_unused_files({version.key for version in (*versions, *frozen)})

    def _find_required_offset(
        self, version: StoredVersion, snapshots: list[Snapshot]
    ) -> int | None:
        """Return the offset after which the second newest stored state of `version` needs traffic.

        The version's files count as its oldest state. Returns None if it cannot be loaded.
        """
        if len(snapshots) > 1:
            return snapshots[-2].offset
        start_offset = self._store.find_start_offset(version)
        if start_offset is None:
            return snapshots[0].offset if snapshots else None
        window_seconds = self._store.get_reward_window_seconds(version)
        start_time = self._journal.get_position(start_offset).timestamp or 0.0
        return self._journal.find_totals_before(start_time - window_seconds).offset

    def _get_reader_name(self) -> str:
        """Return a name unique to the snapshot store: the registry, or this home at this path."""
        if not self._is_local:
            return "registry"
        path = self._store.home / _READER_FILE
        if not path.exists():
            path.write_text(uuid.uuid4().hex)
        return f"{path.read_text()} {compute_fingerprint(str(path)).hex()[:8]}"

    def _delete_unused_files(self, used_keys: set[str]) -> None:
        """Delete the snapshots and cached files of versions whose key is not in `used_keys`.

        A durable snapshot is kept while its version cannot reach its current state without it.
        """
        store, trimmed_offset = self._store, self._journal.get_trimmed_totals().offset

        def is_required(snapshot: Snapshot) -> bool:
            # A version that was trained after the trimmed offset can relearn the snapshot's state.
            trained_offset = snapshot.header.cursor.covered_changes_offset
            return self._is_local and snapshot.offset >= trimmed_offset > trained_offset

        for path in store.snapshot_root.glob(f"*-{self._journal.identity}"):
            if path.name.rpartition("-")[0] in used_keys:
                continue
            directory = SnapshotDirectory(path)
            directory.delete_snapshots(
                [snapshot for snapshot in directory.list_snapshots() if not is_required(snapshot)]
            )
            with suppress(OSError):
                path.rmdir()
        for path in (store.home / "versions" / store.name).glob("[0-9]*-*"):
            # A job on this node may be reading a recent download.
            if path.name not in used_keys and path.stat().st_mtime < time.time() - SECONDS_PER_DAY:
                shutil.rmtree(path, ignore_errors=True)

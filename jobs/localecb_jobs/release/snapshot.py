"""`snapshot`: the hourly job. It summarizes new traffic, and registers the learned state."""

from pathlib import Path

import mlflow
import msgspec

from localecb.filesystem.directories import create_temp_directory
from localecb.journal.reader import JournalReader
from localecb.journal.records import Watermark
from localecb.journal.reward_join import JoinCounts
from localecb.journal.store import Journal
from localecb.model.serialization import read_manifest
from localecb.model.state import ModelState
from localecb.online.buckets import CHAMPION
from localecb.online.learner import Learner, read_counts
from localecb.online.snapshots import Snapshot
from localecb.release.versions import ModelVersions
from localecb.storage.erasure import erase_from_remote_versions
from localecb.storage.retention import Retention, has_local_learner
from localecb.storage.version_store import JOURNAL_TAG, StoredVersion, VersionStore
from localecb_jobs.runtime.context import Job, Result


def run_snapshot(job: Job, keep: int) -> Result:
    """Register the champion's current state if it has changed, and delete old snapshots.

    The newest `keep` registered snapshots are retained, as are those that a version in use needs.
    """
    job = job.resolve_model_name()
    registry, versions, new_version = job.registry, ModelVersions(job.base_home), None
    champion, store = versions.fetch_version(CHAMPION), versions.store
    retention = Retention(store, versions.get_scenario().serving.retention_days, is_local=False)
    with registry.start_run(f"snapshot of version {champion.number}") as run_id:
        state = ModelState(store.get_scenario(champion))
        learner = store.load_learner(champion, state, versions.exclusions)
        snapshots = retention.list_durable_snapshots(champion)
        previous_counts, previous_block_count = _read_previous_totals(store, champion, snapshots)
        _learn_to_end(learner, store.journal)
        counts = msgspec.structs.asdict(learner.join.counts)
        metrics = {name: count - getattr(previous_counts, name) for name, count in counts.items()}
        if any(metrics.values()) or learner.model.block_count > previous_block_count:
            new_version = int(store.register_snapshot(champion, learner))
        # Free the champion's state before another version's is loaded.
        del learner, state
        if metrics["slots"]:
            metrics["reward per slot"] = metrics["reward"] / metrics["slots"]
        mlflow.log_metrics(metrics)
        numbers_in_use = registry.get_versions_in_use()
        if not has_local_learner(store):
            _advance_versions(store, retention, numbers_in_use - {champion.number})
        deleted_versions = _delete_old_snapshots(store, retention, numbers_in_use, keep)
        erase_from_remote_versions(store)
    if rows := [(name, f"{value:,.6g}") for name, value in metrics.items() if value]:
        job.print_table("Since the last snapshot", ("", ""), rows)
    job.print_result(
        f"Registered version {new_version}."
        if new_version
        else "Nothing new was learned, so no version was registered."
    )
    return {"run_id": run_id, "version": new_version, "deleted": deleted_versions, **metrics}


def _read_previous_totals(
    store: VersionStore, version: StoredVersion, snapshots: list[Snapshot]
) -> tuple[JoinCounts, int]:
    """Return the join's counts and the block count at the last of `snapshots`, or at `version`."""
    if snapshots:
        with create_temp_directory(store.home) as temp_directory:
            directory = store.registry.fetch_files(str(snapshots[-1].location), temp_directory)
            return read_counts(directory), read_manifest(directory)["blocks"]
    reader = JournalReader(store.get_scenario(version))
    reader.seek(store.journal, store.get_coverage(version))
    # If the version has a gap, its learner began counting before the retained traffic.
    counts = JoinCounts() if store.find_start_offset(version) is None else reader.join.counts
    return counts, read_manifest(Path(version.directory))["blocks"]


def _learn_to_end(learner: Learner, journal: Journal) -> None:
    """Replay the journal, and append a watermark to close the last block and expired windows.

    If no service is running, nothing else would append one.
    """
    learner.replay_journal(journal, journal.get_totals().offset)
    deadline = learner.join.next_deadline
    if learner.block or (deadline is not None and deadline <= journal.get_time()):
        learner.replay_journal(journal, journal.append([Watermark()]))


def _advance_versions(store: VersionStore, retention: Retention, version_numbers: set[str]) -> None:
    """Register a snapshot of each version that lags, so that the journal can be trimmed."""
    for version in map(store.registry.fetch_version, version_numbers):
        if learner := retention.advance_version(version):
            store.register_snapshot(version, learner)


def _delete_old_snapshots(
    store: VersionStore, retention: Retention, numbers_in_use: set[str], retained_count: int
) -> list[int]:
    """Delete all but the newest `retained_count` registered snapshots, and return their numbers.

    A snapshot is protected if it is in use, has had an alias, or is needed by a version in use.
    """
    registry, protected_numbers = store.registry, set(numbers_in_use)
    for version in map(registry.fetch_version, numbers_in_use):
        snapshots = retention.list_durable_snapshots(version)
        if has_local_learner(store):
            required_snapshots = snapshots[-2:]
        else:
            required_snapshots = retention.select_retained_snapshots(version, snapshots)
        protected_numbers.update(str(snapshot.location) for snapshot in required_snapshots)
    snapshot_numbers = [
        number
        for number, entry in reversed(registry.list_versions().items())
        if entry.tags.get(JOURNAL_TAG) == store.journal.identity
    ]
    expired_numbers = [
        number
        for number in snapshot_numbers[retained_count:]
        if number not in protected_numbers and not registry.has_had_alias(number)
    ]
    for number in expired_numbers:
        registry.delete_version(number)
    return list(map(int, expired_numbers))

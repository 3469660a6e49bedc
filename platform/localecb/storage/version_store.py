"""Loading a version's current state, for the service and for every job.

That state is the version's files plus all the journal after them. A snapshot shortens the replay.
A version has a gap if traffic since its training has been trimmed.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from localecb.core.coverage import JournalCoverage, TimeInterval, find_violated_exclusions
from localecb.errors import InputError, RankerError
from localecb.filesystem.directories import create_temp_directory
from localecb.journal.records import AcceptedGap
from localecb.journal.store import Journal, JournalGapError
from localecb.model.serialization import load_model, parse_coverage, read_manifest, read_scenario
from localecb.model.state import ModelState
from localecb.online.learner import Learner, parse_header
from localecb.online.snapshots import Snapshot, SnapshotDirectory
from localecb.scenario import Scenario

if TYPE_CHECKING:
    from localecb.storage.registry import Registry

logger = logging.getLogger(__name__)

SNAPSHOT_OF_TAG, JOURNAL_TAG = "snapshot of", "journal"
"""The MLflow tags of a registered snapshot: its source version, and its journal's identity."""


class StoredVersion(NamedTuple):
    """All that loading a version needs from the registry."""

    number: str
    key: str
    """Unlike `number`, it is unique across registries."""
    directory: str
    """The local directory of the saved model."""
    created_at: float
    """The time of registration, in Unix seconds."""


class VersionStore:
    """The versions of the scenario called `name`, and their local and registered snapshots."""

    def __init__(
        self, home: Path, name: str, journal: Journal, open_registry: Callable[[], Registry]
    ) -> None:
        """`open_registry` is called only when needed, so a service can start without MLflow."""
        self.home, self.name, self.journal = home.absolute(), name, journal
        self.snapshot_root = self.home / "snapshots" / name
        self._open_registry = open_registry

    @cached_property
    def registry(self) -> Registry:
        """The MLflow registry, opened on first use."""
        return self._open_registry()

    def get_scenario(self, version: StoredVersion) -> Scenario:
        """Return the scenario of `version`, with the journal's serving settings applied."""
        trained_scenario = read_scenario(Path(version.directory))
        return trained_scenario.with_settings(self.journal.get_serving_settings())

    def get_reward_window_seconds(self, version: StoredVersion) -> float:
        """Return `reward.window_seconds` of `version` as served, even if a plug-in is missing."""
        try:
            return self.get_scenario(version).reward.window_seconds
        except RankerError:
            trained = read_manifest(Path(version.directory))["scenario"]["reward"]["window_seconds"]
            return float(self.journal.get_serving_settings().get("reward.window_seconds", trained))

    def get_coverage(self, version: StoredVersion) -> JournalCoverage:
        """Return the part of this journal that the files of `version` include."""
        coverages = parse_coverage(read_manifest(Path(version.directory)))
        return coverages.get(self.journal.identity, JournalCoverage())

    def load_learner(
        self,
        version: StoredVersion,
        state: ModelState,
        exclusions: Sequence[TimeInterval],
        end_offset: float = math.inf,
    ) -> Learner:
        """Load into `state` the latest stored state up to `end_offset`, and return its learner.

        The journal is not replayed yet. A snapshot that violates `exclusions` is used only if there
        is no other state. Raises `JournalGapError` if no stored state has the trimmed traffic,
        and `RankerError` if a ranker plug-in is missing or does not match the stored state.
        """
        violating_snapshots, errors = list[Snapshot](), list[str]()

        def try_load_snapshot(snapshot: Snapshot) -> Learner | None:
            try:
                return self._load_snapshot(snapshot, state, exclusions)
            except RankerError:
                # It would fail on every stored state, so the snapshot is not the cause.
                raise
            except (InputError, OSError) as error:
                logger.warning("Skipping snapshot %s: %s", snapshot.location, error)
                errors.append(str(error))
                return None

        for snapshot in self._iter_snapshots(version, errors):
            if snapshot.offset > end_offset:
                continue
            if snapshot.header.find_violations(exclusions):
                violating_snapshots.append(snapshot)
            elif learner := try_load_snapshot(snapshot):
                return learner
        if self.find_start_offset(version) is not None:
            model = load_model(Path(version.directory), state)
            return Learner.from_model(model, self.journal, exclusions)
        for learner in filter(None, map(try_load_snapshot, violating_snapshots)):
            logger.warning(
                "Version %s has learned from the excluded intervals %s",
                version.number,
                learner.violations,
            )
            return learner
        raise self._create_gap_error(version, errors)

    def find_start_offset(self, version: StoredVersion) -> int | None:
        """Return the offset after which the files of `version` replay, or None if it has a gap.

        Traffic that was trimmed before the version was trained, or before an `AcceptedGap` for it,
        is not a gap.
        """
        journal, coverage = self.journal, self.get_coverage(version)
        learned_offset = journal.find_common_offset(coverage.traffic)
        trained_offset = journal.find_common_offset(coverage.changes)
        if coverage.changes.timestamp is None:
            trained_offset = journal.find_totals_before(version.created_at).offset
        accepted_offsets = [
            position.offset
            for position, record in journal.find_directives(AcceptedGap)
            if record.version_key == version.key
        ]
        trimmed_offset = journal.get_trimmed_totals().offset
        if trimmed_offset > max(learned_offset, trained_offset, *accepted_offsets):
            return None
        return max(learned_offset, trimmed_offset)

    def find_earliest_offset(self, version: StoredVersion) -> int:
        """Return the lowest `end_offset` for which `load_learner` gives a state that is no later.

        Raises `JournalGapError` if `version` cannot be loaded.
        """
        if (start_offset := self.find_start_offset(version)) is not None:
            return start_offset
        errors: list[str] = []
        if offsets := [snapshot.offset for snapshot in self._iter_snapshots(version, errors)]:
            return min(offsets)
        raise self._create_gap_error(version, errors)

    def find_violations(
        self, version: StoredVersion, exclusions: Sequence[TimeInterval]
    ) -> set[TimeInterval]:
        """Return those of `exclusions` that `version` has learned and cannot relearn without.

        Raises `JournalGapError` if `version` cannot be loaded.
        """
        coverage = self.get_coverage(version)
        traffic = coverage.traffic
        learned_until = traffic.timestamp or self.journal.get_position(traffic.offset).timestamp
        training_violations = find_violated_exclusions(
            exclusions, coverage.exclusions, learned_until or None
        )
        if self.find_start_offset(version) is not None:
            return training_violations
        errors: list[str] = []
        snapshot_violations = [
            snapshot.header.find_violations(exclusions)
            for snapshot in self._iter_snapshots(version, errors)
        ]
        if not snapshot_violations:
            raise self._create_gap_error(version, errors)
        return training_violations | min(snapshot_violations, key=len)

    def get_snapshot_path(self, version: StoredVersion) -> Path:
        """Return the directory for the local snapshots of `version` on this journal."""
        return self.snapshot_root / f"{version.key}-{self.journal.identity}"

    def list_local_snapshots(self, version: StoredVersion) -> list[Snapshot]:
        """Return the resumable snapshots of `version` in the home, oldest first."""
        snapshots = SnapshotDirectory(self.get_snapshot_path(version)).list_snapshots()
        return self._select_resumable_snapshots(snapshots)

    def list_registered_snapshots(self, version: StoredVersion) -> list[Snapshot]:
        """Return the resumable snapshots of `version` in the registry, oldest first."""
        snapshots, expected_tags = [], (version.number, self.journal.identity)
        for number, entry in self.registry.list_versions().items():
            if (entry.tags.get(SNAPSHOT_OF_TAG), entry.tags.get(JOURNAL_TAG)) == expected_tags:
                try:
                    header = parse_header(self.registry.read_manifest(number))
                    snapshots.append(Snapshot(header, number))
                except InputError as error:
                    logger.warning("Skipping snapshot %s: %s", number, error)
        snapshots.sort(key=lambda snapshot: snapshot.offset)
        return self._select_resumable_snapshots(snapshots)

    def register_snapshot(self, version: StoredVersion, learner: Learner) -> str:
        """Register `learner` in the active run as a snapshot of `version`, and return its number.

        If it is served as a version, it replays the journal from the learner's offset.
        """
        learner.record_coverage(self.journal)
        # Serving settings apply to one run of the service, so they must not be stored.
        learner.model.scenario = read_scenario(Path(version.directory))
        tags = {
            SNAPSHOT_OF_TAG: version.number,
            JOURNAL_TAG: self.journal.identity,
            "journal offset": str(learner.offset),
        }
        description = (
            f"Version {version.number}, having learned the journal up to {learner.offset:,}."
        )
        with create_temp_directory(self.home) as directory:
            learner.save_snapshot(directory / "model")
            return self.registry.register_model(directory / "model", description, tags)

    def _select_resumable_snapshots(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        """Return the snapshots whose position is in the journal, with no later traffic trimmed."""
        trimmed_offset = self.journal.get_trimmed_totals().offset
        return [
            snapshot
            for snapshot in snapshots
            if snapshot.offset >= trimmed_offset
            and self.journal.has_position(snapshot.header.cursor.position)
        ]

    def _iter_snapshots(self, version: StoredVersion, errors: list[str]) -> Iterator[Snapshot]:
        """Yield local snapshots and then registered ones, each newest first.

        MLflow is queried only after the local ones are consumed. Its failure is added to `errors`.
        """

        def iter_registered_snapshots() -> Iterator[Snapshot]:
            try:
                yield from reversed(self.list_registered_snapshots(version))
            except Exception as error:  # MLflow's stores raise errors of many libraries.
                logger.warning("Registered snapshots are unavailable: %s", error)
                errors.append(f"MLflow is unavailable: {type(error).__name__}")

        return chain(reversed(self.list_local_snapshots(version)), iter_registered_snapshots())

    def _load_snapshot(
        self, snapshot: Snapshot, state: ModelState, exclusions: Sequence[TimeInterval]
    ) -> Learner:
        if isinstance(snapshot.location, Path):
            return Learner.from_snapshot(snapshot.location, self.journal, exclusions, state)
        with create_temp_directory(self.home) as temp_directory:
            directory = self.registry.fetch_files(snapshot.location, temp_directory)
            return Learner.from_snapshot(directory, self.journal, exclusions, state)

    def _create_gap_error(self, version: StoredVersion, errors: list[str]) -> JournalGapError:
        cause = f" ({errors[0]})" if errors else ""
        return JournalGapError(
            f"retention has trimmed traffic since version {version.number} was trained, and no "
            f"snapshot in {self.home} or in MLflow holds it{cause}; restore `snapshots/`, or serve "
            f"it without that traffic: `localecb promote --target {version.number} --force`"
        )

"""The online learner, whose state is a function of a model version and the journal after it.

Decisions are learned in blocks. A block ends at a watermark, before a change, and at the first
batch that fills it. All three depend only on the journal, so every reader computes the same state.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from localecb.core.coverage import (
    JournalCoverage,
    JournalPosition,
    TimeInterval,
    find_violated_exclusions,
)
from localecb.core.tables import DEFAULT_ROW
from localecb.journal import records
from localecb.journal.reader import Cursor, JournalReader, StatusChange
from localecb.journal.reward_join import JoinCounts, RewardJoin
from localecb.journal.store import Batch, Journal
from localecb.model import updates
from localecb.model.model import Model
from localecb.model.serialization import find_file, load_model, read_manifest, save_model
from localecb.model.state import ModelState
from localecb.pipeline import learning
from localecb.pipeline.learning import LabeledDecision
from localecb.scenario import Scenario

_BLOCK_SIZE = 4096
"""The number of decisions at which a block is full."""
_MAX_CHUNK_SIZE = 2 * _BLOCK_SIZE
"""A larger block is learned in chunks of this many decisions."""
PENDING_DECISIONS_FILE = "learner.msgpack"


class SnapshotHeader(msgspec.Struct, frozen=True):
    """The part of a snapshot's state that its manifest stores, by field name."""

    cursor: Cursor
    time: float
    """The latest journal time that the learner had read."""
    exclusions: list[TimeInterval]
    """The intervals that the learner had skipped."""

    def find_violations(self, exclusions: Sequence[TimeInterval]) -> set[TimeInterval]:
        """Return the intervals on which the snapshot differs from a learner with `exclusions`."""
        not_skipped = find_violated_exclusions(exclusions, self.exclusions, self.time)
        return not_skipped | find_violated_exclusions(self.exclusions, exclusions, self.time)


class PendingDecisions(msgspec.Struct):
    """A snapshot's decisions that are not learned yet, stored by field name."""

    block: list[LabeledDecision]
    """The closed decisions of the current block."""
    join_state: bytes = msgspec.field(name="join")
    """The result of `RewardJoin.serialize_state`, which has the open decisions."""


def parse_header(manifest: dict[str, Any]) -> SnapshotHeader:
    """Return the header in a snapshot's `manifest`."""
    return msgspec.convert(manifest["snapshot"], SnapshotHeader)


def read_pending_decisions(snapshot_directory: Path) -> PendingDecisions:
    """Read the pending decisions of a snapshot, without loading its model."""
    path = find_file(snapshot_directory, read_manifest(snapshot_directory), PENDING_DECISIONS_FILE)
    return msgspec.msgpack.decode(path.read_bytes(), type=PendingDecisions)


def read_counts(snapshot_directory: Path) -> JoinCounts:
    """Read the reward join's counters from a snapshot, without loading its model."""
    join = RewardJoin(Scenario())
    join.restore_state(read_pending_decisions(snapshot_directory).join_state)
    return join.counts


class Learner:
    """Applies the events that `reader` yields to `model`, which it updates in place."""

    def __init__(self, model: Model, reader: JournalReader) -> None:
        self.model, self.reader = model, reader
        self.block: list[LabeledDecision] = []
        """The closed decisions that are not learned yet."""
        self.violations: set[TimeInterval] = set()
        """The excluded intervals that the model had learned before they were excluded."""

    @classmethod
    def from_model(
        cls,
        model: Model,
        journal: Journal,
        exclusions: Sequence[TimeInterval] = (),
        *,
        learns: bool = True,
    ) -> Self:
        """Create a learner positioned at the end of `model`'s coverage of `journal`.

        If `learns` is False, it applies changes to items and users, and no traffic.
        """
        reader = JournalReader(
            model.scenario, exclusions, model.trained_decision_hashes, reads_traffic=learns
        )
        reader.seek(journal, model.journal_coverage.get(journal.identity, JournalCoverage()))
        return cls(model, reader)

    @classmethod
    def from_snapshot(
        cls,
        snapshot_directory: Path,
        journal: Journal,
        exclusions: Sequence[TimeInterval] = (),
        state: ModelState | None = None,
    ) -> Self:
        """Restore a saved learner. The model's rows are loaded into `state`, if it is not None."""
        model = load_model(snapshot_directory, state)
        header = parse_header(read_manifest(snapshot_directory))
        pending = read_pending_decisions(snapshot_directory)
        reader = JournalReader(model.scenario, exclusions, model.trained_decision_hashes)
        reader.cursor = header.cursor
        reader.join.restore_state(pending.join_state)
        reader.load_erasures(journal, header.cursor.covered_changes_offset)
        learner = cls(model, reader)
        learner.block, learner.violations = pending.block, header.find_violations(exclusions)
        return learner

    @property
    def join(self) -> RewardJoin:
        """The reader's reward join."""
        return self.reader.join

    @property
    def offset(self) -> int:
        """The offset of the last batch that was read."""
        return self.reader.cursor.position.offset

    @property
    def pending_count(self) -> int:
        """The number of decisions, open or closed, that are not learned yet."""
        return len(self.join) + len(self.block)

    def save_snapshot(self, directory: Path) -> None:
        """Save the model, the cursor and the pending decisions to `directory`."""
        applied = [
            interval for interval in self.reader.exclusions if interval not in self.violations
        ]
        header = SnapshotHeader(self.reader.cursor, self.join.now, applied)
        pending = PendingDecisions(self.block, self.join.serialize_state())
        extra_files = {PENDING_DECISIONS_FILE: records.encode_msgpack(pending)}
        save_model(self.model, directory, extra_files, msgspec.to_builtins(header))

    def record_coverage(self, journal: Journal) -> None:
        """Store the learner's position in `model.journal_coverage`, to serve it as a version."""
        cursor, coverages = self.reader.cursor, self.model.journal_coverage
        previous = coverages.get(journal.identity, JournalCoverage())
        position, exclusions = JournalPosition(self.offset, self.join.now), self.reader.exclusions
        violations = self.violations | find_violated_exclusions(
            exclusions, previous.exclusions, previous.traffic.timestamp
        )
        coverages[journal.identity] = JournalCoverage(
            position if self.offset > cursor.covered_traffic.offset else previous.traffic,
            position if self.offset > cursor.covered_changes_offset else previous.changes,
            [interval for interval in exclusions if interval not in violations],
            previous.overlap_offset,
        )

    def replay_journal(self, journal: Journal, end_offset: float = math.inf) -> None:
        """Apply every unread batch up to `end_offset`."""
        for batch in self.reader.iter_batches(journal, end_offset):
            self.apply_batch(batch)

    def apply_batch(self, batch: Batch) -> None:
        """Apply `batch`, which must be the reader's next, and learn each block that it ends."""
        for event in self.reader.read_batch(batch):
            if isinstance(event, list):
                self.block += [closed.labeled_decision for closed in event if closed.is_learnable]
                continue
            self.learn_block()
            if isinstance(event, records.Transfer):
                transferred = [LabeledDecision(*row) for row in event.labeled_decisions]
                learning.learn_block(self.model, transferred)
            elif not isinstance(event, records.Watermark):
                _apply_change(self.model, event)
        if len(self.block) >= _BLOCK_SIZE:
            self.learn_block()

    def learn_block(self) -> None:
        """Learn the decisions in `block`, and empty it."""
        # After downtime, many reward windows end at once and the block can be very large.
        for start in range(0, len(self.block), _MAX_CHUNK_SIZE):
            learning.learn_block(self.model, self.block[start : start + _MAX_CHUNK_SIZE])
        self.block = []


def _apply_change(model: Model, change: records.Change | StatusChange) -> None:
    match change:
        case records.ItemChange(item_id, None) | StatusChange(item_id, False):
            updates.retire_item(model, item_id)
        case StatusChange(item_id, True):
            arm = model.catalogue.arms.rows.get(item_id, DEFAULT_ROW)
            updates.put_item(model, item_id, model.catalogue.entries[arm].attributes)
        case records.ItemChange(item_id, dict(attributes)):
            updates.put_item(model, item_id, attributes)
        case records.ProfileChange(user_id, attributes):
            updates.put_profile(model, user_id, attributes)
        case records.Erasure(user_id):
            model.state.erase_user(user_id)

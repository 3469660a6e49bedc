"""The journal reader that the learner and every job share.

It joins feedback to decisions on journal time. It skips what a model has already learned, the
traffic in excluded intervals and the data of erased users.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from localecb.core.coverage import JournalCoverage, JournalPosition, TimeInterval
from localecb.core.jit import Ints
from localecb.core.tables import compute_stable_hash
from localecb.journal import records
from localecb.journal.feedback_monitor import BASELINE_FEEDBACK_COUNT
from localecb.journal.records import (
    Change,
    Decision,
    Erasure,
    FeedbackRecord,
    Record,
    Transfer,
    Watermark,
)
from localecb.journal.reward_join import ClosedDecision, JoinCounts, RewardJoin
from localecb.journal.store import Batch, Journal
from localecb.scenario import Scenario


class StatusChange(NamedTuple):
    """An item change reduced to its status, since the model has its attributes or newer ones."""

    item_id: str
    is_listed: bool


type Event = list[ClosedDecision] | Watermark | Change | StatusChange | Transfer
"""What reading a batch yields. A list has the decisions that closed since the previous event."""
NO_DECISIONS = np.zeros(0, np.int64)
"""An empty array of decision hashes."""


class Cursor(msgspec.Struct):
    """A reader's position, and the offsets up to which it skips. Snapshots store it by name."""

    position: JournalPosition = JournalPosition()
    """The last batch that was read."""
    traffic_start: int = 0
    """Only permanent records are read up to this offset."""
    covered_traffic: JournalPosition = msgspec.field(
        default=JournalPosition(), name="known_traffic"
    )
    """The model has learned the decisions that closed up to this position."""
    covered_changes_offset: int = msgspec.field(default=0, name="known_changes")
    """The model has the item attributes, profiles and erasures up to this offset."""


class JournalReader:
    """Turns journal batches into events. It never writes to the journal."""

    def __init__(
        self,
        scenario: Scenario,
        exclusions: Sequence[TimeInterval] = (),
        trained_decision_hashes: Ints = NO_DECISIONS,
        *,
        reads_traffic: bool = True,
        keeps_requests: bool = False,
    ) -> None:
        """Create a reader at offset 0.

        Args:
            exclusions: The intervals of journal time whose traffic is skipped.
            trained_decision_hashes: The sorted `compute_stable_hash` of each decision id that the
                model's training log had. Those decisions are counted, but not learned again.
            reads_traffic: If False, only changes to items and users are read.
            keeps_requests: If False, closed decisions keep only what learning needs.
        """
        self.join, self.cursor = RewardJoin(scenario, keeps_requests=keeps_requests), Cursor()
        self.exclusions, self._trained_decision_hashes = tuple(exclusions), trained_decision_hashes
        self._scenario, self._reads_traffic = scenario, reads_traffic
        self._erasure_offsets: Mapping[str, int] = {}
        self._redacted_ids: set[str] = set()

    def seek(self, journal: Journal, coverage: JournalCoverage) -> None:
        """Position the reader to yield what `coverage` does not include.

        Traffic is read from one reward window earlier, to recover the decisions that were open.
        """
        covered_traffic = coverage.traffic._replace(
            offset=journal.find_common_offset(coverage.traffic)
        )
        start_totals = journal.get_trimmed_totals()
        if (timestamp := journal.get_position(covered_traffic.offset).timestamp) is not None:
            window_start = timestamp - self._scenario.reward.window_seconds
            start_totals = max(start_totals, journal.find_totals_before(window_start))
        changes_offset = journal.find_common_offset(coverage.changes)
        self.cursor = Cursor(
            JournalPosition(), start_totals.offset, covered_traffic, changes_offset
        )
        self.join.counts = JoinCounts(start_totals.decision_count, start_totals.feedback_count)
        self.load_erasures(journal, changes_offset)
        if self._reads_traffic:
            self._warm_up_monitor(journal, start_totals.offset, start_totals.feedback_count)

    def load_erasures(self, journal: Journal, end_offset: int) -> None:
        """Redact on reading the users erased up to `end_offset`, even before compaction."""
        if self._reads_traffic and end_offset > self.cursor.position.offset:
            self._erasure_offsets = {
                erasure.user_id: position.offset
                for position, erasure in journal.find_directives(Erasure)
                if position.offset <= end_offset
            }

    def fetch_batches(self, journal: Journal) -> list[Batch]:
        """Return the next batches to pass to `read_batch`, or none at the end of the journal."""
        position, traffic_start = self.cursor.position, self.cursor.traffic_start
        if not self._reads_traffic:
            return journal.read_batches(position, permanent_only=True)
        if position.offset < traffic_start:
            batches = journal.read_batches(position, permanent_only=True)
            if earlier_batches := [batch for batch in batches if batch.offset <= traffic_start]:
                return earlier_batches
            self.cursor.position = position = journal.get_position(traffic_start)
        return journal.read_batches(position)

    def iter_batches(self, journal: Journal, end_offset: float) -> Iterator[Batch]:
        """Yield batches up to `end_offset`. Each must go through `read_batch` before the next."""
        while batches := [
            batch for batch in self.fetch_batches(journal) if batch.offset <= end_offset
        ]:
            yield from batches

    def read_batch(self, batch: Batch) -> Iterator[Event]:
        """Yield the events of `batch` in order. The cursor advances once all are consumed."""
        join, cursor = self.join, self.cursor
        has_traffic = self._reads_traffic and batch.offset > cursor.traffic_start
        is_new = batch.offset > cursor.covered_traffic.offset and not self._is_excluded(batch.time)
        join.advance_time(batch.time)
        for record in self._redact_batch(batch):
            if type(record) is Decision:
                if has_traffic:
                    join.add_decision(record)
            elif type(record) is FeedbackRecord:
                if has_traffic:
                    join.add_feedback(record)
            elif type(record) is records.Cancellation:
                join.cancel_decisions(record.decision_ids)
                join.defer_decisions(record.deferred_ids)
            elif isinstance(record, Watermark | Change | Transfer):
                yield self._pop_closed_decisions(is_new)
                if isinstance(record, Erasure):
                    join.erase_users(record.user_id)
                # A skipped record becomes a watermark, so that blocks end at the same offsets.
                if isinstance(record, Transfer):
                    yield record if has_traffic and is_new else Watermark()
                elif batch.offset > cursor.covered_changes_offset:
                    yield record
                elif isinstance(record, records.ItemChange):
                    yield StatusChange(record.item_id, record.attributes is not None)
                else:
                    yield Watermark()
        yield self._pop_closed_decisions(is_new)
        cursor.position = batch.position

    def close_expired_decisions(self, timestamp: float) -> list[ClosedDecision]:
        """Close the decisions whose window ends by `timestamp`, without writing a watermark."""
        self.join.advance_time(timestamp)
        return self._pop_closed_decisions(not self._is_excluded(timestamp))

    def _is_excluded(self, timestamp: float) -> bool:
        return any(start <= timestamp <= end for start, end in self.exclusions)

    def _pop_closed_decisions(self, is_new: bool) -> list[ClosedDecision]:
        """Empty the join's output. Return, if `is_new`, the decisions that are not covered."""
        closed, self.join.closed_decisions = self.join.closed_decisions, []
        covered_until = self.cursor.covered_traffic.timestamp or -np.inf
        return [entry for entry in closed if entry.deadline > covered_until] if is_new else []

    def _redact_batch(self, batch: Batch) -> Sequence[Record]:
        """Return the records of `batch`, with erased users and trained decisions redacted."""
        batch_records: Sequence[Record] = batch.records
        if self._erasure_offsets:

            def is_erased(user_id: str) -> bool:
                return self._erasure_offsets.get(user_id, 0) >= batch.offset

            batch_records = [
                records.redact_record(record, is_erased, self._redacted_ids)
                for record in batch_records
            ]
        if (
            len(self._trained_decision_hashes)
            and batch.offset <= self.cursor.covered_changes_offset
        ):
            batch_records = [
                self._redact_trained_decision(record) if type(record) is Decision else record
                for record in batch_records
            ]
        return batch_records

    def _redact_trained_decision(self, decision: Decision) -> Decision:
        """Return `decision`, redacted if the model's training log had it."""
        id_hash, hashes = compute_stable_hash(decision.id), self._trained_decision_hashes
        is_trained = hashes[min(int(hashes.searchsorted(id_hash)), len(hashes) - 1)] == id_hash
        return records.redact_decision(decision) if is_trained else decision

    def _warm_up_monitor(self, journal: Journal, end_offset: int, feedback_count: int) -> None:
        """Replay the traffic before `end_offset` into the monitor, to detect an ongoing outage.

        `feedback_count` is the journal's cumulative total at `end_offset`.
        """
        start_offset = journal.find_offset_by_total(
            "feedback_count", feedback_count - 2 * BASELINE_FEEDBACK_COUNT
        )
        if start_offset < end_offset:
            reader = JournalReader(self._scenario)
            reader.cursor = Cursor(JournalPosition(start_offset), start_offset)
            for batch in reader.iter_batches(journal, end_offset):
                list(reader.read_batch(batch))
            self.join.monitor = reader.join.monitor


def scan_journal(
    journal: Journal,
    scenario: Scenario,
    coverage: JournalCoverage,
    end: JournalPosition,
    trained_decision_hashes: Ints = NO_DECISIONS,
    *,
    includes_open: bool = False,
) -> Iterator[tuple[Batch, Event]]:
    """Yield the events after `coverage` and up to `end`, each with its batch. It writes nothing.

    With `includes_open`, the decisions that are still open come last, with the feedback that they
    have so far. A comparison needs them, since decisions with feedback close sooner than the rest.
    """
    reader = JournalReader(
        scenario, journal.get_exclusions(), trained_decision_hashes, keeps_requests=True
    )
    reader.seek(journal, coverage)
    reader.load_erasures(journal, journal.get_totals().offset)
    for batch in reader.iter_batches(journal, end.offset):
        yield from ((batch, event) for event in reader.read_batch(batch))
    end_batch = Batch(end.offset, end.timestamp or 0.0, [])
    yield end_batch, reader.close_expired_decisions(end_batch.time)
    if includes_open:
        reader.join.close_all_decisions()
        yield end_batch, reader.close_expired_decisions(end_batch.time)

"""A version worker loads one version into the shards, and applies the journal on its own thread.

A failed worker is never repaired. A new one loads the last snapshot, and replaces it after catching
up with the journal, exactly as the worker of a newly promoted version does.
"""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from ray.exceptions import RayTaskError

from localecb.core.tables import ArraySelection
from localecb.journal.records import Decision, Watermark
from localecb.journal.store import READ_LIMIT, Batch, JournalError
from localecb.model.serialization import load_model, read_scenario
from localecb.online.learner import Learner
from localecb.pipeline.health import check_rankers
from localecb.storage.version_store import VersionStore
from localecb_serve.config.routing_table import VersionSpec
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.runtime.process_tuning import lower_thread_priority
from localecb_serve.state.replication import ChangePublisher, ModelChanges, ReplicationCursor
from localecb_serve.state.sharded_state import ShardedModelState

logger = logging.getLogger(__name__)

_FAST_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.004, 0.05
"""The intervals between reads of the journal: just after light traffic, and otherwise."""
_FAST_POLL_DURATION_SECONDS = 0.1
_BUSY_BLOCK_SECONDS, _IDLE_BLOCK_SECONDS = 0.4, 0.01
"""The minimum intervals between watermarks. Under load, each shard call serves many decisions."""
_CLOCK_SYNC_SECONDS = 10.0


class VersionWorker:
    """Starts a thread that loads `spec` and follows the journal.

    The thread calls `on_change` when it becomes ready, has applied batches, or ends.
    """

    def __init__(
        self,
        spec: VersionSpec,
        config: ServiceConfig,
        store: VersionStore,
        shards: list[Any],
        on_change: Callable[[], None],
    ) -> None:
        self.instance_id = f"{spec.version.number}-{uuid.uuid4().hex[:8]}"
        self.spec, self.started_at = spec, time.monotonic()
        self.is_ready = False
        """Whether it has caught up with the journal at least once."""
        self._ready_at: float | None = None
        self.failure: str | None = None
        """The error that stopped it. Setting this stops the thread."""
        self.offset = 0
        """The last journal offset whose changes are published."""
        self._config, self._store, self._shards = config, store, shards
        self._journal = store.journal
        self._clock_offset, self._next_clock_sync_at = 0.0, 0.0
        self._last_learned_count, self._was_outage = 0, False
        self._on_change = on_change
        self._lock, self._poll_requested = threading.Lock(), threading.Event()
        self._is_stopping = self._needs_final_snapshot = False
        self._learned_counts: deque[tuple[int, int]] = deque(maxlen=1024)
        """Recent publication sequence numbers, each with the count of decisions learned by then."""
        self._shown_item_ids: deque[set[str]] = deque([set(), set()], maxlen=2)
        """The items shown in the previous hour of journal time, and in the current one."""
        self._current_hour = 0
        self._next_watermark_at = self._fast_poll_until = 0.0
        self._thread = threading.Thread(
            target=self._run_thread, name=f"version worker {self.instance_id}", daemon=True
        )
        self._thread.start()

    @property
    def sequence(self) -> int:
        """The sequence number of the last publication."""
        return self._publisher.cursor.sequence

    @property
    def is_running(self) -> bool:
        """Whether the thread is alive."""
        return self._thread.is_alive()

    @property
    def uptime_seconds(self) -> float:
        """The time since it became ready, or 0 if it never did."""
        return time.monotonic() - self._ready_at if self._ready_at else 0.0

    def request_stop(self, *, save_snapshot: bool) -> None:
        """Make the thread end. With `save_snapshot`, a rollback can resume from its last state."""
        self._is_stopping, self._needs_final_snapshot = True, save_snapshot

    def request_poll(self) -> None:
        """Make the thread read the journal without waiting for its poll interval."""
        self._poll_requested.set()

    def get_changes_since(
        self, cursor: ReplicationCursor | None, selection: ArraySelection
    ) -> ModelChanges:
        """Return the changes to the arrays in `selection` that a replica at `cursor` lacks."""
        with self._lock:
            return self._publisher.get_changes_since(cursor, selection)

    def get_status(self, acknowledged_sequence: int) -> dict[str, Any]:
        """Return the counters of the service's status.

        A decision counts as learned once it is in a publication up to `acknowledged_sequence`,
        which all replicas have applied.
        """
        with self._lock:
            join, item_count = self._learner.join, len(self._learner.model.catalogue.listed_arms)
            counts = msgspec.structs.asdict(join.counts)
            acknowledged_counts = (
                count
                for sequence, count in reversed(self._learned_counts)
                if sequence <= acknowledged_sequence
            )
            # A new replica has acknowledged nothing, but it accepts no requests until it has.
            learned_count = max(
                next(acknowledged_counts, self._learned_counts[0][1]), self._last_learned_count
            )
            self._last_learned_count = learned_count
            shown_count = len(self._shown_item_ids[0] | self._shown_item_ids[1])
        return counts | {
            "learned": learned_count,
            "pending": counts["decisions"] - counts["dropped"] - learned_count,
            "items": item_count,
            "coverage": min(shown_count / max(item_count, 1), 1.0),
            "feedback_outage": join.monitor.is_outage,
            "instance": self.instance_id,
            "age_seconds": self._get_journal_time() - join.now,
        }

    def _run_thread(self) -> None:
        try:
            self._load_version()
            lower_thread_priority()
            self._follow_journal()
        except Exception as error:
            self.failure = _format_failure(error)
            logger.error("Version %s stopped learning: %s", self.spec.version.number, self.failure)
            if not self.is_ready:
                # The worker is kept for its `failure` until the retry, so free its model now.
                for name in ("_learner", "_publisher", "_state"):
                    vars(self).pop(name, None)
        self._on_change()

    def _load_version(self) -> None:
        """Load the version. Raises `RankerError` if one of its plug-ins is missing or raises."""
        spec, directory = self.spec, Path(self.spec.version.directory)
        scenario = read_scenario(directory).with_settings(self._config.overrides)
        self._state = state = ShardedModelState(scenario, self.instance_id, self._shards)
        if spec.learns:
            self._learner = self._store.load_learner(spec.version, state, spec.exclusions)
        else:
            model = load_model(directory, state)
            self._learner = Learner.from_model(model, self._journal, learns=False)
        check_rankers(self._learner.model)
        if spec.learns:
            # Trainers import PyTorch, which must not delay the first feedback.
            self._learner.model.load_trainers()
        self._publisher = ChangePublisher(self._learner.model)
        self._publish_changes()
        self._ready_offset = self._journal.get_totals().offset

    def _follow_journal(self) -> None:
        snapshot_seconds = self._config.scenario.serving.snapshot_seconds
        self._snapshot_offset, self._snapshot_at = self.offset, time.monotonic()
        while not (self._is_stopping or self.failure):
            try:
                self._poll_journal()
            except JournalError as error:
                logger.warning("%s", error)
                time.sleep(0.5)
            if time.monotonic() - self._snapshot_at > snapshot_seconds:
                self._save_snapshot()
        if not self.failure and self._needs_final_snapshot:
            self._save_snapshot()

    def _get_journal_time(self) -> float:
        return time.monotonic() + self._clock_offset

    def _poll_journal(self) -> None:
        """Apply the next batches. At the journal's end, append a watermark if due, or sleep."""
        learner = self._learner
        if time.monotonic() > self._next_clock_sync_at:
            self._clock_offset = self._journal.get_time() - time.monotonic()
            self._next_clock_sync_at = time.monotonic() + _CLOCK_SYNC_SECONDS
        batches = learner.reader.fetch_batches(self._journal)
        for batch in batches:
            with self._lock:
                learner.apply_batch(batch)
                self._record_shown_items(batch)
                if batch is batches[-1]:
                    self._state.wait_for_shards()
                self._publish_changes()
        if not batches:
            self.offset = learner.offset
        is_outage = self.is_ready and learner.join.monitor.is_outage
        if is_outage and not self._was_outage:
            logger.warning("Feedback outage: decisions that get no feedback are not learned.")
        self._was_outage = is_outage
        if not self.is_ready and (not batches or self.offset >= self._ready_offset):
            self.is_ready, self._ready_at = True, time.monotonic()
            self._on_change()
        if batches:
            self._on_change()
            is_light_traffic = sum(len(batch.records) for batch in batches) <= 2
            fast_poll_seconds = _FAST_POLL_DURATION_SECONDS if is_light_traffic else 0.0
            self._fast_poll_until = time.monotonic() + fast_poll_seconds
        if len(batches) < READ_LIMIT and not self._append_watermark_if_due():
            is_fast = time.monotonic() < self._fast_poll_until
            self._poll_requested.wait(_FAST_POLL_SECONDS if is_fast else _IDLE_POLL_SECONDS)
            self._poll_requested.clear()

    def _append_watermark_if_due(self) -> bool:
        """End the block if it has decisions or a reward window has expired. Return whether so."""
        learner, now = self._learner, time.monotonic()
        deadline = learner.join.next_deadline
        has_expired = deadline is not None and deadline <= self._get_journal_time()
        if now < self._next_watermark_at or not (learner.block or has_expired):
            return False
        self._journal.append([Watermark()])
        is_busy = has_expired or len(learner.block) > 1
        self._next_watermark_at = now + (_BUSY_BLOCK_SECONDS if is_busy else _IDLE_BLOCK_SECONDS)
        return True

    def _publish_changes(self) -> None:
        """Publish the changed keys and, unless the shards are still updating, the progress."""
        learner, state = self._learner, self._state
        self._publisher.publish(state.changed_keys or [])
        state.changed_keys = []
        if state.has_pending_update:
            return
        counts = learner.join.counts
        progress = self.sequence, counts.decisions - counts.dropped - learner.pending_count
        if not self._learned_counts or self._learned_counts[-1] != progress:
            self._learned_counts.append(progress)
        self.offset = learner.offset

    def _record_shown_items(self, batch: Batch) -> None:
        shown_ids, max_item_count = self._shown_item_ids, self._config.scenario.limits.arms
        if (hour := int(batch.time // 3600)) > self._current_hour:
            shown_ids.extend(set() for _ in range(min(hour - self._current_hour, 2)))
            self._current_hour = hour
        for record in batch.records:
            if type(record) is Decision and len(shown_ids[1]) < max_item_count:
                shown_ids[1].update(record.item_ids)

    def _save_snapshot(self) -> None:
        if not self.spec.learns or self.offset == self._snapshot_offset:
            return
        retention = self._config.create_retention(self._store)
        try:
            retention.save_snapshot(self.spec.version, self._learner)
            self._snapshot_offset = self.offset
        except OSError as error:
            logger.warning("No snapshot was written at offset %d: %s", self.offset, error)
        self._snapshot_at = time.monotonic()


def _format_failure(error: BaseException) -> str:
    """Return one line for the status. Ray's wrapper of a shard's error names only the call."""
    if isinstance(error, RayTaskError) and error.cause is not None:
        error = error.cause
    return f"{type(error).__name__}: {error}".splitlines()[0]

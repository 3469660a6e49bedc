"""The composition's group commit: one transaction for all records that arrived during the last."""

import asyncio
from collections.abc import Callable, Sequence

from localecb.journal.records import Cancellation, Decision, Record, Watermark
from localecb.journal.store import IdempotencyRecord
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.runtime.batcher import Batcher
from localecb_serve.runtime.circuit_breaker import CircuitBreaker, UnavailableError

JournalEntry = tuple[Record, IdempotencyRecord | None]

_MAX_ENTRIES_PER_COMMIT = 4096


class JournalWriter:
    """Commits records behind a circuit breaker, and cancels decisions whose commit failed."""

    def __init__(self, config: ServiceConfig) -> None:
        self._journal = config.open_journal()
        self._breaker = CircuitBreaker[Sequence[IdempotencyRecord | None]](
            "journal", config.scenario.serving.timeout_seconds, self._probe_journal
        )
        self._batcher = Batcher(self._append_entries, _MAX_ENTRIES_PER_COMMIT)
        self._unconfirmed_decisions: list[tuple[str, bool]] = []
        """The id of each decision that may be committed, and whether the client chose the id."""

    @property
    def is_available(self) -> bool:
        """False from a failed commit until the journal accepts one again."""
        return not self._breaker.is_open

    async def commit_entries(
        self, entries: Sequence[JournalEntry]
    ) -> Sequence[IdempotencyRecord | None]:
        """Commit `entries`. Return, for each, any earlier record with the same idempotency key.

        Raises `UnavailableError` if the commit is not confirmed. It may still have succeeded.
        """
        is_attempted = self.is_available
        try:
            return await self._breaker.call(lambda: self._batcher.submit(entries))
        except UnavailableError:
            if is_attempted:
                self._unconfirmed_decisions += [
                    (record.id, bool(idempotency_record))
                    for record, idempotency_record in entries
                    if type(record) is Decision
                ]
            raise

    async def _probe_journal(self) -> None:
        """Commit one record: the cancellation of decisions whose clients got no id, if any."""
        unconfirmed = list(self._unconfirmed_decisions)
        cancellation = Cancellation(
            [id for id, is_client_id in unconfirmed if not is_client_id],
            [id for id, is_client_id in unconfirmed if is_client_id],
        )
        await self._batcher.submit([(cancellation if unconfirmed else Watermark(), None)])
        del self._unconfirmed_decisions[: len(unconfirmed)]

    async def _append_entries(
        self, entries: list[JournalEntry], _start_next_batch: Callable[[], None]
    ) -> list[IdempotencyRecord | None]:
        return await asyncio.to_thread(self._journal.append_idempotent, entries)

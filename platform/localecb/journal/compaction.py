"""Trimming old traffic from the journal, and redacting the records of erased users."""

from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sql

from localecb.journal import records
from localecb.journal.records import ItemChange, Permanent, ProfileChange, Record
from localecb.journal.store import Journal, compute_fingerprint

_BATCHES_PER_DELETE = 2000
"""Batches deleted per transaction, so that writers never wait long."""


def set_reader_offset(journal: Journal, reader_name: str, offset: int) -> None:
    """Record that `reader_name` may still need every batch after `offset`, as of now."""
    readers, row = journal.schema.readers, {"name": reader_name, "batch": offset}
    now = journal.get_time()
    with journal.begin_transaction() as connection:
        connection.execute(readers.delete().where(readers.c.name == reader_name))
        connection.execute(readers.insert(), row | {"time": now})


def trim_journal(journal: Journal, older_than: float) -> int:
    """Delete the traffic before the timestamp `older_than` that no active reader needs.

    A reader is active if it called `set_reader_offset` since `older_than`. With no active reader,
    nothing more is trimmed. Returns the number of traffic batches deleted.
    """
    schema, deleted_count = journal.schema, 0
    batches, readers, keys = schema.batches.c, schema.readers.c, schema.idempotency_keys.c
    expired_offset = journal.find_totals_before(older_than).offset
    with journal.begin_transaction(locked=True) as connection:
        min_reader_offset = connection.scalar(
            sql.select(sql.func.min(readers.batch)).where(readers.time >= older_than)
        )
        trimmed_offset = connection.execute(sql.select(schema.head.c.trimmed)).scalar_one()
        end_offset = max(min(min_reader_offset or 0, expired_offset), trimmed_offset)
        # Readers ignore traffic up to this offset, so none sees a decision without its feedback.
        connection.execute(schema.head.update().values(trimmed=end_offset))
        is_traffic = ~batches.is_permanent & (batches.batch > 0)
        first_offset = connection.scalar(sql.select(sql.func.min(batches.batch)).where(is_traffic))
    # The batch at `end_offset` is kept, since its row has the cumulative totals.
    for start in range(first_offset or end_offset, end_offset, _BATCHES_PER_DELETE):
        stop = min(start + _BATCHES_PER_DELETE, end_offset)
        with journal.begin_transaction() as connection:
            is_in_chunk = batches.batch.between(start, stop - 1), is_traffic
            deleted_count += connection.execute(
                schema.batches.delete().where(*is_in_chunk)
            ).rowcount
            is_expired = keys.batch < stop, keys.reply != b""
            connection.execute(schema.idempotency_keys.delete().where(*is_expired))
    if end_offset > trimmed_offset:
        _trim_permanent_batches(journal, end_offset)
    return deleted_count


def _trim_permanent_batches(journal: Journal, end_offset: int) -> None:
    """Drop traffic and superseded changes from the permanent batches up to `end_offset`."""
    last_offsets: dict[Any, int] = {}
    for batch in journal.iter_stored_batches(0, end_offset, permanent_only=True):
        last_offsets |= dict.fromkeys(map(_get_change_key, batch.records), batch.offset)
    # A record without a change key is never superseded.
    last_offsets[None] = 0

    def select_retained_records(offset: int, stored_records: list[Record]) -> list[Record]:
        return [
            record
            for record in stored_records
            if isinstance(record, Permanent)
            and last_offsets.get(_get_change_key(record), 0) <= offset
        ]

    batches = journal.schema.batches
    for batch in journal.iter_stored_batches(0, end_offset, permanent_only=True):
        retained_records = select_retained_records(batch.offset, batch.records)
        if not retained_records and batch.offset < end_offset:
            with journal.begin_transaction() as connection:
                connection.execute(batches.delete().where(batches.c.batch == batch.offset))
        elif len(retained_records) < len(batch.records):
            _rewrite_batch(journal, batch.offset, partial(select_retained_records, batch.offset))


def _rewrite_batch(
    journal: Journal, offset: int, transform: Callable[[list[Record]], list[Record]]
) -> None:
    """Replace the records of the batch at `offset` with the result of `transform`.

    The batch is read again under the write lock, since trimming and compaction can overlap.
    """
    batches = journal.schema.batches
    is_batch = batches.c.batch == offset
    with journal.begin_transaction(locked=True) as connection:
        if payload := connection.scalar(sql.select(batches.c.payload).where(is_batch)):
            payload = records.encode_msgpack(transform(records.decode_records(payload)))
            connection.execute(batches.update().where(is_batch).values(payload=payload))


def _get_change_key(record: Record) -> tuple[str, str] | None:
    """Return the key under which a later change supersedes `record`, or None if none can.

    A retirement has a separate key, since a retired item keeps its attributes.
    """
    if isinstance(record, ItemChange):
        return "retired" if record.attributes is None else "item", record.item_id
    return ("profile", record.user_id) if isinstance(record, ProfileChange) else None


def compact_journal(journal: Journal) -> int:
    """Redact the records of users erased since the last compaction.

    Their idempotency records are deleted too. Returns the number of batches rewritten.
    """
    schema = journal.schema
    with journal.begin_transaction() as connection:
        compacted_offset = connection.execute(sql.select(schema.head.c.compacted)).scalar_one()
    erasure_offsets = {
        user_id: position.offset
        for user_id, position in journal.get_erasures().items()
        if position.offset > compacted_offset
    }
    redacted_ids, rewritten_count = set[str](), 0

    def redact_records(offset: int, stored_records: list[Record]) -> list[Record]:
        def is_erased(user_id: str) -> bool:
            return erasure_offsets.get(user_id, 0) >= offset

        return [records.redact_record(record, is_erased, redacted_ids) for record in stored_records]

    if erasure_offsets:
        for batch in journal.iter_stored_batches(0, journal.get_totals().offset):
            if redact_records(batch.offset, batch.records) != batch.records:
                _rewrite_batch(journal, batch.offset, partial(redact_records, batch.offset))
                rewritten_count += 1
        with journal.begin_transaction() as connection:
            keys = schema.idempotency_keys.c
            for user_id, offset in erasure_offsets.items():
                conditions = keys.user_key == compute_fingerprint(user_id), keys.batch <= offset
                connection.execute(schema.idempotency_keys.delete().where(*conditions))
            connection.execute(schema.head.update().values(compacted=max(erasure_offsets.values())))
    with journal.begin_transaction() as connection:
        if connection.dialect.name == "sqlite":
            # The write-ahead log may still contain the unredacted pages.
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
    return rewritten_count

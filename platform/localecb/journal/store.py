"""The journal: numbered batches of records in SQLite or PostgreSQL.

It is the source of truth for everything learned online. Every append takes a write lock and gives
its batch the next offset. Appends therefore commit in offset order, and a reader never skips a
batch that commits later. "Journal time" is the database's clock, in Unix seconds.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import sqlalchemy as sql

from localecb.core.coverage import JournalPosition, TimeInterval
from localecb.errors import InputError
from localecb.filesystem.directories import lock_directory
from localecb.journal import database, records
from localecb.journal.records import (
    Decision,
    Directive,
    Exclusion,
    FeedbackRecord,
    Permanent,
    Record,
    decode_records,
)
from localecb.journal.schema import SCHEMA_VERSION, Schema
from localecb.scenario.reference import drop_uninstalled_settings

READ_LIMIT = 64
"""The maximum number of batches per read."""


class JournalError(OSError):
    """The database could not be reached or written."""


class JournalGapError(InputError):
    """Retention has trimmed traffic that a reader needs."""


class JournalForkError(InputError):
    """The journal has lost commits that a reader had already read."""


class Batch(NamedTuple):
    """The records of one commit."""

    offset: int
    time: float
    """The journal time of the commit."""
    records: list[Record]

    @property
    def position(self) -> JournalPosition:
        """The offset and time, which together identify the batch even after a failover."""
        return JournalPosition(self.offset, self.time)


class Totals(NamedTuple):
    """Cumulative counts up to and including `offset`. They include trimmed batches."""

    offset: int
    decision_count: int
    feedback_count: int


class IdempotencyRecord(NamedTuple):
    """Limits an append to once per `key`, such as a caller-supplied decision id."""

    key: str
    user_id: str | None = None
    """Compaction deletes the record after this user is erased."""
    digest: bytes = b""
    """A hash of the request, by which a retry is distinguished from a reuse of `key`."""
    response: bytes = b""
    """What a retry returns. A record with an empty response is never trimmed."""


def compute_fingerprint(text: str) -> bytes:
    """Return the 16-byte BLAKE2b hash of `text`."""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def get_default_journal_url(home: Path, name: str) -> str:
    """Return the URL of the SQLite journal in `home` for the scenario called `name`."""
    return f"sqlite:///{home.absolute() / f'{name}.journal.db'}"


def get_journal_url(home: Path, name: str) -> str:
    """Return `LOCALECB_JOURNAL_URL` if it is set, and otherwise the default URL."""
    return os.environ.get("LOCALECB_JOURNAL_URL") or get_default_journal_url(home, name)


class Journal:
    """One scenario's journal. Any method that queries the database may raise `JournalError`."""

    clock: ClassVar[Callable[[], float] | None] = None
    """Replaces the database's clock in a simulation."""

    def __init__(self, url: str, name: str) -> None:
        """Prepare statements without connecting. Scenarios of different `name` can share `url`."""
        self._engine, self.schema = database.create_engine(url), Schema(name)
        table, batches = self.schema.batches, self.schema.batches.c
        self._now_expression = sql.func.coalesce(
            sql.cast(sql.bindparam("now"), sql.Double), database.get_clock_expression(self._engine)
        )
        next_row = sql.select(
            batches.batch + 1,
            self._now_expression,
            batches.decisions + sql.bindparam("new_decisions"),
            batches.feedback + sql.bindparam("new_feedback"),
            sql.bindparam("is_permanent", type_=sql.Boolean),
            sql.bindparam("new_payload", type_=sql.LargeBinary),
        )
        next_row = next_row.order_by(batches.batch.desc()).limit(1)
        self._insert_statement = (
            table.insert().from_select(list(batches), next_row).returning(batches.batch)
        )
        self._trimmed_offset_query = sql.select(self.schema.head.c.trimmed).scalar_subquery()
        after = sql.bindparam("after", type_=sql.BigInteger)
        batch_time = sql.select(batches.time).where(batches.batch == after).scalar_subquery()
        self._continuity_query = sql.select(self._trimmed_offset_query, batch_time)
        self._read_query = (
            sql.select(batches.batch, batches.time, batches.payload)
            .where(batches.batch > after)
            .order_by(batches.batch)
            .limit(sql.bindparam("limit"))
        )

    def create_tables(self) -> None:
        """Create missing tables, or migrate earlier ones. A later schema raises `InputError`."""
        with self.begin_transaction() as connection:
            if self.schema.get_version(connection) == SCHEMA_VERSION:
                return
        with self.begin_transaction() as connection:
            database.acquire_write_lock(connection, "schema")
            self.schema.create_or_migrate_tables(connection)

    @cached_property
    def identity(self) -> str:
        """A random id in the database. A copy shares it; a new journal at this URL does not."""
        return self._fetch_value(sql.select(self.schema.head.c.identity))

    @contextmanager
    def begin_transaction(self, *, locked: bool = False) -> Iterator[sql.Connection]:
        """Yield a connection, and commit on exit. If `locked`, hold the journal's write lock."""
        try:
            with self._engine.begin() as connection:
                if locked:
                    database.acquire_write_lock(connection, f"journal {self.schema.prefix}")
                yield connection
        except sql.exc.DBAPIError as error:
            # The other pooled connections are probably broken too.
            self._engine.dispose()
            raise JournalError(
                f"the journal is unavailable: {error.orig}".splitlines()[0]
            ) from None

    @contextmanager
    def lock_releases(self) -> Iterator[None]:
        """Exclude other promotions and rollbacks, since MLflow sets an alias unconditionally."""
        if self._engine.dialect.name == "sqlite":
            with lock_directory(Path(self._engine.url.database or "").parent):
                yield
            return
        with self.begin_transaction() as connection:
            database.acquire_write_lock(connection, f"releases {self.schema.prefix}")
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")
            yield

    def append(self, batch: Sequence[Record], now: float | None = None) -> int:
        """Commit `batch`, and return its offset. `now` replaces the database's time."""
        with self.begin_transaction(locked=True) as connection:
            return self._insert_batch(connection, batch, now)

    def append_idempotent(
        self, entries: Sequence[tuple[Record, IdempotencyRecord | None]]
    ) -> list[IdempotencyRecord | None]:
        """Commit as one batch the records of `entries` whose idempotency key is new or absent.

        Returns for each entry None if it was committed, or else the earlier record of its key.
        """
        fingerprints = {
            idempotency.key: compute_fingerprint(idempotency.key)
            for _, idempotency in entries
            if idempotency
        }
        if not fingerprints:
            self.append([record for record, _ in entries])
            return [None] * len(entries)
        table = self.schema.idempotency_keys
        with self.begin_transaction(locked=True) as connection:
            query = table.select().where(table.c.key.in_(fingerprints.values()))
            existing = {row.key: (row.digest, row.reply) for row in connection.execute(query)}
            results: list[IdempotencyRecord | None] = []
            new_records, new_rows = [], []
            for record, idempotency in entries:
                if idempotency:
                    key, user_id, digest, response = idempotency
                    if (fingerprint := fingerprints[key]) in existing:
                        results.append(IdempotencyRecord(key, user_id, *existing[fingerprint]))
                        continue
                    existing[fingerprint] = digest, response
                    user_key = compute_fingerprint(user_id or "")
                    new_rows.append((fingerprint, user_key, digest, response))
                results.append(None)
                new_records.append(record)
            offset = self._insert_batch(connection, new_records, None) if new_records else None
            if new_rows:
                columns = ("key", "user_key", "digest", "reply")
                values = [dict(zip(columns, row, strict=True), batch=offset) for row in new_rows]
                connection.execute(table.insert(), values)
            return results

    def read_batches(
        self, after: JournalPosition, limit: int = READ_LIMIT, *, permanent_only: bool = False
    ) -> list[Batch]:
        """Return up to `limit` batches that follow `after`.

        With `permanent_only`, only batches with a `Permanent` record are returned.

        Raises:
            JournalForkError: The journal no longer has the batch at `after`.
            JournalGapError: Traffic that follows `after` was trimmed, and is requested.
        """
        query = self._read_query
        if permanent_only:
            query = query.where(self.schema.batches.c.is_permanent)
        with self.begin_transaction() as connection:
            rows = connection.execute(query, {"after": after.offset, "limit": limit}).all()
            # Checked after the read, since trimming raises the trimmed offset before it deletes.
            trimmed_offset, stored_time = connection.execute(
                self._continuity_query, {"after": after.offset}
            ).one()
        if after.offset >= trimmed_offset and not _is_same_batch(after, stored_time):
            raise JournalForkError(f"the journal has lost the commit at offset {after.offset}")
        if after.offset < trimmed_offset and not permanent_only:
            raise JournalGapError(
                f"retention has trimmed the journal to offset {trimmed_offset}, "
                f"past the reader's offset {after.offset}"
            )
        return [Batch(offset, time, decode_records(payload)) for offset, time, payload in rows]

    def iter_stored_batches(
        self, after_offset: int, end_offset: int, *, permanent_only: bool = False
    ) -> Iterator[Batch]:
        """Yield the stored batches in (`after_offset`, `end_offset`], ignoring gaps and forks."""
        batches = self.schema.batches.c
        query = self._read_query.where(
            batches.batch <= end_offset, batches.is_permanent | (not permanent_only)
        )
        while True:
            with self.begin_transaction() as connection:
                rows = connection.execute(query, {"after": after_offset, "limit": READ_LIMIT}).all()
            if not rows:
                return
            for offset, time, payload in rows:
                yield Batch(offset, time, decode_records(payload))
            after_offset = rows[-1].batch

    def find_directives[DirectiveType: Directive](
        self, record_type: type[DirectiveType]
    ) -> list[tuple[JournalPosition, DirectiveType]]:
        """Return every record of `record_type`, oldest first, with the position of its batch."""
        batches, directives = self.schema.batches.c, self.schema.directives.c
        query = sql.select(batches.batch, batches.time, batches.payload).order_by(batches.batch)
        query = query.where(
            directives.batch == batches.batch, directives.tag == record_type.__struct_config__.tag
        )
        with self.begin_transaction() as connection:
            return [
                (JournalPosition(offset, time), record)
                for offset, time, payload in connection.execute(query)
                for record in decode_records(payload)
                if isinstance(record, record_type)
            ]

    def get_exclusions(self) -> tuple[TimeInterval, ...]:
        """Return the interval of every `Exclusion`, in journal order."""
        return tuple((record.start, record.end) for _, record in self.find_directives(Exclusion))

    def get_erasures(self) -> dict[str, JournalPosition]:
        """Return, by user id, the position of that user's last erasure."""
        erasures = self.find_directives(records.Erasure)
        return {erasure.user_id: position for position, erasure in erasures}

    def get_serving_settings(self) -> dict[str, Any]:
        """Return the settings that the most recently started service overrode."""
        directives = self.find_directives(records.ServingSettings)
        return drop_uninstalled_settings(directives[-1][1].settings if directives else {})

    def get_time(self) -> float:
        """Return the journal time that a batch appended now would have."""
        query = sql.select(self._now_expression).params(now=self._get_simulated_time())
        return self._fetch_value(query)

    def get_position(self, offset: int) -> JournalPosition:
        """Return the position of `offset`. Its timestamp is None if no batch is stored there."""
        batches = self.schema.batches.c
        timestamp = self._fetch_value(sql.select(batches.time).where(batches.batch == offset))
        return JournalPosition(offset, timestamp)

    def has_position(self, position: JournalPosition) -> bool:
        """Return whether the batch at `position` is retained and is in this journal's history."""
        return _is_same_batch(position, self.get_position(position.offset).timestamp)

    def find_common_offset(self, position: JournalPosition) -> int:
        """Return the last offset that this journal shares with the history ending at `position`.

        It is below `position.offset` only if the journal has lost commits.
        """
        batches = self.schema.batches.c
        if position.offset <= self.get_trimmed_totals().offset:
            return position.offset
        timestamp = position.timestamp
        is_earlier = sql.true() if timestamp is None else batches.time <= timestamp
        return self._find_last_totals(batches.batch <= position.offset, is_earlier).offset

    def get_totals(self) -> Totals:
        """Return the totals at the last batch."""
        return self._find_last_totals()

    def get_totals_at(self, offset: int) -> Totals:
        """Return the totals at the last stored batch up to `offset`."""
        return self._find_last_totals(self.schema.batches.c.batch <= offset)

    def get_trimmed_totals(self) -> Totals:
        """Return the totals at the offset up to which traffic has been trimmed."""
        return self._find_last_totals(self.schema.batches.c.batch == self._trimmed_offset_query)

    def find_totals_before(self, timestamp: float) -> Totals:
        """Return the totals at the last batch whose journal time is before `timestamp`."""
        batches = self.schema.batches.c
        return self._find_last_totals(batches.time < timestamp, order_by=[batches.time.desc()])

    def find_offset_by_total(
        self, counter: Literal["decision_count", "feedback_count"], max_count: int
    ) -> int:
        """Return the last retained offset at which the total `counter` was at most `max_count`.

        Neither counter has a database index, so this bisects by offset.
        """
        low, high = self.get_trimmed_totals().offset, self.get_totals().offset
        while low < high:
            middle = (low + high + 1) // 2
            if getattr(self.get_totals_at(middle), counter) <= max_count:
                low = middle
            else:
                high = middle - 1
        return low

    def _find_last_totals(self, *conditions: Any, order_by: Sequence[Any] = ()) -> Totals:
        """Return the totals at the last batch that meets `conditions`, or zeros if none does."""
        batches = self.schema.batches.c
        query = sql.select(batches.batch, batches.decisions, batches.feedback).where(*conditions)
        query = query.order_by(*order_by, batches.batch.desc()).limit(1)
        with self.begin_transaction() as connection:
            row = connection.execute(query).first()
        return Totals(*(row or (0, 0, 0)))

    def _fetch_value(self, query: sql.Select[Any]) -> Any:
        with self.begin_transaction() as connection:
            return connection.scalar(query)

    def _get_simulated_time(self) -> float | None:
        return Journal.clock() if Journal.clock else None

    def _insert_batch(
        self, connection: sql.Connection, batch: Sequence[Record], now: float | None
    ) -> int:
        """Insert `batch`, and return its offset. `connection` must hold the write lock."""
        record_types = list(map(type, batch))
        is_permanent = any(issubclass(record_type, Permanent) for record_type in set(record_types))
        values = {
            "now": self._get_simulated_time() if now is None else now,
            "new_decisions": record_types.count(Decision),
            "new_feedback": record_types.count(FeedbackRecord),
            "is_permanent": is_permanent,
            "new_payload": records.encode_msgpack(batch),
        }
        offset = connection.execute(self._insert_statement, values).scalar_one()
        if is_permanent:
            self.schema.index_directives(connection, offset, batch)
        return offset


def _is_same_batch(position: JournalPosition, stored_time: float | None) -> bool:
    """Return whether `stored_time`, read at `position.offset`, matches `position`."""
    return stored_time is not None and position.timestamp in (None, stored_time)

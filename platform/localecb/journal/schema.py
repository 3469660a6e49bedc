"""The journal's tables, and the migrations from each released schema."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, Table, Text

from localecb.errors import InputError
from localecb.journal import records
from localecb.journal.records import Directive, Record

SCHEMA_VERSION = 2
_MAX_PREFIX_LENGTH = 40
"""PostgreSQL's identifiers have at most 63 characters, and index names extend table names."""


class Schema:
    """The tables of one scenario's journal. Their names start with `prefix`.

    Attributes:
        head: One row, with the schema version, the identity and the maintenance offsets.
        batches: A row per commit. `batch` is its offset, `decisions` and `feedback` are cumulative
            counts, and `is_permanent` is true if `payload` has a `Permanent` record.
        directives: An index from the tag of each `Directive` type to the batches that have one.
        idempotency_keys: A row per `IdempotencyRecord`, with its key and user id hashed.
            `reply` is its response.
        readers: For each reader, the offset after which it needs the traffic, and when it set that.
    """

    def __init__(self, name: str) -> None:
        """`name` is the scenario's. A long one is shortened, with a hash that keeps it unique."""
        self.name = self.prefix = name
        if len(name) > _MAX_PREFIX_LENGTH:
            self.prefix = f"{name[:27]}~{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        self.metadata = sql.MetaData()
        self.head = self._define_table(
            "head",
            Column("schema_version", BigInteger, primary_key=True, autoincrement=False),
            Column("identity", Text),
            # The offsets up to which erasures are compacted, and up to which traffic is trimmed.
            Column("compacted", BigInteger),
            Column("trimmed", BigInteger),
        )
        self.batches = self._define_table(
            "batches",
            Column("batch", BigInteger, primary_key=True, autoincrement=False),
            Column("time", Double, index=True),
            Column("decisions", BigInteger),
            Column("feedback", BigInteger),
            Column("lasting", Boolean, index=True, key="is_permanent"),
            Column("payload", LargeBinary),
        )
        self.directives = self._define_table(
            "directives",
            Column("tag", BigInteger, primary_key=True, autoincrement=False),
            Column("batch", BigInteger, primary_key=True, autoincrement=False),
        )
        self.idempotency_keys = self._define_table(
            "claims",
            Column("key", LargeBinary, primary_key=True),
            Column("user_key", LargeBinary),
            Column("batch", BigInteger, index=True),
            Column("digest", LargeBinary),
            Column("reply", LargeBinary),
        )
        self.readers = self._define_table(
            "readers",
            Column("name", Text, primary_key=True),
            Column("batch", BigInteger),
            Column("time", Double),
        )

    def get_version(self, connection: sql.Connection, prefix: str | None = None) -> int | None:
        """Return the stored schema version, or None if there are no tables with `prefix`."""
        table_name = f"{prefix or self.prefix}_head"
        if not sql.inspect(connection).has_table(table_name):
            return None
        return connection.scalar(sql.select(_make_table_clause(table_name, "schema_version")))

    def create_or_migrate_tables(self, connection: sql.Connection) -> None:
        """Bring the tables to `SCHEMA_VERSION`. `connection` must hold the write lock.

        Raises `InputError` if the stored schema is later.
        """
        version = self.get_version(connection) or _rename_truncated_tables(self, connection)
        if version is None:
            self.metadata.create_all(connection)
            self.insert_initial_rows(connection, secrets.token_hex(8), 0, 0)
        elif version > SCHEMA_VERSION:
            raise InputError(f"the journal has schema {version}; upgrade localecb to open it")
        else:
            for source_version in range(version, SCHEMA_VERSION):
                _MIGRATIONS[source_version](self, connection)

    def insert_initial_rows(
        self, connection: sql.Connection, identity: str, compacted_offset: int, trimmed_offset: int
    ) -> None:
        """Insert the head row, and an empty batch at offset 0 from which appends count."""
        head = {"identity": identity, "compacted": compacted_offset, "trimmed": trimmed_offset}
        connection.execute(self.head.insert(), head | {"schema_version": SCHEMA_VERSION})
        zeros = dict.fromkeys(("batch", "time", "decisions", "feedback"), 0)
        empty_batch = {"is_permanent": False, "payload": records.encode_msgpack([])}
        connection.execute(self.batches.insert(), zeros | empty_batch)

    def index_directives(
        self, connection: sql.Connection, offset: int, batch: Sequence[Record]
    ) -> None:
        """Index the batch at `offset` under the tag of each `Directive` type that it has."""
        tags = {record.__struct_config__.tag for record in batch if isinstance(record, Directive)}
        if tags:
            connection.execute(
                self.directives.insert(), [{"tag": tag, "batch": offset} for tag in tags]
            )

    def _define_table(self, suffix: str, *columns: Column[Any]) -> Table:
        return Table(f"{self.prefix}_{suffix}", self.metadata, *columns)


def _make_table_clause(table_name: str, *column_names: str) -> sql.TableClause:
    return sql.table(table_name, *map(sql.column, column_names))


def _rename_truncated_tables(schema: Schema, connection: sql.Connection) -> int | None:
    """Rename the tables of schema 1, whose prefix was the first 40 characters of a long name.

    Returns 1, their schema version, or None if there are no such tables.
    """
    old_prefix = schema.name[:_MAX_PREFIX_LENGTH]
    if schema.get_version(connection, old_prefix) != 1:
        return None
    quote = connection.dialect.identifier_preparer.quote
    for table in (schema.head, schema.batches, schema.idempotency_keys, schema.readers):
        old_name = table.name.replace(schema.prefix, old_prefix, 1)
        for old_index in sql.inspect(connection).get_indexes(old_name):
            connection.exec_driver_sql(f"DROP INDEX {quote(old_index['name'] or '')}")
        connection.exec_driver_sql(f"ALTER TABLE {quote(old_name)} RENAME TO {quote(table.name)}")
        for index in table.indexes:
            index.create(connection)
    return 1


def _migrate_schema_1(schema: Schema, connection: sql.Connection) -> None:
    """Drop the head's counters, store the trimmed offset and index the erasures."""
    old_head = _make_table_clause(schema.head.name, "identity", "compacted")
    identity, compacted_offset = connection.execute(sql.select(old_head)).one()
    # This waits for a writer of schema 1 that is still running, and makes its next append fail.
    schema.head.drop(connection)
    schema.metadata.create_all(connection)

    batches, permanent_offsets = schema.batches.c, set[int]()
    query = sql.select(batches.batch, batches.payload).where(batches.is_permanent)
    for offset, payload in connection.execute(query.execution_options(yield_per=1000)):
        permanent_offsets.add(offset)
        schema.index_directives(connection, offset, records.decode_records(payload))
    # Trimming left a contiguous range of batches at the end, the first of which is kept for totals.
    first_offset = connection.scalar(
        sql.select(sql.func.min(batches.batch)).where(~batches.is_permanent)
    )
    first_offset = first_offset or max(permanent_offsets, default=1)
    while first_offset - 1 in permanent_offsets:
        first_offset -= 1
    trimmed_offset = first_offset if first_offset > 1 else 0
    schema.insert_initial_rows(connection, identity, compacted_offset, trimmed_offset)


_MIGRATIONS: dict[int, Callable[[Schema, sql.Connection], None]] = {1: _migrate_schema_1}
"""By schema version, the function that migrates it to the next version."""

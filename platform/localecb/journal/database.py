"""The journal's connections, write locks and clock, in SQLite and in PostgreSQL."""

import os
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from localecb.core.tables import compute_stable_hash
from localecb.errors import InputError

_TIMEOUT_SECONDS = 10
_CURRENT_TIMESTAMP_SQL = {
    "postgresql": "extract(epoch FROM clock_timestamp())::double precision",
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
}
# The timeouts are set per transaction, since a pooler such as PgBouncer rejects them as startup
# options. With them, a writer that hangs while it holds the lock does not block the others.
_POSTGRESQL_LOCK = sql.text(
    f"SELECT set_config('lock_timeout', '{_TIMEOUT_SECONDS}s', true), "
    f"set_config('idle_in_transaction_session_timeout', '{_TIMEOUT_SECONDS}s', true), "
    "pg_advisory_xact_lock(:key)"
)


def create_engine(journal_url: str) -> sql.Engine:
    """Create an engine for a SQLite or PostgreSQL `journal_url`, without connecting.

    Raises `InputError` for any other URL. The message omits the URL, which may hold a password.
    """
    try:
        url = sql.make_url(journal_url.replace("postgres://", "postgresql://", 1))
    except sql.exc.ArgumentError, ValueError:
        url = sql.make_url("unknown://")
    if url.get_backend_name() == "postgresql":
        return sql.create_engine(
            url.set(drivername="postgresql+psycopg"),
            hide_parameters=True,
            # Each statement after the lock must see the last writer's commit.
            isolation_level="READ COMMITTED",
            connect_args={
                "connect_timeout": _TIMEOUT_SECONDS,
                "tcp_user_timeout": 1000 * _TIMEOUT_SECONDS,
                # A pooler in transaction mode does not keep prepared statements.
                "prepare_threshold": None,
            },
        )
    if url.get_backend_name() != "sqlite" or not (path := url.database):
        raise InputError("the journal's URL must start with sqlite:/// or postgresql://", "journal")
    engine = sql.create_engine(
        url, hide_parameters=True, connect_args={"timeout": _TIMEOUT_SECONDS}
    )

    @sql.event.listens_for(engine, "do_connect")
    def create_private_file(*_: Any) -> None:
        # Closing a descriptor of an existing database would drop this process's locks on it.
        if Path(path).parent.is_dir() and not Path(path).exists():
            os.close(os.open(path, os.O_CREAT, 0o600))

    @sql.event.listens_for(engine, "connect")
    def set_pragmas(connection: Any, _: Any) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def acquire_write_lock(connection: sql.Connection, lock_name: str) -> None:
    """Hold the lock `lock_name` until the transaction ends. It must be the first statement.

    SQLite has one write lock for the whole database, whatever `lock_name` is.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(_POSTGRESQL_LOCK, {"key": compute_stable_hash(lock_name)})
    else:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def get_clock_expression(engine: sql.Engine) -> sql.ColumnElement[float]:
    """Return the SQL expression for the database's current time, in Unix seconds."""
    return sql.literal_column(_CURRENT_TIMESTAMP_SQL[engine.dialect.name], sql.Double())

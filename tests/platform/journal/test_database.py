"""The journal under failovers, open dumps, connection poolers and concurrent use."""

import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from localecb import InputError
from localecb.journal.records import Erasure, ProfileChange, Watermark
from localecb.journal.store import IdempotencyRecord, Journal, JournalError
from localecb.online.learner import Learner
from localecb.online.snapshots import SnapshotDirectory
from support.data import get_user_ids, make_recommender
from support.processes import require_programs, reserve_port, wait_until


def create_journal(url, name=None):
    journal = Journal(url, name or uuid.uuid4().hex)
    journal.create_tables()
    return journal


def test_running_learner_detects_lost_commits_and_a_new_one_learns_their_replacements(postgres):
    journal = create_journal(postgres.url, "forked")
    for user_id in ("ana", "lost", "also lost"):
        journal.append([ProfileChange(user_id, {"age": 30})])
    learner = Learner.from_model(make_recommender().model, journal)
    learner.replay_journal(journal)
    learner.record_coverage(journal)
    with psycopg.connect(postgres.url) as connection:
        connection.execute("DELETE FROM forked_batches WHERE batch > 1")
    assert [journal.append([record]) for record in (Erasure("ana"), Watermark(), Watermark())] == [
        2,
        3,
        4,
    ]

    with pytest.raises(InputError, match="lost the commit at offset 3"):
        learner.replay_journal(journal)
    Learner.from_model(learner.model, journal).replay_journal(journal)
    assert "ana" not in get_user_ids(learner.model)


def test_names_with_a_long_common_prefix_have_separate_journals(postgres):
    first, second, third = (
        create_journal(postgres.url, "n" * 40 + suffix) for suffix in ("a", "b", "")
    )
    first.append([Watermark()])
    assert len({journal.identity for journal in (first, second, third)}) == 3
    assert [journal.get_totals().offset for journal in (first, second, third)] == [1, 0, 0]


def test_two_writers_save_snapshots_into_one_directory(tmp_path):
    journal = create_journal(f"sqlite:///{tmp_path}/journal.db")
    journal.append([ProfileChange("ana", {"age": 30})])

    def save_snapshots(_):
        learner = Learner.from_model(make_recommender().model, journal)
        learner.replay_journal(journal)
        for _ in range(8):
            SnapshotDirectory(tmp_path / "snapshots").save_snapshot(learner)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(save_snapshots, range(2)))
    snapshots = SnapshotDirectory(tmp_path / "snapshots").list_snapshots()
    learners = [Learner.from_snapshot(snapshot.location, journal) for snapshot in snapshots]
    assert [get_user_ids(learner.model) for learner in learners] == [["ana"]] * 16


def test_appends_leave_no_dead_rows_during_an_open_dump(postgres):
    journal = create_journal(postgres.url, "dumped")
    with psycopg.connect(postgres.url) as dump:
        dump.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        dump.execute("SELECT * FROM dumped_batches")
        for index in range(300):
            journal.append_idempotent([(Watermark(), IdempotencyRecord(str(index)))])
        (page_count,) = dump.execute("SELECT pg_relation_size('dumped_head') / 8192").fetchone()
    assert page_count == 1


@require_programs("pgbouncer")
@pytest.mark.parametrize("pool_mode", ["session", "transaction"])
def test_journal_works_through_pgbouncer(postgres, pool_mode):
    port, config_path = reserve_port(), postgres.directory / "pgbouncer.ini"
    (postgres.directory / "users.txt").write_text('"localecb" ""\n')
    config_path.write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = {postgres.directory}/users.txt\npool_mode = {pool_mode}\n"
    )
    command = [shutil.which("pgbouncer"), "--quiet", config_path]
    journal = Journal(f"postgresql://localecb@127.0.0.1:{port}/postgres", uuid.uuid4().hex)

    def try_create_tables():
        try:
            journal.create_tables()
        except JournalError:
            return False
        return True

    with subprocess.Popen(command, user=postgres.user) as pooler:
        try:
            wait_until(try_create_tables, 10, "PgBouncer")
            with ThreadPoolExecutor(4) as executor:
                offsets = list(executor.map(lambda _: journal.append([Watermark()]), range(80)))
        finally:
            pooler.kill()
    assert sorted(offsets) == list(range(1, 81))

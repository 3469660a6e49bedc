"""The journal and the learner that reads it, on SQLite and on PostgreSQL."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from localecb import InputError
from localecb.core.coverage import JournalCoverage, JournalPosition
from localecb.journal import compaction
from localecb.journal.records import (
    Decision,
    Erasure,
    FeedbackRecord,
    ItemChange,
    ProfileChange,
    Watermark,
    encode_msgpack,
)
from localecb.journal.store import IdempotencyRecord, Journal, JournalError
from localecb.online.learner import Learner
from localecb.online.snapshots import SnapshotDirectory
from localecb.simulation.city import START_TIMESTAMP
from support.data import assert_same_state, get_user_ids, make_recommender

SETTINGS = {"reward.window_seconds": 5, "hyperbandit.train_every": 40}


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").url
    else:
        url = f"sqlite:///{tmp_path}/journal.db"
    journal = Journal(url, uuid.uuid4().hex)
    journal.create_tables()
    return journal


def make_decision(decision_id, user_id="u", item_ids=("a", "b")):
    context, slate = {"area": "soho"}, list(item_ids)
    return Decision(
        decision_id, user_id, START_TIMESTAMP, 0, context, None, None, slate, [0.5] * len(slate)
    )


def make_model():
    return make_recommender(settings=SETTINGS).model


def populate_journal(journal, duration_seconds=60):
    """Append four decisions per second. Final feedback closes 70%, and their window the rest."""
    rng = random.Random(0)
    for second in range(duration_seconds):
        decisions = [
            make_decision(f"{second}-{index}", f"user {rng.randrange(9)}", rng.sample("abcdxy", 2))
            for index in range(4)
        ]
        journal.append(decisions, second)
        feedback_records = [
            FeedbackRecord(
                decision.id, None, [(decision.item_ids[0], 1.0)], None, rng.random() < 0.7
            )
            for decision in decisions
        ]
        journal.append(feedback_records, second)
        if rng.random() < 0.3:
            journal.append([Watermark()], second)
        if second == 20:
            journal.append(
                [ItemChange("new", {"category": 1}), ProfileChange("user 1", {"age": 31})], second
            )
    journal.append([Watermark()], duration_seconds + 10)


def learn_journal(journal, model=None, **options):
    """Return a learner of `model`, or of a new one, that has replayed all of `journal`."""
    learner = Learner.from_model(model or make_model(), journal, **options)
    learner.replay_journal(journal)
    return learner


def read_all_records(journal):
    return [record for batch in journal.iter_stored_batches(0, 10**6) for record in batch.records]


def get_impression_counts(model):
    """Return the number of learned impressions of each arm."""
    return model.state.get_arrays()["semi-ts.arm_counts"][:, 2]


def test_reader_skips_no_batch_of_concurrent_writers(journal):
    def write_batches(writer_index):
        # Large batches take longer to commit, which would let later ones commit first.
        item_ids = ["x" * 50] * (2000 * (writer_index % 2))
        for index in range(40):
            journal.append([make_decision(f"{writer_index}-{index}", item_ids=item_ids)])

    offsets = [0]
    with ThreadPoolExecutor(4) as executor:
        writers = [executor.submit(write_batches, writer_index) for writer_index in range(4)]
        while (
            not all(writer.done() for writer in writers)
            or offsets[-1] < journal.get_totals().offset
        ):
            offsets += [
                batch.offset for batch in journal.read_batches(JournalPosition(offsets[-1]))
            ]
    assert offsets == list(range(161))
    assert journal.get_totals() == (160, 160, 0)


def test_idempotency_key_commits_only_its_first_record(journal):
    first = IdempotencyRecord("key\0", "u", b"1", b"first")
    retry = IdempotencyRecord("key\0", "u", b"2", b"retry")
    entries = [(make_decision("1"), first), (make_decision("2"), retry)]
    assert journal.append_idempotent(entries) == [None, first]
    entries = [(make_decision("3"), retry), (make_decision("4"), None)]
    assert journal.append_idempotent(entries) == [first, None]
    assert [record.id for record in read_all_records(journal)] == ["1", "4"]


def test_later_schema_version_is_rejected(journal):
    with journal.begin_transaction() as connection:
        connection.execute(journal.schema.head.update().values(schema_version=99))
    with pytest.raises(InputError, match="schema 99"):
        journal.create_tables()


def test_connection_error_omits_the_password_and_unsupported_url_is_rejected():
    with pytest.raises(JournalError) as error_info:
        Journal("postgresql://me:hunter2@127.0.0.1:1/db", "name").create_tables()
    assert "hunter2" not in str(error_info.value)
    with pytest.raises(InputError, match="sqlite"):
        Journal("mysql://host/db", "name")


def test_every_snapshot_replays_to_the_same_state(journal, tmp_path):
    populate_journal(journal)
    expected, directory = learn_journal(journal), SnapshotDirectory(tmp_path / "snapshots")
    assert (expected.join.counts.decisions, expected.pending_count) == (240, 0)
    learner = Learner.from_model(make_model(), journal)
    for offset in (31, 62, 93):
        learner.replay_journal(journal, offset)
        directory.save_snapshot(learner)
    assert [snapshot.offset for snapshot in directory.list_snapshots()] == [31, 62, 93]
    for snapshot in directory.list_snapshots():
        resumed = Learner.from_snapshot(snapshot.location, journal)
        resumed.replay_journal(journal)
        assert_same_state(resumed.model, expected.model)
        assert resumed.join.counts == expected.join.counts
        assert resumed.join.monitor == expected.join.monitor


def test_version_does_not_relearn_the_traffic_that_it_covers(journal):
    populate_journal(journal)
    model = make_model()
    export_position = next(
        batch.position for batch in journal.iter_stored_batches(0, 999) if batch.time == 40
    )
    model.journal_coverage = {
        journal.identity: JournalCoverage(export_position),
        "another": JournalCoverage(JournalPosition(export_position.offset + 5)),
    }
    learner = learn_journal(journal, model)
    assert 2 * 4 * 20 <= get_impression_counts(model).sum() <= 2 * 4 * 25
    assert (learner.join.counts.decisions, learner.pending_count) == (240, 0)
    assert "new" in model.catalogue.arms.rows


def test_version_from_another_journal_learns_all_traffic(journal):
    populate_journal(journal)
    model = make_model()
    model.journal_coverage = {"another": JournalCoverage(JournalPosition(80))}
    assert_same_state(learn_journal(journal, model).model, learn_journal(journal).model)


def test_identity_depends_on_the_database_and_not_on_its_url(tmp_path):
    def get_identity(file_name):
        journal = Journal(f"sqlite:///{tmp_path / file_name}", "name")
        journal.create_tables()
        return journal.identity

    first_identity = get_identity("first.db")
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / path.name.replace("first", "moved"))
    assert get_identity("moved.db") == first_identity != get_identity("first.db")


def test_frozen_learner_applies_item_changes_and_no_traffic(journal):
    populate_journal(journal)
    model = learn_journal(journal, learns=False).model
    assert "new" in model.catalogue.arms.rows
    assert not get_impression_counts(model).any()


def test_excluded_interval_is_not_learned(journal):
    for second, item_id in ((1, "a"), (20, "b"), (40, "c")):
        feedback = FeedbackRecord(item_id, None, [], None, True)
        journal.append([make_decision(item_id, item_ids=[item_id]), feedback, Watermark()], second)
    model = learn_journal(journal, exclusions=[(10, 30)]).model
    assert get_impression_counts(model)[1:4].tolist() == [1, 0, 1]


def test_trimming_keeps_every_change_and_the_batches_that_readers_need(journal):
    populate_journal(journal)
    assert compaction.trim_journal(journal, older_than=50) == 0
    compaction.set_reader_offset(journal, "slow", 70)
    compaction.set_reader_offset(journal, "fast", 120)
    assert compaction.trim_journal(journal, older_than=50) == 68
    first_batch, second_batch, *_ = journal.iter_stored_batches(0, 999)
    assert [type(record) for record in first_batch.records] == [ItemChange, ProfileChange]
    assert second_batch.offset == 70
    learner = learn_journal(journal)
    assert learner.join.counts.decisions == 240
    assert "new" in learner.model.catalogue.arms.rows


def test_erasure_removes_the_user_and_compaction_redacts_their_records(journal):
    populate_journal(journal)
    idempotency = IdempotencyRecord("key", "user 1", b"", b"response")
    journal.append_idempotent([(make_decision("open", "user 1"), idempotency)])
    journal.append([Erasure("user 1")])
    journal.append([Watermark()], time.time() + 60)
    for is_compacted in (False, True):
        assert not is_compacted or compaction.compact_journal(journal) > 0
        learner = learn_journal(journal)
        assert get_user_ids(learner.model) == [f"user {index}" for index in range(9) if index != 1]
        assert learner.join.counts.decisions == 241
    remaining = [
        record for record in read_all_records(journal) if b"user 1" in encode_msgpack(record)
    ]
    assert remaining == [Erasure("user 1")]
    assert journal.append_idempotent([(make_decision("retry"), idempotency)]) == [None]
    assert compaction.compact_journal(journal) == 0

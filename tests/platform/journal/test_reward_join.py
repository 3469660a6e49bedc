"""The reward join: windows, reward rules, and feedback that matches no open decision."""

import msgspec
import pytest

from localecb.journal.records import (
    Decision,
    FeedbackRecord,
    decode_records,
    encode_msgpack,
    redact_record,
)
from localecb.journal.reward_join import RewardJoin
from localecb.pipeline.learning import LabeledDecision
from support.data import make_scenario


def make_decision(decision_id="d", user_id="u", item_ids="abc"):
    propensities = [0.5] * len(item_ids)
    return Decision(decision_id, user_id, 0.0, 0, None, None, None, list(item_ids), propensities)


def make_feedback(rewards=(), decision_id="d", feedback_id=None, seen=None, final=False):
    return FeedbackRecord(decision_id, feedback_id, list(dict(rewards).items()), seen, final)


def run_join(*steps, **reward_settings):
    """Return a join with a 10 s window after `steps`: records, or integer times to advance to."""
    join = RewardJoin(make_scenario({"reward": {"window_seconds": 10} | reward_settings}))
    for step in steps:
        if isinstance(step, int):
            join.advance_time(step)
        elif isinstance(step, Decision):
            join.add_decision(step)
        else:
            join.add_feedback(step)
    return join


def get_rewards(join):
    """Return the reward by item id of each closed decision."""
    labeled_decisions = [closed.labeled_decision for closed in join.closed_decisions]
    return [
        dict(zip(labeled.item_ids, labeled.rewards, strict=True)) for labeled in labeled_decisions
    ]


def get_closed_ids(join):
    return [closed.decision.id for closed in join.closed_decisions]


def test_decision_closes_when_its_window_ends():
    steps = make_decision(), make_feedback({"b": 1})
    assert get_rewards(run_join(*steps, 9)) == []
    assert get_rewards(run_join(*steps, 10)) == [{"a": 0, "b": 1, "c": 0}]
    assert get_rewards(run_join(make_decision(), 10, default=0.25)) == [dict.fromkeys("abc", 0.25)]


def test_only_seen_or_rewarded_slots_are_learned():
    join = run_join(
        make_decision(item_ids="abcd"),
        make_feedback(seen=[0, 9]),
        make_feedback({"c": 1}, final=True),
    )
    assert get_rewards(join) == [{"a": 0, "c": 1}]
    assert join.closed_decisions[0].labeled_decision.positions == [0, 2]


@pytest.mark.parametrize(
    ("combine", "expected_reward", "repeated_count"), [("first", 0.3, 2), ("sum", 1, 0)]
)
def test_repeated_rewards_follow_the_combine_setting(combine, expected_reward, repeated_count):
    feedback_records = [make_feedback({"a": reward}) for reward in (0.3, 0.4, 0.4)]
    join = run_join(make_decision(), *feedback_records, 10, combine=combine)
    assert (get_rewards(join)[0]["a"], join.counts.repeated) == (expected_reward, repeated_count)


def test_retried_feedback_counts_once_even_after_closing():
    feedback = make_feedback({"a": 0.3}, feedback_id="f")
    join = run_join(make_decision(), feedback, feedback, 10, feedback, combine="sum")
    assert get_rewards(join) == [{"a": 0.3, "b": 0, "c": 0}]
    assert (join.counts.duplicate, join.counts.late) == (2, 0)


def test_join_counts_late_orphaned_and_not_shown_feedback():
    join = run_join(
        make_decision(),
        make_feedback({"z": 1}, final=True),
        make_feedback({"a": 1}),
        make_feedback(decision_id="unknown"),
    )
    assert get_rewards(join) == [dict.fromkeys("abc", 0)]
    counts = join.counts
    assert (counts.not_shown, counts.late, counts.orphaned, counts.feedback) == (1, 1, 1, 3)


def test_early_feedback_is_buffered_for_one_window():
    join = run_join(make_feedback({"a": 1}, final=True), 5, make_decision())
    assert (get_rewards(join)[0]["a"], join.counts.early, join.counts.orphaned) == (1, 1, 0)
    join = run_join(make_feedback({"a": 1}, final=True), 11, make_decision())
    assert (get_rewards(join), join.counts.orphaned) == ([], 1)


def test_oldest_decisions_close_above_the_pending_limit():
    join = RewardJoin(make_scenario({"limits.pending": 3}))
    for index in range(10):
        join.add_decision(make_decision(str(index)))
    assert get_closed_ids(join) == list("0123456")
    assert (len(join), join.counts.forced) == (3, 7)


def test_cancelled_and_erased_decisions_are_never_learned():
    join = run_join(make_decision("1"), make_decision("2", user_id="erased"), make_decision("3"))
    join.cancel_decisions(["1"])
    join.erase_users("erased")
    join.advance_time(10)
    assert (get_closed_ids(join), join.counts.dropped) == (["3"], 2)


@pytest.mark.parametrize(("keeps_requests", "expected_ids"), [(False, ["c"]), (True, ["c", "z"])])
def test_restored_join_labels_seen_slots_with_their_features(keeps_requests, expected_ids):
    decision = make_decision()
    decision.candidate_features = {"c": {"vector": [1.0, 2.0]}, "z": {"price": 3}}
    join, restored = (RewardJoin(make_scenario(), keeps_requests=keeps_requests) for _ in range(2))
    join.add_decision(decision)
    restored.restore_state(join.serialize_state())
    restored.add_feedback(make_feedback({"c": 1}, seen=[0], final=True))
    (closed,) = restored.closed_decisions
    assert repr(closed.labeled_decision.features) == repr([None, {"vector": [1.0, 2.0]}])
    assert list(closed.decision.candidate_features) == expected_ids
    assert list(decision.candidate_features) == ["c", "z"]


def test_features_of_unshown_candidates_are_not_learned():
    decision = make_decision()
    decision.candidate_features = {"z": {"price": 3}}
    assert run_join(decision, 10).closed_decisions[0].labeled_decision.features is None


def test_redaction_removes_candidate_features():
    decision = make_decision()
    decision.candidate_features = {"a": {"distance": 0.1}}
    assert redact_record(decision, "u".__eq__, set()).candidate_features is None


def test_arrays_without_the_feature_fields_decode():
    stored = [1, "d", "u", 0.0, 0, None, None, None, ["a"], [1.0], "1", "main", "localecb"]
    assert decode_records(encode_msgpack([stored]))[0].candidate_features is None
    encoded = encode_msgpack(["u", 0.0, 0, None, None, ["a"], [0], [1.0]])
    assert msgspec.msgpack.decode(encoded, type=LabeledDecision).features is None

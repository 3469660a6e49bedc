"""Decisions that get no feedback: deferred ones, cancelled ones, and those during an outage."""

import numpy as np
import pytest

from localecb.core.coverage import JournalCoverage
from localecb.journal.reader import JournalReader, scan_journal
from localecb.journal.records import Cancellation, Decision, FeedbackRecord
from localecb.journal.store import Batch, Journal
from support.data import make_scenario

SCENARIO = make_scenario()


class TrafficSimulator:
    """Passes one batch per minute to a reader, and also to `journal` if there is one."""

    def __init__(self, journal=None):
        self.reader, self.journal = JournalReader(SCENARIO), journal
        self.rng, self.minute, self.learned_ids = np.random.default_rng(0), 0, []

    def append_batch(self, records):
        self.minute += 1
        if self.journal:
            self.journal.append(records, 60.0 * self.minute)
        for event in self.reader.read_batch(Batch(self.minute, 60.0 * self.minute, records)):
            self.learned_ids += [closed.decision.id for closed in event if closed.is_learnable]

    def send_traffic(self, minutes, feedback_rate, decisions_per_minute=100):
        """Send decisions, of which `feedback_rate` get final feedback at once. Return the join."""
        for _ in range(minutes):
            decision_ids = [f"{self.minute}-{index}" for index in range(decisions_per_minute)]
            clicks = [
                make_click(decision_id)
                for decision_id in decision_ids
                if self.rng.random() < feedback_rate
            ]
            self.append_batch([*map(make_decision, decision_ids), *clicks])
        return self.reader.join


def make_decision(decision_id, **fields):
    return Decision(decision_id, "u", 0.0, 0, None, None, None, ["a"], [1.0], **fields)


def make_click(decision_id):
    return FeedbackRecord(decision_id, None, [("a", 1.0)], None, True)


def test_deferred_decision_is_learned_only_with_feedback():
    simulator = TrafficSimulator()
    simulator.append_batch([make_decision(id, deferred=True) for id in ("shown", "prefetched")])
    simulator.append_batch(
        [FeedbackRecord("shown", None, [], None, False), make_decision("normal")]
    )
    counts = simulator.send_traffic(11, 0, decisions_per_minute=0).counts
    assert simulator.learned_ids == ["shown", "normal"]
    assert (counts.unshown, counts.dropped, counts.slots) == (1, 1, 2)


def test_unconfirmed_decision_with_a_caller_supplied_id_is_learned_only_with_feedback():
    simulator = TrafficSimulator()
    simulator.append_batch([make_decision(id) for id in ("retried", "not retried", "generated id")])
    cancellation = Cancellation(["generated id"], ["retried", "not retried"])
    simulator.append_batch([cancellation, make_click("retried")])
    simulator.send_traffic(11, 0, decisions_per_minute=0)
    assert simulator.learned_ids == ["retried"]


@pytest.mark.parametrize("baseline_rate", [1.0, 0.3, 0.05])
@pytest.mark.parametrize("outage_ratio", [0.0, 0.05])
def test_outage_is_not_learned_and_ends_when_feedback_returns(baseline_rate, outage_ratio):
    simulator, outage_rate = TrafficSimulator(), outage_ratio * baseline_rate
    assert simulator.send_traffic(100, baseline_rate).counts.unanswered == 0
    assert simulator.send_traffic(200, outage_rate).monitor.is_outage
    join = simulator.send_traffic(60, baseline_rate)
    assert not join.monitor.is_outage
    assert join.counts.unanswered == pytest.approx(20_000 * (1 - outage_rate), rel=0.05)


@pytest.mark.parametrize("baseline_rate", [0.9, 0.3, 0.02])
def test_bursts_and_daily_cycles_do_not_start_an_outage(baseline_rate):
    simulator = TrafficSimulator()
    for hour in range(96):
        feedback_rate = baseline_rate * (1 + 0.4 * np.sin(2 * np.pi * hour / 24))
        simulator.send_traffic(1, feedback_rate, decisions_per_minute=1024)
        join = simulator.send_traffic(12, feedback_rate, decisions_per_minute=5)
    assert join.counts.unanswered == 0


def test_permanent_switch_to_click_only_feedback_becomes_the_baseline():
    simulator = TrafficSimulator()
    simulator.send_traffic(60, 1.0, decisions_per_minute=10)
    assert simulator.send_traffic(1400, 0.05, decisions_per_minute=10).monitor.is_outage
    expected = simulator.send_traffic(100, 0.05, decisions_per_minute=10).counts.unanswered
    assert simulator.send_traffic(500, 0.05, decisions_per_minute=10).counts.unanswered == expected


def test_reader_that_starts_during_an_outage_detects_it(tmp_path):
    journal = Journal(f"sqlite:///{tmp_path}/journal.db", "name")
    journal.create_tables()
    simulator = TrafficSimulator(journal)
    simulator.send_traffic(30, 0.5)
    simulator.send_traffic(100, 0.0)
    start, end = journal.get_position(100), journal.get_position(130)
    events = scan_journal(journal, SCENARIO, JournalCoverage(start), end)
    closed_decisions = [closed for _, event in events for closed in event]
    assert len(closed_decisions) == 3000
    assert not any(closed.is_learnable for closed in closed_decisions)

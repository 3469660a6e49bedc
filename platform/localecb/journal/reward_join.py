"""The reward join: decisions stay open for feedback until their window ends, on journal time."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from localecb.core.messages import select_features
from localecb.journal.feedback_monitor import FeedbackMonitor
from localecb.journal.records import Decision, FeedbackRecord, encode_msgpack
from localecb.pipeline.learning import LabeledDecision, subsample_candidates
from localecb.pipeline.trainers import SAMPLED_CANDIDATE_COUNT
from localecb.scenario import Scenario

_MAX_TRACKED_IDS = 200_000
"""The limit on recently closed decisions, by which late feedback is distinguished from orphaned
feedback, and separately on the decision ids for which orphaned feedback is buffered."""
_MAX_FEEDBACK_PER_DECISION = 1000
"""A decision closes when it has this many feedback records."""
_MAX_FEEDBACK_PER_ORPHAN = 10
"""The feedback records that are buffered for a decision that has not arrived."""
_decode_decision = msgspec.msgpack.Decoder(Decision).decode


class JoinCounts(msgspec.Struct):
    """The join's cumulative counters. Snapshots, `status` and the metrics use the field names."""

    decisions: int = 0
    feedback: int = 0
    late: int = 0
    """Feedback for a decision that had closed."""
    orphaned: int = 0
    """Feedback for an unknown decision."""
    early: int = 0
    """Feedback that arrived before its decision, and was joined."""
    duplicate: int = 0
    """Feedback whose `feedback_id` had already been received."""
    repeated: int = 0
    """Rewards ignored because their slot had one, when `reward.combine` is `first`."""
    not_shown: int = 0
    """Rewards for an item that was not in the slate."""
    forced: int = 0
    """Decisions closed early because more than `limits.pending` were open."""
    dropped: int = 0
    """Decisions that are never learned: cancelled, erased, `unshown` or `unanswered`."""
    slots: int = 0
    """Seen slots of learnable decisions."""
    reward: float = 0.0
    """The sum of the rewards of `slots`."""
    explored: int = 0
    """Seen slots whose propensity was below 0.5."""
    unshown: int = 0
    """Deferred decisions that got no feedback."""
    unanswered: int = 0
    """Decisions that got no feedback during a feedback outage."""


class _OpenDecision(msgspec.Struct, array_like=True, gc=False):
    """A decision whose reward window has not ended. Snapshots store it as an array."""

    deadline: float
    user_id: str | None
    encoded_decision: bytes
    """The `Decision` as MessagePack, which takes a fifth of the memory."""
    feedback_records: list[FeedbackRecord] | None = None
    is_deferred: bool = False
    sequence: int = 0
    """Its sequence number among the decisions that are not deferred."""


class ClosedDecision(NamedTuple):
    """A decision that accepts no more feedback, with its rewards in `labeled_decision`."""

    decision: Decision
    labeled_decision: LabeledDecision
    deadline: float
    """The journal time at which its reward window ends."""
    is_learnable: bool
    """False if it is `unshown` or `unanswered`, since its rewards are then unknown."""


class _JoinState(
    msgspec.Struct,
    rename={
        "open_decisions": "waiting",
        "recent_feedback_ids": "recent",
        "last_sequence": "sequence",
        "monitored_sequence": "monitored",
    },
):
    """The serialized form of a `RewardJoin`. `rename` gives the keys that snapshots store."""

    now: float
    counts: JoinCounts
    open_decisions: dict[str, _OpenDecision]
    orphans: dict[str, tuple[float, list[FeedbackRecord]]]
    recent_feedback_ids: dict[str, list[str]]
    monitor: FeedbackMonitor = msgspec.field(default_factory=FeedbackMonitor)
    last_sequence: int = 0
    monitored_sequence: int = 0


class RewardJoin:
    """Joins feedback to decisions by id. Its length is the number of open decisions."""

    def __init__(self, scenario: Scenario, *, keeps_requests: bool = False) -> None:
        """Unless `keeps_requests`, a decision keeps only what learning needs.

        It loses its rules and the features of unshown items, and its candidates are subsampled.
        """
        self._reward_settings, self._max_open_count = scenario.reward, scenario.limits.pending
        self._keeps_requests = keeps_requests
        self.now = 0.0
        """The latest journal time, in Unix seconds."""
        self.counts = JoinCounts()
        self.closed_decisions: list[ClosedDecision] = []
        """The output, in closing order. The caller empties it."""
        self.monitor = FeedbackMonitor()
        self._last_sequence = 0
        """The last `_OpenDecision.sequence` assigned."""
        self._monitored_sequence = 0
        """The last `_OpenDecision.sequence` recorded in `monitor`."""
        self._open_decisions: OrderedDict[str, _OpenDecision] = OrderedDict()
        self._orphans: OrderedDict[str, tuple[float, list[FeedbackRecord]]] = OrderedDict()
        """By unknown decision id, an expiry time and the feedback that has arrived."""
        self._recent_feedback_ids: OrderedDict[str, list[str]] = OrderedDict()
        """By id of a recently closed decision, the ids of its feedback."""

    def __len__(self) -> int:
        return len(self._open_decisions)

    @property
    def next_deadline(self) -> float | None:
        """The journal time at which the oldest open decision closes, or None if none is open."""
        return next(iter(self._open_decisions.values())).deadline if self._open_decisions else None

    def advance_time(self, now: float) -> None:
        """Advance journal time to `now`, and close the decisions whose window has ended."""
        self.now = max(self.now, now)
        while (deadline := self.next_deadline) is not None and deadline <= self.now:
            self._close_oldest_decision()
        oldest = next(iter(self._open_decisions.values()), None)
        self._advance_monitor(oldest.sequence - 1 if oldest else self._last_sequence)
        while self._orphans and next(iter(self._orphans.values()))[0] <= self.now:
            self._orphans.popitem(last=False)

    def add_decision(self, decision: Decision) -> None:
        """Open `decision`, and attach any feedback that preceded it.

        An open decision with the same id closes first. Above `limits.pending`, the oldest closes.
        """
        self.counts.decisions += 1
        if decision.id in self._open_decisions:
            self._close_decision(decision.id)
        if not self._keeps_requests and (
            len(decision.candidates or ()) > SAMPLED_CANDIDATE_COUNT or decision.rules
        ):
            candidates = decision.candidates and subsample_candidates(
                decision.candidates, self.counts.decisions
            )
            decision = msgspec.structs.replace(decision, candidates=candidates, rules=None)
        if not self._keeps_requests and (features := decision.candidate_features):
            shown_features = {key: features[key] for key in decision.item_ids if key in features}
            decision = msgspec.structs.replace(decision, candidate_features=shown_features or None)
        self._last_sequence += not decision.deferred
        self._open_decisions[decision.id] = _OpenDecision(
            self.now + self._reward_settings.window_seconds,
            decision.user_id,
            encode_msgpack(decision),
            None,
            decision.deferred,
            self._last_sequence,
        )
        if decision.id in self._orphans:
            for feedback in self._orphans.pop(decision.id)[1]:
                self.counts.orphaned -= 1
                self.counts.early += 1
                self._attach_feedback(feedback)
        if len(self._open_decisions) > self._max_open_count:
            self.counts.forced += 1
            self._close_oldest_decision()

    def close_all_decisions(self) -> None:
        """Close every decision early. The monitor is not updated, since feedback may still come."""
        while self._open_decisions:
            self._close_decision(next(iter(self._open_decisions)))

    def add_feedback(self, feedback: FeedbackRecord) -> None:
        """Attach `feedback` to its open decision, or count it as duplicate, late or orphaned."""
        self.counts.feedback += 1
        self._attach_feedback(feedback)

    def cancel_decisions(self, decision_ids: list[str]) -> None:
        """Drop those of `decision_ids` that are open, so that they are never learned."""
        self.counts.dropped += sum(
            self._open_decisions.pop(decision_id, None) is not None for decision_id in decision_ids
        )

    def defer_decisions(self, decision_ids: list[str]) -> None:
        """Make those of `decision_ids` that are open learnable only if feedback arrives."""
        for decision_id in decision_ids:
            if open_decision := self._open_decisions.get(decision_id):
                open_decision.is_deferred = True

    def erase_users(self, *user_ids: str) -> None:
        """Drop the open decisions of `user_ids`."""
        erased_ids = set(user_ids)
        self.cancel_decisions(
            [
                decision_id
                for decision_id, open_decision in self._open_decisions.items()
                if open_decision.user_id in erased_ids
            ]
        )

    def serialize_state(self) -> bytes:
        """Return all state except `closed_decisions`, as MessagePack."""
        state = _JoinState(
            self.now,
            self.counts,
            self._open_decisions,
            self._orphans,
            self._recent_feedback_ids,
            self.monitor,
            self._last_sequence,
            self._monitored_sequence,
        )
        return encode_msgpack(state)

    def restore_state(self, serialized_state: bytes) -> None:
        """Replace the state with a result of `serialize_state`."""
        state = msgspec.msgpack.decode(serialized_state, type=_JoinState)
        self.now, self.counts, self.monitor = state.now, state.counts, state.monitor
        self._open_decisions = OrderedDict(state.open_decisions)
        self._orphans = OrderedDict(state.orphans)
        self._recent_feedback_ids = OrderedDict(state.recent_feedback_ids)
        self._last_sequence = state.last_sequence
        self._monitored_sequence = state.monitored_sequence

    def _attach_feedback(self, feedback: FeedbackRecord) -> None:
        decision_id, feedback_id = feedback.decision_id, feedback.feedback_id
        if open_decision := self._open_decisions.get(decision_id):
            attached = open_decision.feedback_records = open_decision.feedback_records or []
            if feedback_id and any(record.feedback_id == feedback_id for record in attached):
                self.counts.duplicate += 1
                return
            attached.append(feedback)
            if feedback.final or len(attached) >= _MAX_FEEDBACK_PER_DECISION:
                self._close_decision(decision_id)
        elif decision_id not in self._recent_feedback_ids:
            self.counts.orphaned += 1
            expiry_time = self.now + self._reward_settings.window_seconds
            _, buffered = self._orphans.setdefault(decision_id, (expiry_time, []))
            if len(buffered) < _MAX_FEEDBACK_PER_ORPHAN:
                buffered.append(feedback)
            if len(self._orphans) > _MAX_TRACKED_IDS:
                self._orphans.popitem(last=False)
        elif feedback_id in self._recent_feedback_ids[decision_id]:
            self.counts.duplicate += 1
        else:
            self.counts.late += 1

    def _close_oldest_decision(self) -> None:
        decision_id, oldest = next(iter(self._open_decisions.items()))
        if not (oldest.feedback_records or oldest.is_deferred):
            self._advance_monitor(oldest.sequence - 1)
            self.monitor.record_missing_feedback(self.now)
            self._monitored_sequence = oldest.sequence
        self._close_decision(decision_id)

    def _advance_monitor(self, sequence: int) -> None:
        """Record the unrecorded decisions up to `sequence`, all closed, as having had feedback.

        Each decision without feedback was recorded when it closed.
        """
        if sequence > self._monitored_sequence:
            self.monitor.record_feedback(sequence - self._monitored_sequence)
            self._monitored_sequence = sequence

    def _close_decision(self, decision_id: str) -> None:
        """Label an open decision with its rewards, count it and append it to the output."""
        open_decision, counts = self._open_decisions.pop(decision_id), self.counts
        decision = _decode_decision(open_decision.encoded_decision)
        feedback_records = open_decision.feedback_records or ()
        self._recent_feedback_ids[decision_id] = [
            feedback.feedback_id for feedback in feedback_records if feedback.feedback_id
        ]
        if len(self._recent_feedback_ids) > _MAX_TRACKED_IDS:
            self._recent_feedback_ids.popitem(last=False)

        slot_rewards: dict[int, float] = {}
        seen_slots: set[int] | None = None
        for feedback in feedback_records:
            if feedback.seen is not None:
                seen_slots = set(feedback.seen).union(seen_slots or ())
            for item_id, reward in feedback.rewards:
                self._add_reward(slot_rewards, decision, item_id, reward)
        min_reward, max_reward = self._reward_settings.range
        for slot, reward in slot_rewards.items():
            slot_rewards[slot] = min(max(reward, min_reward), max_reward)
        labeled = LabeledDecision(
            decision.user_id,
            decision.timestamp,
            decision.utc_offset_minutes,
            decision.context,
            decision.candidates,
            decision.item_ids,
            features=select_features(decision.candidate_features, decision.item_ids),
        ).apply_rewards(slot_rewards, seen_slots, self._reward_settings.default)

        is_deferred = open_decision.is_deferred
        is_learnable = bool(feedback_records) or not (is_deferred or self.monitor.is_outage)
        if is_learnable:
            propensities = decision.propensities
            counts.slots += len(labeled.positions)
            counts.reward += sum(labeled.rewards)
            counts.explored += len([slot for slot in labeled.positions if propensities[slot] < 0.5])
        else:
            counts.dropped += 1
            counts.unshown += is_deferred
            counts.unanswered += not is_deferred
        self.closed_decisions.append(
            ClosedDecision(decision, labeled, open_decision.deadline, is_learnable)
        )

    def _add_reward(
        self, slot_rewards: dict[int, float], decision: Decision, item_id: str, reward: float
    ) -> None:
        if item_id not in decision.item_ids:
            # A redacted decision has no items, and its rewards are not counted as errors.
            self.counts.not_shown += bool(decision.item_ids)
        elif (slot := decision.item_ids.index(item_id)) not in slot_rewards:
            slot_rewards[slot] = reward
        elif self._reward_settings.combine == "sum":
            slot_rewards[slot] += reward
        else:
            self.counts.repeated += 1

"""The journal's record types and their MessagePack encoding.

Records are stored as arrays that start with a numeric tag. Stored journals must stay readable, so
a field may be appended or renamed, but tags, field order and field types never change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from localecb.core.messages import Feedback, RankedItem, RankRequest

_RULE_FIELDS = {"exclude", "filter", "pinned", "max_per_category"}


class _Record(msgspec.Struct, array_like=True, gc=False):
    """The base class that sets the encoding of every record."""


class Decision(_Record, tag=1):
    """A resolved ranking request and the slate returned for it. It holds no encoded features."""

    id: str
    user_id: str | None
    timestamp: float
    """The request's time, in Unix seconds."""
    utc_offset_minutes: int
    context: dict[str, Any] | None
    candidates: list[str] | None
    rules: dict[str, Any] | None
    """The request's business rules, keyed by their field names in `RankRequest`."""
    item_ids: list[str]
    propensities: list[float]
    version: str | None = None
    bucket: str | None = None
    ranker: str | None = None
    deferred: bool = False
    """If True, the decision is learned only if feedback arrives."""
    experiment_id: str | None = None
    candidate_features: dict[str, dict[str, Any]] | None = None
    """The features of the candidates that have any, by item id."""

    @classmethod
    def from_request(
        cls,
        id: str,
        request: RankRequest,
        timestamp: float,
        utc_offset_minutes: int,
        slate: list[RankedItem],
    ) -> Decision:
        """Build the record of returning `slate` for `request`, with only the rules that it sets."""
        rule_fields = _RULE_FIELDS.intersection(request.model_fields_set)
        return cls(
            id,
            request.user_id,
            timestamp,
            utc_offset_minutes,
            request.context,
            request.candidates,
            request.model_dump(include=rule_fields, exclude_none=True) if rule_fields else None,
            [item["item_id"] for item in slate],
            [item["propensity"] for item in slate],
            deferred=request.deferred,
            candidate_features=request.candidate_features,
        )


class FeedbackRecord(_Record, tag=2):
    """Feedback on one decision."""

    decision_id: str
    feedback_id: str | None
    rewards: list[tuple[str, float]]
    """Pairs of item id and reward."""
    seen: list[int] | None
    """The indices of the slots that were displayed, or None if the caller did not send them."""
    final: bool
    """If True, the decision closes before its reward window ends."""

    @classmethod
    def from_feedback(cls, feedback: Feedback) -> FeedbackRecord:
        """Build the record of a validated `feedback` message."""
        rewards = [(entry.item_id, entry.reward) for entry in feedback.rewards]
        return cls(
            feedback.decision_id, feedback.feedback_id, rewards, feedback.seen, feedback.final
        )


class Watermark(_Record, tag=3):
    """Advances journal time, and ends the current block of learning."""


class Cancellation(_Record, tag=4):
    """Decisions whose slates were returned without an id because their commit appeared to fail.

    The commit may have succeeded, in which case they must not be learned as skipped slates.
    """

    decision_ids: list[str]
    deferred_ids: list[str] = []
    """Those with a caller-supplied id. A retry can still return them, so feedback may follow."""


class ItemChange(_Record, tag=5):
    """Adds an item, replaces its attributes or retires it."""

    item_id: str
    attributes: dict[str, Any] | None
    """None retires the item."""


class ProfileChange(_Record, tag=6):
    """Replaces a user's profile."""

    user_id: str
    attributes: dict[str, Any]


class Erasure(_Record, tag=7):
    """Erases a user's data up to this record's offset."""

    user_id: str


class Transfer(_Record, tag=8):
    """Outcomes from other interfaces, already mapped to the service's items."""

    labeled_decisions: list[Any]
    """Each is a `LabeledDecision` as an array, whose first element is the user id."""


class Exclusion(_Record, tag=9):
    """Makes every reader skip the decisions that closed from `start` to `end`, in journal time."""

    start: float
    end: float


class ExperimentBucket(NamedTuple):
    """A bucket whose alias is resolved to a version number."""

    name: str
    share: float
    version: str | None
    """None for a holdout."""
    learns: bool


class Experiment(_Record, tag=10):
    """A service began to split its traffic into `buckets`. Its decisions carry the `id`."""

    id: str
    salt: str
    """Part of the hash that assigns users to buckets."""
    buckets: list[ExperimentBucket]


class ServingSettings(_Record, tag=11):
    """The settings that a service overrode at startup. Jobs apply them to join rewards alike."""

    settings: dict[str, Any]


class AcceptedGap(_Record, tag=12):
    """Lets a version start from the retained traffic, without what was trimmed before this."""

    version_key: str


Change = ItemChange | ProfileChange | Erasure
"""Records that change a model's items or users."""
Directive = Erasure | Exclusion | Experiment | ServingSettings | AcceptedGap
"""Records that apply beyond their own offset, and that the journal indexes by type."""
Permanent = Change | Directive
"""Records that retention keeps."""
Record = Decision | FeedbackRecord | Watermark | Cancellation | Transfer | Permanent

encode_msgpack = msgspec.msgpack.Encoder().encode
decode_records = msgspec.msgpack.Decoder(list[Record]).decode


def redact_record(
    record: Record, is_erased: Callable[[str], bool], redacted_ids: set[str]
) -> Record:
    """Return `record` without the data of the users whose id satisfies `is_erased`.

    Decisions and feedback become empty records, so that counts do not change. The id of a redacted
    decision is added to `redacted_ids`, by which later calls recognise its feedback.
    """
    match record:
        case Decision(user_id=str(user_id)) if is_erased(user_id):
            redacted_ids.add(record.id)
            return redact_decision(record)
        case FeedbackRecord() if record.decision_id in redacted_ids:
            return FeedbackRecord(record.decision_id, None, [], None, record.final)
        case ProfileChange() if is_erased(record.user_id):
            return Watermark()
        case Transfer():
            return Transfer([row for row in record.labeled_decisions if not is_erased(row[0])])
    return record


def redact_decision(decision: Decision) -> Decision:
    """Return `decision` with no user, request or items: it is counted, but updates no model."""
    return Decision(decision.id, None, 0.0, 0, None, None, None, [], [], deferred=decision.deferred)

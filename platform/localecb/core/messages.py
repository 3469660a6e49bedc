"""Request and response types with their validation, shared by the Python and HTTP APIs."""

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from reprlib import repr as format_briefly
from typing import Annotated, Any, NamedTuple, NoReturn, NotRequired, Self, TypedDict

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    GetPydanticSchema,
    PlainValidator,
    SerializeAsAny,
    StrictBool,
    StrictFloat,
    StrictInt,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import (
    PydanticKnownError,
    SchemaValidator,
    core_schema,
)

from localecb.core.values import (
    COORDINATE_BOUNDS,
    MAX_FIELDS,
    MAX_LIST_LENGTH,
    MAX_NUMBER,
    MAX_TEXT_LENGTH,
    MAX_VECTOR_LENGTH,
    Attributes,
    Scalar,
    Value,
    count_values,
    raise_at,
    to_number,
    validate_attributes,
    validate_filter_value,
)
from localecb.errors import InputError
from localecb.scenario import Scenario
from localecb.scenario.section import normalize_field_name

_ID_MESSAGE = f"must be an integer, or text of 1 to {MAX_TEXT_LENGTH} characters"


def _check_value_count(value_count: int, field: str, scenario: Scenario) -> None:
    if value_count > (limit := scenario.limits.feature_values):
        message = f"at most {limit} feature values in a request, not {value_count}"
        raise InputError(f"{field}: {message} (limits.feature_values)", field)


def _convert_integer_id(value: Any) -> Any:
    """Convert an integer to text, so that `7` and `"7"` are the same id."""
    return str(value) if hasattr(value, "__index__") and not isinstance(value, bool) else value


def _build_id_schema(*_: Any) -> core_schema.CoreSchema:
    """Try the text schema first, so that a long list of ids makes no call into Python."""
    text_schema = core_schema.str_schema(strict=True, min_length=1, max_length=MAX_TEXT_LENGTH)
    return core_schema.union_schema(
        [
            text_schema,
            core_schema.no_info_before_validator_function(_convert_integer_id, text_schema),
        ],
        mode="left_to_right",
        custom_error_type="id",
        custom_error_message=_ID_MESSAGE,
    )


def _reject_numeric_timestamp(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError("must be RFC 3339 text, such as 2024-05-01T12:30:00+09:00")
    return value


def _check_field_count(value: Any) -> Any:
    """Pydantic applies a dictionary's `max_length` only after it has validated every field."""
    if isinstance(value, dict) and len(value) > MAX_FIELDS:
        raise ValueError(f"at most {MAX_FIELDS} fields, not {len(value)}")
    return value


_Text = Annotated[str, StringConstraints(strict=True, min_length=1, max_length=MAX_TEXT_LENGTH)]
Id = Annotated[
    str, GetPydanticSchema(_build_id_schema), WithJsonSchema(TypeAdapter(_Text | int).json_schema())
]
_FieldName = Annotated[_Text, AfterValidator(normalize_field_name)]
SlotPosition = Annotated[StrictInt, Field(ge=0, lt=1000)]
_Filter = Annotated[
    dict[
        _FieldName,
        Annotated[
            Value,
            PlainValidator(validate_filter_value, json_schema_input_type=Value),
            SerializeAsAny(),
        ],
    ],
    Field(max_length=MAX_FIELDS),
    BeforeValidator(_check_field_count),
]
_AttributesSchema = Annotated[
    dict[
        _Text,
        Scalar
        | Annotated[list[str], Field(max_length=MAX_LIST_LENGTH)]
        | Annotated[list[float], Field(max_length=MAX_VECTOR_LENGTH)],
    ],
    Field(max_length=MAX_FIELDS),
]
AttributeMap = Annotated[
    Attributes,
    PlainValidator(validate_attributes, json_schema_input_type=_AttributesSchema),
    SerializeAsAny(),
]
# Only the first error is reported, so lists stop there instead of collecting one per element.
_Ids = Annotated[list[Id], FailFast()]
_ID_VALIDATOR = SchemaValidator(_build_id_schema())


class Candidate(TypedDict):
    """An entry of `candidates`, with the features that its item has in this request."""

    __pydantic_config__ = ConfigDict(extra="forbid")  # type: ignore[misc]

    item_id: Id
    features: NotRequired[AttributeMap | None]


class _SplitCandidates(NamedTuple):
    item_ids: list[str]
    features: dict[str, Attributes]
    """The non-empty features, by item id."""


def _validate_candidates(entries: Any, validate_ids: ValidatorFunctionWrapHandler) -> Any:
    """Return a list of ids, with no Python call per id, or else `_SplitCandidates`."""
    if type(entries) is not list and isinstance(entries, Iterator):
        entries = list(entries)
    try:
        return validate_ids(entries)
    except ValidationError as error:
        if error.errors(include_input=False)[0]["type"] != "id":
            raise
    return _split_candidates(entries)


def _split_candidates(entries: Iterable[Any]) -> _SplitCandidates:
    """Validate `entries`, each an id or a `Candidate`, and separate the ids from the features."""
    item_ids, features_by_id = [], dict[str, Attributes]()
    for index, entry in enumerate(entries):
        item_id, raw_features = entry, None
        if is_object := type(entry) is dict or isinstance(entry, Mapping):
            item_id, raw_features = entry.get("item_id"), entry.get("features")
            if len(entry) > ("item_id" in entry) + ("features" in entry):
                name = next(name for name in entry if name not in ("item_id", "features"))
                raise_at((index, str(name)[:MAX_TEXT_LENGTH]), ValueError("unknown name"))
        try:
            item_id = _ID_VALIDATOR.validate_python(item_id)
        except ValidationError as error:
            raise_at((index, "item_id") if is_object else (index,), error)
        try:
            features = {} if raw_features is None else validate_attributes(raw_features)
        except ValueError as error:
            raise_at((index, "features"), error)
        if features_by_id.setdefault(item_id, features) != features:
            message = f"item {item_id!r} appears twice with different features"
            raise_at((index,), ValueError(message))
        item_ids.append(item_id)
    return _SplitCandidates(item_ids, {key: each for key, each in features_by_id.items() if each})


def _reject_as_unknown(_: Any) -> NoReturn:
    raise PydanticKnownError("extra_forbidden")


_Candidates = Annotated[
    _Ids, WrapValidator(_validate_candidates, json_schema_input_type=list[Id | Candidate])
]
_CandidateFeatures = SkipJsonSchema[
    Annotated[dict[str, Attributes] | None, BeforeValidator(_reject_as_unknown)]
]


class Message(BaseModel):
    """The base class of request bodies. It rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _truncate_unknown_fields(cls, fields: Any) -> Any:
        """Keep the declared fields and the first `MAX_FIELDS` others.

        Pydantic builds an error for every unknown field, so this bounds the cost of validation.
        """
        if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
            declared = {name: fields[name] for name in cls.model_fields if name in fields}
            return dict(islice(fields.items(), MAX_FIELDS)) | declared
        return fields

    @classmethod
    def parse(cls, fields: Any, scenario: Scenario) -> Self:
        """Validate `fields` against the schema and `scenario`, or raise `InputError`."""
        try:
            message = cls.__pydantic_validator__.validate_python(fields)
        except ValidationError as error:
            raise InputError.from_validation_error(error) from None
        message.validate_limits(scenario)
        return message

    def validate_limits(self, scenario: Scenario) -> None:
        """Raise `InputError` if a field has a value that `scenario` does not allow."""


class Pin(Message):
    """An item fixed at a zero-based position of the slate."""

    item_id: Id
    position: SlotPosition


class RankRequest(Message):
    """A request for a slate of items."""

    user_id: Id | None = None
    """Absent for an anonymous user."""
    k: Annotated[StrictInt, Field(ge=1)] = 10
    """Length of the slate."""
    context: AttributeMap | None = None
    """An object of context fields, such as `area`. A value may be a list of text or a vector."""
    timestamp: Annotated[AwareDatetime, BeforeValidator(_reject_numeric_timestamp)] | None = None
    """An RFC 3339 timestamp. The default is the current time."""
    candidates: _Candidates | None = None
    """Rank only these items, each an id or an id with features. An unknown id is a cold arm."""
    candidate_features: _CandidateFeatures = Field(default=None, exclude=True, repr=False)
    """The features in `candidates` by item id, or None if there are none. It is not an input."""
    exclude: _Ids | None = None
    """Item ids that must not appear in the slate."""
    pinned: Annotated[list[Pin], Field(max_length=1000), FailFast()] | None = None
    """Items fixed at specified positions."""
    filter: _Filter | None = None
    """Show only items whose attributes have these values; a list allows any of its values."""
    max_per_category: Annotated[StrictInt, Field(ge=1, le=1000)] | None = None
    """The maximum number of items of one category."""
    decision_id: Id | None = None
    """A caller-supplied id for the decision, which makes retries idempotent."""
    explain: StrictBool = False
    """Return each ranker's contribution to each score."""
    deferred: StrictBool = False
    """The slate may never be shown, so it is learned only if feedback arrives."""

    @model_validator(mode="after")
    def _move_candidate_features(self) -> Self:
        candidates: Any = self.candidates
        if type(candidates) is _SplitCandidates:
            self.candidates = candidates.item_ids
            self.candidate_features = candidates.features or None
        return self

    def validate_limits(self, scenario: Scenario) -> None:
        """Check the request against `limits`, the numeric context fields and `rules.exclude`."""
        limits = scenario.limits
        if self.k > limits.k:
            raise InputError(f"k: at most {limits.k}, not {self.k}", "k")
        for name, item_ids in (("candidates", self.candidates), ("exclude", self.exclude)):
            if item_ids and len(item_ids) > limits.candidates:
                message = f"{name}: at most {limits.candidates} items, not {len(item_ids)}"
                raise InputError(message, name)
        if self.timestamp:
            timestamp = self.timestamp.timestamp()
            if not 0 <= timestamp <= time.time() + limits.seconds_ahead:
                valid_range = f"between 1970 and {limits.seconds_ahead:g} seconds from now"
                message = f"timestamp: must be {valid_range}, not {self.timestamp.isoformat()}"
                raise InputError(message, "timestamp")
        value_count = 0
        if self.context:
            _check_numeric_context(self.context, scenario)
            _check_value_count(value_count := count_values([self.context]), "context", scenario)
        if self.candidate_features:
            value_count += count_values(self.candidate_features.values())
            _check_value_count(value_count, "candidates", scenario)
        if self.pinned:
            self._check_pins(self.pinned, scenario)

    def _check_pins(self, pins: list[Pin], scenario: Scenario) -> None:
        item_ids, positions = {pin.item_id for pin in pins}, {pin.position for pin in pins}
        if len(item_ids) < len(pins) or len(positions) < len(pins):
            raise InputError("pinned: an item or a position appears twice", "pinned")
        if max(positions) >= self.k:
            message = f"pinned: position {max(positions)} is not below k={self.k}"
            raise InputError(message, "pinned")
        if excluded_pins := item_ids.intersection([*(self.exclude or ()), *scenario.rules.exclude]):
            raise InputError(f"pinned: {min(excluded_pins)!r} is also excluded", "pinned")


def _check_numeric_context(context: Attributes, scenario: Scenario) -> None:
    for name, value in context.items():
        if value is None or not (name in COORDINATE_BOUNDS or name in scenario.columns.numeric):
            continue
        if not abs(to_number(value)) <= (bound := COORDINATE_BOUNDS.get(name, MAX_NUMBER)):
            field = f"context.{name}"
            message = f"must be a number within ±{bound:g}, not {format_briefly(value)}"
            raise InputError(f"{field}: {message}", field)


class ItemReward(Message):
    """The reward for one item of a slate."""

    item_id: Id
    reward: StrictFloat


class Feedback(Message):
    """Rewards for the items of one decision."""

    decision_id: Id
    rewards: Annotated[list[ItemReward], Field(max_length=1000), FailFast()] = []
    feedback_id: Id | None = None
    """A caller-supplied id for this feedback. A duplicate is not counted again."""
    seen: Annotated[list[SlotPosition], Field(max_length=1000), FailFast()] | None = None
    """The positions that were displayed; by default, all."""
    final: StrictBool = False
    """Close the decision now, without waiting for the reward window."""

    def validate_limits(self, scenario: Scenario) -> None:
        """Check that every reward is within `reward.range`."""
        low, high = scenario.reward.range
        for index, item_reward in enumerate(self.rewards):
            if not low <= item_reward.reward <= high:
                field = f"rewards.{index}.reward"
                valid_range = f"[{low:g}, {high:g}]"
                message = f"{field}: must be in the range {valid_range}, not {item_reward.reward}"
                raise InputError(message, field)


class AttributeUpdate(Message):
    """The id and new attributes of an item or a user. Null attributes are dropped."""

    id: Id
    attributes: AttributeMap

    @model_validator(mode="after")
    def _drop_nulls(self) -> Self:
        self.attributes = {
            name: value for name, value in self.attributes.items() if value is not None
        }
        return self

    def validate_limits(self, scenario: Scenario) -> None:
        """Check the attributes against `limits.feature_values`."""
        _check_value_count(count_values([self.attributes]), "attributes", scenario)


def select_features(
    features_by_id: Mapping[str, Attributes] | None, item_ids: Iterable[str]
) -> list[Attributes | None] | None:
    """Return the candidate features of each of `item_ids`, or None if none of them has any."""
    if not features_by_id:
        return None
    features = list(map(features_by_id.get, item_ids))
    return features if any(features) else None


class RankedItem(TypedDict):
    """One item of a slate. `propensity` is its probability given the earlier positions."""

    item_id: str
    position: int
    score: float
    propensity: float
    explanation: NotRequired[dict[str, float]]
    feature_contributions: NotRequired[dict[str, float]]


class Ranking(TypedDict):
    """The response to a rank request."""

    decision_id: str | None
    model_version: str | None
    items: list[RankedItem]
    degraded: list[str]

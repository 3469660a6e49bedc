"""The values of context fields, attributes and candidate features: limits, validation and text."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError, SchemaValidator, core_schema

from localecb.scenario.section import normalize_field_name

MAX_TEXT_LENGTH = 256
MAX_FIELDS = 64
MAX_LIST_LENGTH = 64
MAX_VECTOR_LENGTH = 1024
"""The maximum length of a list that has only numbers."""
MAX_NUMBER = 1e15
COORDINATE_BOUNDS = {"latitude": 90.0, "longitude": 180.0}
"""The context fields that give a location, with their maximum absolute values in degrees."""
_NON_FINITE_TEXTS = {"nan", "inf", "-inf", "infinity", "-infinity"}
_NUMBER_MESSAGE = f"must be a finite number within ±{MAX_NUMBER:g}"
_NUMBER_TYPES = frozenset({int, float})
_FLOAT_LIST_VALIDATOR = SchemaValidator(
    core_schema.list_schema(
        core_schema.float_schema(allow_inf_nan=False, ge=-MAX_NUMBER, le=MAX_NUMBER), fail_fast=True
    )
)

Scalar = str | float | bool | None
Value = Scalar | list[Scalar]
Attributes = dict[str, Value]


def _validate_scalar(value: Any) -> Scalar:
    """Return `value`, with a NumPy scalar converted to a Python one, or raise `ValueError`."""
    if hasattr(value, "dtype") and value.ndim == 0:
        value = value.item()
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            raise ValueError(f"longer than {MAX_TEXT_LENGTH} characters")
        if value.lower() in _NON_FINITE_TEXTS:
            raise ValueError("not a finite number; send null for a missing value")
    elif isinstance(value, int | float):
        if not abs(value) <= MAX_NUMBER:
            raise ValueError(_NUMBER_MESSAGE)
    elif value is not None:
        raise ValueError("must be text, a number, a boolean or null")
    return value


def validate_filter_value(value: Any) -> Value:
    if not isinstance(value, list):
        return _validate_scalar(value)
    if len(value) > MAX_LIST_LENGTH:
        raise ValueError(f"lists more than {MAX_LIST_LENGTH} values")
    return [_validate_scalar(element) for element in value]


def is_vector(value: Value) -> bool:
    """Return whether `value` is a list of numbers with a float among them, and not categories."""
    if not isinstance(value, list):
        return False
    types = set(map(type, value))
    return float in types and types <= _NUMBER_TYPES


def validate_list(values: Any) -> list[Scalar]:
    """Return a list, tuple or one-dimensional array as a new list, or raise `ValueError`.

    Every element of a vector becomes a float.
    """
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"must have 1 dimension, not {values.ndim}")
    if len(values) > MAX_VECTOR_LENGTH:
        raise ValueError(f"a list has at most {MAX_VECTOR_LENGTH} numbers, not {len(values)}")
    elements = values.tolist() if hasattr(values, "tolist") else values
    types = set(map(type, elements))
    if not (float in types and types <= _NUMBER_TYPES):
        try:
            elements = list(map(_validate_scalar, elements))
        except ValueError as error:
            raise ValueError(f"an element of the list is invalid: {error}") from None
        types = set(map(type, elements))
    if types <= _NUMBER_TYPES:
        try:
            return _FLOAT_LIST_VALIDATOR.validate_python(elements) if float in types else elements
        except ValidationError:
            raise ValueError(f"each element {_NUMBER_MESSAGE}") from None
    if float in types and str not in types and type(None) in types:
        raise ValueError("a vector must have no null; omit the whole field if it is missing")
    if len(elements) > MAX_LIST_LENGTH:
        raise ValueError(f"a list of text has at most {MAX_LIST_LENGTH} values, not {len(values)}")
    return elements


def _validate_value(value: Any) -> Value:
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return validate_list(value)
    if isinstance(value, Mapping):
        raise ValueError("must be text, a number, a boolean, null or a list, not an object")
    return _validate_scalar(value)


@lru_cache(maxsize=4096)
def _validate_field_name(name: Any) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_TEXT_LENGTH):
        raise ValueError(f"a name must be text of 1 to {MAX_TEXT_LENGTH} characters")
    return normalize_field_name(name)


def raise_at(location: tuple[str | int, ...], error: ValueError) -> NoReturn:
    """Raise `error` as a `ValidationError` at `location`, which pydantic appends to the field's."""
    message = str(error)
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        location, message = (*location, *details["loc"]), details["msg"]
    error_type = PydanticCustomError("invalid", "{message}", {"message": message})
    line_error = InitErrorDetails(type=error_type, loc=location, input=None)
    raise ValidationError.from_exception_data("Message", [line_error]) from None


def validate_attributes(fields: Any) -> Attributes:
    """Return a deep copy of the mapping `fields` with normalized names, or raise `ValueError`.

    Built-in scalars are checked inline, with no function call. A pydantic-core union would build
    an error for each member that does not match, and would coerce NumPy integers to floats.
    """
    if type(fields) is not dict and not isinstance(fields, Mapping):
        raise ValueError("must be an object")
    if len(fields) > MAX_FIELDS:
        raise ValueError(f"at most {MAX_FIELDS} fields, not {len(fields)}")
    attributes = {}
    for name, value in fields.items():
        value_type = type(value)
        if value_type is float or value_type is int:
            is_valid = -MAX_NUMBER <= value <= MAX_NUMBER
        elif value_type is str:
            is_valid = len(value) <= MAX_TEXT_LENGTH and value.lower() not in _NON_FINITE_TEXTS
        else:
            is_valid = value_type is bool or value is None
        try:
            attributes[_validate_field_name(name)] = value if is_valid else _validate_value(value)
        except ValueError as error:
            raise_at((str(name)[:MAX_TEXT_LENGTH],), error)
    return attributes


def count_values(objects: Iterable[Attributes]) -> int:
    """Return the number of values in `objects`. Each element of a list counts, as does `[]`."""
    value_count = 0
    for attributes in objects:
        value_count += len(attributes)
        for value in attributes.values():
            if type(value) is list and value:
                value_count += len(value) - 1
    return value_count


def to_number(value: Any) -> float:
    """Return `value` as a float, or NaN if it is neither a number nor numeric text."""
    try:
        return float(value)
    except TypeError, ValueError:
        return math.nan


def to_text(value: Scalar) -> str:
    """Return the canonical text of `value`, so that 1, 1.0 and "1" are the same category."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def to_text_list(value: Value) -> list[str]:
    """Return the canonical text of `value`, or of each of its elements, omitting nulls."""
    values = value if isinstance(value, list) else [value]
    return [to_text(element) for element in values if element is not None]

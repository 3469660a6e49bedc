"""Conversion between the values of requests and the text cells of the prepared form.

A list is stored as a JSON array. In a column whose name starts with `CANDIDATE_FEATURE_PREFIX`, any
cell may be JSON, so that the text "7" and the number 7 stay distinct.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from localecb.core.values import MAX_NUMBER, Value, is_vector, to_text, validate_list

CANDIDATE_FEATURE_PREFIX = "candidate_feature_"
"""The reserved prefix of the columns that always hold candidate features."""

_BOOLEANS = {"true": True, "false": False}


def _convert_to_json_type(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_JSON_ENCODER = msgspec.json.Encoder(enc_hook=_convert_to_json_type)


def format_json(value: Any) -> str:
    """Return `value`, which may contain NumPy's types, as JSON. Floats keep a decimal point."""
    return _JSON_ENCODER.encode(value).decode()


def format_cell(column_name: str, value: Any) -> str:
    """Return the cell that stores the non-null `value` in the column `column_name`."""
    is_json = isinstance(value, list) or column_name.startswith(CANDIDATE_FEATURE_PREFIX)
    # Text that is already a JSON array is a list in every column.
    if is_json and not (isinstance(value, str) and _decode_array(value) is not None):
        return format_json(value)
    return to_text(value)


def _decode_json(text: str) -> Any:
    """Return the value of `text`, or None if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except ValueError, RecursionError:
        return None


def _decode_array(text: str) -> list[Any] | None:
    return _decode_json(text) if text.startswith("[") else None


def has_lists(column: pa.ChunkedArray) -> bool:
    """Return whether any cell of the string `column` is a JSON array."""
    cells = column.filter(pc.starts_with(column, "["))
    return any(_decode_array(cell.as_py()) is not None for cell in cells)


def parse_lists(column_name: str, cells: Sequence[str | None]) -> list[Value]:
    """Return `cells`, with each JSON array converted to a list.

    If any list is a vector, so is every list of integers, since a writer may format 1.0 as 1. A
    list that a request could not contain becomes None, with a warning that names `column_name`.
    """
    values: list[Value] = list(cells)
    reasons = []
    for index, cell in enumerate(cells):
        if cell and (elements := _decode_array(cell)) is not None:
            try:
                values[index] = validate_list(elements)
            except ValueError as error:
                values[index] = None
                reasons.append(str(error))
    if reasons:
        message = f"{column_name}: {len(reasons)} invalid lists are read as missing: {reasons[0]}"
        warnings.warn(message, stacklevel=2)
    if any(map(is_vector, values)):
        for value in values:
            if isinstance(value, list) and all(type(element) is int for element in value):
                value[:] = map(float, value)  # type: ignore[arg-type]
    return values


def parse_feature_cell(cell: str, *, is_json: bool) -> Value:
    """Return the boolean that `cell` spells, or else its text.

    If `is_json`, a JSON number becomes a float, and a JSON string is unquoted.
    """
    if cell.lower() in _BOOLEANS:
        return _BOOLEANS[cell.lower()]
    value = _decode_json(cell) if is_json else None
    if isinstance(value, int | float) and abs(value) <= MAX_NUMBER:
        return float(value)
    return value if isinstance(value, str) else cell

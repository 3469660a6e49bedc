"""Converts the fields of a context, a profile, an item or a candidate to hashed entries.

An entry is a key and a value, and a row of entries is `[key, value, key, value, ...]` in float32,
padded with zeros. This step has no state, so its results can be stored and stay valid while
`scaler.py` learns each number's scale.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from localecb.core.jit import Floats
from localecb.core.tables import compute_stable_hash
from localecb.core.values import MAX_NUMBER, is_vector, to_number, to_text

CATEGORY, NUMBER, VECTOR_ELEMENT = 1, 2, 3
"""The kinds of entry. A key modulo `KIND_COUNT` is its kind, and 0 is padding."""
KIND_COUNT = 4
STORED_WIDTH = 2 * 96
"""The length of the row that is stored for an item or a profile."""
_MAX_WIDTH = 2 * 256
"""The length of a context's or a candidate's row. Further entries are dropped, words first."""
_MAX_VECTOR_LENGTH = 32
"""A longer vector is projected onto this many random directions."""
_KEY_BITS = 22
"""With its kind, a key fits exactly in a float32."""
_MIN_WORDS, _MAX_WORDS = 3, 12
_LIST_SEPARATOR, _WORD = re.compile(r"[|,;]"), re.compile(r"\w\w+")

type Entries = Sequence[float]


def hash_fields(fields: Mapping[str, Any]) -> Entries:
    """Return the entries of `fields`. The order of the fields does not matter, and null is absent.

    Text that spells a number, a list or a vector has the entries of that value, so a table's cell
    equals the value in a request.
    """
    entries: list[float] = []
    trailing_entries: list[Entries] = []
    for name in sorted(fields):
        value = fields[name]
        if type(value) is float and not value.is_integer():
            entries += (_hash_key(name, NUMBER), value)
        elif isinstance(value, list):
            trailing_entries.append(_hash_list(name, value))
        elif value is not None:
            scalar_entries, other_entries = _hash_scalar(name, value)
            entries += scalar_entries
            if other_entries:
                trailing_entries.append(other_entries)
    # Vectors come before lists and words, which matter less if the row is truncated.
    trailing_entries.sort(key=lambda row: len(row) == 0 or row[0] % KIND_COUNT == CATEGORY)
    entries += chain.from_iterable(trailing_entries)
    return entries[:_MAX_WIDTH]


def stack_entries(rows: Sequence[Entries], width: int | None = None) -> Floats:
    """Return `rows` in an array of shape (len(rows), width). By default, the longest row fits."""
    lengths = set(map(len, rows))
    width = max(lengths, default=0) if width is None else width
    if lengths == {width}:
        return np.array(rows, np.float32)
    array = np.zeros((len(rows), width), np.float32)
    for index, row in enumerate(rows):
        if row:
            array[index, : len(row)] = row[:width]
    return array


def encode_field_rows(rows: Iterable[Mapping[str, Any] | None], width: int | None = None) -> Floats:
    """Return the stacked entries of each of `rows`. None has no fields."""
    return stack_entries([hash_fields(fields) if fields else () for fields in rows], width)


@lru_cache(maxsize=65536)
def _hash_key(label: str, kind: int) -> float:
    return float(compute_stable_hash(label) % 2**_KEY_BITS * KIND_COUNT + kind)


def _hash_category(name: str, text: str) -> Entries:
    return _hash_key(f"{name}={text}", CATEGORY), 1.0


@lru_cache(maxsize=65536, typed=True)
def _hash_scalar(name: str, value: str | float | bool) -> tuple[Entries, Entries]:
    """Return the entries of the whole `value`, and those of the list or the words that it spells.

    An integer may be a quantity or a code, so it is both a number and a category.
    """
    text = to_text(value)
    if name in ("id", "area") or name.endswith("_id"):
        return _hash_category(name, text), ()
    if abs(number := to_number(text)) <= MAX_NUMBER:
        category = _hash_category(name, to_text(number)) if number.is_integer() else ()
        return (_hash_key(name, NUMBER), number, *category), ()
    parts = [part.strip(" '\"") for part in _LIST_SEPARATOR.split(text.strip("[]"))]
    words = _WORD.findall(text.casefold())
    if len(parts) > 1:
        numbers = list(map(to_number, parts))
        if any("." in part for part in parts) and all(abs(x) <= MAX_NUMBER for x in numbers):
            return (), _hash_list(name, numbers)
        if "|" in text or len(words) <= 2 * len(parts):
            return (), _hash_list(name, list(filter(None, parts)))
    words = words[:_MAX_WORDS] if len(words) >= _MIN_WORDS else []
    return _hash_category(name, text), _hash_list(f"word of {name}", words)


def _hash_list(name: str, values: list[Any]) -> Entries:
    if not is_vector(values):
        texts = dict.fromkeys(to_text(value) for value in values if value is not None)
        return [part for text in texts for part in _hash_category(name, text)]
    if len(values) > _MAX_VECTOR_LENGTH:
        values = (np.array(values) @ _make_projection(len(values))).tolist()
    entries = list(_make_vector_template(name, len(values)))
    entries[1:-2:2] = values
    return entries


@lru_cache(maxsize=1024)
def _make_vector_template(name: str, length: int) -> Entries:
    """Return a vector's entries with values of 0, and a category that marks it as present."""
    keys = [_hash_key(f"{name}[{index}]", VECTOR_ELEMENT) for index in range(length)]
    return (*chain.from_iterable((key, 0.0) for key in keys), *_hash_category(name, "[]"))


@lru_cache(maxsize=16)
def _make_projection(length: int) -> Floats:
    """Return random signs of shape (length, _MAX_VECTOR_LENGTH), the same in every release."""
    hashes = np.array([compute_stable_hash(f"element {index}") for index in range(length)])
    return ((hashes[:, None] >> np.arange(_MAX_VECTOR_LENGTH) & 1) * 2 - 1) / math.sqrt(length)

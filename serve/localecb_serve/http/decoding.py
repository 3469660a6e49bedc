"""JSON decoding in steps of bounded cost.

Decoding time grows with the value count: 4 MiB of nested arrays takes over half a second in one
call that cannot be interrupted. So no call decodes more values than one valid message can hold. A
batch with more is split into its entries first, and a message with more is rejected undecoded.
"""

import re
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from localecb.core.jit import Flags, Ints
from localecb.scenario.service import Limits
from localecb_serve.problems import Problem

_MAX_DEPTH = 200
"""The nesting limit of `from_json`."""
_MAX_OTHER_VALUES = 10_000
"""More than a message's filter and pins, or its rewards and positions, can hold."""
_VALUES_PER_CANDIDATE = 5
"""An entry of `candidates` with its id, its `features` and their first value, and an exclusion."""
_VALUES_PER_FEATURE_VALUE = 2
"""A list of one element is one feature value, and two JSON values."""
_FIELD_NAME = re.compile(rb'\s*"(\w{1,256})"')


class _JsonStructure(NamedTuple):
    """Arrays with one element per byte of JSON. Brackets and commas in strings do not count."""

    depth: Ints
    is_comma: Flags
    precedes_value: Flags


class BodyDecoder:
    """Decodes request bodies. Raises a `Problem`: 400 for malformed JSON, or 422 past `limits`."""

    def __init__(self, limits: Limits) -> None:
        self._max_entries = limits.batch
        self._max_values = (
            _VALUES_PER_CANDIDATE * limits.candidates
            + _VALUES_PER_FEATURE_VALUE * limits.feature_values
            + _MAX_OTHER_VALUES
        )

    def decode_message(self, body: bytes) -> Any:
        """Decode `body`, unless it has more values than any valid message."""
        if self._may_exceed_max_values(body):
            structure = _scan_structure(body)
            if np.count_nonzero(structure.precedes_value) > self._max_values:
                field = _find_longest_field(body, structure)
                message = f"{field or 'the request'}: more values than the limits allow"
                raise Problem(422, "invalid", message, field)
        return _decode_json(body)

    def split_batch(self, body: bytes) -> list[Any]:
        """Return the entries of `{"requests": [...]}`, each to be passed to `decode_entry`."""
        if self._may_exceed_max_values(body):
            return self._split_undecoded(body)
        entries = _get_requests(_decode_json(body))
        self._check_entry_count(len(entries))
        return entries

    def decode_entry(self, entry: Any) -> Any:
        """Decode an `entry` from `split_batch`, which may be decoded already."""
        return self.decode_message(entry) if type(entry) is bytes else entry

    def _may_exceed_max_values(self, body: bytes) -> bool:
        return len(body) > self._max_values and sum(map(body.count, b",[{")) > self._max_values

    def _check_entry_count(self, entry_count: int) -> None:
        if entry_count > self._max_entries:
            message = f"requests: at most {self._max_entries} entries"
            raise Problem(422, "invalid", message, "requests")

    def _split_undecoded(self, body: bytes) -> list[bytes]:
        depth, is_comma, precedes_value = _scan_structure(body)
        is_nested = depth >= 2
        start = int(is_nested.argmax())
        end = start + int(is_nested[start:].argmin())
        # Without the contents of its first nested container, a batch is `{"requests": []}`.
        outer_count = sum(map(np.count_nonzero, (precedes_value[:start], precedes_value[end:])))
        is_envelope = start < end and outer_count == 1
        _get_requests(_decode_json(body[: start + 1] + body[end:]) if is_envelope else None)
        is_separator = is_comma & (depth == 2)
        self._check_entry_count(int(np.count_nonzero(is_separator)) + 1)
        bounds = [start, *np.flatnonzero(is_separator).tolist(), end]
        return [body[before + 1 : after] for before, after in pairwise(bounds)]


def _decode_json(text: bytes) -> Any:
    try:
        # NaN is accepted here, so that validation can reject it and name its field.
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        raise _build_malformed_problem(str(error)) from None


def _build_malformed_problem(reason: str) -> Problem:
    return Problem(400, "malformed", f"the body is not JSON within limits: {reason}")


def _get_requests(batch: Any) -> list[Any]:
    if isinstance(batch, dict) and len(batch) == 1 and isinstance(batch.get("requests"), list):
        return batch["requests"]
    raise Problem(422, "invalid", 'the body must be {"requests": [...]}', "requests")


def _scan_structure(text: bytes) -> _JsonStructure:
    """Locate the values in `text`, checking only that brackets balance within `_MAX_DEPTH`."""
    byte_values = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    is_quoted = np.logical_xor.accumulate(byte_values == ord('"'))
    byte_values = byte_values * ~is_quoted
    is_opening = (byte_values == ord("[")) | (byte_values == ord("{"))
    is_closing = (byte_values == ord("]")) | (byte_values == ord("}"))
    # Depth moves in steps of 1, so it passes `_MAX_DEPTH` before it can wrap around, and -1 is 255.
    depth = np.cumsum(is_opening.view(np.uint8) - is_closing.view(np.uint8), dtype=np.uint8)
    if depth[-1] or depth.max() > _MAX_DEPTH:
        raise _build_malformed_problem(f"brackets are unbalanced or nest over {_MAX_DEPTH} levels")
    is_comma = byte_values == ord(",")
    return _JsonStructure(depth, is_comma, is_comma | is_opening)


def _find_longest_field(text: bytes, structure: _JsonStructure) -> str | None:
    """Return the name of the top-level field that spans the most bytes of `text`."""
    starts = np.flatnonzero(structure.precedes_value & (structure.depth == 1))
    longest_start = int(starts[np.diff(starts, append=len(text)).argmax()])
    match = _FIELD_NAME.match(text, longest_start + 1)
    return match[1].decode() if match else None

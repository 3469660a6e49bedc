"""Detects id-like context fields, such as a session id, and removes them from segment keys.

Each categorical field has a sketch: a row that holds the hash of its name, whether it is id-like,
its number of occurrences, and a bitmap that estimates its distinct values by linear counting.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain

import numpy as np

from localecb.core.jit import Ints
from localecb.core.tables import ArraySpec, compute_stable_hash
from localecb.core.values import Scalar
from localecb.features.context import ContextEncoder, EncodedContexts

# The columns of a sketch. The bitmap takes all the columns from `_BITMAP` on.
_NAME_HASH, _IS_ID, _OCCURRENCES, _BITMAP = range(4)
_MAX_FIELDS, _BIT_COUNT = 64, 512
_MIN_ID_VALUES = 128
"""A field with fewer distinct values is never id-like."""
_MAX_CATEGORY_VALUES = 400
"""With five day parts, more distinct values than this exceed the default `limits.segments`."""
_ID_DISTINCT_SHARE = 0.85
"""A field is id-like from this ratio of distinct values to occurrences."""
_MAX_SEGMENT_USAGE = 7 / 8
"""From this share of `limits.segments`, any field with `_MIN_ID_VALUES` values is id-like."""

SKETCHES_ARRAY = "id_fields.sketches"
ARRAY_SPECS = {
    SKETCHES_ARRAY: ArraySpec("model", (_MAX_FIELDS, _BITMAP + _BIT_COUNT // 64), np.int64)
}

_hash_name = lru_cache(maxsize=1024)(compute_stable_hash)


def update_sketches(
    sketches: Ints,
    encoder: ContextEncoder,
    contexts: Iterable[Mapping[str, Scalar]],
    segment_usage: float,
) -> None:
    """Count the values in `contexts`, and mark the fields that are now id-like.

    `segment_usage` is the share of `limits.segments` in use. `area` is never id-like.
    """
    bitmaps, occurrences = defaultdict[str, int](int), Counter[str]()
    value_counts = Counter(chain.from_iterable(context.items() for context in contexts))
    for (name, value), count in value_counts.items():
        if name != "area" and (value_hash := encoder.get_segment_hash(name, value)):
            bitmaps[name] |= 1 << value_hash % _BIT_COUNT
            occurrences[name] += count
    for name in sorted(bitmaps):
        sketch = _find_or_add_sketch(sketches, name)
        bitmap = bitmaps[name] | int.from_bytes(sketch[_BITMAP:].tobytes(), "little")
        sketch[_BITMAP:] = np.frombuffer(bitmap.to_bytes(_BIT_COUNT // 8, "little"), np.int64)
        sketch[_OCCURRENCES] += occurrences[name]
        distinct_count = _BIT_COUNT * math.log(_BIT_COUNT / max(_BIT_COUNT - bitmap.bit_count(), 1))
        if distinct_count >= _MIN_ID_VALUES and (
            distinct_count >= min(_MAX_CATEGORY_VALUES, _ID_DISTINCT_SHARE * sketch[_OCCURRENCES])
            or segment_usage >= _MAX_SEGMENT_USAGE
        ):
            sketch[_IS_ID] = 1


def remove_id_fields(
    sketches: Ints, encoder: ContextEncoder, contexts: EncodedContexts
) -> EncodedContexts:
    """Return `contexts` with keys that exclude every id-like field."""
    if not sketches[:, _IS_ID].any():
        return contexts
    id_name_hashes = set(sketches[sketches[:, _IS_ID] == 1, _NAME_HASH].tolist())
    id_terms = [
        sum(
            encoder.get_segment_hash(name, value)
            for name, value in fields.items()
            if _hash_name(name) in id_name_hashes
        )
        for fields in contexts.fields
    ]
    return contexts._replace(key=contexts.key - np.array(id_terms, np.int64))


def _find_or_add_sketch(sketches: Ints, name: str) -> Ints:
    """Return a view of the field's sketch. A new field evicts the one with the fewest values."""
    matches = np.flatnonzero(sketches[:, _NAME_HASH] == _hash_name(name))
    if len(matches):
        return sketches[matches[0]]
    sketch = sketches[np.bitwise_count(sketches[:, _BITMAP:].view(np.uint64)).sum(1).argmin()]
    sketch[:] = 0
    sketch[_NAME_HASH] = _hash_name(name)
    return sketch

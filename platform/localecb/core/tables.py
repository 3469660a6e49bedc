"""Learned state as named arrays, with one row per key."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from localecb.core.jit import Ints

Scope = Literal["user", "arm", "segment", "cell", "model", "published"]
"""The key of an array's rows. A cell is a pair of a segment and an arm.

`model` and `published` arrays have no key. Outcomes update the former, and a trainer the latter.
"""

Arrays = dict[str, NDArray[Any]]
Index = Ints | tuple[Ints, Ints] | slice | int

DEFAULT_ROW = 0
"""The row of every unknown key. It holds the prior and is never updated. New rows copy it."""

_KEY_AXES: dict[Scope, tuple[Scope, ...]] = {
    "user": ("user",),
    "arm": ("arm",),
    "segment": ("segment",),
    "cell": ("segment", "arm"),
    "model": (),
    "published": (),
}


@dataclass(frozen=True)
class ArraySpec:
    """Declares one array: its key, and the shape, type and initial value of each row."""

    scope: Scope
    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float32
    initial: ArrayLike = 0
    is_private: bool = False
    """Only updates read the array, so it stays on the shard that owns the row."""
    max_arms: int | None = None
    """For cells, the maximum number per segment. An arm uses cell `arm % max_arms`."""


def compute_stable_hash(text: str) -> int:
    """Return a signed 64-bit hash of `text` that is the same in every process and release."""
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sort_unique(numbers: Ints) -> Ints:
    """Return the sorted unique non-negative `numbers`, many times faster than `np.unique`."""
    ordered = np.sort(numbers)
    return ordered[np.diff(ordered, prepend=-1) != 0]


class Vocabulary[Key: (str, int)]:
    """Assigns row indices to keys, from 1, in the order in which they first appear."""

    def __init__(self, default_key: Key, keys: Iterable[Key] = ()) -> None:
        self.keys: list[Key] = [default_key]
        self.rows: dict[Key | None, int] = {}
        self.add(keys)

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: Iterable[Key | None]) -> Ints:
        """Return the row of each of `keys`, or `DEFAULT_ROW` for an unknown one."""
        return np.fromiter(map(self.rows.get, keys, repeat(DEFAULT_ROW)), np.int32)

    def add(self, keys: Iterable[Key | None], limit: float = np.inf) -> Ints:
        """Like `find`, but first assign rows to new keys, until there are `limit` keys."""
        rows = []
        for key in keys:
            row = self.rows.get(key, DEFAULT_ROW)
            if row == DEFAULT_ROW and key and len(self.keys) <= limit:
                row = self.rows[key] = len(self.keys)
                self.keys.append(key)
            rows.append(row)
        return np.array(rows, np.int32)


class ArraySelection(NamedTuple):
    """The arrays that a process stores in full. Of the others it has only the default row."""

    includes_private: bool
    prefixes: tuple[str, ...] = ("",)

    def select(self, specs: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
        """Return the entries of `specs` that this selection covers."""
        return {
            name: spec
            for name, spec in specs.items()
            if name.startswith(self.prefixes) and (self.includes_private or not spec.is_private)
        }


ALL_ARRAYS = ArraySelection(includes_private=True)
PUBLIC_ARRAYS = ArraySelection(includes_private=False)


def _create_default_row(spec: ArraySpec) -> NDArray[Any]:
    """`np.zeros` takes no memory until it is written, which matters for large unused arrays."""
    shape = (1,) * len(_KEY_AXES[spec.scope]) + spec.shape
    is_zero = isinstance(spec.initial, int) and spec.initial == 0
    return np.zeros(shape, spec.dtype) if is_zero else np.full(shape, spec.initial, spec.dtype)


class Tables:
    """The arrays that `specs` declare. Those in `selection` grow as keys appear."""

    def __init__(
        self, specs: Mapping[str, ArraySpec], selection: ArraySelection = ALL_ARRAYS
    ) -> None:
        self._capacity: dict[Scope, int] = {"user": 1, "arm": 1, "segment": 1}
        self.arrays: Arrays = {name: _create_default_row(spec) for name, spec in specs.items()}
        self._specs = selection.select(specs)

    def take(
        self, scope: Scope, index: Index = slice(None), selection: ArraySelection = ALL_ARRAYS
    ) -> Arrays:
        """Return copies of the rows at `index` of every array of `scope` in `selection`."""
        specs = selection.select(self._specs)
        return {
            name: np.require(self.arrays[name][index], requirements="O")
            for name, spec in specs.items()
            if spec.scope == scope
        }

    def put(self, index: Index, rows: Arrays) -> None:
        """Write `rows` at `index`. Arrays that this process does not store are skipped."""
        for name, values in rows.items():
            if name in self._specs:
                self.arrays[name][index] = values

    def grow(self, scope: Scope, row_count: int) -> None:
        """Ensure capacity for `row_count` rows of `scope`. New rows copy the default row."""
        old_capacity = self._capacity[scope]
        if row_count <= old_capacity:
            return
        capacity = self._capacity[scope] = max(row_count, old_capacity + old_capacity // 4 + 4)
        source_rows = np.r_[:old_capacity, np.full(capacity - old_capacity, DEFAULT_ROW)]
        for name, spec in self._specs.items():
            if scope in _KEY_AXES[spec.scope]:
                axis = _KEY_AXES[spec.scope].index(scope)
                max_rows = spec.max_arms if scope == "arm" else None
                if self.arrays[name].shape[axis] != max_rows:
                    self.arrays[name] = self.arrays[name].take(source_rows[:max_rows], axis)

    def get_trimmed_arrays(self, row_counts: Mapping[Scope, int]) -> Arrays:
        """Return views of every stored array, with exactly `row_counts` rows of each scope."""
        for scope, row_count in row_counts.items():
            self.grow(scope, row_count)
        return {
            name: self.arrays[name][
                tuple(slice(row_counts[axis]) for axis in _KEY_AXES[spec.scope])
            ]
            for name, spec in self._specs.items()
        }

    def replace(self, arrays: Arrays) -> None:
        """Replace stored arrays with copies of `arrays`, as `get_trimmed_arrays` returns them."""
        for name, array in arrays.items():
            if spec := self._specs.get(name):
                self.arrays[name] = array.copy()
                if spec.scope in self._capacity:
                    self._capacity[spec.scope] = len(array)

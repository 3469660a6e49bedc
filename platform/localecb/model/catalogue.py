"""The catalogue: each item's arm (its row index), attributes and status."""

from array import array
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from localecb.core.jit import Flags, Ints
from localecb.core.tables import Vocabulary
from localecb.core.types import ItemStatus
from localecb.core.values import MAX_LIST_LENGTH, Attributes, Value, is_vector, to_text_list


class CatalogueEntry(NamedTuple):
    """One item of a catalogue."""

    item_id: str
    status: int
    """The value of an `ItemStatus`."""
    attributes: Attributes


def _get_indexed_texts(value: Value) -> list[str]:
    """Return the texts that a filter can match. An embedding has none, unlike a list of sizes."""
    is_embedding = is_vector(value) and _is_embedding(value)
    return [] if is_embedding else to_text_list(value)


def _is_embedding(vector: Any) -> bool:
    return len(vector) > MAX_LIST_LENGTH or any(round(x, 3) != x for x in vector)


class _CatalogueIndex:
    """Lookups by status, category and attribute value, updated one entry at a time."""

    def __init__(self, category_attribute: str) -> None:
        self.retired_ids: set[str] = set()
        self.postings: dict[tuple[str, str], array[int]] = {}
        """The arms that have each attribute name and value, in ascending order."""
        self.posting_counts = Counter[str]()
        """The total length of the `postings` of each attribute name."""
        self._category_attribute = category_attribute
        self._category_codes = {"": 0}
        self._statuses, self._categories = array("b"), array("i")

    # Ranking plans reference these two arrays across updates, so `add_entry` discards the cached
    # arrays and never mutates them.
    @cached_property
    def listed_arms(self) -> Ints:
        return np.flatnonzero(np.array(self._statuses) == ItemStatus.LISTED.value).astype(np.int32)

    @cached_property
    def arm_categories(self) -> Ints:
        return np.array(self._categories, np.int32)

    def add_entry(self, arm: int, entry: CatalogueEntry) -> None:
        """Index `entry`. `arm` is either the next new arm, or one whose entry was removed."""
        for name, values in entry.attributes.items():
            for text in _get_indexed_texts(values):
                if (arms := self.postings.get((name, text))) is None:
                    arms = self.postings[name, text] = array("q")
                if arms and arm < arms[-1]:
                    insort(arms, arm)
                else:
                    arms.append(arm)
                self.posting_counts[name] += 1
        if entry.status == ItemStatus.RETIRED:
            self.retired_ids.add(entry.item_id)
        categories = _get_indexed_texts(entry.attributes.get(self._category_attribute))
        category = categories[0] if categories else ""
        category_code = self._category_codes.setdefault(category, len(self._category_codes))
        if arm == len(self._statuses):
            self._statuses.append(entry.status)
            self._categories.append(category_code)
        else:
            self._statuses[arm], self._categories[arm] = entry.status, category_code
        vars(self).pop("listed_arms", None)
        vars(self).pop("arm_categories", None)

    def remove_entry(self, arm: int, entry: CatalogueEntry) -> None:
        """Remove `entry` from the index. The caller must then call `add_entry` for `arm`."""
        for name, values in entry.attributes.items():
            for text in _get_indexed_texts(values):
                arms = self.postings[name, text]
                del arms[bisect_left(arms, arm)]
                if not arms:
                    del self.postings[name, text]
                self.posting_counts[name] -= 1
        self.retired_ids.discard(entry.item_id)


class Catalogue:
    """The entries of all items, indexed by arm. Arm 0 is the default row, and is no item.

    `category_attribute` names the attribute that `max_per_category` applies to.
    """

    def __init__(self, category_attribute: str) -> None:
        self.arms = Vocabulary("")
        self.entries = [CatalogueEntry("", ItemStatus.UNLISTED, {})]
        self.revision = 0
        """The number of calls to `put`."""
        self._arm_revisions: dict[int, int] = {}
        """The revision at which each arm last changed, in ascending order of revision."""
        self._category_attribute = category_attribute
        self._cached_index: _CatalogueIndex | None = None

    def __len__(self) -> int:
        """Return the number of arms, including the default row."""
        return len(self.entries)

    def put(self, entry: CatalogueEntry) -> int:
        """Add or replace an item, and return its arm."""
        arm = int(self.arms.add([entry.item_id])[0])
        if index := self._cached_index:
            if arm < len(self.entries):
                index.remove_entry(arm, self.entries[arm])
            index.add_entry(arm, entry)
        self.entries[arm : arm + 1] = [entry]
        self.revision += 1
        self._arm_revisions.pop(arm, None)
        self._arm_revisions[arm] = self.revision
        return arm

    def get_changes_since(self, revision: int) -> list[CatalogueEntry]:
        """Return the entries that changed after `revision`.

        They are in arm order, so that a replica that applies them gives new items the same arms.
        """
        arm_revisions = self._arm_revisions
        arms = takewhile(lambda arm: arm_revisions[arm] > revision, reversed(arm_revisions))
        return [self.entries[arm] for arm in sorted(arms)]

    @property
    def listed_arms(self) -> Ints:
        """The arms of the listed items, in ascending order."""
        return self._index.listed_arms

    @property
    def retired_ids(self) -> Set[str]:
        """The ids of the retired items."""
        return self._index.retired_ids

    @property
    def arm_categories(self) -> Ints:
        """An integer code for each arm's category, or 0 for none."""
        return self._index.arm_categories

    def match_attributes(self, allowed_values: Attributes) -> Flags:
        """Return a mask of the arms that have one of the `allowed_values` of every attribute."""
        matches, postings = np.ones(len(self), np.bool_), self._index.postings
        for name, values in allowed_values.items():
            has_value = np.zeros(len(self), np.bool_)
            for text in set(to_text_list(values)):
                if arms := postings.get((name, text)):
                    has_value[np.frombuffer(arms, np.int64)] = True
            matches &= has_value
        return matches

    def count_postings(self, names: Iterable[str]) -> int:
        """Return an upper bound on the postings that `match_attributes` reads for `names`."""
        return sum(map(self._index.posting_counts.__getitem__, names))

    def find_groups(self, attributes: Attributes) -> Iterator[tuple[str, str, Ints]]:
        """Yield each name and value of `attributes` that some arms have, with those arms."""
        for name, values in attributes.items():
            for text in _get_indexed_texts(values):
                if arms := self._index.postings.get((name, text)):
                    yield name, text, np.array(arms)

    @property
    def _index(self) -> _CatalogueIndex:
        """Built on first use, because ranker replicas never read it."""
        if self._cached_index is None:
            index = _CatalogueIndex(self._category_attribute)
            for arm, entry in enumerate(self.entries):
                index.add_entry(arm, entry)
            self._cached_index = index
        return self._cached_index

"""A prepared log in memory: NumPy columns, sorted by timestamp."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localecb.core.coverage import JournalCoverage
from localecb.core.jit import Flags, Floats, Ints
from localecb.core.values import Attributes, Value
from localecb.logs.cleaning import is_feature_column, parse_numbers
from localecb.logs.schema_inference import (
    combine_codes,
    encode_categories,
    get_profile_columns,
    infer_settings,
    is_identifier_name,
)
from localecb.logs.values import CANDIDATE_FEATURE_PREFIX, parse_feature_cell, parse_lists
from localecb.scenario import Scenario

_OPTIONAL_FIELD_BY_COLUMN = {
    "reward": "rewards",
    "position": "positions",
    "propensity": "propensities",
    "amount": "amounts",
}
_NON_QUANTITY_PATTERN = r"^(0\d|[a-zA-Z])"
"""Text that `parse_numbers` accepts although it is a code or a word, such as `007` or `yes`."""


@dataclass(frozen=True)
class Log:
    """Interactions in time order. Every array has shape (row_count,).

    `user_indices`, `item_indices`, `context_indices` and `request_indices` index `user_ids`,
    `item_ids`, `contexts` and `request_ids`. Index 0 of an id list is the empty id, so user 0 is
    anonymous. An optional array is None if the log has no such column.
    """

    scenario: Scenario
    """The scenario, including the settings that were inferred from the log."""
    user_ids: list[str]
    item_ids: list[str]
    contexts: list[Attributes]
    user_indices: Ints
    item_indices: Ints
    context_indices: Ints
    timestamps: Floats
    """In Unix seconds."""
    utc_offset_minutes: Ints
    rewards: Floats | None = None
    """None if every row is a positive."""
    positions: Ints | None = None
    """Zero-based slots."""
    propensities: Floats | None = None
    """NaN for a row without one."""
    request_indices: Ints | None = None
    amounts: Floats | None = None
    item_attributes: dict[str, Attributes] = field(default_factory=dict)
    profiles: dict[str, Attributes] = field(default_factory=dict)
    request_ids: list[str] = field(default_factory=list)
    item_statuses: dict[str, int] = field(default_factory=dict)
    """The `ItemStatus` of each item that is unlisted or retired in an export."""
    item_timestamps: dict[str, float] = field(default_factory=dict)
    """The time of the side table or export that set each item's attributes, in Unix seconds."""
    profile_timestamps: dict[str, float] = field(default_factory=dict)
    """The time of the side table that set each user's profile, in Unix seconds."""
    journal_coverage: dict[str, JournalCoverage] = field(default_factory=dict)
    """The part of each journal that the log's exports cover, by the journal's identity."""
    candidate_features: list[Attributes] = field(default_factory=lambda: [{}])
    """The distinct sets of candidate features. The one at index 0 is empty."""
    feature_indices: Ints | None = None
    """Each row's index in `candidate_features`. None if the log has no candidate features."""

    def __len__(self) -> int:
        return len(self.item_indices)

    def take(self, rows: slice | Ints | Flags) -> Self:
        """Return the selected `rows`. The lists of users, items and contexts are unchanged."""
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **columns)

    @property
    def is_positive(self) -> Flags:
        """Whether each row has a reward above `reward.default`."""
        if self.rewards is None:
            return np.ones(len(self), np.bool_)
        return self.rewards > self.scenario.reward.default

    def select_positives(self) -> Self:
        """Return the positive rows, as a log without rewards."""
        return self if self.rewards is None else replace(self.take(self.is_positive), rewards=None)

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """Return the same rows with `settings` applied to the scenario."""
        return replace(self, scenario=self.scenario.with_settings(settings))

    def without_context(self) -> Self:
        """Return the same rows, each with an empty context."""
        return replace(self, contexts=[{}], context_indices=np.zeros(len(self), np.int32))

    def without_candidate_features(self) -> Self:
        """Return the same rows, with no candidate features."""
        return replace(self, candidate_features=[{}], feature_indices=None)

    def get_candidate_features(self, row_index: int) -> Attributes:
        """Return the candidate features of the row at `row_index`, which may be empty."""
        indices = self.feature_indices
        return self.candidate_features[0 if indices is None else indices[row_index]]

    @classmethod
    def from_table(cls, table: pa.Table, scenario: Scenario) -> Self:
        """Encode and sort a prepared `table`, and infer the column settings that are unset."""
        user_indices, user_ids = encode_categories(table["user_id"])
        item_indices, item_ids = encode_categories(table["item_id"])
        utc_offset_minutes = table["utc_offset"].to_numpy().astype(np.int32)
        settings = infer_settings(table, item_indices, scenario)
        if scenario.columns.context is None and "columns.context" in settings:
            settings["features.undeclared_context"] = True
        if scenario.timezone is None and not utc_offset_minutes.any():
            # The log has no local times, so a request's UTC offset must not shift its period.
            settings["timezone"] = "UTC"
        scenario = scenario.with_settings(settings)
        context_indices, contexts = _encode_contexts(table, scenario)
        feature_indices, candidate_features = _encode_candidate_features(table, scenario)
        timestamps = table["timestamp"].cast(pa.int64()).to_numpy() / 1e6
        optional_fields: dict[str, Any] = {
            field_name: table[name].fill_null(np.nan if name == "propensity" else 0).to_numpy()
            for name, field_name in _OPTIONAL_FIELD_BY_COLUMN.items()
            if name in table.column_names
        }
        if "positions" in optional_fields and optional_fields["positions"].min() == 1:
            optional_fields["positions"] = optional_fields["positions"] - 1
        if "request_id" in table.column_names:
            request_indices, request_ids = encode_categories(table["request_id"])
            optional_fields |= {"request_indices": request_indices, "request_ids": request_ids}
        time_order = np.argsort(timestamps, kind="stable")
        unsorted_log = cls(
            scenario,
            user_ids,
            item_ids,
            contexts,
            user_indices,
            item_indices,
            context_indices,
            timestamps,
            utc_offset_minutes,
            item_attributes=_find_latest_attributes(
                table, scenario.columns.item_attributes, item_indices, item_ids, time_order
            ),
            profiles=_find_latest_attributes(
                table, get_profile_columns(table, scenario), user_indices, user_ids, time_order
            ),
            candidate_features=candidate_features,
            feature_indices=feature_indices,
            **optional_fields,
        )
        return unsorted_log.take(time_order)


def _encode_contexts(table: pa.Table, scenario: Scenario) -> tuple[Ints, list[Attributes]]:
    """Return each row's index in the list of distinct contexts, and that list."""
    names = [name for name in scenario.columns.context or () if name in table.column_names]
    if not names:
        return np.zeros(len(table), np.int32), [{}]
    columns = []
    for name in names:
        codes, categories = encode_categories(table[name])
        cells = categories[1:]
        is_numeric = name in scenario.columns.numeric
        columns.append((codes, _parse_floats(cells) if is_numeric else parse_lists(name, cells)))
    context_indices, rows = _find_distinct_rows(columns)
    return context_indices, [dict(zip(names, row, strict=True)) for row in rows]


def _encode_candidate_features(
    table: pa.Table, scenario: Scenario
) -> tuple[Ints | None, list[Attributes]]:
    """Return `Log.feature_indices` and `Log.candidate_features`. Null values are omitted."""
    column_names = [name for name in table.column_names if is_feature_column(name, scenario)]
    if not column_names:
        return None, [{}]
    columns = []
    for name in column_names:
        codes, categories = encode_categories(table[name])
        # An extra first row with no values gives the empty set index 0.
        columns.append((np.r_[np.int32(0), codes], _parse_features(name, categories[1:], scenario)))
    indices, rows = _find_distinct_rows(columns)
    names = [name.removeprefix(CANDIDATE_FEATURE_PREFIX) for name in column_names]
    features: list[Attributes] = [
        {name: value for name, value in zip(names, row, strict=True) if value is not None}
        for row in rows
    ]
    return (indices[1:], features) if any(features) else (None, [{}])


def _find_distinct_rows(
    columns: list[tuple[Ints, list[Value]]],
) -> tuple[Ints, list[tuple[Value, ...]]]:
    """Return each row's index among the distinct rows, and those in order of first occurrence.

    A column is each row's code, and the values of the codes from 1. Code 0 is None.
    """
    indices = np.zeros(len(columns[0][0]), np.int32)
    for codes, _ in columns:
        indices = combine_codes(indices, codes)
    first_rows = np.unique(indices, return_index=True)[1]
    distinct_columns = [
        map([None, *values].__getitem__, codes[first_rows].tolist()) for codes, values in columns
    ]
    return indices, list(zip(*distinct_columns, strict=True))


def _parse_floats(cells: list[str]) -> list[Value]:
    """Return each of `cells` as a float, or None if it is not a number."""
    numbers = parse_numbers(pa.chunked_array([cells], pa.string()))
    return pa.array(numbers, from_pandas=True).to_pylist()


def _parse_features(name: str, cells: list[str], scenario: Scenario) -> list[Value]:
    """Return the values of `cells`, the distinct cells of the candidate feature column `name`."""
    if name in scenario.columns.numeric:
        return _parse_floats(cells)
    column = pa.chunked_array([cells], pa.string())
    has_text = pc.any(pc.match_substring_regex(column, _NON_QUANTITY_PATTERN)).as_py()
    if not (has_text or is_identifier_name(name)) and np.isfinite(parse_numbers(column)).all():
        return _parse_floats(cells)
    is_json = name.startswith(CANDIDATE_FEATURE_PREFIX)
    return [
        parse_feature_cell(value, is_json=is_json) if isinstance(value, str) else value
        for value in parse_lists(name, cells)
    ]


def _find_latest_attributes(
    table: pa.Table, column_names: list[str], id_indices: Ints, ids: list[str], time_order: Ints
) -> dict[str, Attributes]:
    """Return, for each non-empty id, the latest non-null value in each of `column_names`.

    `id_indices` has each row's index in `ids`, and `time_order` sorts the rows by timestamp.
    """
    attributes: dict[str, Attributes] = {}
    for name in column_names:
        if name not in table.column_names:
            continue
        has_value = table[name].is_valid().to_numpy() & (id_indices > 0)
        rows_newest_first = time_order[has_value[time_order]][::-1]
        unique_indices, first_indices = np.unique(id_indices[rows_newest_first], return_index=True)
        values = parse_lists(name, table[name].take(rows_newest_first[first_indices]).to_pylist())
        for id_index, value in zip(unique_indices, values, strict=True):
            if value is not None:
                attributes.setdefault(ids[id_index], {})[name] = value
    return attributes

"""Classification of a log's extra columns, where the scenario does not declare them."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localecb.core.jit import Ints
from localecb.logs.cleaning import COLUMN_ROLES, is_feature_column, parse_numbers
from localecb.logs.values import CANDIDATE_FEATURE_PREFIX, has_lists
from localecb.scenario import Scenario

_MAX_CATEGORIES = 5000
_MAX_SEGMENTS = 200
"""The limit before segments are multiplied by the parts of the day and by familiarity."""
_MIN_ID_VALUES, _MAX_ID_RECURRENCE = 32, 0.1
_COORDINATE_COLUMNS = ("latitude", "longitude")
_MICROSECONDS_PER_HOUR = 3600 * 10**6


def encode_categories(column: pa.ChunkedArray) -> tuple[Ints, list[str]]:
    """Return each row's code, and the list of categories that the codes index.

    The distinct values get codes from 1, in sorted order. Null has code 0 and the category "".
    """
    categories = pc.unique(column).drop_null().sort()
    codes = pc.index_in(column, categories).fill_null(-1).to_numpy().astype(np.int32) + 1
    return codes, ["", *categories.to_pylist()]


def combine_codes(first_codes: Ints, second_codes: Ints) -> Ints:
    """Return a code for each row's pair of codes, numbered from 0 in order of first occurrence."""
    pairs = first_codes.astype(np.int64) * (int(second_codes.max(initial=0)) + 1) + second_codes
    return pc.dictionary_encode(pairs).indices.to_numpy()


def get_profile_columns(table: pa.Table, scenario: Scenario) -> list[str]:
    """Return the columns of `table` that are profile fields and are not in `columns.context`."""
    profile_fields = (*scenario.features.demographic_fields, "familiar_areas")
    context = scenario.columns.context or ()
    return [name for name in table.column_names if name in profile_fields and name not in context]


def get_prefixed_feature_names(table: pa.Table) -> list[str]:
    """Return the names, without the prefix, of the columns with `CANDIDATE_FEATURE_PREFIX`."""
    return [
        name.removeprefix(CANDIDATE_FEATURE_PREFIX)
        for name in table.column_names
        if name.startswith(CANDIDATE_FEATURE_PREFIX)
    ]


def infer_settings(table: pa.Table, item_indices: Ints, scenario: Scenario) -> dict[str, Any]:
    """Return dotted settings that classify the extra columns, and choose the segment fields.

    A column is an item attribute, a candidate feature or context, or else is ignored, like a row
    id. `item_indices` has each row's item code.
    """
    # A declared context may omit a column because it is known only after the click, so no column
    # without the prefix is then inferred to be a feature.
    if scenario.columns.context is None:
        settings, feature_names = _classify_columns(table, item_indices, scenario)
    else:
        settings, feature_names = _restrict_declared_segments(table, scenario), []
    feature_names += get_prefixed_feature_names(table)
    if scenario.columns.candidate_features is None and feature_names:
        settings["columns.candidate_features"] = list(dict.fromkeys(feature_names))
    return settings


def _classify_columns(
    table: pa.Table, item_indices: Ints, scenario: Scenario
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings for attributes and context, and the inferred candidate features."""
    prefixed_names = get_prefixed_feature_names(table)
    # In an export, a context field can have the same name as a candidate feature.
    declared_features = [
        name
        for name in table.column_names
        if name.startswith(CANDIDATE_FEATURE_PREFIX)
        or (is_feature_column(name, scenario) and name not in prefixed_names)
    ]
    attribute_names = list(scenario.columns.item_attributes)
    numeric_names = [name for name in scenario.columns.numeric if name not in declared_features]
    list_names, feature_names = list[str](), list[str]()
    categorical_codes: dict[str, Ints] = {}
    item_count, profile_names = len(np.unique(item_indices)), get_profile_columns(table, scenario)
    skipped_names = {*COLUMN_ROLES, *attribute_names, *numeric_names, *profile_names}
    get_request_codes = cache(lambda: _encode_requests(table))
    for name in table.column_names:
        if name in skipped_names or name in declared_features:
            continue
        codes, categories = encode_categories(table[name])
        distinct_count = len(categories) - 1
        is_constant_per_item = combine_codes(item_indices, codes).max() + 1 == item_count
        if is_constant_per_item and len(table) >= 2 * item_count and distinct_count > 1:
            attribute_names.append(name)
            continue
        is_list = has_lists(table[name])
        is_quantity = not is_list and _is_quantity(name, categories[1:], len(table))
        is_category = 0 < distinct_count <= min(_MAX_CATEGORIES, max(len(table) // 4, 2))
        if not (is_list or is_quantity or (is_category and not _is_id_like(table, name, codes))):
            continue
        may_be_feature = scenario.columns.candidate_features is None or name in prefixed_names
        if may_be_feature and _varies_within_request(*get_request_codes(), codes):
            feature_names.append(name)
        elif is_list:
            list_names.append(name)
        elif is_quantity:
            numeric_names.append(name)
        else:
            categorical_codes[name] = codes
    settings: dict[str, Any] = {"columns.item_attributes": attribute_names}
    if categorical_codes or numeric_names or list_names:
        settings["columns.context"] = [*categorical_codes, *numeric_names, *list_names]
        declared_numeric = scenario.columns.numeric
        settings["columns.numeric"] = list(dict.fromkeys([*declared_numeric, *numeric_names]))
        if scenario.segment_fields is None:
            fields = ["time", "familiar"]
            if all(name in numeric_names for name in _COORDINATE_COLUMNS):
                fields.append("area")
            fields += _select_segment_fields(categorical_codes)
            settings["semi_ts.segment_by"] = list(dict.fromkeys(fields))
    return settings, feature_names


def is_identifier_name(name: str) -> bool:
    """Return whether the values of column `name` are categories even if they are numbers."""
    return name == "area" or name.endswith("id")


def _is_quantity(name: str, distinct_values: list[str], row_count: int) -> bool:
    """Return whether a column has fractions, or many integers that are not row numbers."""
    numbers = parse_numbers(pa.chunked_array([distinct_values], pa.string()))
    if is_identifier_name(name) or not np.isfinite(numbers).all():
        return False
    return bool((numbers % 1).any() or 32 < len(numbers) < row_count)


def _encode_requests(table: pa.Table) -> tuple[Ints, Ints]:
    """Return the indices of the rows that have a `request_id`, and a request code for each.

    The user and the hour are part of the code, since two logs may both number requests from 1.
    """
    if "request_id" not in table.column_names:
        return np.empty(0, np.int32), np.empty(0, np.int32)
    codes = encode_categories(table["request_id"])[0]
    rows = np.flatnonzero(codes)
    hours = table["timestamp"].cast(pa.int64()).to_numpy() // _MICROSECONDS_PER_HOUR
    for other_codes in (encode_categories(table["user_id"])[0], hours):
        codes = combine_codes(codes, other_codes)
    return rows, codes[rows]


def _varies_within_request(rows: Ints, request_codes: Ints, codes: Ints) -> bool:
    """Return whether two of `rows` have the same request code and different `codes`."""
    code_by_request = np.zeros(request_codes.max(initial=0) + 1, codes.dtype)
    code_by_request[request_codes] = codes[rows]
    return bool((code_by_request[request_codes] != codes[rows]).any())


def _restrict_declared_segments(table: pa.Table, scenario: Scenario) -> dict[str, Any]:
    """Return a `semi_ts.segment_by` without the id-like and list columns of `columns.context`."""
    if scenario.segment_fields is not None:
        return {}
    columns, profile = scenario.columns, scenario.features.demographic_fields
    ignored_names = (*columns.numeric, *_COORDINATE_COLUMNS, *profile, "weekend")
    names = [name for name in columns.context or () if name not in ignored_names]
    excluded_names = [
        name
        for name in names
        if name in table.column_names
        and (has_lists(table[name]) or _is_id_like(table, name, encode_categories(table[name])[0]))
    ]
    if not excluded_names:
        return {}
    fields = ["time", "familiar", "area", *(name for name in names if name not in excluded_names)]
    return {"semi_ts.segment_by": list(dict.fromkeys(fields))}


def _is_id_like(table: pa.Table, name: str, codes: Ints) -> bool:
    """Return whether column `name`, encoded as `codes`, has many values that are short-lived.

    Values are short-lived if those of the log's first half rarely recur in its last quarter.
    """
    if name == "area" or codes.max(initial=0) < _MIN_ID_VALUES:
        return False
    ordered = codes[np.argsort(table["timestamp"].cast(pa.int64()).to_numpy(), kind="stable")]
    ordered = ordered[ordered != 0]
    first_half, last_quarter = ordered[: len(ordered) // 2], ordered[len(ordered) * 3 // 4 :]
    return bool(np.isin(last_quarter, first_half).mean() < _MAX_ID_RECURRENCE)


def _select_segment_fields(categorical_codes: dict[str, Ints]) -> list[str]:
    """Select `area`, then other fields by ascending cardinality, up to `_MAX_SEGMENTS` segments."""
    selected_names, segment_codes = [], np.zeros(1, np.int32)
    for name in sorted(
        categorical_codes, key=lambda name: (name != "area", categorical_codes[name].max())
    ):
        refined_codes = combine_codes(segment_codes, categorical_codes[name])
        if refined_codes.max() < _MAX_SEGMENTS:
            selected_names.append(name)
            segment_codes = refined_codes
    return selected_names

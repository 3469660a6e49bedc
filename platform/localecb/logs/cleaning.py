"""Conversion of raw rows to the prepared form. Each row is kept, or rejected with a reason."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localecb.core.jit import Flags, Floats
from localecb.core.values import MAX_NUMBER, MAX_TEXT_LENGTH
from localecb.errors import InputError
from localecb.filesystem.paths import StoragePath
from localecb.logs.file_readers import (
    LINE_COLUMN,
    PARSE_ERROR_COLUMN,
    get_column_key,
    read_tables,
    to_raw_table,
)
from localecb.logs.timestamps import DateOrder, convert_to_utc, infer_date_order, parse_timestamps
from localecb.logs.values import CANDIDATE_FEATURE_PREFIX, format_json
from localecb.scenario import Scenario

COLUMN_ROLES = (
    *("user_id", "item_id", "timestamp", "utc_offset", "reward"),
    *("position", "propensity", "request_id", "interface", "amount"),
)
"""The prepared form's columns with a fixed meaning. It stores all other columns as strings."""
REJECTED_ROWS_SCHEMA = pa.schema({"file": pa.string(), "line": pa.int64(), "reason": pa.string()})

_REQUIRED_ROLES = ("user_id", "item_id", "timestamp")
_REWARD_ALIASES = {"click", "clicks", "clicked", "isclick", "label", "converted", "rating"}
_NULL_STRINGS = pa.array(["", "NaN", "nan", "NULL", "null", "None", "N/A", "n/a", "#N/A", "\\N"])
_BOOLEAN_DIGITS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_NESTED_ROWS_PER_CHUNK = 4096
"""Bounds the Python objects that exist at once while a column of vectors is formatted."""


@dataclass(frozen=True)
class LogCleaner:
    """Reads one log file, and validates and converts its rows."""

    source: StoragePath
    scenario: Scenario
    date_order: DateOrder | None = None
    in_memory_table: pa.Table | None = None
    """If set, these rows are read instead of the file, and `source` only names them in errors."""

    def read_raw_tables(self) -> Iterator[pa.Table]:
        """Return the rows in batches, as the raw tables of `read_tables`."""
        if self.in_memory_table is not None:
            return iter([to_raw_table(self.in_memory_table, self.source, 1)])
        columns = self.scenario.columns
        required_columns = [name for role in _REQUIRED_ROLES if (name := getattr(columns, role))]
        return read_tables(self.source, self.scenario.files, required_columns)

    def find_role_columns(self, raw_table: pa.Table) -> dict[str, str]:
        """Map each of `COLUMN_ROLES` that `raw_table` has to its column's name.

        Raises `InputError` if a required or configured column is missing, or if there is no
        reward column but another column has a typical name for one, such as `click`.
        """
        columns, role_columns = self.scenario.columns, {}
        name_by_key = {
            get_column_key(name): name for name in raw_table.column_names if name[0] != "#"
        }
        for role in COLUMN_ROLES:
            name = getattr(columns, role)
            if name and get_column_key(name) in name_by_key:
                role_columns[role] = name_by_key[get_column_key(name)]
            elif name and (role in _REQUIRED_ROLES or name != role):
                raise self._make_missing_column_error(name, f"columns.{role}", raw_table)
        for setting in ("context", "item_attributes", "candidate_features"):
            prefix = CANDIDATE_FEATURE_PREFIX if setting == "candidate_features" else ""
            for name in getattr(columns, setting) or ():
                is_missing = {name, prefix + name}.isdisjoint(raw_table.column_names)
                if is_missing and self.source.format != "json":
                    raise self._make_missing_column_error(name, f"columns.{setting}", raw_table)
        reward_aliases = _REWARD_ALIASES.intersection(name_by_key)
        if columns.reward and "reward" not in role_columns and reward_aliases:
            name = name_by_key[min(reward_aliases)]
            raise InputError(
                f"{self.source.name} has no reward column, but {name!r} looks like one: use "
                f"--set columns.reward={name}, or columns.reward=null if every row is a positive",
                "columns.reward",
            )
        return role_columns

    def clean_table(self, raw_table: pa.Table) -> tuple[pa.Table, pa.Table]:
        """Return the valid rows in the prepared form, and the rest in `REJECTED_ROWS_SCHEMA`."""
        role_columns, validator = self.find_role_columns(raw_table), _RowValidator(raw_table)
        columns: dict[str, Any] = {"user_id": pa.nulls(len(raw_table), pa.string())}
        for role in ("user_id", "item_id", "request_id", "interface"):
            if role in role_columns:
                columns[role] = validator.read_text(
                    role_columns[role], is_required=role == "item_id"
                )
        columns |= self._read_time_columns(validator, role_columns)
        columns |= self._read_numeric_roles(validator, role_columns)
        reserved_names = (*role_columns.values(), *COLUMN_ROLES, LINE_COLUMN, PARSE_ERROR_COLUMN)
        for name in raw_table.column_names:
            if name not in reserved_names and self._is_column_used(name):
                columns[name] = _replace_null_strings(cast_to_strings(raw_table[name]))
        for name in self.scenario.columns.numeric:
            if name in columns:
                values = validator.read_numbers(name, -MAX_NUMBER, MAX_NUMBER, np.nan)
                columns[name] = pa.array(values, from_pandas=True).cast(pa.string())
        table = pa.table(columns)
        if validator.is_rejected.any():
            table = table.filter(~validator.is_rejected)
        return table, validator.get_rejected_rows(self.source.name)

    def _is_column_used(self, name: str) -> bool:
        """Return whether a setting names the column, or a setting that could is to be inferred."""
        columns, profile = self.scenario.columns, self.scenario.features.demographic_fields
        names = (*(columns.context or ()), *columns.item_attributes, *profile, "familiar_areas")
        return columns.context is None or name in names or is_feature_column(name, self.scenario)

    def _read_time_columns(
        self, validator: _RowValidator, role_columns: dict[str, str]
    ) -> dict[str, Any]:
        """Return the prepared `timestamp` and `utc_offset` columns."""
        name = role_columns["timestamp"]
        column = validator.raw_table[name]
        parsed = parse_timestamps(column, self.date_order)
        timestamps, utc_offset_minutes = convert_to_utc(parsed, self.scenario.timezone)
        is_unparsed = np.isnan(timestamps)
        if is_unparsed.any() and not pa.types.is_temporal(column.type):
            is_number = np.isfinite(parse_numbers(column))
            validator.reject_rows(
                is_unparsed & is_number, name, "is not a date; save spreadsheet days as dates"
            )
        validator.reject_rows(is_unparsed, name, "is not a date and time")
        # The tolerance is a day, since a local time that is parsed as UTC can be 14 hours ahead.
        is_out_of_range = (timestamps < 0) | (timestamps > time.time() + 86400)
        validator.reject_rows(is_out_of_range, name, "is before 1970 or over a day in the future")
        if "utc_offset" in role_columns and not self.scenario.timezone:
            utc_offset_minutes = validator.read_numbers(
                role_columns["utc_offset"], -14 * 60, 14 * 60, None
            )
        microseconds = (np.where(validator.is_rejected, 0, timestamps) * 1e6).round()
        return {
            "timestamp": pa.array(microseconds.astype(np.int64), pa.timestamp("us", "UTC")),
            "utc_offset": np.nan_to_num(utc_offset_minutes).astype(np.int16),
        }

    def _read_numeric_roles(
        self, validator: _RowValidator, role_columns: dict[str, str]
    ) -> dict[str, Any]:
        """Return the prepared `reward`, `position`, `propensity` and `amount`, where present."""
        reward = self.scenario.reward
        bounds = {
            "reward": reward.range if reward.threshold is None else (-MAX_NUMBER, MAX_NUMBER),
            "position": (0, 1000),
            "propensity": (np.finfo(np.float64).tiny, 1),
            "amount": (0, MAX_NUMBER),
        }
        columns: dict[str, Any] = {}
        for role, (low, high) in bounds.items():
            if role in role_columns:
                default = {"amount": 0.0, "propensity": np.nan}.get(role)
                columns[role] = validator.read_numbers(
                    role_columns[role], low, high, default, is_integer=role == "position"
                )
        if "reward" in columns and reward.threshold is not None:
            columns["reward"] = np.take(reward.range, columns["reward"] > reward.threshold)
        if "position" in columns:
            columns["position"] = columns["position"].astype(np.int32)
        return columns

    def _make_missing_column_error(self, name: str, setting: str, table: pa.Table) -> InputError:
        available = ", ".join([column for column in table.column_names if column[0] != "#"][:30])
        message = f"{self.source.name} has no column {name!r} (it has: {available})"
        return InputError(f"{message}; set its name with --set {setting}=NAME", setting)


def is_feature_column(name: str, scenario: Scenario) -> bool:
    """Return whether the prepared column `name` holds candidate features.

    `columns.candidate_features` selects a column with or without `CANDIDATE_FEATURE_PREFIX`. If it
    is unset, every column with that prefix is selected.
    """
    columns = scenario.columns
    feature_names = columns.candidate_features
    if name.startswith(CANDIDATE_FEATURE_PREFIX):
        unprefixed_name = name.removeprefix(CANDIDATE_FEATURE_PREFIX)
        return feature_names is None or name in feature_names or unprefixed_name in feature_names
    other_names = (*COLUMN_ROLES, *(columns.context or ()), *columns.item_attributes)
    return name in (feature_names or ()) and name not in other_names


def create_cleaners(
    sources: list[StoragePath], scenario: Scenario, in_memory_table: pa.Table | None = None
) -> list[LogCleaner]:
    """Return a cleaner for each of `sources`, all with the same order of day and month.

    Raises `InputError` if a file lacks a required column, or if `files.date_order` is unset and
    the dates of all files leave it ambiguous.
    """
    date_order, ambiguous_example = scenario.files.date_order, None
    cleaners = [LogCleaner(source, scenario, None, in_memory_table) for source in sources]
    for cleaner in cleaners:
        for raw_table in cleaner.read_raw_tables():
            column = raw_table[cleaner.find_role_columns(raw_table)["timestamp"]]
            if date_order or infer_date_order(column[:2000]) is None:
                break
            inferred_order = infer_date_order(column)
            if inferred_order != "ambiguous":
                date_order = inferred_order
            elif not ambiguous_example:
                ambiguous_example = f"{cleaner.source.name} has dates such as {str(column[0])!r}"
    if ambiguous_example and not date_order:
        raise InputError(
            f"{ambiguous_example}, in which day and month are ambiguous; "
            "use --set files.date_order=day-first or month-first"
        )
    return [replace(cleaner, date_order=date_order) for cleaner in cleaners]


def cast_to_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `column` to strings: scalars are trimmed, and lists become JSON arrays."""
    if pa.types.is_nested(column.type):
        chunks = []
        for start in range(0, len(column), _NESTED_ROWS_PER_CHUNK):
            values = column.slice(start, _NESTED_ROWS_PER_CHUNK).to_pylist()
            chunks.append([None if value is None else format_json(value) for value in values])
        return pa.chunked_array(chunks, pa.string())
    if pa.types.is_floating(column.type):
        # An integer column with nulls arrives as floats, whose ids would be formatted as 1e+10.
        with contextlib.suppress(pa.ArrowInvalid):
            column = pc.if_else(pc.is_nan(column), None, column).cast(pa.int64())
    return pc.utf8_trim_whitespace(column.cast(pa.string()))


def parse_numbers(column: pa.ChunkedArray) -> Floats:
    """Convert `column` to floats, with NaN for each value that is not a number.

    Booleans, yes/no and decimal commas are accepted. `1,234` is ambiguous, and becomes NaN.
    """
    with contextlib.suppress(pa.ArrowException):
        return column.cast(pa.float64(), safe=False).to_numpy()
    text = pc.utf8_lower(cast_to_strings(column))
    for word, digit in _BOOLEAN_DIGITS.items():
        text = pc.if_else(pc.equal(text, word), digit, text)
    is_ambiguous = pc.match_substring_regex(text, _THOUSANDS_PATTERN)
    text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
    is_valid = pc.and_not(pc.match_substring_regex(text, _NUMBER_PATTERN), is_ambiguous)
    return pc.if_else(is_valid, text, None).cast(pa.float64()).to_numpy()


def _replace_null_strings(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(text, _NULL_STRINGS), None, text)


def _is_missing(column: pa.ChunkedArray) -> Flags:
    return _replace_null_strings(cast_to_strings(column)).is_null().to_numpy()


def _is_empty(column: pa.ChunkedArray) -> Flags:
    return (
        pc.equal(pc.utf8_trim_whitespace(column.cast(pa.string())), "").fill_null(True).to_numpy()
    )


class _RowValidator:
    """Reads the columns of one raw table, and records the first reason to reject each row."""

    def __init__(self, raw_table: pa.Table) -> None:
        self.raw_table = raw_table
        parse_errors = raw_table[PARSE_ERROR_COLUMN]
        self.is_rejected: Flags = parse_errors.is_valid().to_numpy()
        self._line_numbers = [raw_table[LINE_COLUMN].filter(self.is_rejected).to_numpy()]
        self._reasons: list[str] = parse_errors.filter(self.is_rejected).to_pylist()

    def reject_rows(self, is_invalid: Flags, name: str, reason: str) -> None:
        """Reject the rows in `is_invalid`. `reason` follows the column's `name` and the value."""
        is_new = is_invalid & ~self.is_rejected
        if is_new.any():
            self.is_rejected = self.is_rejected | is_new
            self._line_numbers.append(self.raw_table[LINE_COLUMN].filter(is_new).to_numpy())
            for value in cast_to_strings(self.raw_table[name].filter(is_new)).to_pylist():
                self._reasons.append(
                    f"{name} {value[:60]!r} {reason}" if value else f"{name} is empty"
                )

    def read_text(self, name: str, *, is_required: bool) -> pa.ChunkedArray:
        """Return column `name` as strings, with null for an empty one."""
        text = cast_to_strings(self.raw_table[name])
        byte_lengths = pc.binary_length(text).fill_null(0).to_numpy()
        if is_required:
            self.reject_rows(byte_lengths == 0, name, "is empty")
        if byte_lengths.max(initial=0) > MAX_TEXT_LENGTH:
            is_too_long = pc.utf8_length(text).fill_null(0).to_numpy() > MAX_TEXT_LENGTH
            self.reject_rows(is_too_long, name, f"is longer than {MAX_TEXT_LENGTH} characters")
        return text if byte_lengths.all() else pc.if_else(pc.equal(text, ""), None, text)

    def read_numbers(
        self, name: str, low: float, high: float, default: float | None, *, is_integer: bool = False
    ) -> Floats:
        """Return column `name` as floats, and reject the rows outside [`low`, `high`].

        A missing value becomes `default`, or is rejected if that is None. Rejected rows get `low`.
        """
        column = self.raw_table[name]
        values = parse_numbers(column)
        is_absent = np.zeros(len(values), np.bool_)
        if default is not None and np.isnan(values).any():
            # Only a propensity has `low` > 0. It may be empty, but "NaN" indicates a logging bug.
            is_absent = _is_empty(column) if low > 0 else _is_missing(column)
        self.reject_rows(np.isnan(values) & ~is_absent, name, "is not a number")
        interval = "(0, 1]" if 0 < low < 1e-300 else f"[{low:g}, {high:g}]"
        hint = "; see reward.range" if get_column_key(name) == "reward" else ""
        self.reject_rows((values < low) | (values > high), name, f"is outside {interval}{hint}")
        values = np.where(self.is_rejected, low, np.where(is_absent, default or 0.0, values))
        if is_integer:
            self.reject_rows(values % 1 != 0, name, "is not an integer")
        return values

    def get_rejected_rows(self, file_name: str) -> pa.Table:
        """Return the rejected rows in `REJECTED_ROWS_SCHEMA`, sorted by line number."""
        line_numbers = np.concatenate(self._line_numbers)
        columns = [[file_name] * len(line_numbers), line_numbers, self._reasons]
        return pa.table(columns, schema=REJECTED_ROWS_SCHEMA).sort_by("line")


def check_rejections(
    kept_count: int, rejected_count: int, rejected_rows: pa.Table, scenario: Scenario
) -> None:
    """Raise `InputError` if no row was kept, or more than `files.max_rejected` were rejected.

    The message lists the first five of `rejected_rows`, which may be only a sample.
    """
    row_count, max_rejected = kept_count + rejected_count, scenario.files.max_rejected
    if kept_count and rejected_count <= max_rejected * row_count:
        return
    if not rejected_count:
        raise InputError("the log has no rows")
    examples = "".join(
        f"\n  {row['file']}, line {row['line']}: {row['reason']}"
        for row in rejected_rows[:5].to_pylist()
    )
    raise InputError(
        f"{rejected_count} of {row_count} rows were rejected "
        f"(files.max_rejected is {max_rejected:g}):{examples}"
    )


def format_json_lines(table: pa.Table) -> str:
    """Return the rows of `table` as JSON Lines."""
    return "".join(f"{json.dumps(row)}\n" for row in table.to_pylist())

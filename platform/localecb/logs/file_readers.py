"""Readers for delimited text, Parquet and JSON Lines.

Each yields raw tables. These have normalized column names and unvalidated values, and two extra
columns: `LINE_COLUMN` and `PARSE_ERROR_COLUMN`.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from localecb.errors import InputError
from localecb.filesystem.paths import StoragePath
from localecb.logs import dsjson
from localecb.logs.values import format_cell
from localecb.scenario.data import Files
from localecb.scenario.section import normalize_field_name

LINE_COLUMN = "#line"
"""The column of each row's one-based line number in its file."""
PARSE_ERROR_COLUMN = "#parse_error"
"""The column of the reason why a row could not be parsed. It is null for a parsed row."""

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_ROWS_PER_BATCH = 200_000


class _ParseError(NamedTuple):
    line_number: int
    reason: str
    """Empty for a line that has only separators and whitespace, which is skipped silently."""


class _HeaderCandidate(NamedTuple):
    separator: str
    line_index: int
    fields: list[str]


def get_column_key(name: str) -> str:
    """Return the key by which column names match: `userId`, `User ID` and `user_id` share one."""
    return normalize_field_name(name).replace("_", "")


def read_tables(
    source: StoragePath, file_settings: Files, required_columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Yield the rows of `source` in batches, as raw tables.

    The header of a delimited file is the line that best matches `required_columns`. Raises
    `InputError` if the file cannot be read or decoded.
    """
    try:
        if source.format == "parquet":
            yield from _read_parquet(source)
        elif source.format == "json":
            yield from _read_json_lines(source, file_settings)
        else:
            yield from _read_delimited(source, file_settings, required_columns)
    except (UnicodeError, pa.ArrowException, OSError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise InputError(
                f"{source.name} is not {file_settings.encoding} text; "
                "set files.encoding, such as --set files.encoding=cp1252"
            ) from None
        raise InputError(f"cannot read {source.name}: {error}") from None


def to_raw_table(table: pa.Table, source: StoragePath, first_line_number: int) -> pa.Table:
    """Convert a typed `table` to a raw table. A `context` struct becomes one column per field."""
    if "context" in table.column_names and pa.types.is_struct(table["context"].type):
        table = table.flatten()
    names = [name.removeprefix("context.") for name in table.column_names]
    table = table.rename_columns(_normalize_column_names(names, source))
    line_numbers = np.arange(first_line_number, first_line_number + len(table))
    return _build_raw_table(table, line_numbers, [])


def _normalize_column_names(names: Sequence[str], source: StoragePath) -> list[str]:
    normalized = [normalize_field_name(name) or f"#unnamed{i}" for i, name in enumerate(names)]
    if duplicates := {name for name in normalized if normalized.count(name) > 1}:
        raise InputError(f"{source.name} has more than one column named {min(duplicates)!r}")
    return normalized


def _build_raw_table(
    table: pa.Table, line_numbers: np.ndarray, parse_errors: list[_ParseError]
) -> pa.Table:
    """Drop unnamed columns, add `line_numbers`, and append a row for each of `parse_errors`."""
    names = [name for name in table.column_names if not name.startswith("#unnamed")]
    table = table.select(names).append_column(LINE_COLUMN, pa.array(line_numbers, pa.int64()))
    error_rows = pa.table(
        {
            LINE_COLUMN: pa.array([error.line_number for error in parse_errors], pa.int64()),
            PARSE_ERROR_COLUMN: pa.array([error.reason for error in parse_errors], pa.string()),
        }
    )
    return pa.concat_tables([table, error_rows], promote_options="default")


def _read_parquet(source: StoragePath) -> Iterator[pa.Table]:
    with source.filesystem.open_input_file(source.path) as stream:
        parquet_file, line_number = pq.ParquetFile(stream), 1
        for batch in parquet_file.iter_batches(_ROWS_PER_BATCH):
            yield to_raw_table(pa.Table.from_batches([batch]), source, line_number)
            line_number += len(batch)


def _open_text(source: StoragePath, file_settings: Files) -> io.TextIOWrapper:
    encoding = "utf-8-sig" if file_settings.encoding == "utf-8" else file_settings.encoding
    return io.TextIOWrapper(source.open(), encoding, newline="")


def _read_json_lines(source: StoragePath, file_settings: Files) -> Iterator[pa.Table]:
    # Arrow's JSON reader would reject a column that contains both 7 and "7".
    with _open_text(source, file_settings) as text:
        numbered_lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
        while batch := list(islice(numbered_lines, _ROWS_PER_BATCH // 4)):
            rows, line_numbers, parse_errors = [], [], []
            for line_number, line in batch:
                try:
                    line_rows = _parse_json_line(line)
                except (ValueError, RecursionError) as error:
                    parse_errors.append(_ParseError(line_number, str(error)))
                else:
                    rows += line_rows
                    line_numbers += [line_number] * len(line_rows)
            if not rows:
                line_number, reason = parse_errors[0]
                raise InputError(f"{source.name} is not JSON Lines: line {line_number}: {reason}")
            names = list(dict.fromkeys(name for row in rows for name in row))
            columns = [pa.array([row.get(name) for row in rows], pa.string()) for name in names]
            yield _build_raw_table(pa.table(columns, names), np.array(line_numbers), parse_errors)


def _parse_json_line(line: str) -> list[dict[str, str]]:
    """Return one row for a plain object, or one row per slot for a dsjson decision."""
    record: dict[str, Any] = msgspec.json.decode(line, type=dict)
    if dsjson.is_decision(record):
        rows = dsjson.parse_decision(record)
    else:
        context = record.pop("context") if isinstance(record.get("context"), dict) else {}
        rows = [context | record]
    return list(map(_format_json_row, rows))


def _format_json_row(row: dict[str, Any]) -> dict[str, str]:
    cells = {}
    for name, value in row.items():
        if value is not None:
            column_name = normalize_field_name(name)
            cells[column_name] = format_cell(column_name, value)
    return cells


def _read_delimited(
    source: StoragePath, file_settings: Files, required_columns: Sequence[str]
) -> Iterator[pa.Table]:
    separator, skipped_line_count, header = _find_header(source, file_settings, required_columns)
    names = _normalize_column_names(header, source)
    pending_errors: list[_ParseError] = []

    def record_invalid_row(row: Any) -> str:
        is_empty = not row.text.strip(f"{separator} \t")
        reason = f"has {row.actual_columns} fields, not {row.expected_columns}"
        pending_errors.append(_ParseError(row.number, "" if is_empty else reason))
        return "skip"

    # Arrow provides the line number of a malformed row only when it reads on one thread.
    read_options = arrow_csv.ReadOptions(
        use_threads=False,
        block_size=2**23,
        skip_rows=skipped_line_count,
        column_names=names,
        encoding=file_settings.encoding,
    )
    parse_options = arrow_csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=record_invalid_row,
    )
    convert_options = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    with source.open() as stream:
        try:
            reader = arrow_csv.open_csv(stream, read_options, parse_options, convert_options)
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error):
                return
            raise
        next_line = skipped_line_count + 1
        for batch in reader:
            # The batch's rows are on the next lines that Arrow did not skip as malformed.
            line_numbers = np.arange(next_line, next_line + len(batch) + len(pending_errors))
            is_skipped = np.isin(line_numbers, [error.line_number for error in pending_errors])
            line_numbers = line_numbers[~is_skipped][: len(batch)]
            next_line = int(line_numbers[-1]) + 1 if len(line_numbers) else next_line
            batch_errors = [error for error in pending_errors if error.line_number < next_line]
            del pending_errors[: len(batch_errors)]
            table, line_numbers = _drop_empty_rows(pa.Table.from_batches([batch]), line_numbers)
            yield _build_raw_table(
                table, line_numbers, [error for error in batch_errors if error.reason]
            )
        if trailing_errors := [error for error in pending_errors if error.reason]:
            empty_table = reader.schema.empty_table()
            yield _build_raw_table(empty_table, np.empty(0, np.int64), trailing_errors)


def _drop_empty_rows(table: pa.Table, line_numbers: np.ndarray) -> tuple[pa.Table, np.ndarray]:
    """Return the rows that have a value other than whitespace, and their line numbers."""
    has_value = np.zeros(len(table), np.bool_)
    for column in table.columns:
        has_value |= pc.not_equal(pc.utf8_trim_whitespace(column), "").to_numpy()
        if has_value.all():
            return table, line_numbers
    return table.filter(has_value), line_numbers[has_value]


def _find_header(
    source: StoragePath, file_settings: Files, required_columns: Sequence[str]
) -> tuple[str, int, list[str]]:
    """Return the separator, the number of lines before the data, and the column names.

    The header is the line and separator that yield the most `required_columns`, and then the
    most non-empty fields. If no line has a required column, `files.header` is used where set.
    """
    with _open_text(source, file_settings) as text:
        lines = list(islice(iter(lambda: text.readline(2**16), ""), _HEADER_SEARCH_LINES))
    candidates = [
        _HeaderCandidate(
            separator, index, next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        )
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise InputError(f"{source.name} is empty")
    required_keys = {get_column_key(name) for name in required_columns}

    def score_candidate(candidate: _HeaderCandidate) -> tuple[int, int]:
        matching_keys = required_keys.intersection(map(get_column_key, candidate.fields))
        return len(matching_keys), sum(map(bool, candidate.fields))

    best = max(candidates, key=score_candidate)
    separator, line_index, names = best
    if file_settings.header and not score_candidate(best)[0]:
        for separator, line_index, fields in candidates:
            if len(fields) == len(file_settings.header):
                return separator, line_index, file_settings.header
    return separator, line_index + 1, names

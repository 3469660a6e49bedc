"""Parsing of timestamps in common formats. An ambiguous day and month is never guessed."""

import contextlib
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localecb.core.jit import Flags, Floats

DateOrder = Literal["day-first", "month-first"]

_MONTH_NAMES = pa.array(
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_MONTH_NAME = r"(?P<month_name>[a-z]{3})[a-z]*\.?"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<am_pm>[ap]m)?"
_ZONE = r" ?(?P<zone>z|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?|utc|gmt)?"
_TIME = rf"(?:(?:t|,? +(?:at )?){_CLOCK}{_ZONE})?$"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_AMBIGUOUS_PATTERN = rf"^{_WEEKDAY}(?P<left>\d\d?)[-/.] ?(?P<middle>\d\d?)[-/.] ?{_YEAR}{_TIME}"
_DATE_PATTERNS = (
    # 2024-03-13 18:05
    rf"^(?P<year>\d{{4}})[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d?)\.?{_TIME}",
    # wed mar 13 18:05:00 +0000 2024
    rf"^{_WEEKDAY}{_MONTH_NAME} +(?P<day>\d\d?) {_CLOCK}{_ZONE} (?P<year>\d{{4}})$",
    # 13/03/2024 18:05, or 03/13/2024 18:05
    _AMBIGUOUS_PATTERN,
    # 13 mar 2024 18:05
    rf"^{_WEEKDAY}(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ]{_MONTH_NAME}[-, ]+{_YEAR}{_TIME}",
    # march 13, 2024 6:05 pm
    rf"^{_WEEKDAY}{_MONTH_NAME} +(?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}{_TIME}",
    # 20240313 18:05
    rf"^(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d){_TIME}",
    # 20240313180500
    r"^(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)[t ]?"
    rf"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d){_ZONE}$",
)
"""Matched in this order against lowercase text."""
_EPOCH_PATTERN = r"^\d+(?:[.,]\d+)?$"
_UTC_OFFSET_PATTERN = r"(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?$"


class ParsedTimestamps(NamedTuple):
    """A parsed column. Each array has shape (row_count,)."""

    timestamps: Floats
    """Seconds since 1970 in UTC or, where `is_naive`, in local time. NaN for an invalid value."""
    utc_offset_minutes: Floats
    """The offset that the value specifies, or 0."""
    is_naive: Flags
    """Whether the value is a date and time without a time zone."""


def parse_timestamps(column: pa.ChunkedArray, date_order: DateOrder | None) -> ParsedTimestamps:
    """Parse a column of Arrow timestamps, epoch numbers or text.

    If `date_order` is None, dates such as 01/02/2024 are invalid.
    """
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _convert_temporal_column(column)
    if pa.types.is_floating(column.type):
        return _convert_epoch_column(column.cast(pa.float64()).to_numpy())
    column = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return _parse_with_cast(column) or _parse_with_patterns(column, date_order)


def infer_date_order(column: pa.ChunkedArray) -> DateOrder | Literal["ambiguous"] | None:
    """Infer the order of day and month from the dates such as 13/02/2024 in `column`.

    Returns "ambiguous" if they imply neither order or both, and None if there are no such dates.
    """
    if not pa.types.is_string(column.type) and not pa.types.is_large_string(column.type):
        return None
    text = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    matches = pc.extract_regex(text, _AMBIGUOUS_PATTERN).drop_null().combine_chunks()
    if not len(matches):
        return None
    is_day_first = (_parse_group(matches, "left") > 12).any()
    is_month_first = (_parse_group(matches, "middle") > 12).any()
    if is_day_first == is_month_first:
        return "ambiguous"
    return "day-first" if is_day_first else "month-first"


def convert_to_utc(parsed: ParsedTimestamps, timezone: str | None) -> tuple[Floats, Floats]:
    """Return Unix timestamps and UTC offsets in minutes.

    If `timezone` is set, naive values are local times in it, and it determines the offset of
    every row. Otherwise naive values are in UTC.
    """
    timestamps, utc_offset_minutes, is_naive = parsed
    if timezone is None:
        return timestamps, utc_offset_minutes
    datetimes = np.nan_to_num(timestamps).clip(0, 4e9).astype("datetime64[s]")
    if is_naive.any():
        localized = pc.assume_timezone(
            pa.array(datetimes), timezone, ambiguous="earliest", nonexistent="latest"
        )
        shift_seconds = localized.cast(pa.int64()).to_numpy() - datetimes.view(np.int64)
        shift_seconds = np.where(is_naive, shift_seconds, 0)
        timestamps, datetimes = timestamps + shift_seconds, datetimes + shift_seconds
    return timestamps, _compute_utc_offset_minutes(pa.array(datetimes, pa.timestamp("s", timezone)))


def _compute_utc_offset_minutes(column: pa.Array) -> Floats:
    """Return the UTC offset of each value in a timestamp `column` that has a time zone."""
    return (_cast_to_seconds(pc.local_timestamp(column)) - _cast_to_seconds(column)).round() / 60


def _cast_to_seconds(column: pa.Array) -> Floats:
    timezone = getattr(column.type, "tz", None)
    microseconds = column.cast(pa.timestamp("us", timezone), safe=False).cast(pa.int64())
    return microseconds.to_numpy(zero_copy_only=False) / 1e6


def _convert_temporal_column(column: pa.ChunkedArray) -> ParsedTimestamps:
    has_timezone = bool(getattr(column.type, "tz", None))
    offsets = _compute_utc_offset_minutes(column) if has_timezone else np.zeros(len(column))
    is_naive = np.full(len(column), not has_timezone)
    return ParsedTimestamps(_cast_to_seconds(column), offsets, is_naive)


def _convert_epoch_column(numbers: Floats) -> ParsedTimestamps:
    row_count = len(numbers)
    return ParsedTimestamps(
        _scale_to_seconds(numbers), np.zeros(row_count), np.zeros(row_count, np.bool_)
    )


def _scale_to_seconds(epoch_numbers: Floats) -> Floats:
    """Convert seconds, milliseconds, microseconds or nanoseconds, distinguished by magnitude."""
    return epoch_numbers / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], epoch_numbers, "right")


def _parse_with_cast(column: pa.ChunkedArray) -> ParsedTimestamps | None:
    """Parse a column of only epoch integers or only ISO 8601, or else return None.

    This is the fast path: Arrow casts these formats without a regular expression. The first
    value is cast alone, so that a column in another format fails early.
    """
    row_count = len(column)
    with contextlib.suppress(pa.ArrowInvalid):
        column[:1].cast(pa.int64())
        numbers = column.cast(pa.int64()).to_numpy().astype(np.float64)
        # Integers of 8 or 14 digits can be dates: 20240313 and 20240313180500.
        if row_count and ((numbers >= 1e8) & ((numbers < 1e13) | (numbers >= 1e14))).all():
            return _convert_epoch_column(numbers)
    for timezone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            column[:1].cast(pa.timestamp("us", timezone))
            timestamps = _cast_to_seconds(column.cast(pa.timestamp("us", timezone)))
            if timezone:
                offsets = _parse_utc_offset_minutes(pc.utf8_slice_codeunits(column, -6))
            else:
                offsets = np.zeros(row_count)
            return ParsedTimestamps(timestamps, offsets, np.full(row_count, timezone is None))
    return None


def _parse_with_patterns(column: pa.ChunkedArray, date_order: DateOrder | None) -> ParsedTimestamps:
    """Parse each value with the first of `_DATE_PATTERNS` that matches, or as an epoch number."""
    row_count = len(column)
    parsed = ParsedTimestamps(
        np.full(row_count, np.nan), np.zeros(row_count), np.zeros(row_count, np.bool_)
    )
    remaining_rows = np.arange(row_count)
    text = pc.utf8_lower(column.fill_null("")).combine_chunks()
    # Newer systems write a narrow no-break space before AM and PM.
    text = pc.replace_substring(text, "\u202f", " ")
    for pattern in _DATE_PATTERNS:
        if not len(remaining_rows) or (pattern == _AMBIGUOUS_PATTERN and date_order is None):
            continue
        matches = pc.extract_regex(text, pattern)
        is_match = matches.is_valid().to_numpy(zero_copy_only=False)
        if is_match.any():
            converted = _convert_matches(matches.drop_null(), date_order)
            for target, values in zip(parsed, converted, strict=True):
                target[remaining_rows[is_match]] = values
            text, remaining_rows = text.filter(~is_match), remaining_rows[~is_match]
    is_number = pc.match_substring_regex(text, _EPOCH_PATTERN).to_numpy(zero_copy_only=False)
    numbers = pc.replace_substring(text.filter(is_number), ",", ".").cast(pa.float64()).to_numpy()
    # If all numbers are in this range, they are a spreadsheet's serial days. Their time zone and
    # epoch are unknown, so they stay invalid.
    if not ((numbers > 20_000) & (numbers < 80_000)).all():
        parsed.timestamps[remaining_rows[is_number]] = _scale_to_seconds(numbers)
    return parsed


def _convert_matches(matches: pa.StructArray, date_order: DateOrder | None) -> ParsedTimestamps:
    """Convert the groups of one of `_DATE_PATTERNS`. A nonexistent date or time becomes NaN."""
    group_names = {field.name for field in matches.type}
    year = _parse_group(matches, "year")
    year = np.where(year < 70, year + 2000, np.where(year < 100, year + 1900, year))
    if "left" in group_names:
        left, middle = _parse_group(matches, "left"), _parse_group(matches, "middle")
        day, month = (left, middle) if date_order == "day-first" else (middle, left)
    elif "month_name" in group_names:
        day = _parse_group(matches, "day")
        month_indices = pc.index_in(matches.field("month_name"), _MONTH_NAMES)
        month = month_indices.fill_null(-1).to_numpy() + 1.0
    else:
        day, month = _parse_group(matches, "day"), _parse_group(matches, "month")
    hour, minute, second = (_parse_group(matches, name) for name in ("hour", "minute", "second"))
    is_valid = (month >= 1) & (month <= 12) & (hour < 24) & (minute < 60) & (second < 61)
    if "am_pm" in group_names:
        am_pm = matches.field("am_pm").to_numpy(zero_copy_only=False)
        is_valid &= (am_pm == "") | (hour <= 12)
        hour = np.where(am_pm == "", hour, hour % 12 + 12 * (am_pm == "pm"))

    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    start_day = months.astype("datetime64[D]").view(np.int64)
    end_day = (months + np.timedelta64(1, "M")).astype("datetime64[D]").view(np.int64)
    is_valid &= (day >= 1) & (day <= end_day - start_day)
    offsets = _parse_utc_offset_minutes(matches.field("zone"))
    timestamps = (start_day + day - 1) * 86400 + hour * 3600 + (minute - offsets) * 60 + second
    is_naive = pc.equal(matches.field("zone"), "").to_numpy(zero_copy_only=False)
    return ParsedTimestamps(np.where(is_valid, timestamps, np.nan), offsets, is_naive)


def _parse_group(matches: pa.StructArray, group_name: str) -> Floats:
    """Return a regular expression's group as numbers, with 0 where it is empty."""
    text = pc.utf8_lpad(pc.replace_substring(matches.field(group_name), ",", "."), 1, "0")
    return text.cast(pa.float64()).to_numpy()


def _parse_utc_offset_minutes(suffixes: pa.Array) -> Floats:
    """Return the offset, such as +09:00, at the end of each of `suffixes`, or else 0."""
    unique_suffixes = pc.unique(suffixes).drop_null()
    matches = pc.extract_regex(unique_suffixes, _UTC_OFFSET_PATTERN)
    sign = np.where(matches.field("sign").to_numpy(zero_copy_only=False) == "-", -1, 1)
    minutes = sign * (_parse_group(matches, "hours") * 60 + _parse_group(matches, "minutes"))
    # The appended 0, at index -1, is for nulls.
    return np.append(minutes, 0.0)[pc.index_in(suffixes, unique_suffixes).fill_null(-1).to_numpy()]

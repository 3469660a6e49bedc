"""Side tables: files of item attributes and user profiles that accompany a log."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from localecb.core.values import Attributes, to_text_list
from localecb.errors import InputError
from localecb.filesystem.paths import StoragePath, parse_location
from localecb.logs.cleaning import cast_to_strings
from localecb.logs.file_readers import LINE_COLUMN, PARSE_ERROR_COLUMN, get_column_key, read_tables
from localecb.logs.log import Log
from localecb.logs.schema_inference import encode_categories
from localecb.logs.values import parse_lists
from localecb.scenario import Scenario

SIDE_TABLES_DIRECTORY = "_tables"
"""The subdirectory in which a prepared log stores copies of its side tables."""


class SideTable(NamedTuple):
    """The content of an item table or a user table."""

    rows: dict[str, Attributes]
    """The non-empty attributes, by id."""
    modified_at: float
    """The file's modification time in Unix seconds, which is the timestamp of its attributes."""


def find_side_table(path: str, log_file: StoragePath | None, setting: str) -> StoragePath:
    """Search for `path` as written, then next to `log_file`, then in `SIDE_TABLES_DIRECTORY`.

    Raises an `InputError` that names `setting` if there is no such file.
    """
    candidates = [parse_location(path)]
    if log_file:
        copy_path = f"{SIDE_TABLES_DIRECTORY}/{candidates[0].name}"
        candidates += [log_file.get_sibling(path), log_file.get_sibling(copy_path)]
    for candidate in candidates:
        if candidate.exists():
            return candidate
    raise InputError(f"{setting}: no such file: {path}", setting)


def read_side_table(
    source: StoragePath, scenario: Scenario, required_columns: list[str]
) -> pa.Table:
    """Read all of `source` as strings. Columns that match `required_columns` get those names.

    Raises `InputError` if the file has no rows, has a malformed row or lacks a required column.
    """
    file_settings = scenario.files.model_copy(update={"header": None})
    raw_tables = list(read_tables(source, file_settings, required_columns))
    if not raw_tables:
        raise InputError(f"{source.name} has no rows")
    table = pa.concat_tables(raw_tables, promote_options="default")
    for row in table.filter(table[PARSE_ERROR_COLUMN].is_valid())[:1].to_pylist():
        raise InputError(f"{source.name}, line {row[LINE_COLUMN]}: {row[PARSE_ERROR_COLUMN]}")
    required_by_key = {get_column_key(name): name for name in required_columns}
    table = table.drop_columns([LINE_COLUMN, PARSE_ERROR_COLUMN])
    names = [required_by_key.get(get_column_key(name), name) for name in table.column_names]
    for name in required_columns:
        if name not in names:
            raise InputError(f"{source.name} has no column {name!r} (it has: {', '.join(names)})")
    return pa.table([cast_to_strings(column) for column in table.columns], names)


def read_user_table(scenario: Scenario, log_file: StoragePath | None) -> SideTable:
    """Read `users.path`, which may be relative to `log_file`, limited to `features.profile`."""
    settings = scenario.users
    source = find_side_table(settings.path or "", log_file, "users.path")
    table = read_side_table(source, scenario, [settings.id])
    if scenario.features.profile is not None:
        used_names = {settings.id, *scenario.features.profile, "familiar_areas"}
        table = table.select([name for name in table.column_names if name in used_names])
    return _index_rows(table, settings.id, source)


def read_item_table(scenario: Scenario, log_file: StoragePath | None) -> SideTable:
    """Read the item attributes from `items.path`, which may be relative to `log_file`."""
    settings = scenario.items
    source = find_side_table(settings.path or "", log_file, "items.path")
    table = read_side_table(source, scenario, [settings.id, *filter(None, [settings.arm])])
    return _index_rows(table, settings.id, source)


def apply_side_tables(log: Log, log_file: StoragePath | None) -> Log:
    """Merge the scenario's user and item tables into `log`, and then apply `items.arm`."""
    scenario = log.scenario
    if scenario.users.path:
        table = read_user_table(scenario, log_file)
        profiles, timestamps = _merge_table(log.profiles, log.profile_timestamps, table)
        log = replace(log, profiles=profiles, profile_timestamps=timestamps)
    if scenario.items.path:
        table = read_item_table(scenario, log_file)
        attributes, timestamps = _merge_table(log.item_attributes, log.item_timestamps, table)
        log = replace(log, item_attributes=attributes, item_timestamps=timestamps)
    return _map_items_to_arms(log, scenario.items.arm) if scenario.items.arm else log


def _index_rows(table: pa.Table, id_column: str, source: StoragePath) -> SideTable:
    rows: dict[str, Attributes] = {}
    names = [name for name in table.column_names if name != id_column]
    columns = [parse_lists(name, table[name].to_pylist()) for name in names]
    for key, *values in zip(table[id_column].to_pylist(), *columns, strict=True):
        if key:
            row = {name: value for name, value in zip(names, values, strict=True) if value}
            rows[key] = rows.get(key, {}) | row
    return SideTable(rows, (source.get_info().mtime_ns or 0) / 1e9)


def _merge_table(
    attributes: dict[str, Attributes], timestamps: dict[str, float], table: SideTable
) -> tuple[dict[str, Attributes], dict[str, float]]:
    """Return `attributes` and `timestamps` merged with `table`. The newer value has priority."""
    merged_attributes, merged_timestamps = dict(attributes), dict(timestamps)
    for key, row in table.rows.items():
        if timestamps.get(key, 0.0) <= table.modified_at:
            merged_attributes[key] = attributes.get(key, {}) | row
            merged_timestamps[key] = table.modified_at
        else:
            merged_attributes[key] = row | attributes.get(key, {})
    return merged_attributes, merged_timestamps


def _map_items_to_arms(log: Log, attribute: str) -> Log:
    """Replace each item with the first value of its `attribute`.

    Items without the attribute share the arm `(none)`, so that no row is dropped.
    """
    values = (log.item_attributes.get(item_id, {}).get(attribute) for item_id in log.item_ids[1:])
    first_values = [
        ",".join(to_text_list(value)).strip("[] ").split(",")[0].strip() or "(none)"
        for value in values
    ]
    arm_codes, arm_ids = encode_categories(pa.chunked_array([first_values], pa.string()))
    arm_indices = np.r_[np.int32(0), arm_codes][log.item_indices]
    return replace(
        log, item_indices=arm_indices, item_ids=arm_ids, item_attributes={}, item_timestamps={}
    )

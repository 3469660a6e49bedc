"""Reading a log in this process. `localecb prepare` runs the same steps on Ray Data."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from localecb.core.coverage import (
    ErasurePositions,
    JournalCoverage,
    JournalPosition,
    TimeInterval,
    find_violated_exclusions,
)
from localecb.core.types import ItemStatus
from localecb.core.values import Attributes
from localecb.errors import InputError
from localecb.filesystem.paths import StoragePath, find_files, parse_location
from localecb.logs.cleaning import (
    REJECTED_ROWS_SCHEMA,
    LogCleaner,
    check_rejections,
    create_cleaners,
)
from localecb.logs.filters import drop_duplicate_impressions, drop_erased_rows
from localecb.logs.interface_transfer import merge_other_interfaces
from localecb.logs.log import Log
from localecb.logs.schema_inference import get_prefixed_feature_names
from localecb.logs.side_tables import apply_side_tables
from localecb.logs.values import format_json
from localecb.scenario import Scenario, load_scenario

PREPARED_METADATA_KEY = b"localecb"
"""The Parquet metadata key that marks the prepared form. Its value is `ExportMetadata` as JSON."""


class ExportMetadata(NamedTuple):
    """The state of the journal when a table was exported; all defaults for any other table.

    The field names are stored as JSON keys in Parquet files.
    """

    journal_offsets: dict[str, int] = {}  # noqa: RUF012
    """The offset up to which each journal was exported, by the journal's identity."""
    items: dict[str, Attributes] = {}  # noqa: RUF012
    """The listed items. Any other item in an export's rows was only pinned or a candidate."""
    retired_items: dict[str, Attributes] = {}  # noqa: RUF012
    journal_time: float | None = None
    """The journal's timestamp at the exported offset, in Unix seconds."""
    exclusions: list[TimeInterval] = []  # noqa: RUF012
    """The intervals whose decisions were left out of the export."""
    unlisted_items: list[str] = []  # noqa: RUF012
    """Set by `concatenate_prepared_tables`: the items in exported rows that no table lists."""


class ReadResult(NamedTuple):
    """The valid and the rejected rows of a log."""

    table: pa.Table
    """The valid rows, in the prepared form."""
    rejected: pa.Table
    """The rejected rows, in `REJECTED_ROWS_SCHEMA`."""


def read_log(
    log: str | Path | pa.Table | pd.DataFrame, scenario: Scenario | str | Path | None = None
) -> Log:
    """Read a file, directory, glob, URI, Arrow table or data frame as a `Log`.

    `scenario` is anything that `load_scenario` accepts. Rejected rows cause a warning, or an
    `InputError` if their fraction exceeds `files.max_rejected`.
    """
    scenario = load_scenario(scenario)
    if isinstance(log, str | Path):
        sources = find_files(log)
        table, rejected = read_files(sources, scenario)
    else:
        sources, in_memory_table = [], log if isinstance(log, pa.Table) else _convert_frame(log)
        cleaners = create_cleaners([parse_location("the table")], scenario, in_memory_table)
        table, rejected = _run_cleaners(cleaners, [], scenario)
    for row in rejected[:1].to_pylist():
        example = f"line {row['line']}: {row['reason']}"
        warnings.warn(f"{len(rejected)} rows were rejected, such as {example}", stacklevel=2)
    return build_log(table, scenario, sources[0] if sources else None)


def read_files(
    sources: list[StoragePath], scenario: Scenario, erasures: Mapping[str, ErasurePositions] = {}
) -> ReadResult:
    """Read `sources` into one prepared table, cleaning the files that are not yet prepared.

    `erasures` maps a journal's identity to its erased users, whose earlier rows are dropped.
    """
    prepared_tables = [
        pq.read_table(source.path, filesystem=source.filesystem)
        for source in sources
        if is_prepared(source)
    ]
    export_count = sum(
        bool(get_export_metadata(table).journal_offsets) for table in prepared_tables
    )
    if 0 < export_count < len(sources) and (scenario.interfaces.links or scenario.items.arm):
        raise InputError(
            "an export cannot be read together with another log: interfaces.links or items.arm "
            "is set, and would have to apply to the other log but not to the export",
            "log",
        )
    cleaners = create_cleaners([source for source in sources if not is_prepared(source)], scenario)
    return _run_cleaners(cleaners, prepared_tables, scenario, erasures)


def _run_cleaners(
    cleaners: list[LogCleaner],
    prepared_tables: list[pa.Table],
    scenario: Scenario,
    erasures: Mapping[str, ErasurePositions] = {},
) -> ReadResult:
    """Concatenate `prepared_tables` and the output of `cleaners`, without erased rows."""
    tables, rejected_tables = list(prepared_tables), [REJECTED_ROWS_SCHEMA.empty_table()]
    for cleaner in cleaners:
        for raw_table in cleaner.read_raw_tables():
            valid_rows, rejected_rows = cleaner.clean_table(raw_table)
            tables.append(valid_rows)
            rejected_tables.append(rejected_rows)
    rejected = pa.concat_tables(rejected_tables)
    check_rejections(sum(map(len, tables)), len(rejected), rejected, scenario)
    for journal_identity, positions in erasures.items():
        tables = [_apply_erasures(table, journal_identity, positions) for table in tables]
    return ReadResult(concatenate_prepared_tables(tables), rejected)


def _apply_erasures(table: pa.Table, journal_identity: str, erasures: ErasurePositions) -> pa.Table:
    """Drop erased rows. An export already reflects the erasures up to its journal offset."""
    export_offset = get_export_metadata(table).journal_offsets.get(journal_identity, 0)
    later_erasures = {
        user_id: position
        for user_id, position in erasures.items()
        if position.offset > export_offset
    }
    return drop_erased_rows(table, later_erasures)


def concatenate_prepared_tables(tables: list[pa.Table]) -> pa.Table:
    """Concatenate `tables`, and merge the metadata of those that are exports.

    The newest export provides the catalogue. An exclusion is kept only if no export contains
    decisions from its interval. Raises `InputError` if only some tables have a reward column.
    """
    if len({"reward" in table.column_names for table in tables if len(table)}) > 1:
        raise InputError("only part of the log has a reward column", "columns.reward")
    combined = pa.concat_tables(tables, promote_options="default")
    exports = [
        metadata for table in tables if (metadata := get_export_metadata(table)).journal_offsets
    ]
    if not exports:
        return mark_as_prepared(combined)
    exports.sort(key=lambda export: max(export.journal_offsets.values()))
    newest = exports[-1]
    offsets = {key: offset for export in exports for key, offset in export.journal_offsets.items()}
    exclusions = set(newest.exclusions)
    for export in exports:
        exclusions -= find_violated_exclusions(exclusions, export.exclusions, export.journal_time)
    unlisted_ids = set(pc.unique(combined["item_id"]).to_pylist()).difference(newest.items)
    for table in tables:
        if not get_export_metadata(table).journal_offsets:
            unlisted_ids.difference_update(pc.unique(table["item_id"]).to_pylist())
    merged_metadata = newest._replace(
        journal_offsets=offsets, exclusions=sorted(exclusions), unlisted_items=sorted(unlisted_ids)
    )
    return mark_as_prepared(combined, merged_metadata)


def build_log(table: pa.Table, scenario: Scenario, log_file: StoragePath | None) -> Log:
    """Convert a prepared `table` to a `Log`, with other interfaces and side tables applied.

    Side tables are also searched next to `log_file`. Raises `InputError` if `table` is empty, or
    has rewards outside `reward.range`.
    """
    if not len(table):
        raise InputError("every row of the log belongs to an erased user", "log")
    metadata = get_export_metadata(table)
    is_export = bool(metadata.journal_offsets)
    # An export's rows are already transformed.
    if scenario.interfaces.links and not is_export:
        table, scenario = merge_other_interfaces(table, scenario, log_file)
    if is_export and (declared_names := scenario.columns.candidate_features):
        # Callers may have added features since the setting was inferred from an earlier log.
        feature_names = dict.fromkeys([*declared_names, *get_prefixed_feature_names(table)])
        scenario = scenario.with_settings({"columns.candidate_features": list(feature_names)})
    log = drop_duplicate_impressions(Log.from_table(table, scenario))
    log = _apply_export_metadata(log, metadata)
    low, high = scenario.reward.range
    if log.rewards is not None and not low <= log.rewards.min() <= log.rewards.max() <= high:
        raise InputError(
            f"the log has rewards outside [{low:g}, {high:g}], the value of reward.range: "
            f"they run from {log.rewards.min():g} to {log.rewards.max():g}",
            "reward.range",
        )
    # An export's items are already the arms that were served, so `items.arm` must not map them.
    return log if is_export and scenario.items.arm else apply_side_tables(log, log_file)


def _apply_export_metadata(log: Log, metadata: ExportMetadata) -> Log:
    timestamp, items = metadata.journal_time, metadata.items | metadata.retired_items
    statuses: dict[str, int] = dict.fromkeys(metadata.unlisted_items, ItemStatus.UNLISTED)
    return replace(
        log,
        item_attributes=items | log.item_attributes,
        item_statuses=statuses | dict.fromkeys(metadata.retired_items, ItemStatus.RETIRED),
        item_timestamps=dict.fromkeys(items, timestamp) if timestamp else {},
        journal_coverage={
            identity: JournalCoverage(
                JournalPosition(offset, timestamp), exclusions=metadata.exclusions
            )
            for identity, offset in metadata.journal_offsets.items()
        },
    )


def mark_as_prepared(table: pa.Table, metadata: ExportMetadata | None = None) -> pa.Table:
    """Return `table` with `metadata`, or the defaults, stored under `PREPARED_METADATA_KEY`."""
    encoded = json.dumps((metadata or ExportMetadata())._asdict())
    return table.replace_schema_metadata({PREPARED_METADATA_KEY: encoded})


def get_export_metadata(table: pa.Table) -> ExportMetadata:
    """Return the metadata that `mark_as_prepared` stored in `table`, or else the defaults."""
    encoded = (table.schema.metadata or {}).get(PREPARED_METADATA_KEY, "{}")
    metadata = ExportMetadata(**json.loads(encoded))
    return metadata._replace(exclusions=[(start, end) for start, end in metadata.exclusions])


def is_prepared(source: StoragePath) -> bool:
    """Return whether `source` is a Parquet file in the prepared form, which needs no cleaning."""
    if source.format != "parquet":
        return False
    try:
        schema = pq.read_schema(source.path, filesystem=source.filesystem)
    except pa.ArrowInvalid as error:
        raise InputError(f"cannot read {source.name}: {error}") from None
    return PREPARED_METADATA_KEY in (schema.metadata or {})


def _convert_frame(frame: pd.DataFrame) -> pa.Table:
    # Arrow rejects an object column with mixed types, such as 7 and "7".
    dtypes = {name: "string" for name, dtype in frame.dtypes.items() if dtype.name == "object"}
    frame = frame.copy(deep=False)
    for name in dtypes:
        frame[name] = frame[name].map(_format_frame_cell, na_action="ignore")
    return pa.Table.from_pandas(frame.astype(dtypes), preserve_index=False)


def _format_frame_cell(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return format_json(value)
    return value.decode() if isinstance(value, bytes) else str(value)

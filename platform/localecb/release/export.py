"""Exporting the journal as a Parquet log that `train` reads, or as Vowpal Wabbit's dsjson."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from localecb.core.coverage import JournalCoverage, JournalPosition
from localecb.core.types import ItemStatus
from localecb.core.values import MAX_FIELDS, Attributes, count_values
from localecb.errors import InputError
from localecb.filesystem.atomic_output import write_file_atomically
from localecb.filesystem.paths import parse_location
from localecb.journal.reader import JournalReader, StatusChange, scan_journal
from localecb.journal.records import Decision, ItemChange, Transfer
from localecb.logs import dsjson
from localecb.logs.cleaning import COLUMN_ROLES
from localecb.logs.loading import ExportMetadata, mark_as_prepared
from localecb.logs.values import CANDIDATE_FEATURE_PREFIX, format_cell
from localecb.model.catalogue import CatalogueEntry
from localecb.model.serialization import read_catalogue
from localecb.online.buckets import CHAMPION
from localecb.pipeline.learning import LabeledDecision
from localecb.release.home import Home
from localecb.release.versions import ModelVersions

_SCHEMA = pa.schema(
    {
        "user_id": pa.string(),
        "item_id": pa.string(),
        "timestamp": pa.timestamp("us", "UTC"),
        "utc_offset": pa.int16(),
        "reward": pa.float64(),
        "position": pa.int32(),
        "propensity": pa.float64(),
        "request_id": pa.string(),
    }
)
_DECISIONS_PER_PART = 20_000
_VALUES_PER_PART = 2_000_000
"""A part ends early once it has this many feature values, which bounds the memory of vectors."""
_MAX_COUNTED_FIELDS = 50_000
_MIN_FIELD_SHARE = 0.01
"""With over `MAX_FIELDS` names, the share of decisions or rows that a name needs for a column."""


@dataclass(frozen=True)
class ExportResult:
    """The result of `export_journal`."""

    run_id: str
    output: str
    row_count: int
    journal_offset: int
    """The last offset that the export covers."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON of `localecb export`."""
        return {
            "run_id": self.run_id,
            "output": self.output,
            "rows": self.row_count,
            "journal_offset": self.journal_offset,
        }


class _ColumnSelector:
    """Counts the names of context fields, or of candidate features, to choose their columns."""

    def __init__(self, declared_names: list[str]) -> None:
        self._declared_names = declared_names
        self._name_counts = Counter[str]()
        self._object_count = 0

    def count_names(self, objects: list[dict[str, str]]) -> None:
        """Count the keys of `objects`. Past `_MAX_COUNTED_FIELDS` names, rare ones are dropped."""
        counts = self._name_counts
        counts.update(name for cells in objects for name in cells)
        self._object_count += len(objects)
        if len(counts) > _MAX_COUNTED_FIELDS:
            frequent_counts = dict(counts.most_common(_MAX_COUNTED_FIELDS // 2))
            declared_counts = {name: counts[name] for name in self._declared_names}
            self._name_counts = +Counter(frequent_counts | declared_counts)

    def select_names(self) -> list[str]:
        """Return all names if there are at most `MAX_FIELDS`, else declared and frequent ones."""
        counts = self._name_counts
        if len(counts) <= MAX_FIELDS:
            return sorted(counts)
        min_count = max(_MIN_FIELD_SHARE * self._object_count, 2)
        frequent_names = {
            name for name, count in counts.most_common(MAX_FIELDS) if count >= min_count
        }
        return sorted(frequent_names | (counts.keys() & self._declared_names))


def export_journal(home: Home, output: str | Path) -> ExportResult:
    """Write the journal's closed decisions to `output` atomically, in a new MLflow run.

    `output` is a path or an object-store URI that ends in `.parquet` or `.dsjson`. Raises
    `InputError` for another suffix, or if there are no closed decisions.
    """
    output_path = parse_location(str(output))
    if not (write_file := _WRITERS.get(Path(output_path.name).suffix)):
        raise InputError("the output's name must end in .parquet or .dsjson", "output")
    versions = ModelVersions(home)
    with home.registry.start_run("export", versions.get_journal_scenario()) as run_id:
        with write_file_atomically(output_path) as staging_path:
            if not (row_count := write_file(versions, versions.end_position, staging_path)):
                raise InputError("the journal has no closed decisions to export yet")
        home.registry.client.log_metric(run_id, "rows", row_count)
    return ExportResult(run_id, str(output), row_count, versions.end_position.offset)


def write_parquet_log(versions: ModelVersions, end: JournalPosition, path: Path) -> int:
    """Write the journal up to `end` to `path`, one row per seen slot, and return the row count.

    Which context fields and candidate features get a column is known only after the last decision,
    so the rows first go to part files beside `path`. The caller must delete that directory.
    """
    decisions, part_paths = _iter_labeled_decisions(versions, end), list[Path]()
    columns, prefix = versions.get_journal_scenario().columns, CANDIDATE_FEATURE_PREFIX
    context_selector = _ColumnSelector(columns.context or [])
    feature_selector = _ColumnSelector([prefix + name for name in columns.candidate_features or ()])
    row_count = 0
    while part := _take_part(decisions):
        contexts = [_format_cells(_get_context(labeled)) for labeled, _ in part]
        features = [
            _format_cells(item_features or {}, prefix)
            for labeled, _ in part
            for item_features in labeled.features or [None] * len(labeled.item_ids)
        ]
        context_selector.count_names(contexts)
        feature_selector.count_names(features)
        rows = [row for _, decision_rows in part for row in decision_rows]
        part_path = path.with_name(f"part-{len(part_paths)}")
        pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), part_path)
        slot_counts = [len(labeled.item_ids) for labeled, _ in part]
        cells = msgspec.json.encode([contexts, slot_counts, features])
        part_path.with_suffix(".json").write_bytes(cells)
        part_paths.append(part_path)
        row_count += len(rows)

    context_names, feature_names = context_selector.select_names(), feature_selector.select_names()
    metadata = _build_export_metadata(versions, end)
    _merge_parts(part_paths, context_names, feature_names, metadata, path)
    return row_count


def _take_part(
    decisions: Iterator[tuple[Decision | None, LabeledDecision]],
) -> list[tuple[LabeledDecision, list[dict[str, Any]]]]:
    """Return the next `decisions` with their rows, up to the limits on the size of a part."""
    part, value_count = [], 0
    for decision, labeled in islice(decisions, _DECISIONS_PER_PART):
        part.append((labeled, list(_iter_rows(decision, labeled))))
        value_count += count_values(filter(None, [labeled.context, *(labeled.features or ())]))
        if value_count > _VALUES_PER_PART:
            break
    return part


def _format_cells(fields: Attributes, prefix: str = "") -> dict[str, str]:
    """Return the non-null `fields` as cells, by column name."""
    return {
        prefix + name: format_cell(prefix + name, value)
        for name, value in fields.items()
        if value is not None
    }


def _iter_labeled_decisions(
    versions: ModelVersions, end: JournalPosition
) -> Iterator[tuple[Decision | None, LabeledDecision]]:
    """Yield what a learner would learn. The `Decision` is None for another interface's feedback."""
    scenario = versions.get_journal_scenario()
    for _, event in scan_journal(versions.journal, scenario, JournalCoverage(), end):
        if isinstance(event, list):
            yield from (
                (closed.decision, closed.labeled_decision)
                for closed in event
                if closed.is_learnable and closed.labeled_decision.item_ids
            )
        elif isinstance(event, Transfer):
            yield from ((None, LabeledDecision(*row)) for row in event.labeled_decisions)


def _iter_rows(decision: Decision | None, labeled: LabeledDecision) -> Iterator[dict[str, Any]]:
    slots = zip(labeled.item_ids, labeled.positions, labeled.rewards, strict=True)
    for item_id, position, reward in slots:
        yield {
            "user_id": labeled.user_id,
            "item_id": item_id,
            "timestamp": datetime.fromtimestamp(labeled.timestamp, UTC),
            "utc_offset": labeled.utc_offset_minutes,
            "reward": reward,
            "position": position,
            "propensity": decision and decision.propensities[position],
            "request_id": decision and decision.id,
        }


def _get_context(labeled: LabeledDecision) -> Attributes:
    """Return the context without the names that a log's columns reserve."""
    return {
        name: value
        for name, value in (labeled.context or {}).items()
        if name not in COLUMN_ROLES and not name.startswith(CANDIDATE_FEATURE_PREFIX)
    }


def _merge_parts(
    part_paths: list[Path],
    context_names: list[str],
    feature_names: list[str],
    metadata: ExportMetadata,
    path: Path,
) -> None:
    """Concatenate the part files into `path`, adding a string column for each of the names."""
    schema = pa.schema([*_SCHEMA, *((name, pa.string()) for name in context_names + feature_names)])
    schema = mark_as_prepared(schema.empty_table(), metadata).schema
    with pq.ParquetWriter(path, schema) as writer:
        for part_path in part_paths:
            cells = part_path.with_suffix(".json").read_bytes()
            contexts, slot_counts, features = msgspec.json.decode(cells)
            decision_indices = np.arange(len(slot_counts)).repeat(slot_counts)
            context_columns = [
                pa.array([context.get(name) for context in contexts], pa.string())
                for name in context_names
            ]
            columns = pq.read_table(part_path).columns
            columns += [column.take(decision_indices) for column in context_columns]
            columns += [
                pa.array([row.get(name) for row in features], pa.string()) for name in feature_names
            ]
            writer.write_table(pa.table(columns, schema=schema))


def _build_export_metadata(versions: ModelVersions, end: JournalPosition) -> ExportMetadata:
    """Includes the catalogue at `end`, so a version trained on the export keeps item statuses."""
    journal, champion = versions.journal, versions.fetch_version(CHAMPION)
    entries = {entry.item_id: entry for entry in read_catalogue(Path(champion.directory))}
    reader = JournalReader(versions.get_journal_scenario(), reads_traffic=False)
    reader.seek(journal, versions.store.get_coverage(champion))
    for batch in reader.iter_batches(journal, end.offset):
        for event in reader.read_batch(batch):
            if isinstance(event, ItemChange):
                is_listed, attributes = event.attributes is not None, event.attributes
            elif isinstance(event, StatusChange):
                is_listed, attributes = event.is_listed, None
            else:
                continue
            if attributes is None:
                attributes = entries[event.item_id].attributes if event.item_id in entries else {}
            status = ItemStatus.LISTED if is_listed else ItemStatus.RETIRED
            entries[event.item_id] = CatalogueEntry(event.item_id, status, attributes)
    listed_items, retired_items = (
        {entry.item_id: entry.attributes for entry in entries.values() if entry.status == status}
        for status in (ItemStatus.LISTED, ItemStatus.RETIRED)
    )
    offsets, exclusions = {journal.identity: end.offset}, [*versions.exclusions]
    return ExportMetadata(offsets, listed_items, retired_items, end.timestamp, exclusions)


def _write_dsjson_log(versions: ModelVersions, end: JournalPosition, path: Path) -> int:
    """Write each slot as one decision among the recorded items that no earlier slot has used."""
    row_count = 0
    with path.open("wb") as file:
        for decision, labeled in _iter_labeled_decisions(versions, end):
            if decision is None:
                continue
            candidate_ids = dict.fromkeys(decision.candidates or decision.item_ids)
            context, features = _get_context(labeled), decision.candidate_features or {}
            for row in _iter_rows(decision, labeled):
                used_ids = decision.item_ids[: row["position"] + 1]
                other_ids = [item_id for item_id in candidate_ids if item_id not in used_ids]
                record = dsjson.build_decision(row, context, other_ids, features)
                file.write(msgspec.json.encode(record) + b"\n")
                row_count += 1
    return row_count


_WRITERS = {".parquet": write_parquet_log, ".dsjson": _write_dsjson_log, ".json": _write_dsjson_log}

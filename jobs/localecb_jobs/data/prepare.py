"""`prepare`: a Ray Data pipeline from a log's files to validated Parquet."""

import hashlib
import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from localecb.errors import InputError
from localecb.filesystem.atomic_output import check_replaceable, write_directory_atomically
from localecb.filesystem.directories import create_home_directory
from localecb.filesystem.paths import (
    UNFINISHED_MARKER,
    StoragePath,
    compute_digest,
    find_files,
    get_absolute_location,
    join_location,
    parse_location,
)
from localecb.logs.cleaning import (
    REJECTED_ROWS_SCHEMA,
    LogCleaner,
    check_rejections,
    create_cleaners,
    format_json_lines,
)
from localecb.logs.loading import mark_as_prepared
from localecb.logs.side_tables import SIDE_TABLES_DIRECTORY, find_side_table
from localecb.scenario import Scenario
from localecb_jobs.runtime.context import Job, Result
from localecb_jobs.runtime.ray_cluster import connect_to_ray

_SUMMARY_FILE, _REJECTED_FILE = "_summary.json", "_rejected.jsonl"
_CACHE_KEY_SECTIONS = {"files", "columns", "items", "users", "timezone", "reward", "features"}
"""The sections of a scenario on which a prepared log can depend."""


def run_prepare(job: Job, log: str, output: str | None = None) -> Result:
    """Prepare the log at the location `log`, and log a data report to a new MLflow run."""
    # Imported here, because Ray's workers import this module and do not need MLflow.
    from localecb_jobs.data.report import log_data_report

    summary = prepare_log(job, find_files(log), output)
    with job.registry.start_run("prepare", job.scenario) as run_id:
        log_data_report(job, summary)
    counts = (f"{summary[f'rows_{kind}']:,} {kind}" for kind in ("read", "kept", "rejected"))
    job.print_result(f"Rows: {', '.join(counts)}.")
    job.print_result(f"{'Reused' if summary['reused'] else 'Wrote'} {summary['output']}")
    if summary["rejected_file"]:
        job.print_result(f"Each rejected row's line and reason: {summary['rejected_file']}")
    return summary | {"run_id": run_id}


def prepare_log(job: Job, sources: list[StoragePath], output: str | None = None) -> Result:
    """Write `sources` as Parquet to the directory `output`, by default one inside the home.

    An existing output is reused if neither the files nor the settings have changed. Returns the
    row counts, `digest`, `key`, `output`, `rejected_file` and `reused`. Raises `InputError` if too
    many rows are rejected, or if `output` contains anything other than a prepared log.
    """
    scenario = job.scenario
    side_tables = _find_side_tables(scenario, sources[0])
    data_digest = compute_digest([*sources, *side_tables])
    identity = f"{data_digest} {scenario.model_dump_json(include=_CACHE_KEY_SECTIONS)}"
    cache_key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    output = get_absolute_location(output or job.home / "prepared" / cache_key)
    output_directory = parse_location(output)
    if any(Path(source.path).is_relative_to(output_directory.path) for source in sources):
        raise InputError(f"{output} contains the input log; choose another --output", "output")
    summary_file = output_directory.get_child(_SUMMARY_FILE)
    if summary_file.exists() and not output_directory.get_child(UNFINISHED_MARKER).exists():
        summary = json.loads(summary_file.read_bytes())
        if summary["key"] == cache_key:
            return _add_locations(summary, output, is_reused=True)
    check_replaceable(output_directory, _SUMMARY_FILE, "a prepared log")

    cleaners = create_cleaners(sources, scenario)
    create_home_directory(job.home)
    with write_directory_atomically(output_directory) as staging_directory:
        uses_local_disk = any(path.is_local for path in (staging_directory, *sources))
        with connect_to_ray():
            parts = _run_pipeline(cleaners, staging_directory, uses_local_disk)
        kept_count = sum(part["kept_count"] for part in parts)
        rejected_count = sum(part["rejected_count"] for part in parts)
        examples = [row for part in parts for row in json.loads(part["examples"])]
        example_table = pa.Table.from_pylist(examples, REJECTED_ROWS_SCHEMA)
        check_rejections(kept_count, rejected_count, example_table, scenario)
        _merge_rejected_files(
            staging_directory, [part["name"] for part in parts if part["rejected_count"]]
        )
        for side_table in side_tables:
            copy_directory = staging_directory.get_child(SIDE_TABLES_DIRECTORY)
            staging_directory.filesystem.create_dir(copy_directory.path)
            side_table.copy_to(copy_directory.get_child(side_table.name))
        summary = {
            "rows_read": kept_count + rejected_count,
            "rows_kept": kept_count,
            "rows_rejected": rejected_count,
            "digest": data_digest,
            "key": cache_key,
        }
        staging_directory.get_child(_SUMMARY_FILE).write_bytes(json.dumps(summary).encode())
    return _add_locations(summary, output, is_reused=False)


def _run_pipeline(
    cleaners: list[LogCleaner], output_directory: StoragePath, uses_local_disk: bool
) -> list[dict[str, Any]]:
    """Run one Ray task per input file, and return the record of each part, in file order."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    # Other nodes cannot access the driver's disk.
    node_selector = (
        {"ray.io/node-id": ray.get_runtime_context().get_node_id()} if uses_local_disk else {}
    )
    file_indices = ray.data.range(len(cleaners), override_num_blocks=len(cleaners))
    clean_file: Any = partial(_clean_file, cleaners=cleaners, output_directory=output_directory)
    parts = file_indices.flat_map(clean_file, label_selector=node_selector).take_all()
    for part in parts:
        if part["error"]:
            raise InputError(part["error"])
    return sorted(parts, key=lambda part: part["name"])


def _clean_file(
    row: dict[str, int], cleaners: list[LogCleaner], output_directory: StoragePath
) -> Iterator[dict[str, Any]]:
    """Read, clean and write the file with index `row["id"]`. Yield one record per batch."""
    cleaner = cleaners[row["id"]]
    try:
        for batch_index, raw_table in enumerate(cleaner.read_raw_tables()):
            name = f"part-{row['id']:05}-{batch_index:05}"
            valid_rows, rejected_rows = cleaner.clean_table(raw_table)
            if len(valid_rows):
                pq.write_table(
                    mark_as_prepared(valid_rows),
                    output_directory.get_child(f"{name}.parquet").path,
                    filesystem=output_directory.filesystem,
                )
            if len(rejected_rows):
                rejected_file = output_directory.get_child(f"{name}.rejected")
                rejected_file.write_bytes(format_json_lines(rejected_rows).encode())
            yield {
                "name": name,
                "kept_count": len(valid_rows),
                "rejected_count": len(rejected_rows),
                "examples": json.dumps(rejected_rows[:5].to_pylist()),
                "error": "",
            }
    except InputError as error:
        # If raised here, the error would reach the user wrapped in Ray's traceback.
        yield {
            "name": "",
            "kept_count": 0,
            "rejected_count": 0,
            "examples": "",
            "error": str(error),
        }


def _merge_rejected_files(directory: StoragePath, part_names: list[str]) -> None:
    """Concatenate the parts' `.rejected` files into one file, and delete them."""
    if not part_names:
        return
    with directory.filesystem.open_output_stream(
        directory.get_child(_REJECTED_FILE).path
    ) as merged:
        for name in part_names:
            part_file = directory.get_child(f"{name}.rejected")
            merged.write(part_file.read_bytes())
            directory.filesystem.delete_file(part_file.path)


def _find_side_tables(scenario: Scenario, log_file: StoragePath) -> list[StoragePath]:
    paths = {
        "items.path": scenario.items.path,
        "users.path": scenario.users.path,
        "interfaces.links": scenario.interfaces.links,
    }
    return [find_side_table(path, log_file, setting) for setting, path in paths.items() if path]


def _add_locations(summary: Result, output: str, *, is_reused: bool) -> Result:
    rejected_file = join_location(output, _REJECTED_FILE) if summary["rows_rejected"] else None
    return summary | {"output": output, "rejected_file": rejected_file, "reused": is_reused}

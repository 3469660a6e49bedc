"""A prepared log's report in MLflow, with LocalECB's check of context fields (appendix C)."""

import tempfile
from itertools import combinations
from typing import Any

import mlflow
import numpy as np
import pyarrow.parquet as pq

from localecb.core.jit import Ints
from localecb.filesystem.paths import find_files, parse_location
from localecb.logs.loading import concatenate_prepared_tables
from localecb.logs.log import Log
from localecb.logs.schema_inference import encode_categories
from localecb_jobs.runtime import plots
from localecb_jobs.runtime.context import Job, Result

_SAMPLE_ROW_COUNT = 200_000
_CUTOFFS = (1, 3, 5, 10, 20, 50, 100)
_MAX_COMPARED_VALUES = 8
"""Only this many of a field's values are compared, the most frequent first."""


def log_data_report(job: Job, summary: Result) -> None:
    """Log counts, rejected rows and sample statistics to the active run.

    `summary` is the result of `prepare_log`.
    """
    mlflow.set_tag("data digest", summary["digest"])
    mlflow.log_metrics({name: summary[name] for name in summary if name.startswith("rows_")})
    if summary["rejected_file"]:
        with tempfile.TemporaryDirectory() as temp_directory:
            rejected_file = parse_location(summary["rejected_file"])
            rejected_file.copy_to(parse_location(temp_directory).get_child(rejected_file.name))
            mlflow.log_artifacts(temp_directory)
    log = _sample_log(job, summary["output"])
    similarities = compute_context_similarity(log)
    report = {
        "rows sampled": len(log),
        "users in the sample": len(log.user_ids) - 1,
        "items in the sample": len(log.item_ids) - 1,
        "from": str(np.datetime64(int(log.timestamps[0]), "s")),
        "to": str(np.datetime64(int(log.timestamps[-1]), "s")),
        "mean reward": None if log.rewards is None else float(log.rewards.mean()),
        "context": log.scenario.columns.context or [],
        "item attributes": log.scenario.columns.item_attributes,
        "candidate features": log.scenario.columns.candidate_features or [],
        "Jaccard similarity of top items": similarities,
    }
    mlflow.log_dict(report, "data report.json")
    if curves := {name: (list(by_k), list(by_k.values())) for name, by_k in similarities.items()}:
        plots.log_curves(
            "Context check", "top k items", "similarity (lower is more useful)", curves
        )


def compute_context_similarity(log: Log) -> dict[str, dict[int, float]]:
    """Return, for each field and k, the mean Jaccard similarity of its values' top k items.

    The fields are the day part, the categorical context fields and the profile fields. A low
    similarity means that the field changes which items are popular.
    """
    positives, scenario = log.select_positives(), log.scenario
    start_minutes = [60 * start.hour + start.minute for start in scenario.features.day_parts]
    local_minutes = (positives.timestamps / 60 + positives.utc_offset_minutes) % 1440
    codes_by_field: dict[str, Ints] = {
        "time": np.searchsorted(start_minutes, local_minutes, "right") % len(start_minutes)
    }
    for name in set(scenario.columns.context or ()) - set(scenario.columns.numeric):
        values = [context.get(name) for context in log.contexts]
        if not any(isinstance(value, list) for value in values):
            codes_by_field[name] = _encode_values(values)[positives.context_indices]
    for name in scenario.features.demographic_fields:
        profile_values = [log.profiles.get(user_id, {}).get(name) for user_id in log.user_ids]
        codes_by_field[name] = _encode_values(profile_values)[positives.user_indices]

    similarities = {}
    for name, codes in sorted(codes_by_field.items()):
        counts = np.bincount(codes)
        rankings = [
            _rank_by_frequency(positives.item_indices[codes == code])
            for code in np.argsort(-counts)[:_MAX_COMPARED_VALUES]
            if counts[code]
        ]
        if len(rankings) > 1:
            cutoffs = [k for k in _CUTOFFS if k < len(log.item_ids)]
            similarities[name] = {k: _compute_mean_jaccard(rankings, k) for k in cutoffs}
    return similarities


def _sample_log(job: Job, prepared_directory: str) -> Log:
    """Return evenly spaced requests from a few evenly spaced Parquet parts."""
    parts = find_files(prepared_directory)
    parts = parts[:: max(len(parts) // 4, 1)]
    tables = []
    for part in parts:
        table = pq.read_table(part.path, filesystem=part.filesystem)
        stride = 1 + len(table) * len(parts) // _SAMPLE_ROW_COUNT
        keys = np.arange(len(table))
        if "request_id" in table.column_names:
            # A request's rows stay together, since candidate features are inferred from them.
            request_codes = encode_categories(table["request_id"])[0]
            keys = np.where(request_codes > 0, request_codes - 1, keys)
        tables.append(table.filter(keys % stride == 0))
    return Log.from_table(concatenate_prepared_tables(tables), job.scenario)


def _encode_values(values: list[Any]) -> Ints:
    """Return one integer code per value, equal for values that have the same text."""
    return np.unique([str(value) for value in values], return_inverse=True)[1]


def _rank_by_frequency(item_indices: Ints) -> list[int]:
    unique_indices, counts = np.unique(item_indices, return_counts=True)
    return unique_indices[np.argsort(-counts, kind="stable")].tolist()


def _compute_mean_jaccard(rankings: list[list[int]], k: int) -> float:
    pairs = combinations([set(ranking[:k]) for ranking in rankings], 2)
    return round(float(np.mean([len(a & b) / len(a | b) for a, b in pairs])), 4)

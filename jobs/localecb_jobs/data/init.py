"""`init`: infer a scenario from the first rows of a log, and write it as commented YAML."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from localecb.errors import InputError
from localecb.filesystem.paths import StoragePath, find_files
from localecb.logs.cleaning import create_cleaners, parse_numbers
from localecb.logs.file_readers import get_column_key, read_tables
from localecb.logs.loading import build_log, concatenate_prepared_tables
from localecb.scenario.reference import describe_settings
from localecb_jobs.runtime.context import Job, Result

_COLUMN_ALIASES = {
    "user_id": "userid user uid customerid customer memberid visitorid accountid clientid",
    "item_id": "itemid item productid product sku venueid videoid articleid menuid arm",
    "timestamp": "timestamp utctimestamp timems eventtime datetime createdat time ts date",
    "reward": "reward click isclick clicked clicks converted label rating",
    "position": "position slot rank",
    "propensity": "propensity propensityscore pscore probability",
    "request_id": "requestid impressionid decisionid",
    "utc_offset": "utcoffset timezoneoffset",
}
"""Common column names for each role, normalised by `get_column_key`, the likeliest first."""
_ALWAYS_WRITTEN_SETTINGS = (
    "name",
    "timezone",
    "reward.range",
    "reward.window_seconds",
    "reward.half_life_days",
)
"""Written even at their defaults, because the user should review them."""


def run_init(job: Job, log: str, output: Path) -> Result:
    """Write a scenario for the log at the location `log` to the file `output`.

    Raises `InputError` if `output` exists, or if the log's first batch has no valid row.
    """
    if output.exists():
        raise InputError(f"{output} exists; remove it, or choose another --output", "output")
    sources = find_files(log)
    settings = _infer_column_settings(job, sources[0]) | job.settings
    cleaner, *_ = create_cleaners(sources, job.scenario.with_settings(settings))
    valid_rows, rejected_rows = cleaner.clean_table(next(cleaner.read_raw_tables()))
    if not len(valid_rows):
        first_reason = rejected_rows["reason"][:1].to_pylist()
        raise InputError(f"no row can be read from {log}; the first: {first_reason}")
    sample = build_log(concatenate_prepared_tables([valid_rows]), cleaner.scenario, sources[0])
    inferred_values = sample.scenario.to_flat_dict() | {"files.date_order": cleaner.date_order}
    initial_values = job.scenario.to_flat_dict()
    proposed_settings = {
        key: value
        for key, value in inferred_values.items()
        if value != initial_values[key] or key in (*settings, *_ALWAYS_WRITTEN_SETTINGS)
    }
    descriptions = describe_settings(sample.scenario)
    text = _format_scenario(proposed_settings, descriptions, sources[0].name)
    output.write_text(text, encoding="utf-8")
    job.print_result(f"Wrote {output}. Check it, then: localecb train {log} --scenario {output}")
    return {"output": str(output), "settings": proposed_settings}


def _infer_column_settings(job: Job, source: StoragePath) -> dict[str, Any]:
    """Return `columns.*` settings from the header of `source`, and `reward.range` from its rows."""
    alias_names = [name for aliases in _COLUMN_ALIASES.values() for name in aliases.split()]
    configured_names = [
        value
        for key, value in job.settings.items()
        if key.removeprefix("columns.") in _COLUMN_ALIASES and value
    ]
    tables = read_tables(source, job.scenario.files, [*alias_names, *configured_names])
    table = next(tables, pa.table({}))
    columns_by_key = {get_column_key(name): name for name in table.column_names}
    settings: dict[str, Any] = {}
    for role, aliases in _COLUMN_ALIASES.items():
        matches = (columns_by_key[alias] for alias in aliases.split() if alias in columns_by_key)
        column_name = next(matches, None)
        if column_name or role == "user_id":
            settings[f"columns.{role}"] = column_name
    reward_name = job.settings.get("columns.reward", settings.get("columns.reward"))
    reward_column = columns_by_key.get(get_column_key(reward_name)) if reward_name else None
    if reward_column is not None and job.scenario.reward.threshold is None:
        rewards = np.nan_to_num(parse_numbers(table[reward_column]), posinf=0, neginf=0)
        settings["reward.range"] = [float(rewards.min(initial=0)), float(rewards.max(initial=1))]
    return settings


def _format_scenario(settings: dict[str, Any], descriptions: dict[str, str], log_name: str) -> str:
    """Return dotted `settings` as nested YAML, each under its description as a comment."""
    lines, current_section = [f"# Proposed from the first rows of {log_name!r}."], ""
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if section != current_section:
            lines += ["", f"{section}:"]
        current_section, indent = section, "  " * bool(section)
        text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10**6)
        lines += [f"{indent}# {descriptions[key]}", f"{indent}{name}: {text.strip()[1:-1]}"]
    return "\n".join([*lines, ""])

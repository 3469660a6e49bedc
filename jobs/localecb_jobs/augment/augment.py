"""`augment`: HyperBandit+'s LLM side information, embeddings and LLM Start (section 4.2)."""

import json
from datetime import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from localecb.core.jit import Floats
from localecb.core.values import is_vector, to_text_list
from localecb.errors import InputError
from localecb.evaluation.replay.streaming import is_after_history
from localecb.features.clock import SECONDS_PER_DAY
from localecb.features.embeddings import count_positives, reduce_embeddings
from localecb.features.user_groups import UserGroup, cluster_users
from localecb.filesystem.atomic_output import check_replaceable, write_directory_atomically
from localecb.filesystem.directories import create_temp_directory
from localecb.filesystem.paths import get_absolute_location, join_location, parse_location
from localecb.logs.log import Log
from localecb.scenario.scenario import redact_settings
from localecb_jobs.augment.llm_client import LlmClient
from localecb_jobs.augment.prompts import (
    Prompt,
    Response,
    build_choice_prompt,
    build_item_prompt,
    build_profile_prompt,
)
from localecb_jobs.data.loading import load_training_log
from localecb_jobs.runtime.context import Job, Result
from localecb_jobs.runtime.ray_cluster import connect_to_ray

_SCENARIO_FILE, _WARM_START_FILE = "scenario.yaml", "llm-start.parquet"
_MAX_SIMULATED_USERS = 5000
"""Choices are simulated for about this many users. Shared parameters gain little from more."""
_CHARACTERS_PER_TOKEN, _TOKENS_PER_VALUE = 4, 12
"""Rough averages, for the estimate that `--dry-run` prints."""


class TimeSlot(NamedTuple):
    """One day part on weekdays, or at the weekend. Its periods share one choice prompt."""

    days: range
    """Days of the week, with Monday as 0."""
    start: time
    end: time

    @property
    def midpoint_seconds(self) -> float:
        """Seconds from midnight to the middle of the slot, which may span midnight."""
        start, end = (3600 * bound.hour + 60 * bound.minute for bound in (self.start, self.end))
        return (start + (end - start) % SECONDS_PER_DAY / 2) % SECONDS_PER_DAY

    def __str__(self) -> str:
        day_type = "a weekday" if 0 in self.days else "the weekend"
        return f"{day_type}, between {self.start:%H:%M} and {self.end:%H:%M}"


class _AugmentationPlan:
    """The items, user groups and time slots of a log, and the prompts about them."""

    def __init__(self, log: Log) -> None:
        # Only each user's first days are used, so that a replay scores nothing the LLM has seen.
        is_history = ~is_after_history(log) & (log.user_indices > 0)
        self.history = log.take(is_history).select_positives()
        if not len(self.history):
            raise InputError(
                "no user has a positive within "
                f"replay.history_days={log.scenario.replay.history_days}",
                "replay.history_days",
            )
        self.settings, self.groups = log.scenario.augment, cluster_users(self.history)
        self.item_names = [_format_item_name(log, item_id) for item_id in log.item_ids]
        starts = log.scenario.features.day_parts
        day_parts = list(zip(starts, [*starts[1:], starts[0]], strict=True))
        self.time_slots = [
            TimeSlot(days, *day_part) for days in (range(5), range(5, 7)) for day_part in day_parts
        ]

    def build_item_prompts(self) -> list[Prompt]:
        """Return one prompt per item, without the default row."""
        return [build_item_prompt(self.settings.subject, name) for name in self.item_names[1:]]

    def build_profile_prompts(self) -> list[Prompt]:
        """Return one prompt per user group."""
        return [
            build_profile_prompt(self.settings.subject, self._get_names(group.frequent_items))
            for group in self.groups
        ]

    def build_choice_prompts(self, profiles: list[Response | None]) -> list[Prompt]:
        """Return one prompt per user group and time slot, given one profile per group."""
        return [
            build_choice_prompt(
                self.settings.subject,
                self._get_names(group.frequent_items),
                profile or {},
                str(time_slot),
                self._get_names(group.candidates),
                self.settings.choices,
            )
            for group, profile in zip(self.groups, profiles, strict=True)
            for time_slot in self.time_slots
        ]

    def find_item_id(self, group: UserGroup, item_name: str) -> str:
        """Return the id of the first candidate of `group` that has the name `item_name`."""
        return next(
            self.history.item_ids[index]
            for index in group.candidates
            if self.item_names[index] == item_name
        )

    def _get_names(self, item_indices: np.ndarray) -> list[str]:
        return list(dict.fromkeys(self.item_names[index] for index in item_indices))


def run_augment(job: Job, log: str, output: str | None, is_dry_run: bool) -> Result:
    """Write embeddings, a simulated warm-start log and a scenario that uses both to `output`.

    `log` and `output` are locations, and `output` defaults to a directory in the home. With
    `is_dry_run`, only the number of calls and tokens is estimated.
    """
    data = load_training_log(job, log)
    plan, client = _AugmentationPlan(data.log), LlmClient(job)
    if is_dry_run:
        return _estimate_usage(job, plan, client)
    if not find_spec("sentence_transformers"):
        raise InputError("augment needs the llm extra: pip install '.[llm]'")
    output = get_absolute_location(output or job.home / "augmented" / data.digest)
    check_replaceable(parse_location(output), _WARM_START_FILE, "an augmentation")

    with (
        job.registry.start_run(f"augment {data.name}", data.log.scenario) as run_id,
        create_temp_directory(job.home) as temp_directory,
    ):
        data.log_to_mlflow()
        with connect_to_ray():
            attributes = client.fetch_responses("items", plan.build_item_prompts())
            profiles = client.fetch_responses("users", plan.build_profile_prompts())
            choices = client.fetch_responses("choices", plan.build_choice_prompts(profiles))
        _write_embeddings(plan, attributes, temp_directory)
        simulated_log = _build_simulated_log(plan, choices)
        pq.write_table(simulated_log, temp_directory / _WARM_START_FILE)
        side_information = {
            "items": dict(zip(data.log.item_ids[1:], attributes, strict=True)),
            "groups": [
                {"users": len(group.users), "profile": profile}
                for group, profile in zip(plan.groups, profiles, strict=True)
            ],
        }
        (temp_directory / "side-information.json").write_text(
            json.dumps(side_information, indent=1)
        )
        settings = job.settings | {
            "embeddings.items": join_location(output, "item-embeddings.parquet"),
            "augment.warm_start": join_location(output, _WARM_START_FILE),
        }
        (temp_directory / _SCENARIO_FILE).write_text(yaml.safe_dump(redact_settings(settings)))
        with write_directory_atomically(parse_location(output)) as staging_directory:
            parse_location(temp_directory).copy_to(staging_directory)
        counts = {
            "calls": client.call_count,
            "invalid": client.invalid_count,
            "simulated_rows": len(simulated_log),
        }
        mlflow.log_metrics(dict(counts))
        mlflow.log_artifacts(str(temp_directory))
    scenario_location = join_location(output, _SCENARIO_FILE)
    job.print_result(
        f"Sent {client.call_count:,} new prompts. "
        f"Next: localecb train {log} --scenario {scenario_location}"
    )
    return {"run_id": run_id, "output": output, "scenario": scenario_location, **counts}


def _estimate_usage(job: Job, plan: _AugmentationPlan, client: LlmClient) -> Result:
    """Print and return the number of uncached prompts, and an estimate of their tokens."""
    profile_prompts = plan.build_profile_prompts()
    profiles = list(map(client.get_cached_response, profile_prompts))
    prompts = client.find_uncached_prompts(
        [*plan.build_item_prompts(), *profile_prompts, *plan.build_choice_prompts(profiles)]
    )
    token_count = sum(
        len(prompt.format_with_schema()) // _CHARACTERS_PER_TOKEN
        + sum(_TOKENS_PER_VALUE * (field.choice_count or 1) for field in prompt.fields)
        for prompt in prompts
    )
    endpoint = plan.history.scenario.redact_secrets().augment.endpoint
    job.print_result(
        f"{len(prompts):,} calls and about {token_count:,} tokens, "
        f"to {plan.settings.model} at {endpoint or 'this machine'}."
    )
    return {"calls": len(prompts), "tokens": token_count, "endpoint": endpoint}


def _format_item_name(log: Log, item_id: str) -> str:
    """Return the item's attributes except vectors in up to 200 characters, or else its id."""
    values = log.item_attributes.get(item_id, {}).values()
    name = ", ".join(
        text for value in values if not is_vector(value) for text in to_text_list(value)
    )
    return name[:200] or item_id


def _write_embeddings(
    plan: _AugmentationPlan, attributes: list[Response | None], directory: Path
) -> None:
    """Embed each item's name and `attributes`. A user's embedding is the mean of their items'."""
    from sentence_transformers import SentenceTransformer

    log = plan.history
    texts = [
        ". ".join([name, *(response or {}).values()])
        for name, response in zip(plan.item_names[1:], attributes, strict=True)
    ]
    encoded = SentenceTransformer(plan.settings.encoder).encode(texts, normalize_embeddings=True)
    item_embeddings = reduce_embeddings(np.asarray(encoded), log.scenario.embeddings.dimensions)
    counts = count_positives(log.user_indices, log.item_indices - 1, len(item_embeddings))
    user_embeddings = counts @ item_embeddings / np.asarray(counts.sum(1))
    user_ids = [log.user_ids[index] for index in np.unique(log.user_indices)]
    _write_embedding_file(directory, "item", log.item_ids[1:], item_embeddings)
    _write_embedding_file(directory, "user", user_ids, user_embeddings)


def _write_embedding_file(directory: Path, entity: str, ids: list[str], vectors: Floats) -> None:
    pq.write_table(
        pa.table({f"{entity}_id": ids, "embedding": list(vectors)}),
        directory / f"{entity}-embeddings.parquet",
    )


def _build_simulated_log(plan: _AugmentationPlan, choices: list[Response | None]) -> pa.Table:
    """Return a log in which each sampled user makes their group's `choices`.

    `choices` has one response per group and time slot. The timestamps are in local time, and fall
    in the calendar week that starts two weeks before that of the log's first row.
    """
    log, responses = plan.history, iter(choices)
    rng = np.random.default_rng(log.scenario.seed)
    sampling_rate = _MAX_SIMULATED_USERS / sum(len(group.users) for group in plan.groups)
    # Day 0 of the Unix epoch is a Thursday, three days after a Monday.
    monday = (log.timestamps[0] // SECONDS_PER_DAY + 3) // 7 * 7 - 3 - 14
    columns: dict[str, list[object]] = {"user_id": [], "item_id": [], "timestamp": []}
    for group in plan.groups:
        is_sampled = rng.random(len(group.users)) < sampling_rate
        user_ids = [log.user_ids[index] for index in group.users[is_sampled]]
        for time_slot, response in zip(plan.time_slots, responses, strict=False):
            for item_name in dict.fromkeys(response["choices"] if response else ()):
                days = monday + rng.choice(time_slot.days, len(user_ids))
                timestamps = days * SECONDS_PER_DAY + time_slot.midpoint_seconds
                columns["user_id"] += user_ids
                columns["item_id"] += [plan.find_item_id(group, item_name)] * len(user_ids)
                columns["timestamp"] += timestamps.tolist()
    return pa.table(columns)

"""Experiments: the ranges of the journal in which every bucket served one version."""

import secrets
from collections.abc import Mapping

from localecb.core.coverage import JournalPosition
from localecb.journal.records import Experiment, ExperimentBucket
from localecb.journal.store import IdempotencyRecord, Journal
from localecb.online.buckets import HOLDOUT, Buckets, resolve_version


def resolve_buckets(table: Buckets, aliases: Mapping[str, str]) -> list[ExperimentBucket]:
    """Return the buckets of `table` that get traffic, with each alias replaced by its version."""
    return [
        ExperimentBucket(
            bucket.name,
            bucket.share,
            None if bucket.version == HOLDOUT else resolve_version(bucket.version, aliases),
            bucket.learns or bucket.version == HOLDOUT,
        )
        for bucket in table.root
        if bucket.share
    ]


def start_experiment(journal: Journal, buckets: list[ExperimentBucket]) -> Experiment | None:
    """Record that `buckets` are served from now on, unless they already are.

    Returns the experiment, which is the same for all services on one journal. A single bucket ends
    the last experiment and returns None. If only the shares change, the salt is reused, so that a
    growing last bucket keeps its users.
    """
    buckets = buckets if len(buckets) > 1 else []
    while True:
        history = journal.find_directives(Experiment)
        position, latest = history[-1] if history else (JournalPosition(), Experiment("", "", []))
        if latest.buckets == buckets:
            return latest if buckets else None
        experiment_id = secrets.token_hex(4)
        is_same_layout = _drop_shares(latest.buckets) == _drop_shares(buckets)
        salt = latest.salt if is_same_layout else experiment_id
        # If several services append concurrently, one succeeds, and all read its record.
        idempotency = IdempotencyRecord(f"experiment after {position.offset}")
        journal.append_idempotent([(Experiment(experiment_id, salt, buckets), idempotency)])


def find_experiment(
    journal: Journal, buckets: list[ExperimentBucket]
) -> tuple[JournalPosition, Experiment] | None:
    """Return the start position and record of the last experiment with `buckets`, if any."""
    history = journal.find_directives(Experiment)
    return next((entry for entry in reversed(history) if entry[1].buckets == buckets), None)


def _drop_shares(buckets: list[ExperimentBucket]) -> list[ExperimentBucket]:
    return [bucket._replace(share=0.0) for bucket in buckets]

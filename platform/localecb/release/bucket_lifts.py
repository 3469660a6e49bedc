"""The reward and the lift of each bucket in the current traffic table's experiment."""

from dataclasses import dataclass, replace
from typing import Any

import mlflow

from localecb.evaluation.ab_test import Comparison, ExperimentTotals, read_experiment
from localecb.evaluation.intervals import Interval
from localecb.journal.records import ExperimentBucket
from localecb.online.buckets import CHAMPION, HOLDOUT, Bucket, resolve_version
from localecb.online.experiments import find_experiment, resolve_buckets
from localecb.release.versions import ModelVersions
from localecb.storage.registry import sanitize_metric_name


@dataclass(frozen=True)
class BucketResult:
    """One bucket's traffic in the experiment."""

    bucket: Bucket
    served_version: str | None
    """The version number that the bucket resolves to, or None for a holdout."""
    experiment_id: str | None = None
    """None if no service has served this table yet."""
    decision_count: int = 0
    reward: Interval | None = None
    """The reward per decision, if there are any decisions."""
    reference: ExperimentBucket | None = None
    comparison: Comparison | None = None
    """The lift over `reference`, if this is another bucket and both have decisions."""

    def to_dict(self) -> dict[str, Any]:
        """Return the bucket's row in the JSON of `localecb buckets`."""
        row = self.bucket.model_dump()
        row |= {"serves": self.served_version, "decisions": self.decision_count}
        if self.experiment_id is not None:
            row["experiment"] = self.experiment_id
        if self.reward:
            row["reward"] = self.reward._asdict()
        if self.comparison and self.reference:
            row |= {
                "lift": self.comparison.lift._asdict(),
                "verdict": self.comparison.verdict,
                "reason": self.comparison.unreliability_reason,
                "against": {"bucket": self.reference.name, "version": self.reference.version},
            }
        return row


@dataclass(frozen=True)
class BucketReport:
    """The results of all buckets, in the order of the traffic table."""

    results: list[BucketResult]
    split_mismatch: str | None = None
    """How the users per bucket contradict the table's shares, if they do."""

    def log_to_mlflow(self) -> None:
        """Record each bucket's reward and lift in the active run."""
        metrics = {}
        for result in self.results:
            lift = result.comparison.lift if result.comparison else None
            for name, interval in (("reward", result.reward), ("lift", lift)):
                for field, value in interval._asdict().items() if interval else ():
                    metrics[sanitize_metric_name(f"{result.bucket.name}/{name} {field}")] = value
        mlflow.log_metrics(metrics)


def measure_buckets(versions: ModelVersions, *, against_champion: bool = False) -> BucketReport:
    """Read the current experiment from the journal, and compare each bucket with a reference.

    The reference is the first holdout, unless there is none or `against_champion` is set. It is
    then the champion's learning bucket, or else the first bucket.
    """
    aliases, table = versions.home.registry.get_routing()
    results = [
        BucketResult(
            bucket, None if bucket.version == HOLDOUT else resolve_version(bucket.version, aliases)
        )
        for bucket in table.root
    ]
    served_buckets = resolve_buckets(table, aliases)
    if not (start_and_experiment := find_experiment(versions.journal, served_buckets)):
        return BucketReport(results)

    (start_position, experiment), scenario = start_and_experiment, versions.get_journal_scenario()
    holdouts = [b for b in served_buckets if b.version is None and not against_champion]
    champions = [b for b in served_buckets if b.version == aliases[CHAMPION] and b.learns]
    reference = [*holdouts, *champions, *served_buckets][0]
    totals = ExperimentTotals(experiment, scenario, has_holdout=bool(holdouts))
    read_experiment(versions.journal, scenario, start_position, versions.end_position, totals)
    results = [
        _add_measurements(replace(result, experiment_id=experiment.id), totals, reference)
        for result in results
    ]
    return BucketReport(results, totals.find_split_mismatch())


def _add_measurements(
    result: BucketResult, totals: ExperimentTotals, reference: ExperimentBucket
) -> BucketResult:
    name = result.bucket.name
    if not (decision_count := totals.count_decisions(name)):
        return result
    result = replace(result, decision_count=decision_count, reward=totals.estimate_reward(name))
    if name == reference.name or not totals.count_decisions(reference.name):
        return result
    comparison = totals.compare_buckets(name, reference.name)
    return replace(result, reference=reference, comparison=comparison)

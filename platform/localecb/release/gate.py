"""The promotion gate, which decides whether a version may replace the champion."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from localecb.evaluation.intervals import Interval
from localecb.model.serialization import verify_model
from localecb.online.buckets import CHALLENGER, CHAMPION
from localecb.release.bucket_lifts import BucketReport, measure_buckets
from localecb.release.evaluation import Evaluation, describe_lift, summarize_estimates
from localecb.release.home import Home
from localecb.release.loading import load_log
from localecb.release.off_policy import NoHeldOutDataError, evaluate_targets
from localecb.release.versions import ModelVersions

NOT_EVALUATED = "not judged"
"""The verdict if the gate was skipped."""
_ALLOWED_VERDICTS = ("better", "no worse")


@dataclass(frozen=True)
class PromotionDecision:
    """The gate's verdict on `version` against `champion`, and the measurements behind it."""

    version: int
    champion: int
    verdict: str
    reason: str
    lift: Interval | None = None
    """From a live bucket if that was conclusive, and otherwise from `evaluation`."""
    evaluation: Evaluation | None = None
    """The off-policy comparison, if one was run and had data."""
    buckets: BucketReport | None = None
    """The live comparison, if there is an `evaluation` and the table has several buckets."""

    @property
    def is_allowed(self) -> bool:
        """Whether the verdict is `better` or `no worse`."""
        return self.verdict in _ALLOWED_VERDICTS

    @property
    def summary(self) -> str:
        """The verdict and its reason, as MLflow's `evidence` tag stores them."""
        return f"{self.verdict}: {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their names in the JSON of `localecb promote`."""
        fields: dict[str, Any] = {"version": self.version, "champion": self.champion}
        fields |= self.evaluation.to_dict() if self.evaluation else {}
        fields |= {"lift": self.lift._asdict()} if self.lift else {}
        return fields | {"verdict": self.verdict, "reason": self.reason}


def check_promotion(
    home: Home, target: str | int = CHALLENGER, *, log: str | Path | None = None
) -> PromotionDecision:
    """Return the decision that `promote_version` would make, without a run, tag or alias change.

    `target` is a version number or an alias. `log` is a log with propensities, and defaults to the
    journal. Raises `InputError` if the version is unknown or cannot be served.
    """
    registry, versions = home.registry, ModelVersions(home)
    version, champion = registry.resolve_version(str(target)), registry.resolve_version(CHAMPION)
    if version == champion:
        return PromotionDecision(
            int(version), int(champion), NOT_EVALUATED, "it is champion already"
        )
    check_version_is_servable(versions, version)
    return decide_promotion(
        versions, version, champion, log, is_single_look=log is not None, logs_dataset=False
    )


def check_version_is_servable(versions: ModelVersions, version: str) -> None:
    """Raise `InputError` if a file of `version` is damaged, or `RankerError` if a plug-in fails."""
    verify_model(Path(versions.fetch_version(version).directory))
    versions.check_plugins(version)


def decide_promotion(
    versions: ModelVersions,
    version: str,
    champion: str,
    log: str | Path | None,
    *,
    is_single_look: bool,
    logs_dataset: bool,
) -> PromotionDecision:
    """Compare `version` with `champion`: by live buckets if conclusive, and else off-policy.

    The diversity floor applies in both cases. Unless `is_single_look`, the off-policy lift is a
    confidence sequence. If `logs_dataset`, `log` is recorded in the active MLflow run.
    """
    version_numbers = int(version), int(champion)
    if _has_learned_excluded_traffic(versions, version, champion):
        reason = "it was trained on a span that `rollback --leave-out` has since left out"
        return PromotionDecision(*version_numbers, "contaminated", reason)
    data = None if log is None else load_log(versions.home, str(log))
    if data and logs_dataset:
        data.log_to_mlflow()
    try:
        policy, champion_policy = evaluate_targets(
            versions, [version, champion], data.log if data else None
        )
    except NoHeldOutDataError as error:
        return PromotionDecision(*version_numbers, "cannot tell", str(error))

    evaluation = summarize_estimates(policy, champion_policy, is_single_look=is_single_look)
    decision = PromotionDecision(
        *version_numbers, evaluation.verdict, evaluation.reason, evaluation.lift, evaluation
    )
    _, traffic_table = versions.home.registry.get_routing()
    if len(traffic_table.root) > 1:
        decision = _apply_bucket_verdict(decision, measure_buckets(versions, against_champion=True))
    diversity_floor = champion_policy.model.scenario.release.diversity_floor
    min_diversity = diversity_floor * champion_policy.diversity
    if decision.is_allowed and policy.diversity < min_diversity:
        reason = f"its diversity is {policy.diversity:.3f}, and the floor is {min_diversity:.3f}"
        return replace(decision, verdict="too narrow", reason=reason)
    return decision


def _has_learned_excluded_traffic(versions: ModelVersions, version: str, champion: str) -> bool:
    """An excluded interval that `champion` has also learned does not count."""
    version_violations, champion_violations = (
        versions.store.find_violations(versions.fetch_version(number), versions.exclusions)
        for number in (version, champion)
    )
    return bool(version_violations - champion_violations)


def _apply_bucket_verdict(decision: PromotionDecision, report: BucketReport) -> PromotionDecision:
    """Replace the off-policy verdict if a bucket of the version has a conclusive one."""
    decision = replace(decision, buckets=report)
    conclusive_comparisons = [
        (result.bucket.name, result.comparison)
        for result in report.results
        if result.comparison
        and result.reference
        and result.served_version == str(decision.version)
        and result.reference.version == str(decision.champion)
        and result.comparison.verdict != "cannot tell"
    ]
    if not conclusive_comparisons:
        return decision
    # If the version has several buckets, a rejecting verdict takes precedence.
    name, (lift, verdict, _) = min(
        conclusive_comparisons, key=lambda entry: entry[1].verdict in _ALLOWED_VERDICTS
    )
    reason = f"in bucket {name}, {describe_lift(lift)}"
    return replace(decision, verdict=verdict, reason=reason, lift=lift)

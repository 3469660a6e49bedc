"""Off-policy evaluation of a version: its estimates, its verdict and their record in MLflow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow

from localecb.evaluation.intervals import Interval, get_verdict
from localecb.evaluation.off_policy.estimators import ESTIMATORS
from localecb.evaluation.off_policy.evaluator import TargetPolicy
from localecb.release.home import Home
from localecb.release.loading import load_log
from localecb.release.off_policy import UNIFORM, evaluate_targets
from localecb.release.versions import ModelVersions
from localecb.storage.registry import sanitize_metric_name

EVALUATION_RUN_TAG = "evaluation run"


@dataclass(frozen=True)
class Evaluation:
    """Off-policy estimates of reward per slot, compared with the champion or the logging policy."""

    verdict: str
    """`better`, `no worse`, `worse` or `cannot tell`."""
    reason: str
    estimates: dict[str, Interval]
    """The target's reward by estimator: `ips`, `snips`, `dm` and `dr`."""
    logged: Interval
    """The logging policy's reward."""
    lift: Interval
    """The relative difference in reward: 0.05 is 5% more."""
    confidence: float
    """The confidence level of the intervals."""
    decision_count: int
    effective_sample_size: float
    overlap: float
    """The mean importance weight, which is near 1 if the log covers the target's choices."""
    diversity: float
    """The effective number of items in the target's slates, as a share of the catalogue."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their names in the commands' JSON."""
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "estimates": [
                {"estimator": name, **interval._asdict()}
                for name, interval in self.estimates.items()
            ],
            "logged": self.logged._asdict(),
            "lift": self.lift._asdict(),
            **self._get_diagnostics(),
        }

    def log_to_mlflow(self) -> None:
        """Record the metrics and the verdict in the active run."""
        intervals = self.estimates | {"logged": self.logged, "lift": self.lift}
        metrics = {
            f"{name} {field}": value
            for name, interval in intervals.items()
            for field, value in interval._asdict().items()
        } | self._get_diagnostics()
        mlflow.log_metrics({sanitize_metric_name(name): value for name, value in metrics.items()})
        mlflow.set_tag("verdict", self.verdict)

    def _get_diagnostics(self) -> dict[str, float]:
        return {
            "decisions": self.decision_count,
            "effective_sample_size": self.effective_sample_size,
            "overlap": self.overlap,
            "diversity": self.diversity,
        }


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate_version`."""

    run_id: str
    target: str
    evaluation: Evaluation

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON of `localecb evaluate`."""
        return {"run_id": self.run_id, "target": self.target} | self.evaluation.to_dict()


def evaluate_version(
    home: Home, target: str | int, *, log: str | Path | None = None
) -> EvaluationResult:
    """Estimate the reward of `target` against the logging policy, in a new MLflow run.

    `target` is a version number, an alias or "uniform". `log` is a log with propensities, and
    defaults to the journal. Raises `InputError` if it has no decisions from after the training.
    """
    registry, target = home.registry, str(target)
    with registry.start_run(f"evaluate {target}") as run_id:
        data = None if log is None else load_log(home, str(log))
        if data:
            data.log_to_mlflow()
        (policy,) = evaluate_targets(ModelVersions(home), [target], data.log if data else None)
        evaluation = summarize_estimates(policy)
        evaluation.log_to_mlflow()
        if target != UNIFORM:
            registry.set_version_tag(registry.resolve_version(target), EVALUATION_RUN_TAG, run_id)
    return EvaluationResult(run_id, target, evaluation)


def summarize_estimates(
    policy: TargetPolicy, champion: TargetPolicy | None = None, *, is_single_look: bool = True
) -> Evaluation:
    """Compare the estimates of `policy` with those of `champion`, or else the logging policy.

    Unless `is_single_look`, the lift is a confidence sequence, which stays valid if it is computed
    again on more data.
    """
    estimates, settings = policy.estimates, policy.model.scenario.release
    reference = champion.estimates if champion else None
    lift = estimates.estimate_lift(reference, is_single_look=is_single_look)
    unreliability_reason = estimates.find_unreliability_reason() or (
        reference.find_unreliability_reason() if reference else None
    )
    reference_name = "the champion" if champion else "the logging policy"
    return Evaluation(
        verdict="cannot tell" if unreliability_reason else get_verdict(lift, settings.margin),
        reason=unreliability_reason or f"against {reference_name}, {describe_lift(lift)}",
        estimates={name: estimates.estimate_reward(name) for name in ESTIMATORS},
        logged=estimates.estimate_reward("logged"),
        lift=lift,
        confidence=settings.confidence,
        decision_count=estimates.decision_count,
        effective_sample_size=estimates.effective_sample_size,
        overlap=estimates.overlap,
        diversity=policy.diversity,
    )


def describe_lift(lift: Interval) -> str:
    """Format `lift` as a clause of a verdict's reason."""
    return f"the lift is {lift.value:+.1%}, from {lift.low:+.1%} to {lift.high:+.1%}"

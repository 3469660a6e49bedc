"""Moving the `champion` alias if the gate allows, and recording the decision in MLflow."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlflow

from localecb.errors import PromotionRejectedError
from localecb.journal.records import AcceptedGap
from localecb.journal.store import JournalGapError
from localecb.online.buckets import CHALLENGER, CHAMPION, PREVIOUS
from localecb.release.evaluation import EVALUATION_RUN_TAG
from localecb.release.gate import (
    NOT_EVALUATED,
    PromotionDecision,
    check_version_is_servable,
    decide_promotion,
)
from localecb.release.home import Home
from localecb.release.versions import ModelVersions

REPLACED_TAG = "replaced"
"""On a promoted version, the number of the champion that it replaced."""


@dataclass(frozen=True)
class PromotionResult:
    """The result of `promote_version`. It has no run or decision if `version` was the champion."""

    version: int
    champion: int
    """The champion after the call. `decision.champion` is the one before it."""
    is_promoted: bool
    is_forced: bool
    run_id: str | None = None
    decision: PromotionDecision | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON of `localecb promote`."""
        fields: dict[str, Any] = {
            "version": self.version,
            "champion": self.champion,
            "promoted": self.is_promoted,
            "forced": self.is_forced,
        }
        if self.decision:
            fields |= {"run_id": self.run_id} | self.decision.to_dict()
        return fields | {"champion": self.champion}


class GateRejectedError(PromotionRejectedError):
    """A rejection by `promote_version`. `promotion` is the typed form of `result`."""

    def __init__(self, message: str, promotion: PromotionResult) -> None:
        super().__init__(message, promotion.to_dict())
        self.promotion = promotion

    def __reduce__(self) -> tuple[Any, ...]:
        # An orchestrator may pickle the error to return it from a worker process.
        return type(self), (str(self), self.promotion)


def promote_version(
    home: Home,
    target: str | int = CHALLENGER,
    *,
    log: str | Path | None = None,
    force: bool = False,
) -> PromotionResult:
    """Make `target`, a version number or an alias, the champion if the gate allows.

    `log` is a log with propensities, and defaults to the journal. `force` skips the gate, but not
    the check of the version's files and plug-ins, which raises `InputError`. A rejection raises
    `PromotionRejectedError`. Either way the decision is recorded in a new MLflow run.
    """
    # The journal grows, so repeated calls on it would eventually pass a fixed-sample test by luck.
    return run_promotion(home, str(target), log, force=force, is_single_look=log is not None)


def run_promotion(
    home: Home, target: str, log: str | Path | None, *, force: bool, is_single_look: bool
) -> PromotionResult:
    """Implement `promote_version`. Set `is_single_look` only if the version is evaluated once."""
    registry, versions = home.registry, ModelVersions(home)
    version, champion = registry.resolve_version(target), registry.resolve_version(CHAMPION)
    if version == champion:
        return PromotionResult(int(version), int(champion), is_promoted=False, is_forced=force)
    check_version_is_servable(versions, version)
    with registry.start_run(f"promote version {version}") as run_id:
        if force:
            decision = PromotionDecision(int(version), int(champion), NOT_EVALUATED, "--force")
        else:
            decision = decide_promotion(
                versions, version, champion, log, is_single_look=is_single_look, logs_dataset=True
            )
        if decision.evaluation:
            decision.evaluation.log_to_mlflow()
        if decision.buckets:
            decision.buckets.log_to_mlflow()
        is_promoted = False
        if force or decision.is_allowed:
            with versions.journal.lock_releases():
                champion = registry.resolve_version(CHAMPION)
                if reason := _find_concurrent_change(versions, decision, champion):
                    decision = replace(decision, verdict="outdated", reason=reason)
                else:
                    _move_aliases(versions, decision)
                    champion, is_promoted = version, True
        mlflow.set_tags(
            {
                "outcome": "promoted" if is_promoted else "refused",
                "verdict": decision.verdict,
                "forced": force,
                "evidence": decision.summary,
            }
        )
        registry.set_version_tag(version, EVALUATION_RUN_TAG, run_id)

    result = PromotionResult(int(version), int(champion), is_promoted, force, run_id, decision)
    if is_promoted:
        return result
    if decision.verdict == "outdated":
        advice = "run `promote` again"
    else:
        advice = "give it live traffic with `localecb buckets`, or use --force"
    raise GateRejectedError(
        f"version {version} stays as it is ({decision.summary}); {advice}", result
    )


def _find_concurrent_change(
    versions: ModelVersions, decision: PromotionDecision, current_champion: str
) -> str | None:
    """Describe a promotion or rollback that ran during the evaluation and must not be undone."""
    if int(current_champion) != decision.champion:
        change = f"from version {decision.champion} to {current_champion}"
        return f"the champion changed {change} meanwhile"
    if versions.exclusions != versions.journal.get_exclusions():
        return "a span of the journal was left out meanwhile"
    return None


def _move_aliases(versions: ModelVersions, decision: PromotionDecision) -> None:
    home, registry = versions.home, versions.home.registry
    version, champion = str(decision.version), str(decision.champion)
    stored_version = versions.fetch_version(version)
    try:
        versions.store.find_earliest_offset(stored_version)
    except JournalGapError:
        home.hooks.log_message(
            f"Version {version} goes on without the traffic that retention has trimmed."
        )
        versions.journal.append([AcceptedGap(stored_version.key)])
    registry.set_version_tag(version, REPLACED_TAG, champion)
    registry.set_alias(PREVIOUS, champion, f"replaced by version {version}")
    registry.set_alias(CHAMPION, version, decision.summary)
    if registry.get_aliases().get(CHALLENGER) == version:
        registry.delete_alias(CHALLENGER)

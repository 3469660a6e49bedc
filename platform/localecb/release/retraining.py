"""The daily job: add other interfaces' feedback, train on the journal, and apply the gate."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from localecb.errors import InputError
from localecb.filesystem.paths import compute_digest, find_files
from localecb.online.buckets import CHAMPION
from localecb.release.candidate import train_candidate
from localecb.release.gate import NOT_EVALUATED
from localecb.release.home import Home
from localecb.release.promotion import GateRejectedError, PromotionResult, run_promotion
from localecb.release.transfer import TransferResult, transfer_feedback
from localecb.release.versions import ModelVersions
from localecb.storage.retention import Retention, select_checkpoints

_INPUTS_TAG = "retrained on"
"""On a retrained version, a digest of the journal, log and settings that it was trained with."""
_RETAINED_VERSION_COUNT = 3
"""This many of the newest retrained versions are retained, for a bucket or a rollback."""


@dataclass(frozen=True)
class RetrainingResult:
    """The result of `retrain_champion`."""

    run_id: str
    transfer: TransferResult | None
    """None unless `other_interfaces` was passed."""
    version: int | None = None
    """None if the journal has too few new decisions to train on."""
    promotion: PromotionResult | None = None
    """None if there is no `version`, or if it has had an alias before and is not the champion."""
    rejection_reason: str | None = None
    """Why `version` is not the champion, if it is not."""
    deleted_versions: list[int] = field(default_factory=list)

    @property
    def is_promoted(self) -> bool:
        """Whether this call made `version` the champion."""
        return self.promotion is not None and self.promotion.is_promoted

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON of `localecb retrain`."""
        fields: dict[str, Any] = {
            "run_id": self.run_id,
            "added": self.transfer.added_count if self.transfer else 0,
            "version": self.version,
            "promoted": self.is_promoted,
        }
        if self.version is None:
            return fields
        if self.promotion:
            fields |= self.promotion.to_dict()
        else:
            fields |= {"verdict": NOT_EVALUATED, "reason": "it was released"}
        return fields | {"run_id": self.run_id, "deleted": self.deleted_versions}


def retrain_champion(
    home: Home,
    *,
    log: str | Path | None = None,
    other_interfaces: str | Path | None = None,
    held_out: float = 0.2,
) -> RetrainingResult:
    """Train a version on the journal, promote it if the gate allows, and delete old ones.

    `log` is trained on too, unless the champion already was. `other_interfaces` is a log that is
    first added to the journal. `held_out` is the share of the new decisions that the gate evaluates
    on. A repeated call with unchanged inputs reuses the version. A rejection by the gate is normal
    for a scheduled job, so it is returned in `rejection_reason` and not raised.
    """
    if not 0 < held_out < 1:
        raise InputError(f"held_out must be between 0 and 1, not {held_out}", "held_out")
    home.registry.resolve_version(CHAMPION)
    with home.registry.start_run("retrain") as run_id:
        transfer = transfer_feedback(home, other_interfaces) if other_interfaces else None
        versions = ModelVersions(home)
        version = _find_or_train_version(versions, str(log) if log else None, held_out)
        if version is None:
            return RetrainingResult(run_id, transfer)
        promotion, rejection_reason = _promote_unless_replaced(home, version)
        deleted_versions = _delete_old_versions(versions)
    return RetrainingResult(
        run_id, transfer, int(version), promotion, rejection_reason, deleted_versions
    )


def _find_or_train_version(versions: ModelVersions, log: str | None, held_out: float) -> str | None:
    """Return an earlier run's version for the same inputs, or else a new one with no alias."""
    home, journal = versions.home, versions.journal
    totals = journal.get_totals_at(versions.end_position.offset)
    log_digest = log and compute_digest(find_files(log))
    traffic = journal.identity, totals.decision_count, totals.feedback_count, versions.exclusions
    inputs = repr((traffic, log_digest, held_out, home.settings))
    inputs_digest = hashlib.sha256(inputs.encode()).hexdigest()[:16]
    for version, entry in home.registry.list_versions().items():
        if entry.tags.get(_INPUTS_TAG) == inputs_digest:
            home.hooks.log_message(f"Version {version} was trained on all this already.")
            return version

    # The newest decisions are held out, since the gate uses only what the version has not learned.
    start_offset = versions.store.find_earliest_offset(versions.fetch_version(CHAMPION))
    learned_count = journal.get_totals_at(start_offset).decision_count
    held_out_count = max(round(held_out * (totals.decision_count - learned_count)), 1)
    end_offset = journal.find_offset_by_total(
        "decision_count", totals.decision_count - held_out_count
    )
    if journal.get_totals_at(end_offset).decision_count <= learned_count:
        return None
    return train_candidate(versions, log, log_digest, end_offset, {_INPUTS_TAG: inputs_digest})


def _promote_unless_replaced(home: Home, version: str) -> tuple[PromotionResult | None, str | None]:
    """Return the promotion and the reason for a rejection. A rerun must not undo a rollback."""
    registry = home.registry
    if registry.resolve_version(CHAMPION) != version and registry.has_had_alias(version):
        return None, f"version {version} has been released before, and was replaced"
    try:
        return run_promotion(home, version, None, force=False, is_single_look=True), None
    except GateRejectedError as error:
        return error.promotion, str(error)


def _delete_old_versions(versions: ModelVersions) -> list[int]:
    """Delete the retrained versions, except those in use, the newest, and rollback checkpoints."""
    registry, store = versions.home.registry, versions.store
    retrained_numbers = [
        number for number, entry in registry.list_versions().items() if _INPUTS_TAG in entry.tags
    ]
    released_versions = [
        registry.fetch_version(number)
        for number in retrained_numbers
        if registry.has_had_alias(number)
    ]
    retention = Retention(store, versions.get_scenario().serving.retention_days, is_local=True)
    checkpoints = select_checkpoints(
        [version for version in released_versions if store.find_start_offset(version) is not None],
        lambda version: store.get_coverage(version).traffic.timestamp or version.created_at,
        retention.checkpoint_period_seconds,
        None,
    )
    protected_numbers = registry.get_versions_in_use() | {version.number for version in checkpoints}
    expired_numbers = [
        number
        for number in retrained_numbers[:-_RETAINED_VERSION_COUNT]
        if number not in protected_numbers
    ]
    for number in expired_numbers:
        registry.delete_version(number)
    return list(map(int, expired_numbers))

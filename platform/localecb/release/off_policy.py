"""Running frozen versions over the decisions of a log or the journal that none was trained on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from localecb.core.coverage import JournalCoverage
from localecb.core.types import ItemStatus
from localecb.errors import InputError
from localecb.evaluation.off_policy.evaluator import (
    TargetPolicy,
    build_uniform_policy,
    evaluate_policies,
)
from localecb.evaluation.off_policy.logged_decisions import (
    JournalDecisionConverter,
    iter_logged_decisions,
)
from localecb.journal.reader import NO_DECISIONS, scan_journal
from localecb.journal.records import Change
from localecb.journal.reward_join import ClosedDecision
from localecb.logs.log import Log
from localecb.model.catalogue import CatalogueEntry
from localecb.model.model import Model
from localecb.model.serialization import read_catalogue, read_manifest
from localecb.online.buckets import CHAMPION
from localecb.online.learner import Learner
from localecb.pipeline.training import with_position_bias
from localecb.release.versions import ModelVersions

UNIFORM = "uniform"
"""The target that shows every eligible item with the same probability."""
_MAX_PENDING_DECISIONS = 2000


class NoHeldOutDataError(InputError):
    """The log or the journal has no decisions from after the targets' training data."""


def evaluate_targets(
    versions: ModelVersions, targets: Sequence[str], log: Log | None
) -> list[TargetPolicy]:
    """Estimate the reward of each of `targets` on the same decisions, from `log` or the journal.

    A target is a version number, an alias or `UNIFORM`. Only decisions that no target has learned
    are used. Raises `NoHeldOutDataError` if there are none.
    """
    if log is None:
        policies = _evaluate_on_journal(versions, targets)
    else:
        policies = _evaluate_on_log(versions, targets, log)
    if not policies[0].estimates.decision_count:
        source = "the journal has no closed decisions" if log is None else "the log has no rows"
        raise NoHeldOutDataError(
            f"{source} from after the target's training, and only such data can evaluate it"
        )
    return policies


def _get_training_end(versions: ModelVersions, target: str) -> float:
    """Return the timestamp of the last row that the version has learned."""
    version = versions.fetch_version(target)
    manifest = read_manifest(Path(version.directory))
    # A row dated after the version's creation has a wrong timestamp.
    last_row_timestamp = min(manifest["clock"]["paused_at"] or 0.0, version.created_at)
    # A retrained version or a snapshot has also learned blocks of the journal since that row.
    last_block_timestamp = (
        manifest["blocks"] and versions.store.get_coverage(version).traffic.timestamp
    )
    return max(last_row_timestamp, last_block_timestamp or 0.0)


def _load_model_at_offset(versions: ModelVersions, target: str, offset: int) -> Model:
    """Load a version and replay the journal up to `offset`, as a service would."""
    learner = versions.load_learner(target, offset)
    learner.learn_block()
    learner.record_coverage(versions.journal)
    return learner.model


def _evaluate_on_log(
    versions: ModelVersions, targets: Sequence[str], log: Log
) -> list[TargetPolicy]:
    """The versions first learn the journal up to the first held-out row, if it is retained."""
    registered_targets = [target for target in targets if target != UNIFORM]
    training_ends = [_get_training_end(versions, target) for target in registered_targets]
    held_out_log = log.take(log.timestamps > max(training_ends, default=-1.0))
    if log.feature_indices is not None:
        versions.home.hooks.log_message(
            "A request's candidate features are used only if the log has a row for each item. "
            "To evaluate with the features of all candidates, use the journal."
        )
    models: dict[str, Model] = {}
    if registered_targets:
        first_timestamp = held_out_log.timestamps.min(initial=np.inf)
        offset = versions.journal.find_totals_before(first_timestamp).offset
        min_offset = max(
            versions.store.find_earliest_offset(versions.fetch_version(target))
            for target in registered_targets
        )
        is_replayable = len(held_out_log) and offset >= max(min_offset, 1)
        for target in registered_targets:
            models[target] = (
                _load_model_at_offset(versions, target, offset)
                if is_replayable
                else versions.load_trained_model(target)
            )
    scenario = with_position_bias(log)
    entries = [CatalogueEntry(item_id, ItemStatus.LISTED, {}) for item_id in log.item_ids[1:]]
    policies = [
        TargetPolicy(models.get(target) or build_uniform_policy(scenario, entries))
        for target in targets
    ]
    evaluate_policies(policies, iter_logged_decisions(held_out_log), scenario.reward.position_bias)
    return policies


def _find_split_offset(versions: ModelVersions, targets: Sequence[str]) -> int:
    """Return the lowest offset at which all `targets` load and that follows their training data."""
    journal = versions.journal
    offsets = [journal.get_trimmed_totals().offset]
    for target in targets:
        version = versions.fetch_version(target)
        coverage = versions.store.get_coverage(version)
        offsets += [versions.store.find_earliest_offset(version), coverage.overlap_offset]
        if not coverage.traffic.offset:
            # A log that is not an export may still contain journal traffic, up to its last row.
            offsets.append(journal.find_totals_before(_get_training_end(versions, target)).offset)
    return max(offsets)


def _evaluate_on_journal(versions: ModelVersions, targets: Sequence[str]) -> list[TargetPolicy]:
    """The versions learn the journal up to a common offset, and are evaluated on the rest."""
    journal, end = versions.journal, versions.end_position
    scenario = versions.get_journal_scenario()
    registered_targets = [target for target in targets if target != UNIFORM]
    split_offset = _find_split_offset(versions, registered_targets)
    models = {
        target: _load_model_at_offset(versions, target, split_offset)
        for target in registered_targets
    }
    if UNIFORM in targets:
        entries = read_catalogue(Path(versions.fetch_version(CHAMPION).directory))
        models[UNIFORM] = build_uniform_policy(scenario, entries)
    policies = [TargetPolicy(models[target]) for target in targets]
    # A frozen learner still applies changes, so each decision sees the catalogue as of its closing.
    frozen_learners = [
        Learner.from_model(policy.model, journal, learns=False) for policy in policies
    ]
    for learner in frozen_learners:
        learner.replay_journal(journal, split_offset)

    trained_decision_hashes = np.unique(
        np.concatenate([NO_DECISIONS, *(m.trained_decision_hashes for m in models.values())])
    )
    model_positions = [
        model.journal_coverage.get(journal.identity, JournalCoverage()).traffic
        for model in models.values()
    ]
    latest_position = max(
        [journal.get_position(split_offset), *model_positions],
        key=lambda position: position.timestamp or 0,
    )
    coverage = JournalCoverage(latest_position._replace(offset=split_offset), end)
    converter, position_bias = JournalDecisionConverter(), scenario.reward.position_bias
    pending_decisions, applied_offset = list[ClosedDecision](), split_offset
    for batch, event in scan_journal(
        journal, scenario, coverage, end, trained_decision_hashes, includes_open=True
    ):
        pending_decisions += event if isinstance(event, list) else ()
        has_changes = batch.offset > applied_offset and any(
            isinstance(record, Change) for record in batch.records
        )
        if has_changes or len(pending_decisions) >= _MAX_PENDING_DECISIONS:
            evaluate_policies(
                policies, converter.convert_decisions(pending_decisions), position_bias
            )
            pending_decisions = []
        if has_changes:
            for learner in frozen_learners:
                learner.apply_batch(batch)
        applied_offset = max(applied_offset, batch.offset)
    evaluate_policies(policies, converter.convert_decisions(pending_decisions), position_bias)
    return policies

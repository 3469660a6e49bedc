"""Adding feedback from other interfaces to the journal, idempotently."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow

from localecb.filesystem.paths import compute_digest, find_files
from localecb.journal.records import Transfer
from localecb.journal.store import IdempotencyRecord, Journal
from localecb.logs.interface_transfer import read_links, split_by_interface, transform_feedback
from localecb.logs.loading import read_files
from localecb.logs.log import Log
from localecb.pipeline.learning import LabeledDecision
from localecb.release.home import Home
from localecb.release.versions import ModelVersions

_ROWS_PER_RECORD = 5000


@dataclass(frozen=True)
class TransferResult:
    """The result of `transfer_feedback`."""

    run_id: str
    outcome_count: int
    added_count: int
    """The number of outcomes that were not in the journal yet."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON of `localecb transfer`."""
        return {"run_id": self.run_id, "outcomes": self.outcome_count, "added": self.added_count}


def transfer_feedback(home: Home, log: str | Path) -> TransferResult:
    """Append the rows of `log` that come from other interfaces to the journal, in a new run."""
    versions, sources = ModelVersions(home), find_files(str(log))
    # The champion's scenario has the columns, the links and the service's click rate.
    scenario = versions.get_journal_scenario().with_settings(home.settings)
    links, journal = read_links(scenario, sources[0]), versions.journal
    erasures = {journal.identity: journal.get_erasures()}
    outcome_count = added_count = 0
    with home.registry.start_run(f"transfer {sources[0].name}", scenario) as run_id:
        for source in sources:
            table, rejected_rows = read_files([source], scenario, erasures)
            if len(rejected_rows):
                first_reason = rejected_rows["reason"][0]
                home.hooks.log_message(
                    f"{source.name}: {len(rejected_rows):,} rejected: {first_reason}, ..."
                )
            _, other_interface_rows = split_by_interface(table, scenario)
            if len(transformed_rows := transform_feedback(other_interface_rows, links, scenario)):
                outcomes = Log.from_table(transformed_rows, scenario)
                added_count += _append_outcomes(journal, outcomes, compute_digest([source]))
                outcome_count += len(outcomes)
        mlflow.log_metrics({"outcomes": outcome_count, "added": added_count})
    return TransferResult(run_id, outcome_count, added_count)


def _append_outcomes(journal: Journal, outcomes: Log, file_digest: str) -> int:
    """Append `outcomes` in chunks, and return the number of rows that were new.

    A chunk's idempotency key is `file_digest` and its start index, so a rerun adds no duplicates.
    """
    added_count = 0
    for start in range(0, len(outcomes), _ROWS_PER_RECORD):
        row_indices = range(start, min(start + _ROWS_PER_RECORD, len(outcomes)))
        record = Transfer([_make_labeled_decision(outcomes, index) for index in row_indices])
        idempotency_record = IdempotencyRecord(f"transfer {file_digest} {start}")
        (existing_record,) = journal.append_idempotent([(record, idempotency_record)])
        added_count += 0 if existing_record else len(row_indices)
    return added_count


def _make_labeled_decision(log: Log, row_index: int) -> LabeledDecision:
    max_reward = log.scenario.reward.range[1]
    features = log.get_candidate_features(row_index)
    return LabeledDecision(
        user_id=log.user_ids[log.user_indices[row_index]] or None,
        timestamp=float(log.timestamps[row_index]),
        utc_offset_minutes=int(log.utc_offset_minutes[row_index]),
        context=log.contexts[log.context_indices[row_index]],
        candidates=None,
        item_ids=[log.item_ids[log.item_indices[row_index]]],
        positions=[0 if log.positions is None else int(log.positions[row_index])],
        rewards=[max_reward if log.rewards is None else float(log.rewards[row_index])],
        features=[features] if features else None,
    )

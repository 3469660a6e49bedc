"""Loading a log for a job, and recording it as the input of an MLflow run."""

from typing import NamedTuple

import mlflow
from mlflow.entities import Dataset, DatasetInput

from localecb.filesystem.paths import compute_digest, find_files
from localecb.logs.cleaning import format_json_lines
from localecb.logs.loading import build_log, read_files
from localecb.logs.log import Log
from localecb.online.reconciliation import (
    JournalChanges,
    drop_erased_profiles,
    read_journal_changes,
)
from localecb.release.home import Home
from localecb.release.versions import ModelVersions


class LoadedLog(NamedTuple):
    """A log with the name and the digest of its files."""

    log: Log
    name: str
    digest: str
    rejected_jsonl: str
    """The rejected rows, as JSON Lines."""
    facts: JournalChanges | None = None
    """The journal's erasures and attribute updates. `log` excludes the erased users."""

    def log_to_mlflow(self) -> None:
        """Record the dataset, its sizes and its rejected rows in the active run."""
        run = mlflow.active_run()
        assert run is not None
        dataset = Dataset(self.name, self.digest, "local", "{}")
        mlflow.MlflowClient().log_inputs(run.info.run_id, [DatasetInput(dataset)])
        mlflow.set_tag("data digest", self.digest)
        log = self.log
        sizes = {"rows": len(log), "users": len(log.user_ids) - 1, "items": len(log.item_ids) - 1}
        mlflow.log_metrics({name: float(size) for name, size in sizes.items()})
        if self.rejected_jsonl:
            mlflow.log_text(self.rejected_jsonl, "rejected rows.jsonl")


def load_training_log(home: Home, location: str) -> LoadedLog:
    """Load the log at `location` without the users that the home's journal, if any, has erased."""
    if not home.has_journal():
        return load_log(home, location)
    versions = ModelVersions(home)
    return load_log(home, location, read_journal_changes(versions.journal, versions.end_position))


def load_log(home: Home, location: str, facts: JournalChanges | None = None) -> LoadedLog:
    """Load the log at `location`, a file, directory, glob or URI, with the home's settings.

    Drops the rows and profiles that `facts.erasures` covers. An invalid log raises `InputError`.
    """
    sources = find_files(location)
    files = home.hooks.prepare_files(sources, home.settings)
    erasures = {facts.journal.identity: facts.erasures} if facts and facts.erasures else {}
    table, rejected_rows = read_files(files, home.scenario, erasures)
    for first_row in rejected_rows[:1].to_pylist():
        example = f"{first_row['file']}, line {first_row['line']}: {first_row['reason']}"
        home.hooks.log_message(
            f"Rows rejected: {len(rejected_rows):,}, listed in the MLflow run. "
            f"The first is {example}"
        )
    log = build_log(table, home.scenario, sources[0])
    log = drop_erased_profiles(log, facts.erasures) if facts else log
    if home.scenario.columns.context is None and log.scenario.columns.context:
        home.hooks.log_message(f"Context fields found: {', '.join(log.scenario.columns.context)}")
    feature_names = log.scenario.columns.candidate_features
    if home.scenario.columns.candidate_features is None and feature_names:
        home.hooks.log_message(f"Candidate features found: {', '.join(feature_names)}")
    name = sources[0].name + (f" and {len(sources) - 1:,} more" if len(sources) > 1 else "")
    return LoadedLog(log, name, compute_digest(sources), format_json_lines(rejected_rows), facts)

"""`train`: fit a log and register the result as a model version."""

from collections.abc import Mapping

from localecb.online.buckets import CHALLENGER, CHAMPION
from localecb.release import training
from localecb.release.loading import LoadedLog
from localecb_jobs.data.job_home import open_job_home
from localecb_jobs.data.loading import load_training_log
from localecb_jobs.runtime.context import Job, Result


def run_train(job: Job, log: str) -> Result:
    """Train on the log at the location `log`, and register a version with an alias."""
    data = load_training_log(job, log)
    with job.registry.start_run(f"train on {data.name}") as run_id:
        return {"run_id": run_id} | assign_alias(job, fit_and_register(job, data))


def fit_and_register(job: Job, data: LoadedLog, tags: Mapping[str, str] = {}) -> str:
    """Train on `data` in the active MLflow run, and return the new version's number."""
    return training.fit_and_register(open_job_home(job), data, tags)


def assign_alias(job: Job, version: str) -> Result:
    """Make `version` the challenger, unless it is the first version and so already champion."""
    registry = job.registry
    alias = CHAMPION if registry.get_aliases()[CHAMPION] == version else CHALLENGER
    if alias == CHALLENGER:
        registry.set_alias(CHALLENGER, version, "newly trained")
    next_command = "localecb serve" if alias == CHAMPION else "localecb promote"
    job.print_result(
        f"Registered {registry.name} version {version} as {alias}. Next: {next_command}"
    )
    return {
        "version": int(version),
        "alias": alias,
        "model_uri": f"models:/{registry.name}/{version}",
    }

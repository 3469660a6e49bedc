"""Loads a log for a job, printing its warnings and preparing large raw files on Ray."""

from localecb.release import loading
from localecb.release.loading import LoadedLog
from localecb_jobs.data.job_home import open_job_home
from localecb_jobs.runtime.context import Job


def load_log(job: Job, location: str) -> LoadedLog:
    """Load the log at `location`: a file, directory, glob or object-store URI."""
    return loading.load_log(open_job_home(job), location)


def load_training_log(job: Job, location: str) -> LoadedLog:
    """Load the log at `location`, without the users that the scenario's journal has erased."""
    return loading.load_training_log(open_job_home(job), location)

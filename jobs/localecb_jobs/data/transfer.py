"""`transfer`: add a batch of other interfaces' feedback to the journal, idempotently."""

from localecb.release.transfer import TransferResult, transfer_feedback
from localecb_jobs.data.job_home import open_job_home
from localecb_jobs.runtime.context import Job, Result


def run_transfer(job: Job, log: str) -> Result:
    """Append the rows of `log` that come from other interfaces to the journal."""
    result = transfer_feedback(open_job_home(job.resolve_model_name()), log)
    print_transfer(job, result)
    return result.to_dict()


def print_transfer(job: Job, result: TransferResult) -> None:
    """Print how many outcomes were added, and how many were duplicates."""
    duplicate_count = result.outcome_count - result.added_count
    job.print_result(
        f"Added {result.added_count:,} outcomes; {duplicate_count:,} were in the journal already."
    )

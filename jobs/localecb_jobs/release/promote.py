"""`promote`: make a version the champion if the promotion gate allows."""

from localecb.release.promotion import GateRejectedError, PromotionResult, promote_version
from localecb_jobs.data.job_home import open_job_home
from localecb_jobs.release.buckets import print_bucket_report
from localecb_jobs.release.evaluate import print_evaluation
from localecb_jobs.runtime.context import Job, Result


def run_promote(job: Job, log: str | None, target: str, force: bool) -> Result:
    """Promote `target` after evaluating it on `log` or the journal, or unevaluated if `force`.

    Raises `PromotionRejectedError` if the gate rejects it.
    """
    home = open_job_home(job.resolve_model_name())
    try:
        result = promote_version(home, target, log=log, force=force)
    except GateRejectedError as error:
        print_promotion(job, error.promotion)
        raise
    print_promotion(job, result)
    return result.to_dict()


def print_promotion(job: Job, result: PromotionResult) -> None:
    """Print the gate's measurements and the new champion. The caller prints a rejection."""
    if (decision := result.decision) is None:
        job.print_result(f"Version {result.version} is champion already.")
        return
    if decision.evaluation:
        print_evaluation(job, decision.evaluation)
    if decision.buckets:
        print_bucket_report(job, decision.buckets)
    if result.is_promoted:
        job.print_result(
            f"Version {result.version} is champion. "
            f"`localecb rollback` restores version {decision.champion}."
        )

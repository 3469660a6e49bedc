"""`retrain`: the daily job. It adds other interfaces, trains on the journal and may promote."""

from localecb.release.retraining import retrain_champion
from localecb_jobs.data.job_home import open_job_home
from localecb_jobs.data.transfer import print_transfer
from localecb_jobs.release.promote import print_promotion
from localecb_jobs.runtime.context import Job, Result


def run_retrain(job: Job, log: str | None, other_interfaces: str | None, held_out: float) -> Result:
    """Call `retrain_champion` and print its result. A rejection by the gate is not an error."""
    home = open_job_home(job.resolve_model_name())
    result = retrain_champion(home, log=log, other_interfaces=other_interfaces, held_out=held_out)
    if result.transfer:
        print_transfer(job, result.transfer)
    if result.version is None:
        job.print_result("The journal has too few new decisions to train on.")
    if result.promotion:
        print_promotion(job, result.promotion)
    if result.rejection_reason:
        job.print_result(f"Not promoted: {result.rejection_reason}")
    return result.to_dict()

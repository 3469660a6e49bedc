"""`evaluate`: off-policy estimates for a version or for `uniform`, on a log or the journal."""

from localecb.release.evaluation import Evaluation, evaluate_version
from localecb_jobs.data.job_home import open_job_home
from localecb_jobs.runtime.context import Job, Result


def run_evaluate(job: Job, log: str | None, target: str) -> Result:
    """Evaluate `target` on `log`, or on the journal if `log` is None."""
    result = evaluate_version(open_job_home(job.resolve_model_name()), target, log=log)
    print_evaluation(job, result.evaluation)
    return result.to_dict()


def print_evaluation(job: Job, evaluation: Evaluation) -> None:
    """Print the table of estimates, the sample size and the verdict."""
    intervals = evaluation.estimates | {"logged": evaluation.logged}
    job.print_table(
        f"Reward per slot, with {evaluation.confidence:.0%} intervals",
        ("", "value", "low", "high"),
        [(name, *(f"{value:.5f}" for value in interval)) for name, interval in intervals.items()],
    )
    job.print_result(
        f"{evaluation.decision_count:,} decisions; "
        f"effective sample size {evaluation.effective_sample_size:,.0f}; "
        f"overlap {evaluation.overlap:.2f}."
    )
    job.print_result(f"Verdict: {evaluation.verdict} ({evaluation.reason}).")

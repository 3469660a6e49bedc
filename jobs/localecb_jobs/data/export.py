"""`export`: write the journal as a log that `train` reads, or as Vowpal Wabbit's dsjson."""

from localecb.release.export import export_journal
from localecb_jobs.data.job_home import open_job_home
from localecb_jobs.runtime.context import Job, Result


def run_export(job: Job, output: str) -> Result:
    """Export the journal to `output`, a `.parquet` or `.dsjson` path or URI."""
    result = export_journal(open_job_home(job.resolve_model_name()), output)
    job.print_result(
        f"Wrote {result.row_count:,} rows to {output}, "
        f"up to journal offset {result.journal_offset:,}."
    )
    return result.to_dict()

"""`compact`: remove erased users' data from storage immediately."""

from localecb.journal.compaction import compact_journal
from localecb.online.buckets import CHAMPION
from localecb.release.versions import ModelVersions
from localecb.storage.erasure import erase_from_home, erase_from_remote_versions
from localecb_jobs.runtime.context import Job, Result


def run_compact(job: Job) -> Result:
    """Rewrite the journal batches, home files and registered versions that contain erased users."""
    job = job.resolve_model_name()
    versions = ModelVersions(job.base_home)
    batch_count = compact_journal(versions.journal)
    has_champion = CHAMPION in job.registry.get_aliases()
    # Unlike `get_scenario`, this works even if one of the champion's plug-ins is not installed.
    scenario = versions.get_journal_scenario() if has_champion else job.scenario
    file_count = erase_from_home(versions.store, scenario)
    file_count += erase_from_remote_versions(versions.store)
    job.print_result(
        f"Rewrote {batch_count:,} batches and {file_count:,} files that contained erased users."
    )
    return {"batches_rewritten": batch_count, "files_rewritten": file_count}

"""The `Home` that a command passes to `localecb.release`, with console output and Ray."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from localecb.filesystem.paths import StoragePath, find_files
from localecb.logs.loading import is_prepared
from localecb.release.home import Home
from localecb.release.hooks import Hooks
from localecb_jobs.data.prepare import prepare_log
from localecb_jobs.runtime.compilation import announce_compilation
from localecb_jobs.runtime.context import Job

_MAX_IN_PROCESS_BYTES = 256 * 2**20
"""Raw logs up to this size are read in this process, which takes less time than starting Ray."""


def open_job_home(job: Job) -> Home:
    """Return the home of `job`, with hooks that print progress and prepare large logs on Ray."""
    return job.base_home.with_hooks(_JobHooks(job))


class _JobHooks(Hooks):
    def __init__(self, job: Job) -> None:
        self._job = job

    def log_message(self, message: str) -> None:
        self._job.print_log(message)

    @contextmanager
    def track_training(self, row_count: int) -> Iterator[Callable[[int], None]]:
        announce_compilation(self._job)
        with self._job.track_progress("training", row_count) as advance:
            yield advance

    def prepare_files(
        self, sources: list[StoragePath], settings: dict[str, Any]
    ) -> list[StoragePath]:
        raw_sources = [source for source in sources if not is_prepared(source)]
        if sum(source.get_info().size for source in raw_sources) <= _MAX_IN_PROCESS_BYTES:
            return sources
        job = Job(self._job.home, settings, self._job.result_console, self._job.log_console)
        summary = prepare_log(job, raw_sources)
        if summary["rejected_file"]:
            job.print_log(
                f"{summary['rows_rejected']:,} rows were rejected: see {summary['rejected_file']}"
            )
        prepared_sources = [source for source in sources if source not in raw_sources]
        return [*find_files(summary["output"]), *prepared_sources]

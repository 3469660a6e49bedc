"""`rollback`: restore an earlier champion, and optionally exclude an interval of the journal."""

from collections.abc import Sequence
from datetime import datetime

import mlflow

from localecb.core.coverage import TimeInterval
from localecb.errors import InputError, PromotionRejectedError
from localecb.journal.records import Exclusion
from localecb.journal.store import JournalGapError
from localecb.online.buckets import CHAMPION, PREVIOUS
from localecb.release.gate import check_version_is_servable
from localecb.release.promotion import REPLACED_TAG
from localecb.release.versions import ModelVersions
from localecb_jobs.runtime.context import Job, Result


def run_rollback(job: Job, to: str | None, leave_out: Sequence[str] | None) -> Result:
    """Make `to`, or else `previous`, the champion, and exclude the two times of `leave_out`.

    Changes nothing if it raises: `InputError` if the version cannot be served, or
    `PromotionRejectedError` if there is no version or it was trained on an excluded interval.
    """
    job = job.resolve_model_name()
    registry, versions = job.registry, ModelVersions(job.base_home)
    registry.resolve_version(CHAMPION)
    interval = _parse_interval(leave_out, versions.journal.get_time()) if leave_out else None
    with versions.journal.lock_releases():
        champion = registry.resolve_version(CHAMPION)
        if to is None and PREVIOUS not in registry.get_aliases():
            message = "no earlier champion is recorded; name a version with --to"
            raise PromotionRejectedError(message, {"champion": int(champion)})
        version = registry.resolve_version(to or PREVIOUS)
        check_version_is_servable(versions, version)
        _check_exclusions(versions, version, interval)
        with registry.start_run(f"roll back to version {version}") as run_id:
            reason = f"rolled back from version {champion}"
            if interval:
                versions.journal.append([Exclusion(*interval)])
                reason += f", leaving out {' to '.join(leave_out or ())}"
            mlflow.set_tag("evidence", reason)
            registry.set_alias(CHAMPION, version, reason)
            replaced_version = registry.get_version_tags(version).get(REPLACED_TAG)
            if version != champion and replaced_version in registry.list_versions():
                registry.set_alias(PREVIOUS, str(replaced_version), reason)
            elif version != champion and PREVIOUS in registry.get_aliases():
                registry.delete_alias(PREVIOUS)
    job.print_result(f"Version {version} is champion.")
    return {"run_id": run_id, "version": int(version), "champion": int(version)}


def _check_exclusions(
    versions: ModelVersions, version: str, new_interval: TimeInterval | None
) -> None:
    """Reject `version` if it cannot relearn without `new_interval` and the earlier exclusions."""
    registry, champion = versions.home.registry, versions.fetch_version(CHAMPION)
    exclusions = [*versions.exclusions, *filter(None, [new_interval])]
    try:
        # An earlier exclusion that the champion violates too is no reason to keep the champion.
        tolerated_intervals = versions.store.find_violations(champion, versions.exclusions)
    except InputError:
        tolerated_intervals = set()

    def find_violations(number: str) -> set[TimeInterval]:
        violations = versions.store.find_violations(versions.fetch_version(number), exclusions)
        return violations - tolerated_intervals

    if not find_violations(version):
        return
    advice = "no release from before it is kept: run `localecb train`, and give --to challenger"
    for number in reversed(registry.list_versions()):
        try:
            if registry.has_had_alias(number) and not find_violations(number):
                advice = f"the last release that can is version {number}: give --to {number}"
                break
        except JournalGapError:
            continue
    message = (
        f"version {version} has learned from a span to leave out, and cannot relearn without it"
    )
    raise PromotionRejectedError(f"{message}; {advice}", {"champion": int(champion.number)})


def _parse_interval(bounds: Sequence[str], now: float) -> TimeInterval:
    """Parse two RFC 3339 times to timestamps. The text "now" stands for `now`."""
    try:
        times = [None if bound == "now" else datetime.fromisoformat(bound) for bound in bounds]
    except ValueError as error:
        raise InputError(
            f"--leave-out takes two RFC 3339 times, or `now`: {error}", "leave-out"
        ) from None
    start, end = (time.timestamp() if time else now for time in times)
    if not all(time.tzinfo for time in filter(None, times)) or start >= end:
        raise InputError(
            "--leave-out takes an earlier and a later time, each with Z or an offset", "leave-out"
        )
    return start, end

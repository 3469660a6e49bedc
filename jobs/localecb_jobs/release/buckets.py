"""`buckets`: set the traffic table, and show each bucket's lift."""

from collections.abc import Sequence

import mlflow
from pydantic import ValidationError

from localecb.errors import InputError
from localecb.online.buckets import CHAMPION, HOLDOUT, Buckets
from localecb.release.bucket_lifts import BucketReport, BucketResult, measure_buckets
from localecb.release.versions import ModelVersions
from localecb_jobs.runtime.context import Job, Result

_ENTRY_FORMAT = "NAME=SHARE:VERSION[:frozen], such as main=90%:champion canary=10%:challenger"


def run_buckets(job: Job, table: Sequence[str]) -> Result:
    """Set the traffic table to the entries of `table`, if any, and report each bucket's lift.

    Raises `InputError`, and keeps the current table, if an entry is malformed, or names a version
    that is unknown or whose plug-in is missing or raises.
    """
    job = job.resolve_model_name()
    registry, versions = job.registry, ModelVersions(job.base_home)
    registry.resolve_version(CHAMPION)
    with registry.start_run("set buckets" if table else "bucket lifts") as run_id:
        if table:
            buckets = parse_traffic_table(table)
            targets = [bucket.version for bucket in buckets.root if bucket.version != HOLDOUT]
            for version in dict.fromkeys(map(registry.resolve_version, targets)):
                versions.check_plugins(version)
            registry.set_buckets(buckets)
            mlflow.log_param("buckets", " ".join(table))
        report = measure_buckets(versions)
        print_bucket_report(job, report)
        report.log_to_mlflow()
    return {"run_id": run_id, "buckets": [result.to_dict() for result in report.results]}


def parse_traffic_table(entries: Sequence[str]) -> Buckets:
    """Parse `NAME=SHARE:VERSION[:frozen]` entries. Raises `InputError` for an invalid table."""
    buckets = []
    for entry in entries:
        name, _, remainder = entry.partition("=")
        share_text, _, remainder = remainder.partition(":")
        version, _, mode = remainder.partition(":")
        try:
            share = float(share_text.removesuffix("%")) / (100 if share_text.endswith("%") else 1)
        except ValueError:
            share = None
        if share is None or not version or mode not in ("", "frozen"):
            raise InputError(f"{entry!r} is not of the form {_ENTRY_FORMAT}", "buckets")
        buckets.append(
            {"name": name, "share": share, "version": version.removeprefix("v"), "learns": not mode}
        )
    try:
        return Buckets.model_validate(buckets)
    except ValidationError as error:
        raise InputError.from_validation_error(error) from None


def report_bucket_lifts(job: Job) -> list[Result]:
    """Print the buckets of the current traffic table, and return their JSON rows."""
    report = measure_buckets(ModelVersions(job.base_home))
    print_bucket_report(job, report)
    return [result.to_dict() for result in report.results]


def print_bucket_report(job: Job, report: BucketReport) -> None:
    """Print each bucket's share, version, reward, lift and verdict."""
    if report.split_mismatch:
        job.print_result(f"No verdict is given, because {report.split_mismatch}.")
    header = "", "share", "version", "decisions", "reward", "lift", ""
    job.print_table("Buckets, with reward per decision", header, map(_format_row, report.results))


def _format_row(result: BucketResult) -> tuple[str, ...]:
    bucket, lift_text, verdict = result.bucket, "", ""
    if result.comparison:
        lift, verdict, _ = result.comparison
        lift_text = f"{lift.value:+.1%} ({lift.low:+.1%} to {lift.high:+.1%})"
    return (
        bucket.name,
        f"{bucket.share:.0%}",
        f"{result.served_version or HOLDOUT}{'' if bucket.learns else ' (frozen)'}",
        f"{result.decision_count:,}",
        f"{result.reward.value:.4f}" if result.reward else "",
        lift_text,
        verdict,
    )

"""`status`: the model's versions, the journal's totals, and the running service's status."""

import os

import httpx

from localecb_jobs.release.buckets import report_bucket_lifts
from localecb_jobs.runtime.context import Job, Result
from localecb_serve.client import Client
from localecb_serve.problems import Problem

_PRINTED_COUNTERS = ("decisions", "feedback", "learned", "pending", "late", "orphaned", "duplicate")


def run_status(job: Job, url: str | None) -> Result:
    """Print the status. `url` is the service's, by default the one started from the job's home."""
    job = job.resolve_model_name()
    aliases, buckets = job.registry.get_routing()
    totals = job.open_journal().get_totals()
    result: Result = {
        "name": job.scenario.name,
        "aliases": {alias: int(version) for alias, version in aliases.items()},
        "versions": [int(version) for version in job.registry.list_versions()],
        "buckets": buckets.model_dump(),
        "journal": {
            "offset": totals.offset,
            "decisions": totals.decision_count,
            "feedback": totals.feedback_count,
        },
        "service": _fetch_service_status(job, url),
    }
    alias_text = ", ".join(f"{alias} is version {version}" for alias, version in aliases.items())
    job.print_result(
        f"{job.scenario.name}: {alias_text or 'no versions yet; run `localecb train LOG`'}."
    )
    job.print_result(
        f"The journal has {totals.decision_count:,} decisions "
        f"and {totals.feedback_count:,} feedback records."
    )
    if service_status := result["service"]:
        _print_service_status(job, service_status)
    if len(buckets.root) > 1:
        result["buckets"] = report_bucket_lifts(job)
    return result


def _fetch_service_status(job: Job, url: str | None) -> Result | None:
    """Return the service's status, or print why it is unavailable and return None."""
    url_path = job.service_url_path
    url = url or (url_path.read_text() if url_path.exists() else None)
    if url is None:
        job.print_result("No service is running from this home; name one with --url.")
        return None
    api_key = os.environ.get("LOCALECB_API_KEY") or os.environ.get("LOCALECB_ADMIN_KEY")
    try:
        with Client(url, api_key, retries=0) as client:
            return client.status()
    except (httpx.HTTPError, httpx.InvalidURL, Problem) as error:
        job.print_result(f"The status request to {url} failed: {error}")
        return None


def _print_service_status(job: Job, status: Result) -> None:
    if "learned" in status:
        rows = [
            *((name, f"{status[name]:,}") for name in _PRINTED_COUNTERS),
            ("lag", f"{status['lag']['seconds']:.1f} s"),
            ("reward per slot", f"{status['reward'] / max(status['slots'], 1):.4f}"),
            ("catalogue shown", f"{status['coverage']:.0%}"),
        ]
        job.print_table(f"Serving version {status['model_version']}", ("", ""), rows)
    if status.get("feedback_outage"):
        job.print_result("Feedback outage: decisions that receive no feedback are not learned.")
    if status["degraded"]:
        job.print_result(f"Down: {', '.join(status['degraded'])}")
    for version, failure in status.get("failures", {}).items():
        job.print_result(f"Version {version} is not running: {failure}")

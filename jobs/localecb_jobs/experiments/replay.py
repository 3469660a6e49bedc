"""`replay`: compare policies on a log, under one of the replay protocols."""

import statistics
from collections.abc import Sequence

import mlflow
import numpy as np

from localecb.evaluation.baselines import BASELINES
from localecb.evaluation.baselines.offline import OFFLINE_BASELINES
from localecb.evaluation.replay import catalogue, next_day
from localecb.evaluation.replay.policies import check_policy_name, make_policy_scenario
from localecb.evaluation.replay.runner import run_replay, warm_up_replay
from localecb.evaluation.replay.streaming import build_stream, compute_normalised_reward
from localecb.logs.log import Log
from localecb.scenario.scenario import ENSEMBLE
from localecb.storage.registry import sanitize_metric_name
from localecb_jobs.data.loading import load_log
from localecb_jobs.runtime import plots
from localecb_jobs.runtime.compilation import announce_compilation
from localecb_jobs.runtime.context import Job, Result


def run_policy_comparison(
    job: Job, log: str, policy_names: Sequence[str] | None, seed_count: int, protocol: str
) -> Result:
    """Replay the log at the location `log` with each policy, and average over `seed_count` seeds.

    `protocol` is "streaming", "next-day", "online" or "catalogue". `policy_names` defaults to the
    ensemble, with `OFFLINE_BASELINES` in the catalogue protocol and with its rankers otherwise.
    Raises `InputError` for a policy that `protocol` cannot replay.
    """
    is_catalogue = protocol == "catalogue"
    default_names = [ENSEMBLE, *OFFLINE_BASELINES] if is_catalogue else job.scenario.policy_names
    policies = list(dict.fromkeys(policy_names or default_names))
    for policy in policies:
        check_policy_name(policy, protocol)
        if policy not in OFFLINE_BASELINES:
            make_policy_scenario(policy, job.scenario)  # Loads a plug-in before the log is read.
    data = load_log(job, log)
    announce_compilation(job)
    logs = [data.log.with_settings({"seed": job.scenario.seed + i}) for i in range(seed_count)]
    with job.registry.start_run(f"replay {data.name} ({protocol})", data.log.scenario) as run_id:
        data.log_to_mlflow()
        if protocol == "streaming":
            results = _compare_streaming(job, logs, policies)
        elif is_catalogue:
            results = _compare_on_catalogue(job, logs, policies)
        else:
            results = _compare_by_day(job, logs, policies, protocol)
        mlflow.log_dict({"results": results}, "results.json")
        for result in results:
            mlflow.log_metrics(
                {
                    sanitize_metric_name(f"{result['policy']} {name}"): value
                    for name, value in result.items()
                    if name not in ("policy", "events")
                }
            )
        lead = _report_lead(job, results) if is_catalogue else {}
    return {"run_id": run_id, "protocol": protocol, "results": results, **lead}


def _compare_streaming(job: Job, logs: list[Log], policies: list[str]) -> list[Result]:
    """Return each policy's normalised accumulated reward (nar). `logs` has one log per seed."""
    streams = [build_stream(log) for log in logs]
    row_count = sum(len(stream.log) for stream in streams)
    results: list[Result] = []
    mean_curves = {}
    for policy in policies:
        warm_up_replay(streams[0], policy)
        curves, durations = [], []
        with job.track_progress(f"{policy:14}", row_count) as advance:
            for stream in streams:
                replay = run_replay(stream, policy, advance)
                curves.append(compute_normalised_reward(stream, replay.chosen_indices))
                durations.append(replay.duration_seconds)
        final_rewards = [curve[-1] for curve in curves]
        mean_curves[policy] = plots.downsample_curve(np.mean(curves, 0))
        results.append(
            {
                "policy": policy,
                "events": len(curves[0]),
                "nar": float(np.mean(final_rewards)),
                "nar_std": float(np.std(final_rewards, ddof=len(final_rewards) > 1)),
                "seconds": float(np.mean(durations)),
            }
        )
    plots.log_curves("Normalised accumulated reward", "events", "nar (random is 1)", mean_curves)
    rows = [
        (
            result["policy"],
            f"{result['events']:,}",
            *(f"{result[name]:.2f}" for name in ("nar", "nar_std", "seconds")),
        )
        for result in results
    ]
    header = "policy", "events", "nar", "±", "seconds"
    job.print_table("Streaming replay (random is 1)", header, rows)
    return results


def _compare_by_day(job: Job, logs: list[Log], policies: list[str], protocol: str) -> list[Result]:
    """Return each policy's ranking metrics on held-out days. `logs` has one log per seed."""
    evaluate, days_per_test = (
        (next_day.evaluate_online, 2) if protocol == "online" else (next_day.evaluate_next_day, 1)
    )
    test_count = len(next_day.select_test_days(logs[0], days_per_test))
    results: list[Result] = []
    for policy in policies:
        with job.track_progress(f"{policy:14}", test_count * len(logs)) as advance:
            metrics = next_day.average_metrics([evaluate(log, policy, advance) for log in logs])
        results.append({"policy": policy, **metrics, "events": int(metrics["events"])})
    rows = [
        (name, *(f"{result[name]:.4f}" for result in results)) for name in results[0] if "@" in name
    ]
    job.print_table(f"Protocol {protocol}, mean of {test_count} test(s)", ("", *policies), rows)
    return results


def _compare_on_catalogue(job: Job, logs: list[Log], policies: list[str]) -> list[Result]:
    """Return each policy's NDCG after the cuts. `logs` has one log per seed."""
    results: list[Result] = []
    rows, metric_names = [], (catalogue.NDCG, catalogue.DIVERSITY)
    for policy in policies:
        cut_count = len(catalogue.CUT_PERCENTAGES) * len(logs)
        with job.track_progress(f"{policy:17}", cut_count) as advance:
            runs = [catalogue.evaluate_catalogue(log, policy, advance) for log in logs]
        result: Result = {"policy": policy, **next_day.average_metrics(runs)}
        result["events"], setting = int(result["events"]), ""
        if baseline := OFFLINE_BASELINES.get(policy):
            name = baseline.parameter_name
            result[name] = statistics.mode(run[name] for run in runs)
            setting = f"{name}={result[name]:g}"
        results.append(result)
        values = (f"{result[name]:.4f}" for name in metric_names)
        rows.append((policy, f"{result['events']:,}", *values, setting))
    header = "policy", "slates", *metric_names, "best setting"
    job.print_table("The whole catalogue, after cuts in time", header, rows)
    return results


def _report_lead(job: Job, results: list[Result]) -> Result:
    """Print, log and return the ensemble's lead over the best baseline, if `results` has both."""
    ndcgs = {result["policy"]: result[catalogue.NDCG] for result in results}
    baseline_ndcgs = {
        name: ndcg for name, ndcg in ndcgs.items() if name in OFFLINE_BASELINES or name in BASELINES
    }
    if ENSEMBLE not in ndcgs or not baseline_ndcgs:
        return {}
    name, lead = catalogue.compute_lead(ndcgs[ENSEMBLE], baseline_ndcgs)
    if lead is None:
        job.print_result("No baseline has a hit, so the lead is undefined.")
    else:
        job.print_result(f"Lead of {ENSEMBLE} over the best baseline, {name}: {lead:+.1%}")
        mlflow.log_metric("lead", lead)
    return {"best_baseline": name, "lead": lead}

"""The `tune` command: runs a sweep, and registers a model that is trained with the best settings.

In MLflow the sweep is a parent run, with one child run per trial.
"""

import hashlib
import json
from typing import Any

import mlflow

from localecb.errors import InputError
from localecb.evaluation.replay.next_day import Metrics
from localecb.scenario import Scenario
from localecb.storage.registry import sanitize_metric_name
from localecb_jobs.data.loading import load_training_log
from localecb_jobs.runtime import plots
from localecb_jobs.runtime.compilation import compile_for_replay
from localecb_jobs.runtime.context import Job, Result
from localecb_jobs.runtime.ray_cluster import connect_to_ray
from localecb_jobs.training.train import assign_alias, fit_and_register
from localecb_tune.space import KIND_KEY, WEIGHTS_KEY, SearchSpace
from localecb_tune.sweep import TrialResult, run_sweep
from localecb_tune.trial import Objective, check_spans, evaluate_test_baselines, evaluate_test_span


def run_tuning(
    job: Job, log: str, space: str, trials: int, metric: str, min_diversity: float
) -> Result:
    """Run `trials` trials on the log at `log`, then train and register the best settings.

    `space` is a built-in search space's name or a file's path. An interrupted sweep with the same
    data, scenario, space and objective is resumed. Raises `InputError` if no trial reaches
    `min_diversity`.
    """
    objective = Objective.from_options(metric, min_diversity)
    search_space = SearchSpace.from_source(space, job.scenario)
    data = load_training_log(job, log)
    scenario = data.log.scenario
    check_spans(data.log, objective)
    identity = repr((data.digest, scenario.to_flat_dict(), search_space, objective))
    sweep_key = hashlib.sha256(identity.encode()).hexdigest()[:16]
    resumed_run_id, results = _find_interrupted_sweep(job, sweep_key)
    resumed_count = len(results)
    if resumed_run_id:
        job.print_log(f"Resuming an interrupted sweep, which had finished {resumed_count} trials.")

    with job.registry.start_run(f"sweep on {data.name}", scenario, resumed_run_id) as run_id:
        mlflow.set_tags({"sweep key": sweep_key, "objective": metric})
        if not resumed_run_id:
            data.log_to_mlflow()
        compile_for_replay(job)
        # Worker output is not relayed. A failed trial's error is raised here, and otherwise the
        # workers print only a traceback when Ray terminates them.
        with connect_to_ray(relay_output=False), job.track_progress("trials", trials) as advance:
            advance(resumed_count)

            def record_trial(result: TrialResult) -> None:
                results.append(result)
                _log_trial(job, len(results), result, search_space)
                advance(1)

            run_sweep(data.log, search_space, objective, trials, results[:], record_trial)
        _plot_trials(results, search_space, objective)
        candidate_settings = _select_candidate_settings(results, search_space, objective, scenario)
        test_metrics = {
            label: evaluate_test_span(data.log.with_settings(settings), objective)
            for label, settings in candidate_settings.items()
        }
        test_metrics |= evaluate_test_baselines(data.log, objective)
        best_settings = candidate_settings["best"]
        _log_summary(job, best_settings, test_metrics, objective)
        best_data = data._replace(log=data.log.with_settings(best_settings))
        with job.registry.start_run("train the best trial's settings"):
            version = fit_and_register(job, best_data, {"sweep run": run_id})
            registration = assign_alias(job, version)
    return {
        "run_id": run_id,
        **registration,
        "trials": len(results),
        "trials_resumed": resumed_count,
        "settings": best_settings,
        "later_span": test_metrics,
    }


def _find_interrupted_sweep(job: Job, sweep_key: str) -> tuple[str | None, list[TrialResult]]:
    """Return the id of the unfinished MLflow run with `sweep_key`, and its trials, oldest first.

    Returns (None, []) if there is no such run.
    """
    client = job.registry.client
    if not (experiment := client.get_experiment_by_name(job.scenario.name)):
        return None, []
    experiment_ids = [experiment.experiment_id]
    parents = client.search_runs(
        experiment_ids, f"tags.`sweep key` = '{sweep_key}' and attributes.status != 'FINISHED'"
    )
    if not parents:
        return None, []
    parent_id = parents[0].info.run_id
    children = client.search_runs(
        experiment_ids, f"tags.mlflow.parentRunId = '{parent_id}'", max_results=50_000
    )
    return parent_id, [
        TrialResult(*json.loads(child.data.tags["trial"]))
        for child in reversed(children)
        if "trial" in child.data.tags
    ]


def _log_trial(job: Job, trial_number: int, result: TrialResult, space: SearchSpace) -> None:
    """Log `result` as a child run. A resumed sweep reads it back from the tag "trial"."""
    with job.registry.start_run(f"trial {trial_number}"):
        mlflow.log_params(space.decode_point(result.point))
        for step, metrics in enumerate(result.checkpoint_metrics, 1):
            mlflow.log_metrics(
                {sanitize_metric_name(name): value for name, value in metrics.items()}, step=step
            )
        mlflow.set_tag("trial", json.dumps(result))


def _select_candidate_settings(
    results: list[TrialResult], space: SearchSpace, objective: Objective, scenario: Scenario
) -> dict[str, dict[str, Any]]:
    """Return, by label, the settings to evaluate on the test span.

    They are the best trial's and the untuned ones. If any trial had a fixed ensemble, they also
    include the best such trial's, as it is and with equal weights for all of its rankers.
    """

    def get_sort_key(result: TrialResult) -> tuple[bool, int, float]:
        # A trial that was stopped early was measured on fewer events, so its value is not
        # comparable. It sorts below the trials that reached more checkpoints.
        value = objective.compute_value(result.checkpoint_metrics[-1])
        return value >= 0, len(result.checkpoint_metrics), value

    sorted_results = sorted(results, key=get_sort_key, reverse=True)
    is_feasible, _, _ = get_sort_key(sorted_results[0])
    if not is_feasible:
        max_diversity = max(
            result.checkpoint_metrics[-1][objective.diversity_metric] for result in results
        )
        raise InputError(
            f"no trial reached the diversity floor of {objective.min_diversity:g}; "
            f"the highest was {max_diversity:.3f}",
            "min-diversity",
        )
    sorted_settings = [space.decode_point(result.point) for result in sorted_results]
    candidate_settings = {"best": sorted_settings[0], "untuned": {}}
    if best_fixed := next(filter(_has_fixed_ensemble, sorted_settings), None):
        ranker_names = scenario.with_settings(best_fixed).predictor_names
        equal_weights = {f"{WEIGHTS_KEY}.{name}": 1 / len(ranker_names) for name in ranker_names}
        candidate_settings["best fixed weights"] = best_fixed
        candidate_settings["equal fixed weights"] = best_fixed | equal_weights
    return candidate_settings


def _has_fixed_ensemble(settings: dict[str, Any]) -> bool:
    return settings.get(KIND_KEY) == "fixed"


def _log_summary(
    job: Job, best_settings: dict[str, Any], test_metrics: dict[str, Metrics], objective: Objective
) -> None:
    """Print `best_settings` and each candidate's `test_metrics`, and log them to MLflow."""
    names = objective.metric, objective.diversity_metric
    mlflow.log_dict(best_settings, "best settings.yaml")
    mlflow.log_metrics(
        {
            sanitize_metric_name(f"later span/{label} {name}"): metrics[name]
            for label, metrics in test_metrics.items()
            for name in names
        }
    )
    job.print_table("Best settings on the earlier span", ("", ""), best_settings.items())
    rows = [
        (label, *(f"{metrics[name]:.4f}" for name in names))
        for label, metrics in test_metrics.items()
    ]
    job.print_table("On the later span", ("", *names), rows)


def _plot_trials(results: list[TrialResult], space: SearchSpace, objective: Objective) -> None:
    """Log scatter plots of the objective's metric against diversity, and against each setting.

    The values are those of the last checkpoint that every trial reached.
    """
    checkpoint = min(len(result.checkpoint_metrics) for result in results) - 1
    metric_values, diversity_values = (
        [result.checkpoint_metrics[checkpoint][name] for result in results]
        for name in (objective.metric, objective.diversity_metric)
    )
    trial_settings = [space.decode_point(result.point) for result in results]
    colours = [
        "tab:orange" if _has_fixed_ensemble(settings) else "tab:blue" for settings in trial_settings
    ]
    legend = " (orange: fixed ensemble)" if "tab:orange" in colours else ""
    with plots.log_figure(
        "Accuracy against diversity", objective.diversity_metric + legend, objective.metric
    ) as axes:
        axes.scatter(diversity_values, metric_values, c=colours)
    for key in trial_settings[0]:
        values = [settings[key] for settings in trial_settings]
        if not all(isinstance(value, int | float) for value in values):
            values = [str(value) for value in values]
        with plots.log_figure(f"Effect of {key}", key + legend, objective.metric) as axes:
            axes.scatter(values, metric_values, c=colours)

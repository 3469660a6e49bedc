"""`reproduce`: the papers' experiments as nested MLflow runs, with seeds in parallel on Ray."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlflow
import numpy as np
from scipy import stats

from localecb.core.jit import Floats
from localecb.errors import InputError, format_suggestion
from localecb.evaluation.replay import next_day
from localecb.evaluation.replay.regret import compute_regrets, simulate_stream
from localecb.evaluation.replay.runner import run_replay, warm_up_replay
from localecb.evaluation.replay.streaming import build_stream, compute_normalised_reward
from localecb.logs.loading import read_log
from localecb.logs.log import Log
from localecb.scenario import load_scenario
from localecb.simulation.city import City
from localecb.storage.registry import sanitize_metric_name
from localecb_jobs.data.loading import load_log
from localecb_jobs.experiments.definitions import Experiment, Variant, define_experiments
from localecb_jobs.runtime import plots
from localecb_jobs.runtime.compilation import compile_for_replay
from localecb_jobs.runtime.context import Job, Result
from localecb_jobs.runtime.ray_cluster import connect_to_ray

_EARLY_EVENT_COUNT = 10_000
_REGRET_USER_COUNT, _REGRET_EVENT_COUNT, _REGRET_DAY_COUNT = 100, 200_000, 56
_PRESET_ITEM_COUNTS, _PRESET_VISIT_COUNT = {"menu": 300, "theme": 150}, 30_000


class TrialResult(NamedTuple):
    """The measurements of one variant with one seed."""

    metrics: dict[str, float]
    curve: tuple[Floats, Floats] | None = None
    """Event counts, and the nar or the accumulated regret at each."""
    singular_values: Floats | None = None
    """Of HyperBandit's preference matrices, with one row per period."""

    @property
    def primary_metric(self) -> str:
        """The name of the first metric, on which variants are compared."""
        return next(iter(self.metrics))


def run_reproduce(
    job: Job, log: str, experiment_names: Sequence[str] | None, seed_count: int
) -> Result:
    """Run the experiments in `experiment_names`, by default all, on the log at the location `log`.

    Each variant runs with `seed_count` seeds. Raises `InputError` for an unknown experiment.
    """
    definitions = define_experiments(job.scenario)
    for name in experiment_names or ():
        if name not in definitions:
            suggestion = format_suggestion(name, definitions)
            raise InputError(f"no experiment named {name!r}; {suggestion}", "only")
    data = load_log(job, log)
    settings = data.log.scenario.to_flat_dict()
    experiments = {name: definitions[name] for name in experiment_names or definitions}
    for name, experiment in list(experiments.items()):
        if experiment.required_setting and not settings[experiment.required_setting]:
            job.print_log(f"Skipping {name!r}, which requires {experiment.required_setting}.")
            del experiments[name]

    results = {}
    compile_for_replay(job)
    with (
        connect_to_ray(),
        job.registry.start_run(f"reproduce on {data.name}", data.log.scenario) as run_id,
    ):
        import ray

        data.log_to_mlflow()
        log_reference, remote_trial, tasks = ray.put(data.log), ray.remote(run_trial), {}
        # A variant that several experiments share is run once.
        for experiment in experiments.values():
            for variant in experiment.variants:
                if (key := _make_task_key(experiment, variant)) not in tasks:
                    arguments = log_reference, experiment.protocol, variant
                    tasks[key] = [
                        remote_trial.remote(*arguments, job.scenario.seed + i)
                        for i in range(seed_count)
                    ]
        for name, experiment in experiments.items():
            trials_by_label = {}
            with job.track_progress(f"{name:10}", len(experiment.variants)) as advance:
                for variant in experiment.variants:
                    key = _make_task_key(experiment, variant)
                    trials_by_label[variant.label] = ray.get(tasks[key])
                    advance(1)
            with job.registry.start_run(experiment.title):
                results[name] = _report_experiment(job, experiment, trials_by_label)
                _plot_experiment(name, experiment, trials_by_label)
    return {"run_id": run_id, "experiments": results}


def _make_task_key(experiment: Experiment, variant: Variant) -> str:
    return f"{experiment.protocol} {variant.policy} {variant.settings}"


def run_trial(log: Log, protocol: str, variant: Variant, seed: int) -> TrialResult:
    """Run `variant` with one `seed`. A `protocol` that runs on the simulator ignores `log`."""
    settings = {**variant.settings, "seed": seed}
    if protocol == "regret":
        return _run_regret_trial(variant.policy, settings)
    if protocol in _PRESET_ITEM_COUNTS:
        return _run_preset_trial(protocol, variant.policy, settings)
    # Arrays from the object store are read-only, and Numba would recompile the kernels for those.
    stream = build_stream(copy.deepcopy(log).with_settings(settings))
    if protocol == "early":
        stream = stream.take(slice(np.flatnonzero(stream.is_scored)[:_EARLY_EVENT_COUNT][-1] + 1))
    warm_up_replay(stream, variant.policy)
    replay = run_replay(stream, variant.policy)
    curve = compute_normalised_reward(stream, replay.chosen_indices)
    metrics = {
        "nar": float(curve[-1]),
        "microseconds per event": 1e6 * replay.duration_seconds / len(curve),
    }
    matrices = replay.model.state.get_arrays()["hyperbandit.preference"]
    singular_values = np.linalg.svd(matrices, compute_uv=False)
    return TrialResult(metrics, plots.downsample_curve(curve), singular_values)


def _run_regret_trial(policy: str, settings: dict[str, Any]) -> TrialResult:
    city = City(_REGRET_USER_COUNT, drift=0, seed=settings["seed"])
    scenario = load_scenario().with_settings(settings)
    simulation = simulate_stream(city, scenario, _REGRET_EVENT_COUNT, _REGRET_DAY_COUNT)
    regrets = compute_regrets(*simulation, policy)
    first, *_, last = (float(quarter.mean()) for quarter in np.array_split(regrets, 4))
    metrics = {"regret": float(regrets.mean()), "first quarter": first, "last quarter": last}
    return TrialResult(metrics, plots.downsample_curve(regrets.cumsum()))


def _run_preset_trial(preset: str, policy: str, settings: dict[str, Any]) -> TrialResult:
    """Run the LocalECB paper's online protocol on a simulated log, with the scenario `preset`."""
    city = City(items=_PRESET_ITEM_COUNTS[preset], seed=settings["seed"])
    rng = np.random.default_rng(settings["seed"])
    table = city.log(city.visits(_PRESET_VISIT_COUNT, 0, 30, rng), 10, rng)
    log = read_log(table, load_scenario(preset).with_settings(settings))
    metrics = next_day.evaluate_online(log, policy)
    return TrialResult({"initial recall@10": metrics["initial recall@10"]} | metrics)


def _report_experiment(
    job: Job, experiment: Experiment, trials_by_label: dict[str, list[TrialResult]]
) -> list[Result]:
    """Log one nested run per variant, print the comparison table, and return its rows."""
    reference_trials = next(iter(trials_by_label.values()))
    metric = reference_trials[0].primary_metric
    reference_values = [trial.metrics[metric] for trial in reference_trials]
    rows: list[Result] = []
    for variant in experiment.variants:
        trials = trials_by_label[variant.label]
        values = [trial.metrics[metric] for trial in trials]
        means = next_day.average_metrics([trial.metrics for trial in trials])
        means["std"] = float(np.std(values, ddof=len(values) > 1))
        with warnings.catch_warnings(action="ignore"):
            p_value = stats.ttest_rel(values, reference_values).pvalue
        with job.registry.start_run(variant.label):
            mlflow.log_params({"policy": variant.policy, **variant.settings})
            mlflow.log_metrics({sanitize_metric_name(name): means[name] for name in means})
        rows.append(
            {"variant": variant.label, **means, "p": None if np.isnan(p_value) else float(p_value)}
        )
    mlflow.log_dict({"rows": rows}, "table.json")
    formatted_rows = [
        (
            row["variant"],
            f"{row[metric]:.4g}",
            f"{row['std']:.2g}",
            "" if row["p"] is None else f"{row['p']:.2g}",
        )
        for row in rows
    ]
    job.print_table(experiment.title, ("", metric, "±", "p, paired with the first"), formatted_rows)
    return rows


def _plot_experiment(
    name: str, experiment: Experiment, trials_by_label: dict[str, list[TrialResult]]
) -> None:
    """Log a bar chart of the primary metric, and the curves and figures that the experiment has."""
    first_trial = next(iter(trials_by_label.values()))[0]
    metric = first_trial.primary_metric
    with plots.log_figure(experiment.title, metric) as axes:
        values = np.array(
            [[trial.metrics[metric] for trial in trials] for trials in trials_by_label.values()]
        )
        axes.barh(list(trials_by_label), values.mean(1), xerr=values.std(1))
        axes.invert_yaxis()
    if first_trial.curve is None:
        return
    event_counts = first_trial.curve[0]
    curves = {
        label: (event_counts, np.mean([trial.curve[1] for trial in trials if trial.curve], 0))
        for label, trials in trials_by_label.items()
    }
    y_label = "accumulated regret" if experiment.protocol == "regret" else "nar"
    plots.log_curves("Over time", "events", y_label, curves)
    if name == "restarts":
        (_, hyperbandit_nar), (_, restart_nar) = curves.values()
        # Nar is relative to a random policy, which gets one click in 25 candidates.
        lost_clicks = (hyperbandit_nar - restart_nar) * event_counts / 25
        plots.log_curves(
            "Extra regret of restarting",
            "events",
            "clicks",
            {"restart-ucb": (event_counts, lost_clicks)},
        )
    if name == "rank" and first_trial.singular_values is not None:
        _plot_singular_values(first_trial.singular_values)


def _plot_singular_values(singular_values: Floats) -> None:
    with plots.log_figure("Singular values of the preference matrices", "index", "period") as axes:
        axes.figure.colorbar(axes.imshow(singular_values, cmap="Blues", aspect="auto"))
    energy = (singular_values**2).cumsum(1)
    mlflow.log_metric(
        "energy in the first five singular values", (energy[:, :5][:, -1] / energy[:, -1]).mean()
    )

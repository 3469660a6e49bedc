"""Sweeps on Ray Tune: Optuna samples the settings, and ASHA stops the worse trials early."""

import copy
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optuna

from localecb.evaluation.replay.next_day import Metrics
from localecb.logs.log import Log
from localecb_tune.space import Point, SearchSpace
from localecb_tune.trial import CHECKPOINT_COUNT, Objective, evaluate_selection_span

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
"""Disables Ray Tune's log files, SIGINT handler and console output."""


class TrialResult(NamedTuple):
    """A trial that completed or was stopped early. MLflow stores it as a JSON array."""

    point: Point
    checkpoint_metrics: list[Metrics]
    """The metrics at each checkpoint that the trial reached."""


def run_sweep(
    log: Log,
    space: SearchSpace,
    objective: Objective,
    trial_count: int,
    previous_results: Sequence[TrialResult],
    on_trial_finished: Callable[[TrialResult], None],
) -> None:
    """Run trials until there are `trial_count`, and call `on_trial_finished` for each new one.

    `previous_results`, from before an interruption, count toward that total. The trials are
    divided evenly among the ensemble kinds of `space`. A failed trial's error is raised.
    """
    subspaces = space.split_by_ensemble_kind()
    for index, subspace in enumerate(subspaces):
        results = [each for each in previous_results if subspace.has_ensemble_kind(each.point)]
        remaining_count = len(range(index, trial_count, len(subspaces))) - len(results)
        if remaining_count > 0:
            _search_subspace(log, subspace, objective, remaining_count, results, on_trial_finished)


def _search_subspace(
    log: Log,
    space: SearchSpace,
    objective: Objective,
    trial_count: int,
    previous_results: Sequence[TrialResult],
    on_trial_finished: Callable[[TrialResult], None],
) -> None:
    """Run `trial_count` new trials in one Optuna study that starts from `previous_results`."""
    os.environ.update(_TUNE_ENVIRONMENT)
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    class ResultCollector(tune.Callback):
        """Collects each trial's metrics, and passes them to `on_trial_finished` at its end."""

        def __init__(self) -> None:
            self._metrics_by_trial: dict[str, list[Metrics]] = {}

        def __reduce__(self) -> Any:
            # Tune pickles its callbacks for `Tuner.restore`, which is not used here.
            return tune.Callback, ()

        def on_trial_result(
            self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
        ) -> None:
            self._metrics_by_trial.setdefault(trial.trial_id, []).append(result["metrics"])

        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            on_trial_finished(TrialResult(trial.config, self._metrics_by_trial.pop(trial.trial_id)))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    searcher = OptunaSearch(
        space.distributions, "objective", "max", seed=log.scenario.seed + len(previous_results)
    )
    for point, checkpoint_metrics in previous_results:
        searcher.add_evaluated_point(point, objective.compute_value(checkpoint_metrics[-1]))
    # The grace period prevents stopping a trial on its first events, where every policy is in its
    # cold start.
    scheduler = ASHAScheduler(
        max_t=CHECKPOINT_COUNT, grace_period=CHECKPOINT_COUNT // 2, reduction_factor=2
    )
    tune_config = tune.TuneConfig(
        metric="objective",
        mode="max",
        search_alg=searcher,
        scheduler=scheduler,
        num_samples=trial_count,
        reuse_actors=True,
    )
    trainable = tune.with_parameters(_run_trial, log=log, space=space, objective=objective)
    with tempfile.TemporaryDirectory() as temp_directory:
        run_config = tune.RunConfig(
            storage_path=temp_directory, verbose=0, callbacks=[ResultCollector()]
        )
        results = tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
    if results.errors:
        raise results.errors[0]


def _run_trial(point: Point, log: Log, space: SearchSpace, objective: Objective) -> None:
    """Evaluate the settings of `point` in a Ray worker, and send each checkpoint to Tune."""
    from ray import tune

    def send_metrics(metrics: Metrics) -> None:
        tune.report({"objective": objective.compute_value(metrics), "metrics": metrics})

    # Arrays from the object store are read-only, and Numba would recompile the kernels for them.
    trial_log = copy.deepcopy(log).with_settings(space.decode_point(point))
    evaluate_selection_span(trial_log, objective, send_metrics)

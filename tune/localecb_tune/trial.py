"""Evaluation of one choice of settings, on a log that is split in time.

Trials are compared on the earlier part, the selection span. The later part, the test span, gives
metrics that are free of selection bias.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from localecb.core.jit import Ints
from localecb.errors import InputError, format_suggestion
from localecb.evaluation.baselines.offline import OFFLINE_BASELINES
from localecb.evaluation.replay import catalogue
from localecb.evaluation.replay.next_day import (
    METRICS,
    Metrics,
    average_metrics,
    evaluate_next_day,
    select_test_days,
)
from localecb.evaluation.replay.runner import run_replay
from localecb.evaluation.replay.streaming import Stream, build_stream, get_hits
from localecb.logs.log import Log

CHECKPOINT_COUNT = 8
"""The maximum number of intermediate results per trial."""
_SELECTION_FRACTION = 0.6
_MIN_SCORED_EVENTS = 10
_SELECTION_CUTS, _TEST_CUTS = catalogue.CUT_PERCENTAGES[:-1], catalogue.CUT_PERCENTAGES[-1:]


class Objective(NamedTuple):
    """The `metric` to maximise, subject to a diversity of at least `min_diversity`."""

    metric: str
    min_diversity: float

    @classmethod
    def from_options(cls, metric: str, min_diversity: float) -> Objective:
        """Return the objective, or raise `InputError` if `metric` is unknown."""
        valid_metrics = ["nar", "diversity", catalogue.NDCG, *METRICS]
        if metric not in valid_metrics:
            suggestion = format_suggestion(metric, valid_metrics)
            raise InputError(f"unknown metric {metric!r}; {suggestion}", "metric")
        return cls(metric, min_diversity)

    @property
    def protocol(self) -> Literal["streaming", "next-day", "catalogue"]:
        """The replay protocol that measures `metric`."""
        if self.metric == catalogue.NDCG:
            return "catalogue"
        return "next-day" if "@" in self.metric else "streaming"

    @property
    def diversity_metric(self) -> str:
        """The metric that `min_diversity` constrains: diversity at the cutoff of `metric`."""
        return "".join(["diversity", *self.metric.partition("@")[1:]])

    def compute_value(self, metrics: Metrics) -> float:
        """Return the value of `metric`, or minus the shortfall if diversity is too low."""
        shortfall = self.min_diversity - metrics[self.diversity_metric]
        return -shortfall if shortfall > 0 else metrics[self.metric]


def evaluate_selection_span(
    log: Log, objective: Objective, on_checkpoint: Callable[[Metrics], Any]
) -> None:
    """Evaluate the scenario of `log` on the selection span.

    `on_checkpoint` is called up to `CHECKPOINT_COUNT` times with the cumulative metrics. The last
    call covers the entire span.
    """
    if objective.protocol == "catalogue":
        cut_results = []
        for percentage in _SELECTION_CUTS:
            cut_results.append(catalogue.evaluate_catalogue(log, cut_percentages=[percentage]))
            on_checkpoint(catalogue.combine_cuts(cut_results))
        return
    if objective.protocol == "next-day":
        selection_days, results = _split_days(log)[0], []
        for days in np.array_split(selection_days, min(CHECKPOINT_COUNT, len(selection_days))):
            results += [
                evaluate_next_day(log, "localecb", test_days=[day]) for day in days.tolist()
            ]
            on_checkpoint(average_metrics(results))
        return
    stream = build_stream(log)
    stream = stream.take(slice(_find_split_row(stream)))
    scored_rows = np.flatnonzero(stream.is_scored)
    chunks = np.array_split(scored_rows, min(CHECKPOINT_COUNT, len(scored_rows)))
    checkpoint_ends = [chunk[-1] + 1 for chunk in chunks]
    chosen_indices, replayed_count = np.zeros(len(stream.log), np.int32), 0

    def emit_checkpoints(row_count: int) -> None:
        nonlocal replayed_count
        replayed_count += row_count
        while checkpoint_ends and checkpoint_ends[0] <= replayed_count:
            rows = slice(checkpoint_ends.pop(0))
            on_checkpoint(_compute_streaming_metrics(stream, chosen_indices, rows))

    run_replay(stream, "localecb", emit_checkpoints, chosen_indices)


def evaluate_test_span(log: Log, objective: Objective) -> Metrics:
    """Return the metrics of the scenario of `log` on the test span."""
    if objective.protocol == "catalogue":
        return catalogue.evaluate_catalogue(log, cut_percentages=_TEST_CUTS)
    if objective.protocol == "next-day":
        return evaluate_next_day(log, "localecb", test_days=_split_days(log)[1])
    stream = build_stream(log)
    chosen_indices = run_replay(stream, "localecb").chosen_indices
    return _compute_streaming_metrics(stream, chosen_indices, slice(_find_split_row(stream), None))


def evaluate_test_baselines(log: Log, objective: Objective) -> dict[str, Metrics]:
    """Return each baseline's metrics on the test span. Only the catalogue protocol has any."""
    return {
        name: catalogue.evaluate_catalogue(log, name, cut_percentages=_TEST_CUTS)
        for name in (OFFLINE_BASELINES if objective.protocol == "catalogue" else ())
    }


def check_spans(log: Log, objective: Objective) -> None:
    """Raise `InputError` if `log` is too short to split into a selection span and a test span."""
    if objective.protocol == "catalogue":
        for percentage in catalogue.CUT_PERCENTAGES:
            catalogue.split_log(log, percentage)
    elif objective.protocol == "next-day":
        _split_days(log)
    else:
        _find_split_row(build_stream(log))


def _find_split_row(stream: Stream) -> int:
    """Return the index of the first row of the test span."""
    scored_rows = np.flatnonzero(stream.is_scored)
    if len(scored_rows) < _MIN_SCORED_EVENTS:
        raise InputError(
            f"the log has too few scored events to tune on: {len(scored_rows)}, "
            f"and the minimum is {_MIN_SCORED_EVENTS}",
            "replay.history_days",
        )
    return int(scored_rows[int(len(scored_rows) * _SELECTION_FRACTION)])


def _split_days(log: Log) -> tuple[list[int], list[int]]:
    """Return the test days of the selection span, and those of the test span."""
    days = select_test_days(log, 1)
    if len(days) < 2:
        raise InputError(
            f"tuning needs two test days, a week apart, and the log has {len(days)}",
            "replay.training_days",
        )
    split_index = max(int(len(days) * _SELECTION_FRACTION), 1)
    return days[:split_index], days[split_index:]


def _compute_streaming_metrics(stream: Stream, chosen_indices: Ints, rows: slice) -> Metrics:
    """Return `nar`, and the fraction of items chosen at least once, over the scored `rows`."""
    span, chosen_indices = stream.take(rows), chosen_indices[rows]
    chosen_items = span.candidates[span.is_scored, chosen_indices[span.is_scored]]
    return {
        "nar": float(get_hits(span, chosen_indices).mean() * span.candidates.shape[1]),
        "diversity": len(np.unique(chosen_items)) / (len(span.log.item_ids) - 1),
    }

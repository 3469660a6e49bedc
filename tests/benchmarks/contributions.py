"""An ablation: each kind of data with the whole ensemble, and with each ranker left out."""

from functools import partial

import numpy as np

from benchmarks import candidate_features, catalogue, context, feed
from benchmarks.workload import format_score_table
from localecb import Scenario, read_log
from localecb.evaluation.replay.runner import run_replay
from localecb.evaluation.replay.streaming import build_stream, compute_normalised_reward
from support.data import NYC_LOG_PATH

REQUEST_COUNT = 3000
"""Each run from an empty model stops after this many requests."""


def measure_check_ins(settings):
    """Return the normalised accumulated reward of the streaming protocol on the NYC log."""
    stream = build_stream(read_log(NYC_LOG_PATH, "foursquare").with_settings(settings))
    return compute_normalised_reward(stream, run_replay(stream, "localecb").chosen_indices)[-1]


def measure_context(settings):
    """Return the mean reward over the start of each data set of `context`."""
    return np.mean(
        [
            context.measure_localecb(name, settings, row_count=REQUEST_COUNT)
            for name in context.DATASET_NAMES
        ]
    )


def measure_candidate_features(settings):
    """Return the mean reward over the start of each run of `candidate_features`."""
    return np.mean(
        [
            candidate_features.measure_localecb(name, settings, request_count=REQUEST_COUNT)
            for name in candidate_features.DATASET_NAMES
        ]
    )


def measure_catalogue(name, settings):
    """Return NDCG@10 at the last cut of the log `name`."""
    last_cut = catalogue.CUT_PERCENTAGES[-1:]
    return catalogue.measure_localecb(name, settings, cut_percentages=last_cut)


def measure_feed(settings):
    """Return the true click rate over the start of `feed`, as a percentage."""
    return 100 * feed.measure_localecb(settings=settings, request_count=REQUEST_COUNT)[0]


MEASUREMENTS = {
    "Check-ins (nar)": measure_check_ins,
    "Context (reward)": measure_context,
    "Candidate features (reward)": measure_candidate_features,
    "Films (NDCG@10)": partial(measure_catalogue, "movietweetings"),
    "Retail (NDCG@10)": partial(measure_catalogue, "online-retail"),
    "Feed (click rate, %)": measure_feed,
}


def build_tables(measurements=MEASUREMENTS):
    """Return the table `contributions`, with one column for each of `measurements`."""
    variants = {"All rankers": {}} | {
        f"Without `{name}`": {f"ensemble.weights.{name}": 0} for name in Scenario().ranker_names
    }
    rows = [
        (title, *(measure(settings) for measure in measurements.values()))
        for title, settings in variants.items()
    ]
    return {"contributions": format_score_table(("Ensemble", *measurements), rows)}

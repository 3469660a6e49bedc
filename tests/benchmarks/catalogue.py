"""NDCG@10 over the whole catalogue, after cuts in time, on three public logs."""

import numpy as np

from benchmarks.workload import format_score_table
from localecb import read_log
from localecb.evaluation.replay import catalogue
from localecb.evaluation.replay.catalogue import CUT_PERCENTAGES, NDCG
from localecb.pipeline.training import train_model
from support.data import DATA_DIRECTORY, make_scenario

LOG_SETTINGS = {
    "movietweetings": {"items.path": "items.csv.gz", "replay.exclude_consumed": True},
    "online-retail": {"items.path": "items.csv.gz"},
    "complete-journey": {"items.path": "products.csv.gz", "items.id": "product_id"},
}
BASELINE_TITLES = {
    "recent-popularity": "Recent popularity",
    "own-counts": "Own counts",
    "ease": "EASE",
    "als": "ALS",
}


def load_public_log(name, settings=None, seed=0):
    """Read the log `name` with its side table. `settings` override `LOG_SETTINGS`."""
    scenario = make_scenario({"seed": seed, **LOG_SETTINGS[name], **(settings or {})})
    return read_log(DATA_DIRECTORY / name / "log.csv.gz", scenario)


def measure_localecb(
    name, settings=None, seed=0, ranker="localecb", cut_percentages=CUT_PERCENTAGES
):
    """Return NDCG@10 on the log `name`, over the cuts at `cut_percentages`."""
    log, rng = load_public_log(name, settings, seed), np.random.default_rng(seed)
    cuts = (catalogue.split_log(log, percentage) for percentage in cut_percentages)
    results = [
        catalogue.measure_model(train_model(cut.training_log), cut, rng, ranker) for cut in cuts
    ]
    return catalogue.combine_cuts(results)[NDCG]


def measure_peers(name, seed=0):
    """Return each baseline's NDCG@10 by policy name, with its best setting."""
    log = load_public_log(name, seed=seed)
    return {policy: catalogue.evaluate_catalogue(log, policy)[NDCG] for policy in BASELINE_TITLES}


def build_tables():
    """Return the table `catalogue`."""
    rows = []
    for name in LOG_SETTINGS:
        ndcg, baseline_ndcgs = measure_localecb(name), measure_peers(name)
        _, lead = catalogue.compute_lead(ndcg, baseline_ndcgs)
        rows.append((name, ndcg, *baseline_ndcgs.values(), f"{lead:+.1%}"))
    header = "Log", "localecb", *BASELINE_TITLES.values(), "Lead"
    return {"catalogue": format_score_table(header, rows)}

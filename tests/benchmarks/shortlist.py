"""The reward lost to approximation: the defaults, against scoring all arms with one cell each."""

import numpy as np

from benchmarks.workload import Workload, format_table
from localecb import Recommender, read_log
from localecb.evaluation.replay.next_day import evaluate_next_day
from localecb.scenario import load_scenario
from localecb.simulation.city import parse_id_index
from support.data import NYC_LOG_PATH

_UNLIMITED_ARMS = 10**6


def _disable_shortlist(scenario):
    """Return `scenario` with `ensemble.shortlist` above its maximum, by skipping validation."""
    ensemble = scenario.ensemble.model_copy(update={"shortlist": _UNLIMITED_ARMS})
    return scenario.model_copy(update={"ensemble": ensemble})


def _rank_visits(recommender, city, visits):
    """Return a slate for each of `visits`, and the true click rate of each slot."""
    slates = recommender.rank_batch(city.build_requests(visits, 10))
    items = np.array([list(map(parse_id_index, slate.item_ids)) for slate in slates])
    return slates, city.compute_slate_click_rates(visits, items)


def _measure_simulated_click_rates(arm_count):
    """Return a label, and the default and exact click rates after two weeks of online learning.

    Both models start from a random log. They then learn the same slates, since runs in which each
    model serves its own slates differ by a few percent.
    """
    workload = Workload(arm_count, user_count=3000)
    city, rng, log = workload.city, workload.rng, workload.make_log()
    default, exact = (
        Recommender.train(log, load_scenario(None, assignments), seed=0)
        for assignments in ([], [f"semi_ts.cells={_UNLIMITED_ARMS}"])
    )
    for day in range(14, 28):
        slates, rates = _rank_visits(default, city, city.visits(3000, day, 1, rng))
        clicks = (rng.random(rates.shape) < rates).tolist()
        rewards = [
            dict(zip(slate.item_ids, slate_clicks, strict=True))
            for slate, slate_clicks in zip(slates, clicks, strict=True)
        ]
        for recommender in (default, exact):
            recommender.learn_batch(slates, rewards)
    visits = city.visits(2000, 28, 1, rng)
    exact.model.scenario = _disable_shortlist(exact.model.scenario)
    click_rates = (
        _rank_visits(recommender, city, visits)[1].mean() for recommender in (default, exact)
    )
    return f"Click rate, {arm_count:,} simulated arms", *click_rates


def _measure_venue_recalls():
    """Return a label, and Recall@10 on NYC's venues with the default and the maximum shortlist."""
    log = read_log(NYC_LOG_PATH, load_scenario("foursquare", ["columns.item_id=venueId"]))
    exact_log = log.with_settings({"ensemble.shortlist": 2048, "semi_ts.cells": _UNLIMITED_ARMS})
    recalls = (evaluate_next_day(each, "localecb")["recall@10"] for each in (log, exact_log))
    return "Next-day Recall@10, NYC's 5,135 venues (2,048 scored)", *recalls


def build_tables():
    """Run the benchmark, and return its Markdown table under the name of its marker in the docs."""
    results = [_measure_simulated_click_rates(arm_count) for arm_count in (3215, 32_000)]
    if NYC_LOG_PATH.exists():
        results.append(_measure_venue_recalls())
    rows = [
        (label, f"{default:.4f}", f"{exact:.4f}", f"{default / exact - 1:+.1%}")
        for label, default, exact in results
    ]
    return {"shortlist": format_table(("", "Default", "Exact", "Change"), rows)}

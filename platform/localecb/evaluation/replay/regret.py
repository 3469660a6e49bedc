"""Dynamic regret (HyperBandit+, equation 10) on the simulator, which has true click rates."""

from dataclasses import replace

import numpy as np

from localecb.core.jit import Floats
from localecb.evaluation.replay.runner import run_replay
from localecb.evaluation.replay.streaming import Stream
from localecb.logs.loading import read_log
from localecb.scenario import Scenario
from localecb.simulation.city import City, format_ids, sample_without_replacement


def simulate_stream(
    city: City, scenario: Scenario, event_count: int, day_count: int
) -> tuple[Stream, Floats]:
    """Return a stream of simulated visits with random candidates, and the true click rates.

    Every row is scored, so there is no history. The rates have the shape of `Stream.candidates`.
    """
    rng = np.random.default_rng([scenario.seed, 3])
    visits = city.visits(event_count, 0, day_count, rng)
    table = city.log(visits, 1, rng)
    log = read_log(
        table.select(["user_id", "item_id", "timestamp", "area", "age", "gender"]), scenario
    )
    candidate_count = min(scenario.replay.candidates, city.items)
    candidates = sample_without_replacement(event_count, city.items, candidate_count, rng)
    click_rates = city.compute_click_rates(visits, candidates)
    # Index 0 of a log's items is the default row, so the city's item i has index i + 1.
    item_ids = ["", *format_ids("item", np.arange(city.items)).to_pylist()]
    masked_log = replace(log, item_indices=np.zeros(event_count, np.int32), item_ids=item_ids)
    rewards = rng.random(click_rates.shape) < click_rates
    return Stream(masked_log, np.ones(event_count, np.bool_), candidates + 1, rewards), click_rates


def compute_regrets(stream: Stream, click_rates: Floats, policy: str) -> Floats:
    """Replay `policy`, and return each event's maximum click rate minus the chosen item's."""
    chosen_indices = run_replay(stream, policy).chosen_indices
    return click_rates.max(1) - click_rates[np.arange(len(click_rates)), chosen_indices]

"""Models and traffic on the simulator, which provides the true click rate of any slate."""

import copy
from functools import cache

import numpy as np
import pyarrow as pa

from localecb import City, Recommender
from localecb.model.model import Model
from localecb.simulation.city import parse_id_index

CITY = City(users=300)
LOG_DAYS = 14


def copy_model(model):
    """Return a copy of `model` that can learn without changing the original."""
    copied = Model(model.scenario)
    copied.clock, copied.block_count = copy.copy(model.clock), model.block_count
    copied.saved_trainer_states = copy.deepcopy(model.get_trainer_states())
    copied.segments.add(model.segments.keys[1:])
    copied.put_entries(model.catalogue.entries[1:])
    copied.state.set_shared_rows(model.state.get_shared_rows(model.row_counts))
    for user_ids, packed_rows in model.state.iterate_users():
        copied.state.set_packed_users(user_ids, packed_rows)
    return copied


@cache
def _train_model(kind):
    if kind == "untrained":
        recommender = Recommender()
        for item_index in range(CITY.items):
            recommender.put_item(f"item-{item_index}")
        return recommender.model
    visit_count = {"small_log": 4000, "large_log": 40_000, "positives": 40_000}[kind]
    rng = np.random.default_rng(0)
    log = CITY.log(CITY.visits(visit_count, 0, LOG_DAYS, rng), 5, rng)
    if kind == "positives":
        log = log.filter(pa.array(log["reward"].to_numpy() > 0))
        log = log.select(["user_id", "item_id", "timestamp", "area"])
    return Recommender.train(log).model


def make_recommender(kind):
    """Return a recommender with a new copy of a cached model.

    `kind` is `untrained`, `small_log` (4,000 visits), `large_log` (40,000 visits) or `positives`
    (only the clicks of the large log).
    """
    return Recommender(copy_model(_train_model(kind)), seed=0)


def get_slate_rates(visits, slates):
    """Return the true click rate of each slot, with shape (slate_count, k)."""
    item_indices = [[parse_id_index(item_id) for item_id in slate.item_ids] for slate in slates]
    return CITY.compute_slate_click_rates(visits, np.array(item_indices))


def simulate_traffic(recommender, request_count, day=LOG_DAYS, k=10, **fields):
    """Return one day's slates and rewards. `fields` replace those of each request."""
    rng = np.random.default_rng(day)
    visits = CITY.visits(request_count, day, 1, rng)
    slates = recommender.rank_batch(request | fields for request in CITY.build_requests(visits, k))
    clicks = rng.random((request_count, k)) < get_slate_rates(visits, slates)
    rewards = [
        dict(zip(slate.item_ids, row, strict=True))
        for slate, row in zip(slates, clicks.tolist(), strict=True)
    ]
    return slates, rewards


def learn_in_blocks(recommender, slates, rewards, block_length):
    """Call `learn_batch` on each `block_length` consecutive slates."""
    for start in range(0, len(slates), block_length):
        rows = slice(start, start + block_length)
        recommender.learn_batch(slates[rows], rewards[rows])


def measure_clicks(recommender, day=LOG_DAYS + 1):
    """Return the expected clicks per slate of 10, over 600 visits without those of `user-0`."""
    visits = CITY.visits(600, day, 1, np.random.default_rng(9))
    visits = visits.take(visits.user != 0)
    slates = Recommender(recommender.model, seed=1).rank_batch(CITY.build_requests(visits, 10))
    return get_slate_rates(visits, slates).sum(1).mean()


def count_shared_impressions(recommender):
    """Return the discounted number of impressions that the shared rows have learned."""
    return recommender.model.state.get_arrays()["history.overall_rates"][:, -1, 1].sum()

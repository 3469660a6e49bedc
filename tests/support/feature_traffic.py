"""Simulated requests whose click rates depend on features."""

import numpy as np

from support.data import format_day

HIGH_RATE, LOW_RATE = 0.7, 0.1
_BLOCK_LENGTH, _REQUESTS_PER_DAY = 10, 400


def simulate_requests(recommender, make_request, request_count, first_day=0.0, seed=1):
    """Rank and learn slates of one item. Returns the click rate of each chosen item.

    `make_request(rng)` returns the fields of a request, and the click rate by item id.
    """
    rng, chosen_rates = np.random.default_rng(seed), []
    for start in range(0, request_count, _BLOCK_LENGTH):
        defaults = {"k": 1, "timestamp": format_day(first_day + start / _REQUESTS_PER_DAY)}
        requests, rates = zip(*(make_request(rng) for _ in range(_BLOCK_LENGTH)), strict=True)
        slates, rewards = recommender.rank_batch(defaults | each for each in requests), []
        for slate, rate_by_item in zip(slates, rates, strict=True):
            (item_id,) = slate.item_ids
            chosen_rates.append(rate_by_item[item_id])
            rewards.append({item_id: float(rng.random() < rate_by_item[item_id])})
        recommender.learn_batch(slates, rewards)
    return np.array(chosen_rates)


def make_rates(item_ids, best_item_id):
    """Return `HIGH_RATE` for `best_item_id` and `LOW_RATE` for the other `item_ids`."""
    return {item_id: HIGH_RATE if item_id == best_item_id else LOW_RATE for item_id in item_ids}


def get_scores(recommender, user_id=None, day=1.0, **fields):
    """Return the score of every eligible item, by id."""
    slate = recommender.rank(user_id, 50, timestamp=format_day(day), **fields)
    return {item["item_id"]: item["score"] for item in slate.items}

"""Simulated traffic that is written directly to a journal."""

import numpy as np

from localecb.journal.records import Decision, FeedbackRecord
from localecb.online.experiments import resolve_buckets, start_experiment
from localecb.simulation.city import START_TIMESTAMP, sample_without_replacement

_RECORDS_PER_BATCH = 200


def add_traffic(
    journal,
    city,
    decision_count,
    bucket="main",
    version="1",
    *,
    click_rate_factor=1.0,
    first_user=0,
    first_day=8,
    k=2,
    **fields,
):
    """Append a week of uniformly random slates, each followed by its final feedback.

    `click_rate_factor` multiplies the city's click rates, and `first_user` is added to its user
    numbers. `fields` are passed to each `Decision`. Returns whether each slot was clicked, with
    shape (decision_count, k).
    """
    rng = np.random.default_rng([decision_count, first_user, first_day])
    visits = city.visits(decision_count, first_day, 7, rng)
    slates = sample_without_replacement(decision_count, city.items, k, rng)
    click_rates = click_rate_factor * city.compute_slate_click_rates(visits, slates)
    clicks = rng.random(slates.shape) < click_rates
    propensities, records = [1 / (city.items - slot) for slot in range(k)], []
    visit_rows = zip(*(column.tolist() for column in visits), strict=True)
    for index, (user, area, day) in enumerate(visit_rows):
        decision_id = f"{bucket}-{first_day}-{index}"
        item_ids = [f"item-{item}" for item in slates[index]]
        timestamp, context = START_TIMESTAMP + 86400 * day, {"area": f"area-{area}"}
        request_fields = f"user-{first_user + user}", timestamp, 0, context, None, None
        slate_fields = item_ids, propensities, version, bucket, "localecb"
        rewards = [(item_ids[slot], 1.0) for slot in np.flatnonzero(clicks[index])]
        records.append(Decision(decision_id, *request_fields, *slate_fields, **fields))
        records.append(FeedbackRecord(decision_id, None, rewards, None, True))
    for start in range(0, len(records), _RECORDS_PER_BATCH):
        journal.append(records[start : start + _RECORDS_PER_BATCH])
    return clicks


def start_traffic_experiment(registry, journal):
    """Start the experiment of the registry's traffic table, as a service does. Returns its id."""
    aliases, traffic_table = registry.get_routing()
    return start_experiment(journal, resolve_buckets(traffic_table, aliases)).id

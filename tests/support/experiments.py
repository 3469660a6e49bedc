"""Seeded A/B experiments whose result is read every day, to measure sequential error rates.

The traffic volume and the click rate vary periodically, the challenger is replaced halfway, and
users see no slot after their click. Decisions pass through the real bucket hash, journal reader
and comparison.
"""

from collections import Counter

import numpy as np

from localecb import Scenario
from localecb.evaluation.ab_test import ExperimentTotals
from localecb.journal.reader import JournalReader
from localecb.journal.records import Decision, Experiment, ExperimentBucket, FeedbackRecord
from localecb.journal.store import Batch
from localecb.online.buckets import get_bucket_index

DAY_COUNT, USER_COUNT, ITEM_IDS = 30, 3000, ["a", "b", "c"]
SCENARIO = Scenario()


def run_experiment(seed, lift, mean_daily_decisions):
    """Return the set of verdicts over all daily reads.

    The challenger's click rate is the champion's times 1 + `lift`, and its clicks are in an
    earlier slot.
    """
    rng, reader = np.random.default_rng(seed), JournalReader(SCENARIO, keeps_requests=True)
    activity, user_rates = rng.lognormal(0, 0.8, USER_COUNT), rng.beta(2, 8, USER_COUNT)
    canary_share, phase = rng.choice([0.1, 0.3, 0.5]), rng.uniform(0, 2 * np.pi)
    shares, verdicts = [1 - canary_share, canary_share], set()
    for day in range(DAY_COUNT):
        if day % (DAY_COUNT // 2) == 0:
            buckets = [
                ExperimentBucket("main", shares[0], "1", True),
                ExperimentBucket("canary", shares[1], str(2 + day), True),
            ]
            experiment = Experiment(f"{day}", f"{seed} {day}", buckets)
            totals = ExperimentTotals(experiment, SCENARIO, has_holdout=False)
            bucket_indices = np.array(
                [get_bucket_index(str(user), experiment.salt, shares) for user in range(USER_COUNT)]
            )
        seasonality = np.sin(2 * np.pi * day / 20 + phase)
        decision_count = round(mean_daily_decisions * (1 + 0.7 * seasonality))
        users = rng.choice(USER_COUNT, decision_count, p=activity / activity.sum())
        rates = user_rates[users] * (1 + 0.4 * seasonality) * (1 + lift * bucket_indices[users])
        clicks = rng.random(decision_count) < rates
        records = []
        for index, (user, is_click) in enumerate(zip(users.tolist(), clicks, strict=True)):
            decision_id = f"{day} {index}"
            bucket_name, _, version, _ = buckets[bucket_indices[user]]
            request_fields = str(user), 0.0, 0, None, None, None
            slate_fields = ITEM_IDS, [0.5] * 3, version, bucket_name, "localecb", False
            records.append(Decision(decision_id, *request_fields, *slate_fields, experiment.id))
            if is_click:
                slot = 0 if bucket_name == "canary" else 2
                rewards, seen_slots = [(ITEM_IDS[slot], 1.0)], [*range(slot + 1)]
                records.append(FeedbackRecord(decision_id, None, rewards, seen_slots, True))
        for event in (
            *reader.read_batch(Batch(day + 1, 86400.0 * day, records)),
            reader.close_expired_decisions(86400.0 * day + 601),
        ):
            totals.add(event)
        if totals.count_decisions("canary"):
            verdicts.add(totals.compare_buckets("canary", "main").verdict)
    return verdicts


def measure_rates(lift, mean_daily_decisions, experiment_count=200):
    """Return the fractions of experiments in which any read was `promoted`, `better` or `worse`.

    `promoted` counts the verdicts that allow a promotion: `better` and `no worse`.
    """
    counts = Counter()
    for seed in range(experiment_count):
        verdicts = run_experiment(seed, lift, mean_daily_decisions)
        counts.update(verdicts)
        counts["promoted"] += bool(verdicts & {"better", "no worse"})
    return {name: counts[name] / experiment_count for name in ("promoted", "better", "worse")}


if __name__ == "__main__":
    for daily_count in (200, 2000):
        for true_lift in (-0.1, 0.0, 0.1, 0.3):
            print(
                daily_count, f"{true_lift:+.0%}", measure_rates(true_lift, daily_count), flush=True
            )

"""The next-day and online protocols of LocalECB (section 6.1.2 and appendix D)."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Ints
from localecb.core.tables import DEFAULT_ROW
from localecb.errors import InputError
from localecb.evaluation.off_policy.logged_decisions import build_past_request
from localecb.evaluation.replay.policies import EvaluatedPolicy, score_baseline_arms
from localecb.features.clock import SECONDS_PER_DAY
from localecb.logs.log import Log
from localecb.pipeline import ranking
from localecb.pipeline.training import ProgressCallback

CUTOFFS = (1, 5, 10)
METRICS = [f"{name}@{k}" for name in ("precision", "recall", "diversity") for k in CUTOFFS]
_TEST_STRIDE_DAYS, _MIN_TEST_POSITIVES = 7, 100
_RANKING_BATCH_SIZE = 256

Metrics = dict[str, float]


def compute_local_days(log: Log) -> Ints:
    """Return each row's calendar day in local time, counted from the first day of `log`."""
    days = ((log.timestamps + 60.0 * log.utc_offset_minutes) // SECONDS_PER_DAY).astype(np.int64)
    return days - days.min()


def select_test_days(log: Log, day_count: int) -> list[int]:
    """Return the first day of each test period of `day_count` days.

    A day qualifies if every day of its period has a positive, and so does its training window.
    Tests are a multiple of `_TEST_STRIDE_DAYS` apart. Days with fewer than `_MIN_TEST_POSITIVES`
    positives are dropped, unless that drops all. Raises `InputError` if no day qualifies.
    """
    days, training_days = compute_local_days(log), log.scenario.replay.training_days
    positive_counts = np.bincount(days[log.is_positive], minlength=days.max() + 1)
    valid_days = [
        day
        for day in range(training_days, len(positive_counts) - day_count + 1)
        if positive_counts[day : day + day_count].all()
        and positive_counts[day - training_days : day].any()
    ]
    if not valid_days:
        raise InputError(
            f"the log has no {day_count} day(s) of positives after its first {training_days} days; "
            "lower replay.training_days",
            "replay.training_days",
        )
    strided_days = [day for day in valid_days if (day - valid_days[0]) % _TEST_STRIDE_DAYS == 0]
    large_days = [day for day in strided_days if positive_counts[day] >= _MIN_TEST_POSITIVES]
    return large_days or strided_days


def evaluate_next_day(
    log: Log,
    policy: str,
    progress: ProgressCallback = lambda test_count: None,
    test_days: list[int] | None = None,
) -> Metrics:
    """Train `policy` on the days before each test day, and rank the catalogue for that day's users.

    Returns the mean of each of `METRICS` over `test_days` (by default, `select_test_days`), and
    under "events" the total number of slates. `progress` is called with 1 after each test day.
    """
    rng = np.random.default_rng(log.scenario.seed)
    tests = _iter_tests(log, policy, test_days or select_test_days(log, 1), 1, progress)
    return _combine_tests([measure_day(trained, day_log, rng) for trained, (day_log,) in tests])


def evaluate_online(
    log: Log, policy: str, progress: ProgressCallback = lambda test_count: None
) -> Metrics:
    """Evaluate `policy` on test periods of two days, with and without learning between the days.

    The keys are "events", and each of `METRICS` after a prefix, as in "learn recall@10":

    - `initial`: the first day alone.
    - `deploy`: the mean of both days, with a frozen model.
    - `learn`: the mean of both days, with a model that learns the first day before the second.
    - `variation`: `learn` minus `initial`.
    """
    rng, results = np.random.default_rng(log.scenario.seed), []
    tests = _iter_tests(log, policy, select_test_days(log, 2), 2, progress)
    for trained, (first_day, second_day) in tests:
        initial = measure_day(trained, first_day, rng)
        frozen = measure_day(trained, second_day, rng)
        trained.fit_log(first_day, rng)
        buckets = {
            "initial": initial,
            "deploy": average_metrics([initial, frozen]),
            "learn": average_metrics([initial, measure_day(trained, second_day, rng)]),
        }
        buckets["variation"] = {name: buckets["learn"][name] - initial[name] for name in initial}
        flat_metrics = {
            f"{bucket} {name}": value
            for bucket, metrics in buckets.items()
            for name, value in metrics.items()
            if name != "events"
        }
        results.append(flat_metrics | {"events": initial["events"] + frozen["events"]})
    return _combine_tests(results)


def measure_day(policy: EvaluatedPolicy, day_log: Log, rng: Generator) -> Metrics:
    """Return `METRICS` for one day, and under "events" the number of slates.

    Each user with a positive in `day_log` gets one slate, at the time of their first row.
    """
    positives_by_user: dict[int, set[str]] = defaultdict(set)
    positives = day_log.select_positives()
    for user, item in zip(
        positives.user_indices.tolist(), positives.item_indices.tolist(), strict=True
    ):
        positives_by_user[user].add(day_log.item_ids[item])
    users, first_rows = np.unique(day_log.user_indices, return_index=True)
    request_log = day_log.take(np.sort(first_rows[np.isin(users, list(positives_by_user))]))
    slates = []
    for start in range(0, len(request_log), _RANKING_BATCH_SIZE):
        batch = request_log.take(slice(start, start + _RANKING_BATCH_SIZE))
        slates += _rank_catalogue(policy, batch, rng)
    relevant_sets = [positives_by_user[user] for user in request_log.user_indices.tolist()]
    metrics = {"events": float(len(slates))}
    for k in CUTOFFS:
        hit_counts = np.array(
            [
                len(relevant.intersection(slate[:k]))
                for relevant, slate in zip(relevant_sets, slates, strict=True)
            ]
        )
        shown_ids = {item_id for slate in slates for item_id in slate[:k]}
        metrics[f"precision@{k}"] = float(hit_counts.mean() / k)
        metrics[f"recall@{k}"] = float((hit_counts / list(map(len, relevant_sets))).mean())
        metrics[f"diversity@{k}"] = len(shown_ids) / len(policy.model.catalogue.listed_arms)
    return metrics


def average_metrics(results: list[Metrics]) -> Metrics:
    """Return the mean of each metric over `results`, which must all have the same keys."""
    return {name: float(np.mean([result[name] for result in results])) for name in results[0]}


def _combine_tests(results: list[Metrics]) -> Metrics:
    """Return the mean of each metric over `results`, but the sum of "events"."""
    return average_metrics(results) | {"events": sum(result["events"] for result in results)}


def _iter_tests(
    log: Log, policy: str, first_days: list[int], day_count: int, progress: ProgressCallback
) -> Iterator[tuple[EvaluatedPolicy, list[Log]]]:
    """For each of `first_days`, yield `policy` trained up to it, and `day_count` daily logs."""
    days, training_days = compute_local_days(log), log.scenario.replay.training_days
    for first_day in first_days:
        training_log = log.take((days >= first_day - training_days) & (days < first_day))
        trained = EvaluatedPolicy.from_log(policy, training_log)
        yield trained, [log.take(days == day) for day in range(first_day, first_day + day_count)]
        progress(1)


def _rank_catalogue(policy: EvaluatedPolicy, log: Log, rng: Generator) -> list[list[str]]:
    """Return the top `max(CUTOFFS)` item ids for the user, time and context of each row."""
    model, k = policy.model, max(CUTOFFS)
    # In a log of positives, a row's context often describes the item, and would leak the label.
    if log.rewards is None and not log.scenario.replay.context:
        log = log.without_context()
    contexts = [log.contexts[index] for index in log.context_indices.tolist()]
    user_ids = [
        log.user_ids[user] if user != DEFAULT_ROW else None for user in log.user_indices.tolist()
    ]
    if policy.baseline is None:
        timestamps, utc_offsets = log.timestamps.tolist(), log.utc_offset_minutes.tolist()
        requests = [
            build_past_request(timestamp, utc_offset, user_id=user_id, k=k, context=context)
            for timestamp, utc_offset, user_id, context in zip(
                timestamps, utc_offsets, user_ids, contexts, strict=True
            )
        ]
        _, slates = ranking.rank_requests(model, requests, 0.0, rng, "localecb")
        return [[item["item_id"] for item in slate] for slate in slates]
    users, arrays = model.state.open_users(user_ids), model.state.get_arrays()
    encoded_requests = model.encode_requests(
        model.encoder.encode_contexts(contexts),
        log.timestamps,
        log.utc_offset_minutes,
        users,
        arrays,
    )
    # The permutation breaks ties at random.
    arms = rng.permutation(model.catalogue.listed_arms)
    scores = score_baseline_arms(policy.baseline, encoded_requests, arms, rng)
    top_arms = arms[np.argsort(-scores, kind="stable")[:, :k]]
    return [[model.catalogue.arms.keys[arm] for arm in slate] for slate in top_arms.tolist()]

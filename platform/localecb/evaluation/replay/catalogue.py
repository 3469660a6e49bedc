"""The catalogue protocol: train up to a cut in time, then rank all items for returning users."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints
from localecb.core.tables import DEFAULT_ROW
from localecb.errors import InputError
from localecb.evaluation.baselines.base import Baseline
from localecb.evaluation.baselines.offline import OFFLINE_BASELINES, OfflineBaseline
from localecb.evaluation.off_policy.logged_decisions import build_past_request
from localecb.evaluation.replay.next_day import Metrics
from localecb.evaluation.replay.policies import (
    EvaluatedPolicy,
    check_policy_name,
    score_baseline_arms,
)
from localecb.features.clock import SECONDS_PER_DAY
from localecb.logs.log import Log
from localecb.model.model import Model
from localecb.pipeline import ranking
from localecb.pipeline.training import ProgressCallback
from localecb.scenario.scenario import ENSEMBLE

CUT_PERCENTAGES = (70, 80, 90)
SLATE_LENGTH = 10
NDCG, DIVERSITY = f"ndcg@{SLATE_LENGTH}", f"diversity@{SLATE_LENGTH}"
MAX_TEST_USERS = 1500
_TEST_PERCENTAGE = 10
_RELEVANCE_WINDOW_SECONDS = SECONDS_PER_DAY
_RANKING_BATCH_SIZE = 128


class Cut(NamedTuple):
    """The rows before one cut, and the requests that test a policy which is trained on them."""

    training_log: Log
    """Its lists of users, items and contexts have only those of its own rows."""
    request_log: Log
    """Each test user's first row after the cut. Users are indexed as in `training_log`."""
    relevant_ids: list[set[str]]
    """For each request, the items that count as hits. No set is empty."""
    excluded_items: list[Ints]
    """For each request, the item indices in `training_log` that its slate must not contain."""


def evaluate_catalogue(
    log: Log,
    policy: str = ENSEMBLE,
    progress: ProgressCallback = lambda cut_count: None,
    cut_percentages: Sequence[int] = CUT_PERCENTAGES,
) -> Metrics:
    """Return `NDCG`, `DIVERSITY` and the number of slates ("events") of `policy`, over all cuts.

    One of `OFFLINE_BASELINES` is measured with each value of its hyperparameter. The result is
    the best one's, and includes that value. `progress` is called with 1 after each cut.
    Raises `InputError` if `policy` is unknown or `log` is too small.
    """
    check_policy_name(policy, "catalogue")
    cuts = [split_log(log, percentage) for percentage in cut_percentages]
    rng = np.random.default_rng(log.scenario.seed)
    if baseline := OFFLINE_BASELINES.get(policy):
        return _evaluate_offline_baseline(baseline, cuts, rng, progress)
    results = []
    for cut in cuts:
        results.append(_train_and_measure(policy, cut, rng))
        progress(1)
    return combine_cuts(results)


def split_log(log: Log, percentage: int) -> Cut:
    """Cut `log` after `percentage` percent of its rows. Rows with one timestamp stay together.

    Raises `InputError` if no user can be tested.
    """
    end_percentage = percentage + _TEST_PERCENTAGE
    start, end = _find_cut_row(log, percentage), _find_cut_row(log, end_percentage)
    prefix = f"the log is too small for the catalogue protocol: of its {len(log):,} rows,"
    if not log.is_positive[:start].any():
        raise InputError(f"{prefix} no positive is earlier than the cut at {percentage}%", "log")
    known_users = _list_used_indices(log.user_indices[:start])
    known_items = _list_used_indices(log.item_indices[:start])
    users, first_rows = np.unique(log.user_indices[start:end], return_index=True)
    arrival_rows = start + np.sort(first_rows[np.isin(users, known_users[1:])])

    is_usable = log.is_positive & np.isin(log.item_indices, known_items)
    rows_by_user = _group_rows_by_user(log, np.flatnonzero(is_usable))
    excludes_consumed = log.scenario.replay.exclude_consumed
    request_rows, relevant_ids, excluded_items = [], [], []
    for row in arrival_rows.tolist():
        rows = rows_by_user[log.user_indices[row]]
        window_end = log.timestamps[row] + _RELEVANCE_WINDOW_SECONDS
        used = log.item_indices[rows[(rows >= row) & (log.timestamps[rows] <= window_end)]]
        excluded = np.unique(log.item_indices[rows[(rows < start) & excludes_consumed]])
        if len(relevant := np.setdiff1d(used, excluded)):
            request_rows.append(row)
            relevant_ids.append({log.item_ids[item] for item in relevant.tolist()})
            excluded_items.append(np.searchsorted(known_items, excluded))
            if len(request_rows) == MAX_TEST_USERS:
                break
    if not request_rows:
        condition = " that is new to the user (replay.exclude_consumed)" * excludes_consumed
        raise InputError(
            f"{prefix} those from {percentage}% to {end_percentage}% have no returning user "
            f"with a positive for an earlier item{condition}",
            "log",
        )

    training_log = _restrict_log(log.take(slice(start)), known_users, known_items)
    request_log = log.take(np.array(request_rows))
    # In a log of positives, a row's context often describes the item, and would leak the label.
    if log.rewards is None and not log.scenario.replay.context:
        request_log = request_log.without_context()
    request_log = replace(
        request_log,
        user_ids=training_log.user_ids,
        user_indices=_reindex(request_log.user_indices, known_users),
    )
    return Cut(training_log, request_log, relevant_ids, excluded_items)


def measure_model(model: Model, cut: Cut, rng: Generator, ranker: str = ENSEMBLE) -> Metrics:
    """Return the metrics on `cut` of a `model` that was trained on `cut.training_log`.

    The slates come from the ranking pipeline, with exploration. `ranker` is as in `rank_requests`.
    """
    ranking.check_ranker_name(model, ranker)
    log, item_ids = cut.request_log, cut.training_log.item_ids
    requests = [
        build_past_request(
            float(log.timestamps[i]),
            int(log.utc_offset_minutes[i]),
            user_id=log.user_ids[log.user_indices[i]],
            k=SLATE_LENGTH,
            context=log.contexts[log.context_indices[i]],
            exclude=[item_ids[item] for item in excluded.tolist()] or None,
        )
        for i, excluded in enumerate(cut.excluded_items)
    ]
    slates = []
    for batch in _iterate_batches(len(requests)):
        _, ranked = ranking.rank_requests(model, requests[batch], 0.0, rng, ranker)
        slates += [[item["item_id"] for item in slate] for slate in ranked]
    return _measure_slates(slates, cut, len(model.catalogue.listed_arms))


def compute_ndcg(slate: Sequence[str], relevant_ids: set[str], k: int = SLATE_LENGTH) -> float:
    """Return NDCG@`k` with binary gains. `relevant_ids` must not be empty."""
    discounts = 1 / np.log2(np.arange(k) + 2)
    hit_positions = [i for i, item_id in enumerate(slate[:k]) if item_id in relevant_ids]
    return float(discounts[hit_positions].sum() / discounts[: len(relevant_ids)].sum())


def combine_cuts(results: Sequence[Metrics]) -> Metrics:
    """Return the metrics of several cuts as one, each weighted by its number of slates."""
    slate_counts = [result["events"] for result in results]
    return {
        name: float(np.average([result[name] for result in results], weights=slate_counts))
        for name in (NDCG, DIVERSITY)
    } | {"events": sum(slate_counts)}


def compute_lead(ndcg: float, baseline_ndcgs: Mapping[str, float]) -> tuple[str, float | None]:
    """Return the best baseline's name, and the relative lead over it: None if it has no hit."""
    name = max(baseline_ndcgs, key=baseline_ndcgs.__getitem__)
    return name, ndcg / baseline_ndcgs[name] - 1 if baseline_ndcgs[name] else None


def _find_cut_row(log: Log, percentage: int) -> int:
    """Return the first row with the timestamp that `log` has at `percentage` percent."""
    row = len(log) * percentage // 100
    return int(np.searchsorted(log.timestamps, log.timestamps[row])) if row < len(log) else len(log)


def _list_used_indices(indices: Ints) -> Ints:
    """Return the distinct `indices` in ascending order, starting with `DEFAULT_ROW`."""
    return np.union1d(indices, [DEFAULT_ROW])


def _reindex(indices: Ints, used_indices: Ints) -> Ints:
    return np.searchsorted(used_indices, indices).astype(indices.dtype)


def _group_rows_by_user(log: Log, rows: Ints) -> list[Ints]:
    """Split `rows` into one ascending array for each user index of `log`."""
    users = log.user_indices[rows]
    ends = np.bincount(users, minlength=len(log.user_ids)).cumsum()
    return np.split(rows[np.argsort(users, kind="stable")], ends[:-1])


def _restrict_log(log: Log, users: Ints, items: Ints) -> Log:
    """Return `log` with only `users`, `items`, its own rows' contexts, and the side tables."""
    scenario, contexts = log.scenario, np.unique(log.context_indices)
    user_ids = [log.user_ids[user] for user in users.tolist()]
    item_ids = [log.item_ids[item] for item in items.tolist()]
    # An id has a timestamp if a side table or an export lists it. An export's catalogue and
    # statuses are those at the end of the log, so they are dropped.
    kept_item_ids = {*item_ids, *(log.item_timestamps if scenario.items.path else ())}
    kept_user_ids = {*user_ids, *log.profile_timestamps}
    return replace(
        log,
        user_ids=user_ids,
        item_ids=item_ids,
        contexts=[log.contexts[index] for index in contexts.tolist()],
        user_indices=_reindex(log.user_indices, users),
        item_indices=_reindex(log.item_indices, items),
        context_indices=_reindex(log.context_indices, contexts),
        item_attributes={k: v for k, v in log.item_attributes.items() if k in kept_item_ids},
        profiles={k: v for k, v in log.profiles.items() if k in kept_user_ids},
        item_statuses={},
        journal_coverage={},
    )


def _iterate_batches(request_count: int) -> Iterable[slice]:
    starts = range(0, request_count, _RANKING_BATCH_SIZE)
    return (slice(start, start + _RANKING_BATCH_SIZE) for start in starts)


def _train_and_measure(policy: str, cut: Cut, rng: Generator) -> Metrics:
    """The model is local to this call, so that only one cut's model is in memory at a time."""
    trained = EvaluatedPolicy.from_log(policy, cut.training_log)
    if trained.baseline is None:
        return measure_model(trained.model, cut, rng)
    return _measure_online_baseline(trained.model, trained.baseline, cut, rng)


def _measure_online_baseline(model: Model, baseline: Baseline, cut: Cut, rng: Generator) -> Metrics:
    arms = model.catalogue.arms.find(cut.training_log.item_ids)

    def score_requests(log: Log) -> Floats:
        users = model.state.open_users([log.user_ids[i] for i in log.user_indices.tolist()])
        contexts = model.encoder.encode_contexts([log.contexts[i] for i in log.context_indices])
        requests = model.encode_requests(
            contexts, log.timestamps, log.utc_offset_minutes, users, model.state.get_arrays()
        )
        return score_baseline_arms(baseline, requests, arms, rng)

    return _measure_scores(score_requests, cut, rng)


def _evaluate_offline_baseline(
    baseline: OfflineBaseline, cuts: list[Cut], rng: Generator, progress: ProgressCallback
) -> Metrics:
    def measure_cut(cut: Cut, value: float) -> Metrics:
        score_users = baseline.fit_scorer(cut.training_log, value)
        return _measure_scores(lambda log: score_users(log.user_indices), cut, rng)

    results_by_value: dict[float, list[Metrics]] = {v: [] for v in baseline.parameter_values}
    for cut in cuts:
        for value, results in results_by_value.items():
            results.append(measure_cut(cut, value))
        progress(1)
    combined = [
        combine_cuts(results) | {baseline.parameter_name: value}
        for value, results in results_by_value.items()
    ]
    return max(combined, key=lambda metrics: metrics[NDCG])


def _measure_scores(score_requests: Callable[[Log], Floats], cut: Cut, rng: Generator) -> Metrics:
    """Return the metrics of the slates with the highest scores. Ties are broken at random.

    `score_requests` maps rows of `cut.request_log` to scores by item index of `cut.training_log`.
    """
    item_ids, slates = cut.training_log.item_ids, []
    for batch in _iterate_batches(len(cut.request_log)):
        items = rng.permutation(np.arange(1, len(item_ids)))
        batch_scores = score_requests(cut.request_log.take(batch))
        for scores, excluded in zip(batch_scores, cut.excluded_items[batch], strict=True):
            eligible = items[~np.isin(items, excluded)] if len(excluded) else items
            top_items = eligible[_select_top_indices(scores[eligible])]
            slates.append([item_ids[item] for item in top_items.tolist()])
    return _measure_slates(slates, cut, len(item_ids) - 1)


def _select_top_indices(scores: Floats) -> Ints:
    """Return the indices of the `SLATE_LENGTH` highest `scores`, as a stable sort would."""
    length = min(SLATE_LENGTH, len(scores))
    indices = np.flatnonzero(scores >= np.partition(scores, -length)[-length])
    return indices[np.argsort(-scores[indices], kind="stable")[:length]]


def _measure_slates(slates: list[list[str]], cut: Cut, item_count: int) -> Metrics:
    return {
        NDCG: float(np.mean(list(map(compute_ndcg, slates, cut.relevant_ids, strict=True)))),
        DIVERSITY: len({item_id for slate in slates for item_id in slate}) / item_count,
        "events": float(len(slates)),
    }

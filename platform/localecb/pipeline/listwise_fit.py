"""Fits the stacking weights to the top of the catalogue's ranking, on a log of positives.

Row by row, the ensemble learns to tell a positive from a random item, which is easy. A slate needs
the order among the best items. So training also samples queries: a user's arrival, the shortlist
retrieved for it, and the items that the user went on to use. A softmax over each shortlist then
refines the weights.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints
from localecb.core.tables import DEFAULT_ROW
from localecb.core.types import ArmLists, Requests, select_rows
from localecb.ensemble.kernels import compute_list_signals, retrieve_shortlists
from localecb.features.clock import SECONDS_PER_DAY
from localecb.logs.log import Log
from localecb.model.model import Model
from localecb.rankers import Batch

_MAX_QUERIES = 6000
_HORIZON_SECONDS = SECONDS_PER_DAY
"""The user's positives up to this long after a query are its right answers."""
_DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
_TOP_LENGTHS = 32, 16
"""Further fits use only this many arms of each shortlist: the best under the previous fit."""
_PRIOR_VARIANCE = 0.05
_PRIOR_QUERIES = 200
"""The prior's mean is the row-by-row result for fewer queries, and the initial weights for more."""
_MAX_ITERATIONS, _TOLERANCE = 12, 1e-3
_QUERY_BATCH_SIZE = 64
_CAPPED_SIGNALS = ("popularity, unknown", "popularity, known")
"""Training ends by capping the counts behind these, which rescales them, so they get weight 0."""
_NEW_ITEM_SIGNALS = ("trending: few impressions", "content: lift of a new item")
"""Negative samples give every item impressions, so the queries cannot show what these are worth."""


class Query(NamedTuple):
    """One shortlist, with its signals from before any of its right answers was learned."""

    signals: Floats
    """Of shape (arm_count, signal_count)."""
    labels: Floats
    """Positive for the right answers, and 0 for the other arms."""


class QuerySampler:
    """Collects `queries` while `model` learns `log`. It has learned `earlier_rows` already."""

    def __init__(self, model: Model, earlier_rows: Log, log: Log, rng: Generator) -> None:
        self.queries: list[Query] = []
        self._model, self._log, self._rng = model, log, rng
        arms_by_item = model.catalogue.arms.find(log.item_ids)
        self._arms = arms_by_item[log.item_indices]
        # The catalogue has the items of later rows too, which would be sure to have a future.
        self._is_seen = np.zeros(len(model.catalogue), np.bool_)
        self._is_seen[arms_by_item[earlier_rows.item_indices]] = True
        self._rows_by_user = np.argsort(log.user_indices, kind="stable")
        self._user_starts = np.r_[0, np.bincount(log.user_indices).cumsum()]

    def add_chunk(self, rows: slice, requests: Requests) -> None:
        """Sample among the users' first `rows`. Call it before those rows are learned."""
        users, indices = np.unique(self._log.user_indices[rows], return_index=True)
        quota = math.ceil(_MAX_QUERIES * len(requests.user) / len(self._log))
        indices = self._rng.permutation(indices[users != DEFAULT_ROW])[:quota]
        listed_arms = self._model.catalogue.listed_arms
        eligible_arms = listed_arms[self._is_seen[listed_arms]]
        for start in range(0, len(indices) if len(eligible_arms) else 0, _QUERY_BATCH_SIZE):
            batch = indices[start : start + _QUERY_BATCH_SIZE]
            self._add_queries(rows.start + batch, select_rows(requests, batch), eligible_arms)
        self._is_seen[self._arms[rows]] = True

    def _add_queries(self, rows: Ints, requests: Requests, eligible_arms: Ints) -> None:
        model, rng = self._model, self._rng
        layout, arrays, policy = (
            model.state.layout,
            model.state.get_arrays(),
            model.state.build_policy(),
        )
        starts = np.arange(len(rows) + 1) * len(eligible_arms)
        eligible = ArmLists(np.tile(eligible_arms, len(rows)), starts)
        lengths, tie_breakers = (
            np.full(len(rows), model.scenario.ensemble.shortlist),
            rng.random(len(rows)),
        )
        lists, _ = retrieve_shortlists(policy, requests, eligible, lengths, True, tie_breakers)
        predictions = layout.predict_all(policy, arrays, Batch(requests, lists), rng)
        signals = compute_list_signals(policy, requests, lists, predictions)
        for i, row in enumerate(rows.tolist()):
            span, answers = slice(*lists.starts[i : i + 2]), self._find_answers(row)
            if (is_answer := np.isin(lists.arms[span], answers)).any():
                # As in NDCG, a hit counts for less in a large order.
                ideal_gain = _DISCOUNTS[: len(answers)].sum()
                self.queries.append(Query(signals[span].copy(), is_answer / ideal_gain))

    def _find_answers(self, row: int) -> Ints:
        user, timestamps = self._log.user_indices[row], self._log.timestamps
        user_rows = self._rows_by_user[self._user_starts[user] : self._user_starts[user + 1]]
        later_rows = user_rows[user_rows >= row]
        is_soon = timestamps[later_rows] < timestamps[row] + _HORIZON_SECONDS
        return np.unique(self._arms[later_rows[is_soon]])


def fit_stacking_weights(model: Model, queries: list[Query]) -> None:
    """Refine the stacking weights on `queries`. The right answers keep their mean log-odds."""
    weights = model.state.get_arrays()["stacking.weights"]
    is_stable = ~np.isin(model.state.layout.signal_names, _CAPPED_SIGNALS)
    if not queries:
        weights *= is_stable
        return
    is_fitted = is_stable & ~np.isin(model.state.layout.signal_names, _NEW_ITEM_SIGNALS)
    masked_queries = [query._replace(signals=query.signals * is_fitted) for query in queries]
    initial_weights = np.asarray(model.state.layout.specs["stacking.weights"].initial)
    share = _PRIOR_QUERIES / (_PRIOR_QUERIES + len(queries))
    prior_weights = (share * weights + (1 - share) * initial_weights) * is_stable
    fitted = fit_softmax(masked_queries, prior_weights, _PRIOR_VARIANCE)
    for length in _TOP_LENGTHS:
        top_queries = [_select_top_arms(query, fitted, length) for query in masked_queries]
        fitted = fit_softmax(top_queries, fitted, _PRIOR_VARIANCE)
    mean_signals = np.mean(
        [query.labels @ query.signals / query.labels.sum() for query in queries], 0
    )
    fitted[model.state.layout.signal_starts[-1]] += mean_signals @ (weights - fitted)
    weights[:] = fitted


def _select_top_arms(query: Query, weights: Floats, length: int) -> Query:
    indices = np.argsort(-query.signals @ weights, kind="stable")[:length]
    return Query(query.signals[indices], query.labels[indices])


def fit_softmax(queries: list[Query], prior_weights: Floats, prior_variance: float) -> Floats:
    """Return the weights that maximise the softmax posterior of the labels, by Newton's method."""
    signals = np.concatenate([query.signals for query in queries])
    labels = np.concatenate([query.labels for query in queries])
    lengths = np.array([len(query.labels) for query in queries])
    starts = lengths.cumsum() - lengths
    totals = np.add.reduceat(labels, starts).repeat(lengths)

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        scores = (signals @ weights.astype(np.float32)).astype(np.float64)
        scores -= np.maximum.reduceat(scores, starts).repeat(lengths)
        scores -= np.log(np.add.reduceat(np.exp(scores), starts)).repeat(lengths)
        penalty = np.square(weights - prior_weights).sum() / (2 * prior_variance)
        return penalty - labels @ scores, np.exp(scores)

    weights = prior_weights.copy()
    loss, probabilities = compute_loss(weights)
    for _ in range(_MAX_ITERATIONS):
        means = np.add.reduceat(signals * probabilities[:, None].astype(np.float32), starts)
        deviations = signals - means.repeat(lengths, 0)
        gradient = (
            labels.astype(np.float32) @ deviations - (weights - prior_weights) / prior_variance
        )
        deviations *= np.sqrt(totals * probabilities)[:, None].astype(np.float32)
        hessian = deviations.T @ deviations + np.eye(len(weights)) / prior_variance
        step = np.linalg.solve(hessian, gradient)
        while np.abs(step).max() > _TOLERANCE and (trial := compute_loss(weights + step))[0] > loss:
            step /= 2
        if np.abs(step).max() <= _TOLERANCE:
            break
        weights, (loss, probabilities) = weights + step, trial
    return weights

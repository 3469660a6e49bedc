"""The baselines of the catalogue protocol. Each is fitted once on a log, and never explores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits

from localecb.core.jit import Floats, Ints
from localecb.core.tables import DEFAULT_ROW
from localecb.features.clock import SECONDS_PER_DAY
from localecb.logs.log import Log

HALF_LIVES_DAYS = (1.0, 7.0, 30.0, 365.0)
EASE_ITEM_COUNT = 4000
ALS_FACTOR_COUNT = 32
_TIE_BREAKER_SCALE = 1e-6

UserScorer = Callable[[Ints], Floats]
"""Maps a log's user indices to scores, of shape (user_count, len(log.item_ids))."""


class OfflineBaseline(NamedTuple):
    """A method, and the values to try for its one hyperparameter."""

    fit_scorer: Callable[[Log, float], UserScorer]
    parameter_name: str
    parameter_values: tuple[float, ...]


def count_user_positives(log: Log, half_life_days: float = np.inf) -> sparse.csr_matrix:
    """Return the decayed counts of positives, by user index and item index.

    A positive's age is measured from the last row of `log`. Row 0 holds the anonymous positives.
    """
    positives = log.select_positives()
    ages_days = (log.timestamps[-1] - positives.timestamps) / SECONDS_PER_DAY
    return sparse.csr_matrix(
        (np.exp2(-ages_days / half_life_days), (positives.user_indices, positives.item_indices)),
        (len(log.user_ids), len(log.item_ids)),
    )


def fit_recent_popularity(log: Log, half_life_days: float) -> UserScorer:
    """Score each item by its decayed count of positives, equally for all users."""
    popularity = np.asarray(count_user_positives(log, half_life_days).sum(0))
    return lambda users: popularity.repeat(len(users), 0)


def fit_own_counts(log: Log, half_life_days: float) -> UserScorer:
    """Score each item by the user's own decayed count of positives. Popularity breaks ties."""
    counts = count_user_positives(log, half_life_days)
    popularity = np.asarray(counts.sum(0))
    tie_breakers = _TIE_BREAKER_SCALE * popularity / (popularity.max() or 1.0)
    return lambda users: counts[users].toarray() + tie_breakers


def fit_ease(log: Log, regularization: float, item_count: int = EASE_ITEM_COUNT) -> UserScorer:
    """Fit EASE (Steck, 2019) on the `item_count` items with the most users. Others score -inf.

    It is a ridge regression of each item's binary column on the columns of all other items.
    """
    interactions = _count_identified_positives(log).sign()
    items = np.argsort(-interactions.getnnz(0), kind="stable")[:item_count]
    interactions = interactions[:, items]
    gram = (interactions.T @ interactions).toarray()
    gram[np.diag_indices_from(gram)] += regularization
    weights = linalg.inv(gram, overwrite_a=True)
    weights /= -weights.diagonal()
    np.fill_diagonal(weights, 0.0)

    def score_users(users: Ints) -> Floats:
        scores = np.full((len(users), len(log.item_ids)), -np.inf)
        scores[:, items] = interactions[users] @ weights
        return scores

    return score_users


def fit_als(log: Log, alpha: float) -> UserScorer:
    """Fit the `implicit` library's alternating least squares, with confidence `alpha` × count."""
    from implicit.cpu.als import AlternatingLeastSquares

    # The library has its own thread pool, and warns if BLAS has one too.
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(
            ALS_FACTOR_COUNT, alpha=alpha, random_state=log.scenario.seed
        )
        model.fit(_count_identified_positives(log).astype(np.float32), show_progress=False)
    return lambda users: model.user_factors[users] @ model.item_factors.T


def _count_identified_positives(log: Log) -> sparse.csr_matrix:
    """Return `count_user_positives` without decay, and without the anonymous rows."""
    return count_user_positives(log.take(log.user_indices != DEFAULT_ROW))


OFFLINE_BASELINES = {
    "recent-popularity": OfflineBaseline(fit_recent_popularity, "half_life_days", HALF_LIVES_DAYS),
    "own-counts": OfflineBaseline(fit_own_counts, "half_life_days", HALF_LIVES_DAYS),
    "ease": OfflineBaseline(fit_ease, "regularization", (100.0, 1000.0)),
    "als": OfflineBaseline(fit_als, "alpha", (1.0, 10.0)),
}
"""By policy name."""

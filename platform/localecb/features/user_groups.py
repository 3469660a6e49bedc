"""Clusters similar users, and selects candidate items for each cluster, for LLM Start."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2
from threadpoolctl import threadpool_limits

from localecb.core.jit import Ints
from localecb.features.embeddings import count_positives
from localecb.logs.log import Log

_MAX_FREQUENT_ITEMS = 6


class UserGroup(NamedTuple):
    """A cluster of users. The arrays hold indices into the log's `user_ids` and `item_ids`."""

    users: Ints
    frequent_items: Ints
    """The items with the most positives from these users, in descending order."""
    candidates: Ints
    """The items that BPR scores highest for the mean of these users, in descending order."""


def cluster_users(positives: Log) -> list[UserGroup]:
    """Cluster users by k-means on their Bayesian personalized ranking (BPR) factors.

    `positives` must contain only positives of non-anonymous users. The result has at most
    `augment.groups` groups.
    """
    from implicit.cpu.bpr import BayesianPersonalizedRanking

    settings, seed = positives.scenario.augment, positives.scenario.seed
    counts = count_positives(
        positives.user_indices, positives.item_indices - 1, len(positives.item_ids) - 1
    )
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        model = BayesianPersonalizedRanking(
            16, learning_rate=0.05, num_threads=1, random_state=seed
        )
        model.fit(counts, show_progress=False)
        group_count = min(settings.groups, counts.shape[0])
        labels = kmeans2(model.user_factors, group_count, minit="points", seed=seed)[1]
    users, groups = np.unique(positives.user_indices), []
    for label in np.unique(labels):
        is_in_group = labels == label
        item_counts = np.asarray(counts[is_in_group].sum(0)).ravel()
        frequent_count = min(_MAX_FREQUENT_ITEMS, np.count_nonzero(item_counts))
        frequent_items = np.argsort(-item_counts, kind="stable")[:frequent_count]
        scores = model.item_factors @ model.user_factors[is_in_group].mean(0)
        candidates = np.argsort(-scores)[: settings.candidates]
        groups.append(UserGroup(users[is_in_group], frequent_items + 1, candidates + 1))
    return groups

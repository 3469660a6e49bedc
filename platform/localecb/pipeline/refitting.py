"""Retraining steps other than learning: refit embeddings, and copy state from an earlier model."""

from collections.abc import Container
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import orthogonal_procrustes

from localecb.core.jit import Floats, Ints
from localecb.core.numerics import NEVER
from localecb.core.tables import Arrays
from localecb.ensemble.ranker_adapter import name_ranker_errors
from localecb.features.embeddings import derive_embeddings
from localecb.model.model import Model
from localecb.model.updates import initialize_new_arms, replace_entries
from localecb.rankers.history import DAY_FIELDS, POSITIVES_FIELD

_ITEM_EMBEDDING = "features.item_embedding"
_USER_EMBEDDING = "features.user_embedding"
_EMBEDDING_WEIGHT = "features.embedding_weight"
"""For each user, the total weight of the mean in `_USER_EMBEDDING`, and its day."""
_HISTORY_ARRAYS = (
    "history.arms",
    "history.arm_history",
    "history.user_totals",
    "features.visited_areas",
    "features.area_visits",
    "features.visit_times",
)
"""The user arrays that no ranker owns, and that do not depend on the embeddings."""
_ARM_RATE_ARRAYS = ("history.arm_rates", "history.arm_day", "history.fourier_sums")
_ENSEMBLE_ARRAYS = (
    "stacking.weights",
    "stacking.covariance",
    "history.overall_rates",
    "history.overall_day",
)
_ENSEMBLE_SETTINGS = (
    "ensemble.kind",
    "ensemble.weights",
    "ensemble.habits",
    "features.day_parts",
    "reward.range",
)
"""Prefixes of the settings that determine the meaning of the ensemble's arrays."""


def refit_embeddings(model: Model) -> None:
    """Derive the item embeddings again from the histories of all users, old and new.

    The new embeddings are rotated onto the current ones, so that the regressions on them remain
    valid, and each user's embedding shifts with those of their items. Embeddings from files are
    not changed.
    """
    state, arm_count = model.state, len(model.catalogue)
    batch_counts = [
        _count_history_positives(state.packer.unpack(packed_rows), arm_count)
        for _, packed_rows in state.iterate_users()
    ]
    settings = model.scenario.embeddings
    if settings.items or settings.users or not sum(counts.nnz for counts in batch_counts):
        return
    all_counts = sparse.vstack(batch_counts).tocsr()
    arms = np.flatnonzero(all_counts.getnnz(0))
    old_embeddings = state.get_arrays()[_ITEM_EMBEDDING][:arm_count].copy()
    item_ids = [model.catalogue.arms.keys[arm] for arm in arms]
    derived = derive_embeddings(all_counts[:, arms], item_ids, old_embeddings.shape[1])
    weights = np.log1p(np.asarray(all_counts[:, arms].sum(0))).T
    # The first dimension is the constant bias term, so it is not rotated.
    rotation = orthogonal_procrustes(weights * derived[:, 1:], old_embeddings[arms, 1:])[0]
    new_embeddings = old_embeddings.copy()
    new_embeddings[arms, 1:] = derived[:, 1:] @ rotation
    state.put_rows("arm", arms, {_ITEM_EMBEDDING: new_embeddings[arms]})
    for (user_ids, packed_rows), counts in zip(state.iterate_users(), batch_counts, strict=True):
        rows = state.packer.unpack(packed_rows)
        # One unit of a user's weight is the prior, which is the average user's embedding.
        history_share = 1 - 1 / rows[_EMBEDDING_WEIGHT][:, :1]
        mean_shift = _average_vectors(counts, new_embeddings - old_embeddings)
        rows[_USER_EMBEDDING] += history_share * mean_shift
        state.set_packed_users(user_ids, state.packer.pack(rows))


def copy_catalogue(source: Model, target: Model) -> None:
    """Copy every item of `source` to `target`, with its status.

    An item that already has attributes in `target` keeps them.
    """
    catalogue = target.catalogue
    for entry in source.catalogue.entries[1:]:
        if arm := catalogue.arms.rows.get(entry.item_id):
            attributes = catalogue.entries[arm].attributes or entry.attributes
            replace_entries(target, [entry._replace(attributes=attributes)])
        else:
            initialize_new_arms(target, [entry])


def copy_ensemble(source: Model, target: Model, timestamp: float) -> None:
    """Copy the stacking weights, and the click rates that they apply to, which no ranker owns.

    `target` must have been trained on a subset of what `source` has learned. `timestamp` is a
    recent time at which to align their clocks. Nothing is copied if their settings differ in a way
    that changes the meaning of these arrays.
    """
    if _get_ensemble_settings(source) != _get_ensemble_settings(target):
        return
    arms = target.catalogue.arms.find(source.catalogue.arms.keys)
    rows = source.state.get_shared_rows(source.row_counts)
    day_shift = _get_day_shift(source, target, timestamp)
    for name in ("history.arm_day", "history.overall_day"):
        rows[name] = np.where(rows[name] == NEVER, NEVER, rows[name] + day_shift)
    target.state.put_rows(
        "arm", arms[arms > 0], {name: rows[name][arms > 0] for name in _ARM_RATE_ARRAYS}
    )
    target.state.put_rows("model", slice(None), {name: rows[name] for name in _ENSEMBLE_ARRAYS})


def copy_histories(
    source: Model, target: Model, skipped_user_ids: Container[str], timestamp: float
) -> None:
    """Copy each user's history to `target`, if it lacks the user or has fewer of their positives.

    A copied user's embedding is recomputed from the item embeddings of `target`. `timestamp` is a
    recent time at which to align the two models' clocks.
    """
    arms = target.catalogue.arms.find(source.catalogue.arms.keys)
    day_shift = _get_day_shift(source, target, timestamp)
    item_embeddings = target.state.get_arrays()[_ITEM_EMBEDDING][: len(target.catalogue)]
    for user_ids, packed_rows in source.state.iterate_users():
        source_rows = source.state.packer.unpack(packed_rows)
        target_rows = target.state.get_user_rows(user_ids)
        is_missing = np.array([not row for row in target.state.get_packed_users(user_ids)])
        has_more_positives = (
            source_rows["history.user_totals"][:, 0] > target_rows["history.user_totals"][:, 0]
        )
        is_included = np.array([user_id not in skipped_user_ids for user_id in user_ids])
        is_copied = (is_missing | has_more_positives) & is_included

        rows = {name: target_rows[name][is_copied] for name in (_USER_EMBEDDING, _EMBEDDING_WEIGHT)}
        copied_rows = {name: values[is_copied] for name, values in source_rows.items()}
        for name, values in _convert_user_rows(source, copied_rows, arms, day_shift).items():
            if name in target_rows:
                rows[name] = _resize_rows(values, target_rows[name].shape[1:])

        counts = _count_history_positives(rows, len(item_embeddings))
        # An embedding from a file has infinite weight, and is not recomputed.
        is_derived = np.isfinite(rows[_EMBEDDING_WEIGHT][:, 0]) & (counts.getnnz(1) > 0)
        total_weights = 1 + np.asarray(counts.sum(1))[is_derived]
        prior_embedding = target.state.get_user_rows([None])[_USER_EMBEDDING]
        embedding_sums = prior_embedding + (counts @ item_embeddings)[is_derived]
        rows[_USER_EMBEDDING][is_derived] = embedding_sums / total_weights
        days = source_rows[_EMBEDDING_WEIGHT][is_copied][is_derived, 1:] + day_shift
        rows[_EMBEDDING_WEIGHT][is_derived] = np.hstack([total_weights, days])
        target.state.set_user_rows([user_ids[i] for i in np.flatnonzero(is_copied)], rows)


def _convert_user_rows(source: Model, rows: Arrays, arms: Ints, day_shift: float) -> Arrays:
    """Return the `rows` of `source` that a rebuilt model keeps, with its arms and its days."""
    converted = {name: rows[name] for name in _HISTORY_ARRAYS}
    converted["history.arms"] = arms[rows["history.arms"]]
    converted["history.arm_history"][..., DAY_FIELDS] += day_shift
    for adapter in source.state.layout.adapters.values():
        with name_ranker_errors(adapter.name, "convert_user_rows"):
            kept = adapter.ranker.convert_user_rows(
                adapter.get_state(rows, "user"), arms, day_shift
            )
            converted |= {adapter.array_names[field]: values for field, values in kept.items()}
    return converted


def _resize_rows(rows: Floats, shape: tuple[int, ...]) -> Floats:
    """Return `rows` truncated, or padded with zeros, so that each has `shape`."""
    resized = np.zeros((len(rows), *shape), rows.dtype)
    overlap = tuple(map(slice, np.minimum(rows.shape, resized.shape)))
    resized[overlap] = rows[overlap]
    return resized


def _get_ensemble_settings(model: Model) -> dict[str, Any]:
    settings = model.scenario.to_flat_dict()
    return {name: value for name, value in settings.items() if name.startswith(_ENSEMBLE_SETTINGS)}


def _get_day_shift(source: Model, target: Model, timestamp: float) -> float:
    """Return the day of `timestamp` on the clock of `target`, minus that on `source`."""
    timestamps = np.array(timestamp)
    return float(target.clock.to_days(timestamps) - source.clock.to_days(timestamps))


def _count_history_positives(user_rows: Arrays, arm_count: int) -> sparse.csr_matrix:
    """Return the positives in the histories of `user_rows`, with shape (user_count, arm_count)."""
    positives = user_rows["history.arm_history"][..., POSITIVES_FIELD]
    users, columns = np.nonzero((positives > 0) & (user_rows["history.arms"] > 0))
    indices = users, user_rows["history.arms"][users, columns]
    return sparse.csr_matrix((positives[users, columns], indices), (len(positives), arm_count))


def _average_vectors(counts: sparse.csr_matrix, vectors: Floats) -> Floats:
    """Return the mean of `vectors` weighted by each row of `counts`, or 0 for an empty row."""
    return counts @ vectors / np.maximum(np.asarray(counts.sum(1)), 1e-9)

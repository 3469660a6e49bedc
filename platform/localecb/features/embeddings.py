"""Item and user embeddings, read from files or fitted on positives."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse
from threadpoolctl import threadpool_limits

from localecb.core.jit import Floats, Ints
from localecb.errors import InputError
from localecb.features.context import hash_to_unit_vector
from localecb.filesystem.paths import parse_location

_ID_VECTOR_WEIGHT = 0.3
"""The weight of an item's hashed id vector, relative to its fitted unit vector."""


def read_embeddings(path: str, id_column: str) -> tuple[list[str], Floats]:
    """Return the ids and vectors in the Parquet file `path`, scaled to a mean norm of 1.

    Raises `InputError` if the file is missing, lacks `id_column` or has no valid `embedding`.
    """
    if not (location := parse_location(path)).get_info().is_file:
        raise InputError(f"no such embeddings file: {path}", "embeddings")
    try:
        table = pq.read_table(
            location.path, columns=[id_column, "embedding"], filesystem=location.filesystem
        )
        vectors = np.array(table["embedding"].to_pylist(), np.float32)
    except pa.ArrowException, TypeError, ValueError:
        expected = f"Parquet with {id_column} and an embedding column of equal-length lists"
        raise InputError(f"{path} must be {expected}", "embeddings") from None
    if vectors.ndim != 2 or not np.isfinite(vectors).all() or not vectors.any():
        message = f"{path}: the embedding column must hold lists of finite numbers, not all 0"
        raise InputError(message, "embeddings")
    ids = table[id_column].cast(pa.string()).to_pylist()
    return ids, vectors / np.linalg.norm(vectors, axis=1).mean()


def count_positives(users: Ints, arms: Ints, arm_count: int) -> sparse.csr_matrix:
    """Count (user, arm) pairs in a matrix with one row per distinct user, in ascending order."""
    row_indices = np.unique(users, return_inverse=True)[1]
    shape = (row_indices.max(initial=-1) + 1, arm_count)
    return sparse.csr_matrix((np.ones(len(arms), np.float32), (row_indices, arms)), shape)


def make_default_embeddings(item_ids: list[str], dimension: int) -> Floats:
    """Return embeddings for items with no data: the bias term, then a vector hashed from the id."""
    return _prepend_bias(
        np.array([hash_to_unit_vector(item_id, dimension - 1) for item_id in item_ids])
    )


def make_default_factors(item_ids: list[str], dimension: int) -> Floats:
    """Return latent factors for items with no data: a unit vector hashed from each id."""
    return np.array(
        [hash_to_unit_vector(f"factors of {item_id}", dimension) for item_id in item_ids]
    )


def derive_embeddings(counts: sparse.csr_matrix, item_ids: list[str], dimension: int) -> Floats:
    """Return unit vectors that are close for items with positives from the same users.

    `counts` has shape (user_count, item_count). The first dimension is constant, which gives every
    bilinear model a bias term. The rest are the leading singular vectors of the damped counts, plus
    a small multiple of the item's hashed id vector. An item with no positives has only that vector.
    """
    damped = counts.log1p()
    damped = damped.multiply(1 / np.sqrt(1 + damped.sum(0))).tocsr()
    basis = np.array(
        [hash_to_unit_vector(item_id, dimension - 1) for item_id in item_ids], np.float64
    )
    id_vectors = basis.copy()
    for _ in range(8):
        basis = np.linalg.qr(damped.T @ (damped @ basis))[0]
    projected = damped @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(projected.T @ projected)
    fitted = np.zeros_like(id_vectors)
    fitted[:, : basis.shape[1]] = (basis @ eigenvectors * np.sqrt(eigenvalues.clip(0)))[:, ::-1]
    return _prepend_bias(_normalize_rows(_normalize_rows(fitted) + _ID_VECTOR_WEIGHT * id_vectors))


def reduce_embeddings(vectors: Floats, dimension: int) -> Floats:
    """Reduce `vectors`, such as a sentence encoder's, by PCA to the form of derived embeddings."""
    centered = vectors - vectors.mean(0)
    components = np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, : dimension - 1]
    return _prepend_bias(_normalize_rows(centered @ components))


def fit_item_factors(
    counts: sparse.csr_matrix, item_ids: list[str], dimension: int, seed: int
) -> Floats:
    """Return the item factors of a logistic matrix factorization (Johnson, 2014), as unit vectors.

    `counts` has shape (user_count, item_count). An item with no positives gets its default factors.
    """
    from implicit.cpu.lmf import LogisticMatrixFactorization

    id_vectors = make_default_factors(item_ids, dimension)
    has_positives = counts.getnnz(0) > 0
    if has_positives.sum() < 2:
        return id_vectors
    with threadpool_limits(1):
        # On one thread the updates do not race, so `seed` determines the result.
        model = LogisticMatrixFactorization(dimension, num_threads=1, random_state=seed)
        model.fit(counts[:, has_positives].log1p(), show_progress=False)
    fitted = np.zeros_like(id_vectors)
    factors = np.nan_to_num(model.item_factors[:, :dimension])
    fitted[has_positives] = factors - factors.mean(0)
    return _normalize_rows(_normalize_rows(fitted) + _ID_VECTOR_WEIGHT * id_vectors)


def _normalize_rows(vectors: Floats) -> Floats:
    """Scale each row to norm 1. A row whose norm is near 0 becomes 0."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(norms > 1e-6, vectors / np.maximum(norms, 1e-6), 0.0)


def _prepend_bias(unit_vectors: Floats) -> Floats:
    """Prepend a constant column of 0.5, and scale the other columns so that norms stay 1."""
    bias = np.full(len(unit_vectors), 0.5)
    return np.c_[bias, np.sqrt(0.75) * unit_vectors].astype(np.float32)

"""LinUCB with hybrid linear models (Li et al., 2010, algorithm 2)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints, inline_jit
from localecb.core.types import Outcome, Request
from localecb.evaluation.baselines.base import ALPHA, PENALTY, ScorerSizes
from localecb.features.user_features import SharedFeatures

_CROSSED_DIMENSIONS = 6
"""The shared features z are the outer product of this many leading user and item dimensions."""


class HybridLinUcb(NamedTuple):
    """One linear model on z that all users share, plus one per user on the item embedding x."""

    shared_inverse: Floats
    """The paper's A₀⁻¹."""
    shared_moment: Floats
    """The paper's b₀."""
    inverse: Floats
    """The paper's A⁻¹, for each user."""
    cross_moment: Floats
    """The paper's B, for each user."""
    moment: Floats
    """The paper's b, for each user."""

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> HybridLinUcb:
        """Return a scorer whose models are all at their prior."""
        user_count, size, shared_size = (
            sizes.user_count,
            sizes.dimensions,
            min(_CROSSED_DIMENSIONS, sizes.dimensions) ** 2,
        )
        return HybridLinUcb(
            np.eye(shared_size) / PENALTY,
            np.zeros(shared_size),
            np.tile(np.eye(size) / PENALTY, (user_count, 1, 1)),
            np.zeros((user_count, size, shared_size)),
            np.zeros((user_count, size)),
        )

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write each arm's upper confidence bound under the sum of the two models."""
        beta = self.shared_inverse @ self.shared_moment
        for index, arm in enumerate(arms):
            x, gain, residual = _project_features(self, features, request.user, arm)
            variance = gain @ x + residual @ (self.shared_inverse @ residual)
            mean = residual @ beta + gain @ self.moment[request.user]
            scores[index] = mean + ALPHA * math.sqrt(max(variance, 0.0))

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Apply a rank-one (Sherman-Morrison) update to the shared model and to the user's."""
        # The paper's updates of A₀ and b₀ are equivalent to one observation of z − BᵀA⁻¹x.
        user, weight = request.user, outcome.weight
        x, gain, residual = _project_features(self, features, user, outcome.arm)
        scale = weight / (1.0 + weight * (gain @ x))
        error = outcome.reward - gain @ self.moment[user]
        shared_gain = self.shared_inverse @ residual
        shared_scale = scale / (1.0 + scale * (shared_gain @ residual))
        _add_outer_product(self.shared_inverse, -shared_scale, shared_gain, shared_gain)
        _add_outer_product(self.inverse[user], -scale, gain, gain)
        _add_outer_product(
            self.cross_moment[user], weight, x, _cross_embeddings(features, user, outcome.arm)
        )
        for i in range(len(residual)):
            self.shared_moment[i] += scale * error * residual[i]
        for i in range(len(x)):
            self.moment[user, i] += weight * outcome.reward * x[i]


@inline_jit
def _cross_embeddings(features: SharedFeatures, user: int, arm: int) -> Floats:
    """Return z, the flattened outer product of the embeddings of `user` and `arm`."""
    size = min(_CROSSED_DIMENSIONS, features.user_embedding.shape[1])
    z = np.empty(size * size)
    for i in range(len(z)):
        z[i] = features.user_embedding[user, i // size] * features.item_embedding[arm, i % size]
    return z


@inline_jit
def _project_features(
    model: HybridLinUcb, features: SharedFeatures, user: int, arm: int
) -> tuple[Floats, Floats, Floats]:
    """Return x, A⁻¹x and z − BᵀA⁻¹x for `user` and `arm`."""
    x = features.item_embedding[arm].astype(np.float64)
    gain = model.inverse[user] @ x
    return x, gain, _cross_embeddings(features, user, arm) - gain @ model.cross_moment[user]


@inline_jit
def _add_outer_product(matrix: Floats, scale: float, left: Floats, right: Floats) -> None:
    for i in range(len(left)):
        for j in range(len(right)):
            matrix[i, j] += scale * left[i] * right[j]

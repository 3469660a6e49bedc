"""FactorUCB (Wang et al., 2017) without the user graph, since the logs have none."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints, copy_vector, dot, inline_jit
from localecb.core.types import Outcome, Request
from localecb.evaluation.baselines.base import (
    ALPHA,
    ScorerSizes,
    create_ridge_models,
    predict_reward,
)
from localecb.features.user_features import SharedFeatures
from localecb.rankers.ridge import Ridge, add_observation

_OBSERVED_SIZE, _LATENT_SIZE = 15, 10
"""An item's features are this many leading embedding dimensions, and this many learned ones."""


class FactorUcb(NamedTuple):
    """Alternating ridge regressions for the users' weights and the items' latent features."""

    user_models: Ridge
    item_models: Ridge

    @staticmethod
    def from_sizes(sizes: ScorerSizes) -> FactorUcb:
        """Return an untrained scorer, with random latent features from a fixed seed."""
        item_models = create_ridge_models(sizes.arm_count, _LATENT_SIZE)
        # Latent features that are initialised to 0 would never change.
        item_models.coefficients[:] = np.random.default_rng(0).normal(
            0, 0.15, item_models.coefficients.shape
        )
        item_models.moment[:] = item_models.penalty * item_models.coefficients
        return FactorUcb(
            create_ridge_models(
                sizes.user_count, min(_OBSERVED_SIZE, sizes.dimensions) + _LATENT_SIZE
            ),
            item_models,
        )

    @inline_jit
    def score_arms(
        self, features: SharedFeatures, request: Request, arms: Ints, rng: Generator, scores: Floats
    ) -> None:
        """Write upper confidence bounds that include both the user's and the item's uncertainty."""
        latent_weights = self.user_models.coefficients[request.user, -_LATENT_SIZE:]
        for index, arm in enumerate(arms):
            mean, std = predict_reward(
                self.user_models, request.user, _build_item_features(self, features, arm)
            )
            scores[index] = mean + ALPHA * (
                std + predict_reward(self.item_models, arm, latent_weights)[1]
            )

    @inline_jit
    def update_state(self, features: SharedFeatures, request: Request, outcome: Outcome) -> None:
        """Update the user's regression, then the item's on the observed features' residual."""
        x = _build_item_features(self, features, outcome.arm)
        add_observation(
            self.user_models, request.user, x, outcome.reward, outcome.weight, 1.0, True
        )
        weights = self.user_models.coefficients[request.user]
        residual = outcome.reward - dot(weights[:-_LATENT_SIZE], x)
        add_observation(
            self.item_models,
            outcome.arm,
            weights[-_LATENT_SIZE:],
            residual,
            outcome.weight,
            1.0,
            True,
        )


@inline_jit
def _build_item_features(model: FactorUcb, features: SharedFeatures, arm: int) -> Floats:
    """Return the observed features of `arm`, followed by its latent features."""
    x = np.empty(model.user_models.coefficients.shape[1], np.float32)
    copy_vector(features.item_embedding[arm, : len(x) - _LATENT_SIZE], x)
    copy_vector(model.item_models.coefficients[arm], x[-_LATENT_SIZE:])
    return x

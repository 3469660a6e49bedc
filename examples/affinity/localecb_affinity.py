"""An arm's click rate, corrected by the user's residuals on similar items."""

import numpy as np
from pydantic import PositiveFloat

from localecb.rankers import ArraySpec, Ranker, RankerSettings


class Affinity(Ranker):
    name = "affinity"
    tuning_space = {"smoothing": {"log_uniform": [1, 100]}}

    class Settings(RankerSettings):
        smoothing: PositiveFloat = 10.0
        """Strength of the priors, in impressions."""

    def __init__(self, scenario):
        super().__init__(scenario)
        self.update_input_count = scenario.embeddings.dimensions

    def declare_state(self):
        return {
            "clicks": ArraySpec("arm"),
            "impressions": ArraySpec("arm"),
            "residuals": ArraySpec("user", (self.scenario.embeddings.dimensions,)),
            "user_impressions": ArraySpec("user"),
        }

    def predict(self, state, batch):
        rate, count = self._compute_arm_rates(state, batch.arm)
        embeddings = state["item_embedding"][batch.arm]
        residual = (state["residuals"][batch.user] * embeddings).sum(axis=1)
        user_count = state["user_impressions"][batch.user] + self.settings.smoothing
        return (rate + residual / user_count).clip(0, 1), 0.5 / np.sqrt(count)

    def compute_update_inputs(self, state, batch):
        rate, _ = self._compute_arm_rates(state, batch.arm)
        residual = batch.weight * (batch.reward - rate)
        return residual[:, None] * state["item_embedding"][batch.arm]

    def update(self, scope, state, batch):
        if scope == "arm":
            np.add.at(state["clicks"], batch.arm, batch.weight * batch.reward)
            np.add.at(state["impressions"], batch.arm, batch.weight)
        else:
            np.add.at(state["residuals"], batch.user, batch.update_inputs)
            np.add.at(state["user_impressions"], batch.user, batch.weight)

    def _compute_arm_rates(self, state, arms):
        count = state["impressions"][arms] + self.settings.smoothing
        return (state["clicks"][arms] + 0.1 * self.settings.smoothing) / count, count

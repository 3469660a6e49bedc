"""The learned ensemble, which combines the rankers' predictions (LocalECB, section 4.3).

Its signals are the log-odds of each ranker's prediction, the signals that rankers add, a bias, and
the history signals.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from localecb.core.component import ComponentSpec
from localecb.core.jit import Floats, inline_jit
from localecb.core.numerics import logit_float32, update_logistic_regression
from localecb.core.tables import ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.rankers.history import SIGNAL_PRIORS
from localecb.scenario import Scenario

type SignalPriors = Mapping[str, tuple[float, float]]
"""By signal name, the mean and the variance of its weight before any outcome."""

PRIOR_VARIANCE, _BIAS_VARIANCE = 0.03, 4.0
_LOGIT_MARGIN = 0.01
"""Keeps the log-odds of a prediction finite, since a regression can predict a rate below 0."""


def get_own_priors(scenario: Scenario) -> SignalPriors:
    """Return the priors of the signals that follow the rankers': the bias and the history's."""
    uses_history = scenario.ensemble.habits
    history = {name: (mean * uses_history, PRIOR_VARIANCE) for name, mean in SIGNAL_PRIORS.items()}
    return {"bias": (0.0, _BIAS_VARIANCE), **history}


class StackingModel(NamedTuple):
    """Bayesian logistic regression with a full covariance. Its update inputs are the signals."""

    weights: Floats
    covariance: Floats
    prior_variances: Floats

    @staticmethod
    def declare_spec(priors: SignalPriors) -> ComponentSpec:
        """Return the arrays and constants for the signals of `priors`."""
        weights, variances = np.array(list(priors.values())).T.copy()
        covariance = np.diag(variances)
        return ComponentSpec(
            arrays={
                "weights": ArraySpec("model", weights.shape, np.float64, weights),
                "covariance": ArraySpec("model", covariance.shape, np.float64, covariance),
            },
            constants={"prior_variances": variances},
            update_input_count=len(weights),
        )

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        if ownership.model:
            weights, covariance, prior_variances = self
            update_logistic_regression(weights, covariance, prior_variances, update_inputs, outcome)

    def cap_observation_count(self, max_count: float) -> None:
        """Widen the posterior, since real impressions have another base rate than sampled ones."""
        bias = len(self.weights) - len(SIGNAL_PRIORS) - 1
        self.covariance[np.diag_indices(len(self.weights))] += 1 / max_count
        self.covariance[bias, bias] += _BIAS_VARIANCE


@inline_jit
def compute_ranker_signal(mean: float) -> np.float32:
    """Return the signal for a ranker's predicted `mean`."""
    return logit_float32(mean, _LOGIT_MARGIN)

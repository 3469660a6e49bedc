"""The compiled steps of ranking and learning, over all components of a model.

Replay, the Python API, the Serve replicas and the shards all run these functions. Rankers that
are not compiled run in Python, and their predictions are passed in.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from localecb.core.component import RankerKernel
from localecb.core.jit import Flags, Floats, Ints, compiled_method, copy_vector, dot, inline_jit
from localecb.core.tables import DEFAULT_ROW
from localecb.core.types import Outcome, Ownership, Request, select_candidate
from localecb.core.unrolling import unroll_loops
from localecb.ensemble.slate import SlateRule, draw_single_item
from localecb.ensemble.stacking import StackingModel, compute_ranker_signal
from localecb.features.user_features import SharedFeatures
from localecb.rankers.history import (
    UserHistoryFeatures,
    get_favourites,
    is_known_arm,
    write_history_signals,
)

EXTRA_CONTRIBUTIONS = ("bias", "habits", "exploration")
"""The terms of a score after those of the rankers, under their keys in an explanation."""
EXTRA_CONTRIBUTION_COUNT = len(EXTRA_CONTRIBUTIONS)

IMPLIED_NEGATIVE_COUNT = 24
"""A positive counts as a choice over this many arms drawn uniformly from the catalogue."""
_KNOWN_DRAW_COUNT, _UNKNOWN_DRAW_COUNT = 2, 3


class OnlinePolicy(Protocol):
    """The methods that the training and replay kernels call on a policy or a baseline."""

    @compiled_method
    def choose_arm(self, request: Request, arms: Ints, rng: Generator) -> int:
        """Return the index in `arms` of a slate of one."""

    @compiled_method
    def sample_negatives(
        self, request: Request, positive: Outcome, catalogue: Ints, rng: Generator
    ) -> list[Outcome]:
        """Return `positive`, a row of a log of positives, with skips drawn from `catalogue`."""

    @compiled_method
    def learn_outcomes(self, request: Request, outcomes: list[Outcome]) -> None:
        """Learn one request's `outcomes`. Each call site takes seconds to compile."""


class Policy(NamedTuple):
    """A model's components. Arrays by ranker have the compiled rankers first, then the others."""

    ranker_kernels: tuple[RankerKernel, ...]
    features: SharedFeatures
    history: UserHistoryFeatures
    stacking: StackingModel
    input_starts: Ints
    """The first column of update inputs for each ranker and the three components above, then the
    total number of columns."""
    signal_starts: Ints
    """The index of each ranker's first signal, then that of the bias."""
    ranker_weights: Floats
    """The fixed weights, which sum to 1. A ranker with weight 0 is skipped."""
    retrieval_shares: Floats
    """By ranker, with 0 for one that is not a retrieval source."""
    is_signal_source: Flags
    """By ranker."""
    is_learned: bool
    uses_history: bool
    optimism: float
    rule: SlateRule
    trains_stacking: bool = True
    """False for rows that the embeddings were fitted on, where predictions are overconfident."""

    @inline_jit
    def choose_arm(self, request: Request, arms: Ints, rng: Generator) -> int:
        predictions = _predict_with_kernels(self, request, arms)
        contributions = compute_contributions(self, request, arms, predictions, rng)
        return draw_single_item(self.rule, sum_contributions(contributions), rng)

    @inline_jit
    def sample_negatives(
        self, request: Request, positive: Outcome, catalogue: Ints, rng: Generator
    ) -> list[Outcome]:
        """Draw from the user's known arms and from the others.

        The weights make the samples represent `IMPLIED_NEGATIVE_COUNT` uniform draws.
        """
        history, user = self.history, request.user
        known_arms = get_favourites(history, user, request.day)[0]
        known_draw_count = min(len(known_arms), _KNOWN_DRAW_COUNT)
        implied_known_count = IMPLIED_NEGATIVE_COUNT / len(catalogue) * len(known_arms)
        known_odds = implied_known_count / max(known_draw_count, 1)
        unknown_odds = IMPLIED_NEGATIVE_COUNT / _UNKNOWN_DRAW_COUNT
        odds = known_odds if is_known_arm(history, user, positive.arm) else unknown_odds
        outcomes = [Outcome(positive.arm, positive.reward, 1.0, positive.amount, True, odds)]
        for draw in range(known_draw_count + _UNKNOWN_DRAW_COUNT):
            is_known_draw = draw < known_draw_count
            if is_known_draw:
                arm, odds = known_arms[int(rng.random() * len(known_arms))], known_odds
            else:
                arm, odds = catalogue[int(rng.random() * len(catalogue))], unknown_odds
            if arm != positive.arm and (is_known_draw or not is_known_arm(history, user, arm)):
                outcomes.append(Outcome(arm, 0.0, odds, 0.0, True, odds))
        return outcomes

    @inline_jit
    def learn_outcomes(self, request: Request, outcomes: list[Outcome]) -> None:
        update_inputs = np.empty((len(outcomes), self.input_starts[-1]), np.float32)
        arms = np.empty(len(outcomes), np.int32)
        for i, outcome in enumerate(outcomes):
            arms[i] = outcome.arm
        write_policy_inputs(self, request, arms, update_inputs)
        for i, outcome in enumerate(outcomes):
            update_policy(self, request, outcome, update_inputs[i], _get_full_ownership(request))


@inline_jit
def _get_full_ownership(request: Request) -> Ownership:
    true: Any = np.bool_(True)  # A literal has its own Numba type, and would be compiled apart.
    return Ownership(request.user != DEFAULT_ROW, request.segment != DEFAULT_ROW, true, true, true)


@unroll_loops
def _predict_with_kernels(policy: Policy, request: Request, arms: Ints) -> Floats:
    """Return means and standard deviations, of shape (ranker_count, 2, arm_count)."""
    predictions = np.zeros((len(policy.ranker_weights), 2, len(arms)), np.float32)
    for i, ranker in enumerate(policy.ranker_kernels):
        if policy.ranker_weights[i] and not (policy.is_learned and policy.is_signal_source[i]):
            ranker.predict(request, arms, predictions[i, 0], predictions[i, 1])
    return predictions


@inline_jit
def compute_contributions(
    policy: Policy, request: Request, arms: Ints, predictions: Floats, rng: Generator
) -> Floats:
    """Return the terms of each arm's score: (arm_count, ranker_count + 3).

    `predictions` has shape (ranker_count, 2, arm_count). In the fixed ensemble, a ranker that is
    not compiled has its exploration scores in place of its means.
    """
    shape = len(arms), len(policy.ranker_weights) + EXTRA_CONTRIBUTION_COUNT
    contributions = np.zeros(shape, np.float32)
    if policy.is_learned:
        _write_learned_contributions(policy, request, arms, predictions, contributions)
    else:
        _write_fixed_contributions(policy, predictions, rng, contributions)
    return contributions


@inline_jit
def sum_contributions(contributions: Floats) -> Floats:
    """Return each arm's score, the sum of its row of `contributions`, in float64."""
    scores = np.zeros(len(contributions))
    for index in range(len(contributions)):
        for term in range(contributions.shape[1]):
            scores[index] += contributions[index, term]
    return scores


@inline_jit
def _write_learned_contributions(
    policy: Policy, request: Request, arms: Ints, predictions: Floats, contributions: Floats
) -> None:
    signals, bonuses = compute_signals(policy, request, arms, predictions)
    weights, starts = policy.stacking.weights, policy.signal_starts
    bias = starts[-1]
    for index in range(len(arms)):
        row = signals[index]
        for i in range(len(starts) - 1):
            total = 0.0
            for signal in range(np.uint32(starts[i]), np.uint32(starts[i + 1])):
                total += weights[signal] * row[signal]
            contributions[index, i] = total
        contributions[index, -3] = weights[bias]
        contributions[index, -2] = dot(weights[bias + 1 :], row[bias + 1 :])
        contributions[index, -1] = bonuses[index]


@unroll_loops
def _write_fixed_contributions(
    policy: Policy, predictions: Floats, rng: Generator, contributions: Floats
) -> None:
    """Apply equation 3, with min-max normalisation. A ranker that ranks alone keeps its scale."""
    scores = np.empty((len(predictions), len(contributions)), np.float32)
    for i, ranker in enumerate(policy.ranker_kernels):
        if policy.ranker_weights[i]:
            ranker.explore(predictions[i, 0], predictions[i, 1], rng, scores[i])
    for row, weight in enumerate(policy.ranker_weights):
        if weight == 0:
            continue
        ranker_scores = scores[row] if row < len(policy.ranker_kernels) else predictions[row, 0]
        low, high = 0.0, 1.0
        if weight < 1 and len(ranker_scores):
            low, high = float(ranker_scores.min()), float(ranker_scores.max())
        for index, score in enumerate(ranker_scores):
            contributions[index, row] = weight * (score - low) / max(high - low, 1e-12)


@unroll_loops
def compute_signals(
    policy: Policy, request: Request, arms: Ints, predictions: Floats
) -> tuple[Floats, Floats]:
    """Return the stacking model's inputs, (arm_count, signal_count), and exploration bonuses."""
    signals = np.zeros((len(arms), len(policy.stacking.weights)), np.float32)
    bonuses, starts = np.zeros(len(arms)), policy.signal_starts
    if policy.uses_history:
        write_history_signals(policy.history, request, arms, signals, starts[-1] + 1, bonuses)
    for index in range(len(arms)):
        # Until here, `bonuses` holds the expected clicks.
        bonuses[index] = policy.optimism / math.sqrt(1.0 + bonuses[index])
        signals[index, starts[-1]] = 1.0
        for row, weight in enumerate(policy.ranker_weights):
            if weight and not policy.is_signal_source[row]:
                signals[index, starts[row]] = compute_ranker_signal(predictions[row, 0, index])
    for i, ranker in enumerate(policy.ranker_kernels):
        if policy.ranker_weights[i]:
            own_signals = signals[:, starts[i] + 1 - policy.is_signal_source[i] :]
            ranker.write_signals(request, arms, predictions[i], own_signals, bonuses)
    return signals, bonuses


@unroll_loops
def write_policy_inputs(
    policy: Policy, request: Request, arms: Ints, update_inputs: Floats
) -> None:
    """Write every component's update inputs for each of `arms`: (arm_count, input_starts[-1])."""
    starts = policy.input_starts
    for i, ranker in enumerate(policy.ranker_kernels):
        for index in range(len(arms) if policy.ranker_weights[i] else 0):
            ranker_inputs = update_inputs[index][starts[i] : starts[i + 1]]
            ranker.write_update_inputs(select_candidate(request, index), arms[index], ranker_inputs)
    for index, arm in enumerate(arms):
        row = update_inputs[index]
        policy.features.write_update_inputs(request, arm, row[starts[-4] : starts[-3]])
        policy.history.write_update_inputs(request, arm, row[starts[-3] : starts[-2]])
    if policy.is_learned and policy.trains_stacking:
        predictions = _predict_with_kernels(policy, request, arms)
        signals = compute_signals(policy, request, arms, predictions)[0]
        for index in range(len(arms)):
            copy_vector(signals[index], update_inputs[index, starts[-2] :])


@unroll_loops
def update_policy(
    policy: Policy, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
) -> None:
    """Apply `outcome` to the owned rows. Other rows are read only through `update_inputs`."""
    starts = policy.input_starts
    for i, ranker in enumerate(policy.ranker_kernels):
        if policy.ranker_weights[i]:
            ranker.update(request, outcome, update_inputs[starts[i] : starts[i + 1]], ownership)
    policy.features.update(request, outcome, update_inputs[starts[-4] : starts[-3]], ownership)
    policy.history.update(request, outcome, update_inputs[starts[-3] : starts[-2]], ownership)
    if policy.is_learned and policy.trains_stacking:
        policy.stacking.update(request, outcome, update_inputs[starts[-2] : starts[-1]], ownership)

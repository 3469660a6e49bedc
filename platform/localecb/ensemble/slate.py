"""Samples a slate from the final scores, with exact propensities. Every policy uses this rule.

Each slot is drawn from the items still available, by a mixture of three distributions: mostly
inverse-gap weighting over the scored items, a small share uniform over the arms on trial, and a
small share uniform over all available items.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Flags, Floats, Ints, inline_jit

UNPINNED = -1
"""The value in `CandidateSet.pins` of a slot that has no pinned item."""


class SlateRule(NamedTuple):
    """The `exploration` settings of the same names."""

    sharpness: float
    """γ in inverse-gap weighting. A higher value is greedier."""
    uniform: float
    """The probability of drawing uniformly from all available items."""
    new_arms: float
    """The share of the remaining probability that goes to the arms on trial."""


class CandidateSet(NamedTuple):
    """One request's eligible items. Every index in this module is an index into those items."""

    scored_indices: Ints
    scores: Floats
    """One score for each of `scored_indices`."""
    trial_indices: Ints
    """The items that are on trial."""
    categories: Ints
    """Each item's category, or 0 for none. Its length is the number of eligible items."""
    max_per_category: int
    pins: Ints
    """The index of the item pinned to each slot, or `UNPINNED`. Its length is k."""


class _SlotDistribution(NamedTuple):
    """The terms that sum to an available item's probability in one slot."""

    score_probabilities: Floats
    """One term for each scored item."""
    trial_probability: float
    """The term of each item on trial."""
    uniform_probability: float
    """The term of every item."""


class Exposure(NamedTuple):
    """An output for off-policy evaluation: each item's probability, summed over weighted slots."""

    slot_weights: Floats
    """Empty if no exposure is needed."""
    totals: Floats
    """One sum per eligible item, to which `draw_slate` adds."""


@inline_jit
def draw_single_item(rule: SlateRule, scores: Floats, rng: Generator) -> int:
    """Draw an index into `scores`, as a slate of one item with no business rules."""
    item_count = len(scores)
    trial_indices, pins = np.empty(0, np.int32), np.full(1, UNPINNED, np.int32)
    candidates = CandidateSet(
        np.arange(item_count, dtype=np.int32),
        scores,
        trial_indices,
        np.zeros(item_count, np.int32),
        1,
        pins,
    )
    return draw_slate(rule, candidates, rng, Exposure(scores[:0], scores[:0]))[0][0]


@inline_jit
def draw_slate(
    rule: SlateRule, candidates: CandidateSet, rng: Generator, exposure: Exposure
) -> tuple[Ints, Floats]:
    """Return the drawn indices, and the probability of each given the scores and earlier slots.

    The slate is shorter than k if too few items are available. A pinned item has probability 1.
    """
    k, item_count = len(candidates.pins), len(candidates.categories)
    slate, propensities = np.empty(k, np.int32), np.ones(k)
    is_available, available_count = np.ones(item_count, np.bool_), item_count
    # Pinned items count towards their categories first, so that drawn items never exceed the cap.
    selected, selected_count = np.empty(2 * k, np.int32), 0
    for pinned_index in candidates.pins:
        if pinned_index != UNPINNED:
            selected[selected_count] = pinned_index
            selected_count += 1
            available_count -= _mark_unavailable(
                candidates, selected[:selected_count], is_available
            )

    gap_scale = _compute_gap_scale(rule, candidates.scores)
    score_probabilities, slot = np.empty(len(candidates.scored_indices)), 0
    for pinned_index in candidates.pins:
        slot_weight = exposure.slot_weights[slot] if slot < len(exposure.slot_weights) else 0.0
        if pinned_index != UNPINNED:
            slate[slot] = pinned_index
            if slot_weight:
                exposure.totals[pinned_index] += slot_weight
        elif available_count:
            distribution = _compute_distribution(
                rule, candidates, gap_scale, is_available, available_count, score_probabilities
            )
            drawn_index = _sample_index(distribution, candidates, is_available, rng)
            slate[slot] = drawn_index
            propensities[slot] = _compute_probability(distribution, candidates, drawn_index)
            if slot_weight:
                _add_exposure(distribution, candidates, is_available, slot_weight, exposure.totals)
            selected[selected_count] = drawn_index
            selected_count += 1
            available_count -= _mark_unavailable(
                candidates, selected[:selected_count], is_available
            )
        else:
            continue
        slot += 1
    return slate[:slot], propensities[:slot]


@inline_jit
def _compute_gap_scale(rule: SlateRule, scores: Floats) -> float:
    """Return γ√n / σ, so that exploration depends on neither the unit nor the count of `scores`."""
    mean, squared_deviations = 0.0, 0.0
    for score in scores:
        mean += score / len(scores)
    for score in scores:
        squared_deviations += (score - mean) ** 2
    return rule.sharpness * len(scores) / math.sqrt(squared_deviations + 1e-24)


@inline_jit
def _compute_distribution(
    rule: SlateRule,
    candidates: CandidateSet,
    gap_scale: float,
    is_available: Flags,
    available_count: int,
    score_probabilities: Floats,
) -> _SlotDistribution:
    """Return the next slot's distribution, overwriting the buffer `score_probabilities`."""
    max_score, total_weight, trial_count = -math.inf, 0.0, 0
    for i, index in enumerate(candidates.scored_indices):
        if is_available[index]:
            max_score = max(max_score, candidates.scores[i])
    for i, index in enumerate(candidates.scored_indices):
        gap = 1.0 + gap_scale * (max_score - candidates.scores[i])
        score_probabilities[i] = 1.0 / (gap * gap) if is_available[index] else 0.0
        total_weight += score_probabilities[i]
    for index in candidates.trial_indices:
        trial_count += is_available[index]
    trial_share = (1.0 - rule.uniform) * rule.new_arms if trial_count else 0.0
    score_share = 1.0 - rule.uniform - trial_share if total_weight else 0.0
    for i in range(len(score_probabilities)):
        score_probabilities[i] *= score_share / max(total_weight, 1.0)
    return _SlotDistribution(
        score_probabilities,
        trial_share / max(trial_count, 1),
        (1.0 - trial_share - score_share) / available_count,
    )


@inline_jit
def _sample_index(
    distribution: _SlotDistribution, candidates: CandidateSet, is_available: Flags, rng: Generator
) -> int:
    """Draw an available item from `distribution`, by inverse transform sampling."""
    remainder = rng.random()
    for i, index in enumerate(candidates.scored_indices):
        remainder -= distribution.score_probabilities[i]
        if remainder < 0:
            return int(index)
    for index in candidates.trial_indices:
        remainder -= distribution.trial_probability * is_available[index]
        if remainder < 0:
            return int(index)
    last_index = 0
    for item_index in range(len(is_available)):
        if is_available[item_index] and remainder >= 0:
            last_index, remainder = item_index, remainder - distribution.uniform_probability
    return last_index


@inline_jit
def _compute_probability(
    distribution: _SlotDistribution, candidates: CandidateSet, drawn_index: int
) -> float:
    """Return the probability of the item `drawn_index` under `distribution`."""
    probability = distribution.uniform_probability
    for i, index in enumerate(candidates.scored_indices):
        probability += distribution.score_probabilities[i] * (index == drawn_index)
    for index in candidates.trial_indices:
        probability += distribution.trial_probability * (index == drawn_index)
    return min(probability, 1.0)


@inline_jit
def _add_exposure(
    distribution: _SlotDistribution,
    candidates: CandidateSet,
    is_available: Flags,
    slot_weight: float,
    totals: Floats,
) -> None:
    """Add each item's probability under `distribution`, times `slot_weight`, to `totals`."""
    for i, index in enumerate(candidates.scored_indices):
        totals[index] += slot_weight * distribution.score_probabilities[i]
    for index in candidates.trial_indices:
        totals[index] += slot_weight * distribution.trial_probability * is_available[index]
    for item_index in range(len(is_available)):
        totals[item_index] += (
            slot_weight * distribution.uniform_probability * is_available[item_index]
        )


@inline_jit
def _mark_unavailable(candidates: CandidateSet, selected: Ints, is_available: Flags) -> int:
    """Mark the last item of `selected` as unavailable, and its category if that is at the cap.

    Return how many items became unavailable.
    """
    category, marked_count = candidates.categories[selected[-1]], int(is_available[selected[-1]])
    is_available[selected[-1]] = False
    count_in_category = 0
    for index in selected:
        count_in_category += candidates.categories[index] == category
    if category and count_in_category >= candidates.max_per_category:
        for index in range(len(is_available)):
            if is_available[index] and candidates.categories[index] == category:
                is_available[index] = False
                marked_count += 1
    return marked_count

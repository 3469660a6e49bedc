"""The compiled loops that Python calls, once per batch."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Flags, Floats, Ints, copy_vector, inline_jit, kernel, without_refcount
from localecb.core.types import (
    ArmLists,
    Outcome,
    Outcomes,
    Ownership,
    Requests,
    get_outcome,
    get_request,
    get_request_with_candidates,
)
from localecb.ensemble.policy import (
    EXTRA_CONTRIBUTION_COUNT,
    OnlinePolicy,
    Policy,
    compute_contributions,
    compute_signals,
    sum_contributions,
    update_policy,
    write_policy_inputs,
)
from localecb.ensemble.retrieval import retrieve_shortlist
from localecb.ensemble.slate import CandidateSet, Exposure, draw_slate
from localecb.ensemble.stacking import compute_ranker_signal


class EligibleArms(NamedTuple):
    """What each request of a batch may show."""

    lists: ArmLists
    pins: ArmLists
    """For each slot, an index into the request's eligible arms, or `UNPINNED`."""
    max_per_category: Ints
    """By request, with 0 for no limit."""
    category: Ints
    """By arm."""


class DrawnSlates(NamedTuple):
    """Slates in arrays of shape (request_count, max_length), each row filled up to its length."""

    lengths: Ints
    indices: Ints
    """Into the request's eligible arms."""
    propensities: Floats
    contributions: Floats
    """The terms of each score, along a third axis."""
    slot_scores: Floats
    scores: Floats
    """Flat, for every arm of the shortlists."""
    exposure: Floats
    """Flat, for every eligible arm. Empty unless slot weights were given."""


@kernel
def retrieve_shortlists(
    policy: Policy,
    requests: Requests,
    eligible: ArmLists,
    lengths: Ints,
    uses_all_sources: bool,
    tie_breakers: Floats,
) -> tuple[ArmLists, Ints]:
    """Return the arms to score per request, and their indices among its `eligible` ones.

    By request, `lengths` holds their maximum number, and `tie_breakers` a random number in [0, 1).
    """
    policy, requests = without_refcount(policy), without_refcount(requests)
    request_count = len(requests.user)
    capacity = min(len(eligible.arms), lengths.sum())
    arms, indices = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
    starts, end = np.zeros(request_count + 1, np.int64), 0
    for i in range(request_count):
        eligible_arms = eligible.arms[eligible.starts[i] : eligible.starts[i + 1]]
        request = get_request(requests, i)
        for index in retrieve_shortlist(
            policy, request, eligible_arms, lengths[i], uses_all_sources, tie_breakers[i]
        ):
            arms[end], indices[end] = eligible_arms[index], index
            end += 1
        starts[i + 1] = end
    return ArmLists(arms[:end], starts, eligible.candidate_entries), indices[:end]


@kernel
def draw_slates(
    policy: Policy,
    requests: Requests,
    eligible: EligibleArms,
    shortlists: ArmLists,
    shortlist_indices: Ints,
    predictions: Floats,
    slot_weights: Floats,
    max_length: int,
    rng: Generator,
) -> DrawnSlates:
    """Combine `predictions` into scores, and draw each request's slate.

    `predictions` has shape (ranker_count, 2, len(shortlists.arms)). `slot_weights` has shape
    (request_count, max_length), or no columns if exposure is not needed.
    """
    policy, requests = without_refcount(policy), without_refcount(requests)
    eligible, shortlists = without_refcount(eligible), without_refcount(shortlists)
    predictions, request_count = without_refcount(predictions), len(requests.user)
    term_count = len(predictions) + EXTRA_CONTRIBUTION_COUNT
    slates = DrawnSlates(
        np.zeros(request_count, np.int32),
        np.zeros((request_count, max_length), np.int32),
        np.zeros((request_count, max_length)),
        np.zeros((request_count, max_length, term_count), np.float32),
        np.zeros((request_count, max_length)),
        np.empty(len(shortlists.arms)),
        np.zeros(len(eligible.lists.arms) if slot_weights.size else 0),
    )
    for i in range(request_count):
        start, end = shortlists.starts[i], shortlists.starts[i + 1]
        request = get_request_with_candidates(requests, i, shortlists.candidate_entries[start:end])
        arms, request_predictions = shortlists.arms[start:end], _slice_arms(predictions, start, end)
        contributions = compute_contributions(policy, request, arms, request_predictions, rng)
        scores = sum_contributions(contributions)
        candidates = _make_candidate_set(policy, eligible, i, shortlist_indices[start:end], scores)
        copy_vector(scores, slates.scores[start:end])
        exposure = Exposure(slot_weights[i], slates.exposure[eligible.lists.starts[i] :])
        slate, propensities = draw_slate(policy.rule, candidates, rng, exposure)
        slates.lengths[i] = len(slate)
        for slot, index in enumerate(slate):
            slates.indices[i, slot], slates.propensities[i, slot] = index, propensities[slot]
            if end > start:
                score_row = _find_score_row(candidates, index)
                copy_vector(contributions[score_row], slates.contributions[i, slot])
                slates.slot_scores[i, slot] = scores[score_row]
    return slates


@kernel
def compute_list_signals(
    policy: Policy, requests: Requests, lists: ArmLists, predictions: Floats
) -> Floats:
    """Return the stacking model's inputs for every arm of `lists`: (arm_count, signal_count)."""
    policy, requests = without_refcount(policy), without_refcount(requests)
    lists = without_refcount(lists)
    signals = np.empty((len(lists.arms), len(policy.stacking.weights)), np.float32)
    for i in range(len(requests.user)):
        start, end = lists.starts[i], lists.starts[i + 1]
        request = get_request_with_candidates(requests, i, lists.candidate_entries[start:end])
        arms, request_predictions = lists.arms[start:end], _slice_arms(predictions, start, end)
        for index, row in enumerate(compute_signals(policy, request, arms, request_predictions)[0]):
            copy_vector(row, signals[start + index])
    return signals


@inline_jit
def _slice_arms(predictions: Floats, start: int, end: int) -> Floats:
    """Return `predictions[:, :, start:end]` as a contiguous array."""
    copied = np.empty((len(predictions), 2, end - start), np.float32)
    for ranker in range(len(predictions)):
        for row in range(2):
            copy_vector(predictions[ranker, row, start:end], copied[ranker, row])
    return copied


@inline_jit
def _make_candidate_set(
    policy: Policy, eligible: EligibleArms, i: int, scored_indices: Ints, scores: Floats
) -> CandidateSet:
    arms = eligible.lists.arms[eligible.lists.starts[i] : eligible.lists.starts[i + 1]]
    categories, limit = np.zeros(len(arms), np.int32), int(eligible.max_per_category[i])
    trial_indices, trial_count = np.empty(len(arms), np.int32), 0
    for index in range(len(arms) if limit else 0):
        categories[index] = eligible.category[arms[index]]
    for index in range(len(arms)):
        if policy.features.trial_impressions[np.uint32(arms[index])] > 0:
            trial_indices[trial_count] = index
            trial_count += 1
    pins = eligible.pins.arms[eligible.pins.starts[i] : eligible.pins.starts[i + 1]]
    return CandidateSet(
        scored_indices, scores, trial_indices[:trial_count], categories, limit, pins
    )


@inline_jit
def _find_score_row(candidates: CandidateSet, index: int) -> int:
    """Return the shortlist's row for the eligible `index`, or else its row of lowest score."""
    min_row = 0
    for row in range(len(candidates.scored_indices)):
        if candidates.scored_indices[row] == index:
            return row
        if candidates.scores[row] < candidates.scores[min_row]:
            min_row = row
    return min_row


@kernel
def compute_policy_inputs(policy: Policy, requests: Requests, outcomes: Outcomes) -> Floats:
    """Return the compiled components' update inputs: (outcome_count, policy.input_starts[-1])."""
    policy, requests = without_refcount(policy), without_refcount(requests)
    outcomes, outcome_count, start = without_refcount(outcomes), len(outcomes.arm), 0
    update_inputs = np.zeros((outcome_count, policy.input_starts[-1]), np.float32)
    for end in range(1, outcome_count + 1):
        if end == outcome_count or outcomes.request[end] != outcomes.request[start]:
            entries = outcomes.candidate_entries[start:end]
            request = get_request_with_candidates(requests, outcomes.request[start], entries)
            rows = without_refcount(update_inputs)[start:end]
            write_policy_inputs(policy, request, outcomes.arm[start:end], rows)
            start = end
    return update_inputs


@kernel
def compute_ranker_signals(means: Floats) -> Floats:
    """Return the stacking model's signal for each of one ranker's predicted `means`."""
    signals = np.empty_like(means)
    for i, mean in enumerate(means):
        signals[i] = compute_ranker_signal(mean)
    return signals


@kernel
def apply_outcomes(
    policy: Policy, requests: Requests, outcomes: Outcomes, update_inputs: Floats, ownership: Flags
) -> None:
    """Update the compiled components with `outcomes`, in order.

    `ownership` has shape (outcome_count, 4), for the user, the segment, the arm and the model.
    """
    policy, requests = without_refcount(policy), without_refcount(requests)
    update_inputs = without_refcount(update_inputs)
    last_outcome_by_arm = np.zeros(outcomes.arm.max() + 1, np.int64)
    for i, arm in enumerate(outcomes.arm):
        if ownership[i, 2]:
            last_outcome_by_arm[arm] = i
    for i in range(len(update_inputs)):
        is_last = last_outcome_by_arm[outcomes.arm[i]] == i
        flags = Ownership(
            ownership[i, 0], ownership[i, 1], ownership[i, 2], ownership[i, 3], is_last
        )
        request = get_request(requests, outcomes.request[i])
        update_policy(policy, request, get_outcome(outcomes, i), update_inputs[i], flags)


@kernel
def fit_rows(
    policy: OnlinePolicy,
    requests: Requests,
    outcomes: Outcomes,
    needs_negatives: bool,
    catalogue: Ints,
    rng: Generator,
) -> None:
    """Learn a log's rows one at a time. With `needs_negatives`, draw those from `catalogue`."""
    policy, requests = without_refcount(policy), without_refcount(requests)
    for i in range(len(outcomes.arm)):
        entries = outcomes.candidate_entries[i : i + 1]
        request = get_request_with_candidates(requests, outcomes.request[i], entries)
        outcome = get_outcome(outcomes, i)
        if needs_negatives:
            request_outcomes = policy.sample_negatives(request, outcome, catalogue, rng)
        else:
            request_outcomes = [outcome]
        policy.learn_outcomes(request, request_outcomes)


@kernel
def add_negative_samples(
    policy: Policy,
    requests: Requests,
    outcomes: Outcomes,
    needs_negatives: Flags,
    catalogue: Ints,
    rng: Generator,
) -> Outcomes:
    """Return `outcomes` with negative samples after each row that `needs_negatives` marks."""
    policy, requests = without_refcount(policy), without_refcount(requests)
    rows: list[tuple[int, Outcome]] = []
    for i in range(len(outcomes.arm)):
        request_index, outcome = outcomes.request[i], get_outcome(outcomes, i)
        if needs_negatives[i]:
            request = get_request(requests, request_index)
            for sample in policy.sample_negatives(request, outcome, catalogue, rng):
                rows.append((request_index, sample))
        else:
            rows.append((request_index, outcome))
    indices, values = np.empty((2, len(rows)), np.int32), np.empty((4, len(rows)))
    for i, (request_index, row) in enumerate(rows):
        indices[0, i], indices[1, i] = request_index, row.arm
        values[0, i], values[1, i] = row.reward, row.weight
        values[2, i], values[3, i] = row.amount, row.sampling_odds
    entries = np.empty((len(rows), 0), np.float32)
    return Outcomes(indices[0], indices[1], values[0], values[1], values[2], values[3], entries)

"""Learns a block of closed decisions, in the same way in one process and across shards."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from localecb.core.jit import Flags, Floats, Ints
from localecb.core.numerics import NEVER
from localecb.core.tables import DEFAULT_ROW
from localecb.core.types import ItemStatus, Outcomes, Requests, select_rows
from localecb.core.values import Attributes
from localecb.features.entries import encode_field_rows
from localecb.features.position_bias import get_examination_probabilities
from localecb.features.scaler import update_scaler_with_rows
from localecb.model.catalogue import CatalogueEntry
from localecb.model.model import Model
from localecb.model.state import UpdateBatch
from localecb.model.updates import end_trials, initialize_new_arms
from localecb.pipeline.influence import select_shared_decisions
from localecb.pipeline.trainers import (
    SAMPLED_CANDIDATE_COUNT,
    buffer_and_train,
    count_until_training,
    has_active_trainer,
)

MAX_UNSPLIT_LENGTH = 512
"""A block of at most this many decisions is never split."""
_MIN_SUB_BLOCK, _MAX_SUB_BLOCK = 64, 8192
_INITIAL_DECISION_COUNT = 256
"""Without a training log, the candidates shown in this many decisions are the initial catalogue.
Like a log's items they need no trial, because no established item competes with them."""


class LabeledDecision(NamedTuple):
    """A closed decision: the resolved request, and the slots that were seen with their rewards.

    Snapshots store it as an array, so the order of its fields is fixed.
    """

    user_id: str | None
    timestamp: float
    utc_offset_minutes: int
    context: Attributes | None
    candidates: list[str] | None
    """A sample of the caller's candidates, or None for the catalogue."""
    item_ids: list[str]
    positions: Sequence[int] = ()
    rewards: Sequence[float] = ()
    features: list[Attributes | None] | None = None
    """The candidate features of each of `item_ids`, or None if none of them has any."""

    def apply_rewards(
        self, rewards: Mapping[int, float], seen: Collection[int] | None, default: float
    ) -> LabeledDecision:
        """Return this slate narrowed to the slots that are in `seen` or have one of `rewards`.

        Both are by position, and a `seen` of None means every slot. A slot without a reward gets
        `default`.
        """
        item_ids, positions = self.item_ids, list(range(len(self.item_ids)))
        if seen is not None:
            positions = [slot for slot in positions if slot in seen or slot in rewards]
            item_ids = [item_ids[slot] for slot in positions]
        slot_rewards = list(map(rewards.get, positions, repeat(default)))
        features = self.features and [self.features[slot] for slot in positions]
        return LabeledDecision(*self[:5], item_ids, positions, slot_rewards, features)


def learn_block(model: Model, decisions: Sequence[LabeledDecision]) -> None:
    """Learn `decisions` as one block, in sub-blocks if it is large.

    Each key sees its own outcomes in order, and other keys as they were when the sub-block began.
    The decisions that `select_shared_decisions` excludes update only their user's rows.
    """
    block = [decision for decision in decisions if decision.item_ids]
    if not block:
        return
    lengths = [len(decision.item_ids) for decision in block]
    request_indices = np.arange(len(block), dtype=np.int32).repeat(lengths)
    arms = _find_or_add_arms(model, list(chain.from_iterable(d.item_ids for d in block)))
    positions = np.fromiter(chain.from_iterable(d.positions for d in block), np.int32)
    rewards = np.fromiter(chain.from_iterable(d.rewards for d in block), np.float64)
    entries = _encode_candidate_features(block)
    outcomes = make_outcomes(model, request_indices, arms, rewards, positions, entries)
    is_shared = select_shared_decisions(model.state, [d.user_id for d in block], outcomes)
    days = _assign_days(model, np.array([d.timestamp for d in block]), is_shared)

    for rows in _split_block(model, len(block)):
        start, stop = request_indices.searchsorted([rows.start, rows.stop])
        sub_outcomes = select_rows(outcomes, slice(start, stop))
        sub_outcomes = sub_outcomes._replace(request=sub_outcomes.request - rows.start)
        _learn_sub_block(model, block[rows], sub_outcomes, days[rows], is_shared[rows])


def make_outcomes(
    model: Model,
    request_indices: Ints,
    arms: Ints,
    rewards: Floats,
    positions: Ints,
    candidate_entries: Floats | None = None,
) -> Outcomes:
    """Return outcomes whose `rewards` are scaled to [0, 1] and corrected for their `positions`.

    A slot with examination probability e counts as e impressions with reward r / e, so that a
    click counts in full. Every array has one entry per outcome.
    """
    low, high = model.scenario.reward.range
    weights = get_examination_probabilities(model.scenario.reward.position_bias, positions)
    scaled_rewards = (rewards - low) / (high - low) / weights
    amounts, sampling_odds = np.zeros(len(arms)), np.zeros(len(arms))
    entries = (
        np.zeros((len(arms), 0), np.float32) if candidate_entries is None else candidate_entries
    )
    return Outcomes(request_indices, arms, scaled_rewards, weights, amounts, sampling_odds, entries)


def subsample_candidates(candidates: list[str], seed: int) -> list[str]:
    """Return a systematic sample of at most `SAMPLED_CANDIDATE_COUNT` of `candidates`."""
    step = -(-len(candidates) // SAMPLED_CANDIDATE_COUNT)
    return candidates[seed % step :: step] if step > 1 else candidates


def _encode_candidate_features(block: list[LabeledDecision]) -> Floats | None:
    if not any(decision.features for decision in block):
        return None
    return encode_field_rows(
        chain.from_iterable(d.features or [None] * len(d.item_ids) for d in block)
    )


def _split_block(model: Model, length: int) -> Iterator[slice]:
    """Yield the sub-blocks of `length` decisions. Each must be learned before the next is taken.

    A sub-block's inputs are stale by its length. That matters while the model changes fast, so
    the limit grows with the decisions learned, and a warm model pays for no extra round trips.
    """
    if length <= max(_get_max_sub_block_length(model), MAX_UNSPLIT_LENGTH):
        yield slice(0, length)
        return
    start = 0
    while start < length:
        # The hypernetwork then trains after the same decisions as if they came one at a time.
        until_training = max(count_until_training(model), _MIN_SUB_BLOCK)
        stop = min(start + int(min(_get_max_sub_block_length(model), until_training)), length)
        yield slice(start, stop)
        start = stop


def _get_max_sub_block_length(model: Model) -> int:
    learned_count = int(model.state.get_arrays()["learning.decision_count"][0])
    if model.clock.paused_at is None:  # A model that was trained on no log changes faster.
        return min(max(learned_count // 16, _MIN_SUB_BLOCK), _MAX_SUB_BLOCK)
    return min(max(learned_count // 4, MAX_UNSPLIT_LENGTH), _MAX_SUB_BLOCK)


def _assign_days(model: Model, timestamps: Floats, is_shared: Flags) -> Floats:
    """Return each decision's day. Only the decisions that are shared advance the clock."""
    last_day = float(model.state.get_arrays()["history.overall_day"][0])
    shared_days = model.clock.assign_days(
        timestamps[is_shared], None if last_day == NEVER else last_day
    )
    days = model.clock.to_days(timestamps)
    days[is_shared] = shared_days
    return days


def _learn_sub_block(
    model: Model, block: list[LabeledDecision], outcomes: Outcomes, days: Floats, is_shared: Flags
) -> None:
    state, user_ids = model.state, [decision.user_id for decision in block]
    user_rows = state.get_user_rows(user_ids)
    requests = model.encode_requests(
        model.encoder.encode_contexts(decision.context for decision in block),
        np.array([decision.timestamp for decision in block]),
        np.array([decision.utc_offset_minutes for decision in block]),
        np.arange(len(block), dtype=np.int32),
        user_rows,
        adds_segment=is_shared,
    )._replace(day=days)

    arrays = state.get_arrays(user_rows)
    if outcomes.candidate_entries.size:
        shared_entries = outcomes.candidate_entries[is_shared[outcomes.request]]
        update_scaler_with_rows(arrays["features.item_scaler"], shared_entries)
    policy = state.layout.build_policy(arrays)
    update_inputs = state.layout.compute_update_inputs(policy, arrays, requests, outcomes)
    has_user = np.array([user_id is not None for user_id in user_ids])
    has_segment = is_shared & (requests.segment != DEFAULT_ROW)
    ownership = np.stack([has_user, has_segment, is_shared, is_shared], 1)[outcomes.request]
    # An item past `limits.arms` has no row, but the weights on its features can still learn.
    ownership[outcomes.arm == DEFAULT_ROW, :3] = False

    if has_active_trainer(model) and is_shared.any():
        candidates = _sample_candidates(model, block)
        user_embeddings = user_rows["features.user_embedding"][is_shared]
        shared = _select_requests(requests, outcomes, is_shared)
        buffer_and_train(model, *shared, user_embeddings, candidates[is_shared])
    state.get_arrays()["learning.decision_count"][0] += is_shared.sum()
    # Last, so that the shards can apply it while the next block is read.
    state.apply_updates(UpdateBatch(user_ids, requests, outcomes, update_inputs, ownership))
    model.block_count += 1


def _select_requests(
    requests: Requests, outcomes: Outcomes, is_selected: Flags
) -> tuple[Requests, Outcomes]:
    if is_selected.all():
        return requests, outcomes
    outcomes = select_rows(outcomes, is_selected[outcomes.request])
    new_indices = is_selected.cumsum(dtype=np.int32) - 1
    return select_rows(requests, is_selected), outcomes._replace(
        request=new_indices[outcomes.request]
    )


def _find_or_add_arms(model: Model, item_ids: list[str]) -> Ints:
    """Return the items' arms. A caller's candidate gets one when it is first learned."""
    arms = model.catalogue.arms.find(item_ids)
    if arms.all():
        return arms
    new_ids = dict.fromkeys(item_ids[i] for i in np.flatnonzero(arms == DEFAULT_ROW).tolist())
    initialize_new_arms(model, [CatalogueEntry(i, ItemStatus.UNLISTED, {}) for i in new_ids])
    decision_count = model.state.get_arrays()["learning.decision_count"][0]
    if model.clock.paused_at is None and decision_count < _INITIAL_DECISION_COUNT:
        end_trials(model, new_ids)
    return model.catalogue.arms.find(item_ids)


def _sample_candidates(model: Model, block: list[LabeledDecision]) -> Ints:
    """Return arms of shape (len(block), SAMPLED_CANDIDATE_COUNT), padded with the default row."""
    listed_arms = model.catalogue.listed_arms
    samples = np.zeros((len(block), SAMPLED_CANDIDATE_COUNT), np.int32)
    if len(listed_arms):
        rng = np.random.default_rng([model.scenario.seed, model.block_count])
        samples[:] = rng.choice(listed_arms, samples.shape)
    rows = [row for row, decision in enumerate(block) if decision.candidates is not None]
    id_lists = [
        subsample_candidates(block[row].candidates or [], model.block_count) for row in rows
    ]
    is_filled = np.arange(SAMPLED_CANDIDATE_COUNT) < np.fromiter(map(len, id_lists), int)[:, None]
    candidate_arms = np.full(is_filled.shape, DEFAULT_ROW, np.int32)
    candidate_arms[is_filled] = model.catalogue.arms.find(chain.from_iterable(id_lists))
    samples[rows] = candidate_arms
    return samples

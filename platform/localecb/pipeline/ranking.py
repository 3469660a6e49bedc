"""Ranks a batch of requests through LocalECB's stages: context, user features, retrieval, ranking.

`plan_ranking` and `draw_ranked_items` run in the composition. Between them, each ranker's
prediction may run in another process.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints
from localecb.core.messages import RankedItem, RankRequest
from localecb.core.tables import DEFAULT_ROW, Arrays
from localecb.core.types import ArmLists, Requests
from localecb.core.values import Attributes
from localecb.ensemble.builder import ModelLayout
from localecb.ensemble.kernels import DrawnSlates, EligibleArms, draw_slates, retrieve_shortlists
from localecb.ensemble.policy import Policy
from localecb.ensemble.slate import UNPINNED
from localecb.errors import InputError, RankerError, format_suggestion
from localecb.features.clock import get_utc_offset_minutes
from localecb.features.entries import encode_field_rows
from localecb.model.catalogue import Catalogue
from localecb.model.model import Model
from localecb.rankers import Batch
from localecb.rankers.compiled_ranker import predict_batch
from localecb.scenario.scenario import ENSEMBLE

_UNLIMITED_LENGTH = 2**31 - 1


class ScoringRequest(NamedTuple):
    """All that a ranker needs to predict a batch, besides its own shared rows."""

    requests: Requests
    shortlists: ArmLists
    user_rows: Arrays


class _EligibleItems(NamedTuple):
    arms: Ints
    item_ids: list[str] | None
    """Set when `arms` cannot identify the items, since unknown items all have the default row."""
    unknown_pins: Mapping[int, str] = MappingProxyType({})
    """Without `item_ids`: the id of each pinned item that has the default row, by its index."""


@dataclass
class RankingPlan:
    """A batch that is ready for the rankers. Each list has one entry per request."""

    requests: Sequence[RankRequest]
    timestamps: list[float]
    utc_offset_minutes: list[int]
    ranker_names: Sequence[str]
    """The rankers whose predictions `draw_ranked_items` needs."""
    scoring_request: ScoringRequest
    policy: Policy
    eligible: list[_EligibleItems]
    eligible_arms: EligibleArms
    shortlist_indices: Ints
    """For each arm of the shortlists, its index among its request's eligible arms."""
    catalogue: Catalogue
    layout: ModelLayout
    arrays: Mapping[str, Any]
    """Those on which `policy` was built."""

    @property
    def has_signal_source(self) -> bool:
        """Whether some ranker takes part that needs no prediction."""
        return int(np.count_nonzero(self.policy.ranker_weights)) > len(self.ranker_names)

    def get_item_ids(self, request_index: int, indices: Ints) -> list[str]:
        """Return the ids at `indices` among the eligible items of one request."""
        arms, item_ids, unknown_pins = self.eligible[request_index]
        if item_ids is not None:
            return list(map(item_ids.__getitem__, indices.tolist()))
        known_ids = list(map(self.catalogue.arms.keys.__getitem__, arms[indices].tolist()))
        if not unknown_pins:
            return known_ids
        return list(map(unknown_pins.get, indices.tolist(), known_ids, strict=True))

    def find_indices(self, request_index: int, requested_ids: Sequence[str]) -> Ints:
        """Invert `get_item_ids`, with -1 for an item that is not eligible."""
        arms, item_ids, unknown_pins = self.eligible[request_index]
        if item_ids is not None:
            return np.array([item_ids.index(i) if i in item_ids else -1 for i in requested_ids])
        matches = self.catalogue.arms.find(requested_ids)[:, None] == np.append(arms, DEFAULT_ROW)
        for index, pinned_id in unknown_pins.items():
            matches[:, index] = [item_id == pinned_id for item_id in requested_ids]
        return np.where(matches[:, :-1].any(1), matches.argmax(1), -1)


def check_ranker_name(model: Model, ranker: str) -> None:
    """Raise `InputError` unless `ranker` is `localecb` or takes part in `model`."""
    if ranker != ENSEMBLE and ranker not in (names := model.scenario.ranker_names):
        suggestion = format_suggestion(ranker, [*names, ENSEMBLE])
        raise InputError(f"no ranker named {ranker!r}; {suggestion}", "ranker")


def encode_requests(
    model: Model, requests: Sequence[RankRequest], user_rows: Arrays, now: float
) -> tuple[Requests, list[float], list[int]]:
    """Return `requests` encoded for kernels, their timestamps, and their UTC offsets in minutes.

    `user_rows` has one row per request. A request without a timestamp gets the Unix time `now`.
    """
    timestamps = [r.timestamp.timestamp() if r.timestamp else now for r in requests]
    offsets = [
        model.clock.resolve_utc_offset(
            timestamp,
            get_utc_offset_minutes(request.timestamp) if request.timestamp else None,
            model.scenario.timezone,
        )
        for timestamp, request in zip(timestamps, requests, strict=True)
    ]
    contexts = model.encoder.encode_contexts(request.context for request in requests)
    users = np.arange(len(requests), dtype=np.int32)
    encoded = model.encode_requests(
        contexts, np.array(timestamps), np.array(offsets), users, user_rows
    )
    return encoded, timestamps, offsets


def plan_ranking(
    model: Model,
    requests: Sequence[RankRequest],
    user_rows: Arrays,
    now: float,
    rng: Generator,
    ranker: str = ENSEMBLE,
) -> RankingPlan:
    """Resolve and encode `requests`, and retrieve the arms to score.

    `user_rows` has one row per request. `ranker` names a ranker that ranks alone, or the ensemble.
    """
    scenario, layout = model.scenario, model.state.layout
    encoded, timestamps, offsets = encode_requests(model, requests, user_rows, now)
    arrays = model.state.get_arrays(user_rows)
    policy = layout.build_policy(arrays)

    eligible = [_find_eligible_items(model, request) for request in requests]
    if scenario.rules.retrieval == "favourites":
        eligible = _narrow_to_favourites(
            policy, encoded, eligible, scenario.ensemble.shortlist, rng
        )
    pins = _resolve_pins(model, requests, eligible)
    limits = [r.max_per_category or scenario.rules.max_per_category or 0 for r in requests]
    lists = _concatenate_lists([items.arms for items in eligible])
    eligible_arms = EligibleArms(lists, pins, np.array(limits), model.catalogue.arm_categories)

    length = max(scenario.ensemble.shortlist, 2 * max(request.k for request in requests))
    if ranker != ENSEMBLE:
        weights = np.array([float(name == ranker) for name in layout.rankers])
        policy = policy._replace(ranker_weights=weights, is_learned=False)
    ranker_names = layout.get_predictor_names(policy)
    if len(ranker_names) == 1 and not policy.is_learned:
        length = _UNLIMITED_LENGTH
    # Retrieval does not read candidate features, so a request that has them is scored in full.
    lengths = np.array([_UNLIMITED_LENGTH if r.candidate_features else length for r in requests])
    tie_breakers = rng.random(len(requests))
    shortlists, indices = retrieve_shortlists(policy, encoded, lists, lengths, True, tie_breakers)
    if any(request.candidate_features for request in requests):
        entries = _encode_candidates(requests, eligible, shortlists.starts)
        shortlists = shortlists._replace(candidate_entries=entries)
    return RankingPlan(
        requests,
        timestamps,
        offsets,
        ranker_names,
        ScoringRequest(encoded, shortlists, user_rows),
        policy,
        eligible,
        eligible_arms,
        indices,
        model.catalogue,
        layout,
        arrays,
    )


def predict_rewards(model: Model, ranker_name: str, scoring_request: ScoringRequest) -> Floats:
    """Return one ranker's means and standard deviations: (2, len(shortlists.arms)).

    `model` may be another copy than the one that planned the batch. Raises `RankerError`.
    """
    requests, shortlists, user_rows = scoring_request
    layout, arrays = model.state.layout, model.state.get_arrays(user_rows)
    if (adapter := layout.adapters.get(ranker_name)) is None:
        raise RankerError(f"ranker {ranker_name!r} is not part of this version", "ranker")
    # Validation by the adapter takes longer than a built-in kernel does on a small batch.
    if adapter.is_builtin:
        return predict_batch(layout.build_component(ranker_name, arrays), requests, shortlists)
    return adapter.predict(arrays, Batch(requests, shortlists))


def predict_locally(plan: RankingPlan, ranker_name: str) -> Floats:
    """Like `predict_rewards`, on the model that made `plan`."""
    requests, shortlists, _ = plan.scoring_request
    if (adapter := plan.layout.adapters[ranker_name]).is_builtin:
        ranker_kernel = plan.policy.ranker_kernels[plan.layout.ranker_indices[ranker_name]]
        return predict_batch(ranker_kernel, requests, shortlists)
    return adapter.predict(plan.arrays, Batch(requests, shortlists))


def draw_slate_arrays(
    plan: RankingPlan,
    estimates: Mapping[str, Floats],
    rng: Generator,
    slot_weights: Floats | None = None,
) -> DrawnSlates:
    """Draw the slates from each ranker's predictions. A ranker not in `estimates` is left out.

    With `slot_weights`, one row per request, each eligible arm's exposure is computed too.
    """
    requests, shortlists, _ = plan.scoring_request
    policy, predictions = plan.layout.stack_predictions(
        plan.policy, estimates, len(shortlists.arms), rng
    )
    return draw_slates(
        policy,
        requests,
        plan.eligible_arms,
        shortlists,
        plan.shortlist_indices,
        predictions,
        np.empty((len(plan.requests), 0)) if slot_weights is None else slot_weights,
        max(request.k for request in plan.requests),
        rng,
    )


def draw_ranked_items(
    plan: RankingPlan, estimates: Mapping[str, Floats], rng: Generator
) -> list[list[RankedItem]]:
    """Like `draw_slate_arrays`, and return each slate in the form of a response."""
    drawn = draw_slate_arrays(plan, estimates, rng)
    scores, propensities = drawn.slot_scores.round(6).tolist(), drawn.propensities.tolist()

    slates = []
    for i, length in enumerate(drawn.lengths.tolist()):
        item_ids = plan.get_item_ids(i, drawn.indices[i, :length])
        slots = zip(item_ids, scores[i], propensities[i], strict=False)
        slate: list[RankedItem] = [
            {"item_id": item_id, "position": slot, "score": score, "propensity": propensity}
            for slot, (item_id, score, propensity) in enumerate(slots)
        ]
        if plan.requests[i].explain:
            contributions = drawn.contributions[i].astype(np.float64).round(6).tolist()
            for item, values in zip(slate, contributions, strict=False):
                item["explanation"] = dict(zip(plan.layout.explanation_keys, values, strict=True))
        slates.append(slate)
    return slates


def rank_in_given_order(plan: RankingPlan) -> list[list[RankedItem]]:
    """Return each request's eligible items in the caller's order, as a holdout shows them."""
    return [
        [
            RankedItem(item_id=item_id, position=slot, score=0.0, propensity=1.0)
            for slot, item_id in enumerate(
                plan.get_item_ids(i, np.arange(min(request.k, len(arms))))
            )
        ]
        for i, (request, (arms, _, _)) in enumerate(zip(plan.requests, plan.eligible, strict=True))
    ]


def plan_and_predict(
    model: Model, requests: Sequence[RankRequest], now: float, rng: Generator, ranker: str
) -> tuple[RankingPlan, dict[str, Floats]]:
    """Plan `requests`, and return the plan with each ranker's predictions from this process."""
    user_rows = model.state.get_user_rows([request.user_id for request in requests])
    plan = plan_ranking(model, requests, user_rows, now, rng, ranker)
    return plan, {name: predict_locally(plan, name) for name in plan.ranker_names}


def rank_requests(
    model: Model, requests: Sequence[RankRequest], now: float, rng: Generator, ranker: str
) -> tuple[RankingPlan, list[list[RankedItem]]]:
    """Run every stage in this process, and return the plan and the slates."""
    plan, estimates = plan_and_predict(model, requests, now, rng, ranker)
    return plan, draw_ranked_items(plan, estimates, rng)


def _find_eligible_items(model: Model, request: RankRequest) -> _EligibleItems:
    catalogue = model.catalogue
    excluded_ids = {*model.scenario.rules.exclude, *(request.exclude or ())}
    if request.candidates is not None:
        item_ids = list(dict.fromkeys(request.candidates))
        for blocked_ids in (excluded_ids, catalogue.retired_ids):
            if blocked_ids and not blocked_ids.isdisjoint(item_ids):
                item_ids = [item_id for item_id in item_ids if item_id not in blocked_ids]
        arms = catalogue.arms.find(item_ids)
        if not request.filter:
            return _EligibleItems(arms, item_ids)
        is_match = catalogue.match_attributes(request.filter)[arms]
        return _EligibleItems(arms[is_match], list(compress(item_ids, is_match.tolist())))
    if not (excluded_ids or request.filter):
        return _EligibleItems(catalogue.listed_arms, None)
    is_allowed = catalogue.match_attributes(request.filter or {})
    is_allowed[catalogue.arms.find(excluded_ids)] = False
    return _EligibleItems(catalogue.listed_arms[is_allowed[catalogue.listed_arms]], None)


def _encode_candidates(
    requests: Sequence[RankRequest], eligible: list[_EligibleItems], starts: Ints
) -> Floats:
    """Return the entries of every shortlisted arm. `starts` are the shortlists' boundaries."""
    rows: list[Attributes | None] = []
    for request, items, length in zip(requests, eligible, np.diff(starts).tolist(), strict=True):
        features = request.candidate_features
        rows += map(features.get, items.item_ids or ()) if features else [None] * length
    return encode_field_rows(rows)


def _narrow_to_favourites(
    policy: Policy, requests: Requests, eligible: list[_EligibleItems], length: int, rng: Generator
) -> list[_EligibleItems]:
    """Narrow requests without candidates to the user's favourites and their segment's top arms."""
    lists = _concatenate_lists([items.arms for items in eligible])
    tie_breakers, lengths = rng.random(len(eligible)), np.full(len(eligible), length)
    (arms, starts, _), _ = retrieve_shortlists(
        policy, requests, lists, lengths, False, tie_breakers
    )
    return [
        _EligibleItems(arms[starts[i] : starts[i + 1]], None) if items.item_ids is None else items
        for i, items in enumerate(eligible)
    ]


def _resolve_pins(
    model: Model, requests: Sequence[RankRequest], eligible: list[_EligibleItems]
) -> ArmLists:
    """Return the index that is pinned to each slot. Pinned items are added to `eligible`."""
    starts = [0, *accumulate(request.k for request in requests)]
    slots, catalogue = np.full(starts[-1], UNPINNED, np.int32), model.catalogue
    for i, request in enumerate(requests):
        if request.pinned:
            pins = [pin for pin in request.pinned if pin.item_id not in catalogue.retired_ids]
            eligible[i], indices = _add_pins(catalogue, eligible[i], [pin.item_id for pin in pins])
            for pin in pins:
                slots[starts[i] + pin.position] = indices[pin.item_id]
    return ArmLists(slots, np.array(starts))


def _add_pins(
    catalogue: Catalogue, eligible: _EligibleItems, pinned_ids: list[str]
) -> tuple[_EligibleItems, dict[str, int]]:
    """Append the `pinned_ids` that `eligible` lacks, and return the index of each pinned id."""
    arms, item_ids, _ = eligible
    if item_ids is None:
        is_pinned = np.zeros(len(catalogue), np.bool_)
        is_pinned[catalogue.arms.find(pinned_ids)] = True
        matches = np.flatnonzero(is_pinned.take(arms)).tolist()
        indices = {catalogue.arms.keys[arms[index]]: index for index in matches}
    else:
        matches = list(compress(count(), map(set(pinned_ids).__contains__, item_ids)))
        indices = {item_ids[index]: index for index in matches}
    added_ids = [item_id for item_id in pinned_ids if item_id not in indices]
    indices.update({item_id: index for index, item_id in enumerate(added_ids, len(arms))})
    arms = np.concatenate([arms, catalogue.arms.find(added_ids)])
    if item_ids is not None:
        return _EligibleItems(arms, item_ids + added_ids), indices
    unknown_pins = {indices[item]: item for item in added_ids if item not in catalogue.arms.rows}
    return _EligibleItems(arms, None, unknown_pins), indices


def _concatenate_lists(lists: list[Ints]) -> ArmLists:
    return ArmLists(np.concatenate(lists), np.array([0, *accumulate(map(len, lists))]))

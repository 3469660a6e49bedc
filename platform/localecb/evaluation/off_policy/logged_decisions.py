"""Conversion of log rows and journal records to the input of off-policy evaluation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from localecb.core.jit import Floats, Ints
from localecb.core.messages import Pin, RankRequest
from localecb.core.values import Attributes
from localecb.errors import InputError
from localecb.journal.records import Decision
from localecb.journal.reward_join import ClosedDecision
from localecb.logs.log import Log


class LoggedDecision(NamedTuple):
    """A past request and its slate. Every other field has one entry per logged slot."""

    request: RankRequest
    item_ids: Sequence[str]
    positions: Sequence[int]
    propensities: Sequence[float]
    rewards: Sequence[float]
    seen_rates: Floats | None = None
    """How often each slot is seen, relative to the slate's mean. None if the rates are equal."""


def build_past_request(timestamp: float, utc_offset_minutes: int, **fields: Any) -> RankRequest:
    """Return the request with `fields` that was sent at `timestamp`, in Unix seconds.

    The fields are not validated again, since they were validated when they were logged.
    """
    local_time = datetime.fromtimestamp(timestamp, timezone(timedelta(minutes=utc_offset_minutes)))
    return RankRequest.model_construct(timestamp=local_time, **fields)


class JournalDecisionConverter:
    """Converts the journal's closed decisions to full slates, in which unseen slots have reward 0.

    Users who stop scrolling at their click see fewer slots of a better slate. To avoid that bias,
    a slot is weighted by how often its position is seen in all decisions converted so far, and
    never by what the decision's own user saw.
    """

    def __init__(self) -> None:
        self._seen_counts, self._served_counts = Counter[int](), Counter[int]()
        """For each position, the number of slates in which it was seen, and in which it existed."""

    def convert_decisions(self, closed_decisions: Sequence[ClosedDecision]) -> list[LoggedDecision]:
        """Convert `closed_decisions`, and add them to the counts per position.

        Decisions of a holdout, unlearnable ones and those with no seen slot are skipped, since
        they carry no information about other policies.
        """
        usable_decisions = [
            (decision, labeled)
            for decision, labeled, _, is_learnable in closed_decisions
            if is_learnable and decision.version is not None and labeled.positions
        ]
        for decision, labeled in usable_decisions:
            self._seen_counts.update(labeled.positions)
            self._served_counts.update(range(len(decision.item_ids)))
        seen_rates = np.array(
            [
                max(self._seen_counts[position], 1) / served_count
                for position, served_count in sorted(self._served_counts.items())
            ]
        )
        logged_decisions = []
        for decision, labeled in usable_decisions:
            slot_count = len(decision.item_ids)
            mean_rate, rewards = seen_rates[:slot_count].mean(), np.zeros(slot_count)
            rewards[labeled.positions] = np.divide(labeled.rewards, mean_rate)
            logged_decisions.append(
                LoggedDecision(
                    _rebuild_request(decision),
                    decision.item_ids,
                    range(slot_count),
                    decision.propensities,
                    rewards.tolist(),
                    seen_rates[:slot_count] / mean_rate,
                )
            )
        return logged_decisions


def _rebuild_request(decision: Decision) -> RankRequest:
    """Return the request of `decision`, with a `k` that covers its slate and all of its pins."""
    rules = dict(decision.rules or {})
    rules["pinned"] = [Pin(**pin) for pin in rules.get("pinned", ())] or None
    return build_past_request(
        decision.timestamp,
        decision.utc_offset_minutes,
        user_id=decision.user_id,
        k=max([len(decision.item_ids), *(pin.position + 1 for pin in rules["pinned"] or ())]),
        context=decision.context,
        candidates=decision.candidates,
        candidate_features=decision.candidate_features,
        **rules,
    )


def iter_logged_decisions(log: Log) -> Iterator[LoggedDecision]:
    """Yield the decisions in `log`, skipping rows without a finite propensity.

    Rows with the same `request_id` form one slate, up to its first missing position. Any other row
    is a single-item decision for its position. Raises `InputError` if the log has no reward column
    or no propensity column. See `_get_complete_features` for the requests' candidate features.
    """
    if log.rewards is None or log.propensities is None:
        column = "reward" if log.rewards is None else "propensity"
        reason = "off-policy estimates need each row's reward and its probability of being shown"
        raise InputError(f"the log has no {column} column; {reason}", f"columns.{column}")
    positions = np.zeros(len(log), np.int32) if log.positions is None else log.positions
    # A slate's key is the index of its first row.
    slate_keys = np.arange(len(log))
    if log.request_indices is not None and log.positions is not None:
        _, first_rows, inverse = np.unique(
            log.request_indices, return_index=True, return_inverse=True
        )
        slate_keys = np.where(log.request_indices > 0, first_rows[inverse], slate_keys)
    order, has_propensity = np.lexsort((positions, slate_keys)), np.isfinite(log.propensities)
    starts = np.r_[np.flatnonzero(np.diff(slate_keys[order], prepend=-1)), len(order)]
    for start, end in pairwise(starts):
        request_rows = order[start:end]
        if not len(rows := request_rows[has_propensity[request_rows]]):
            continue
        features = _get_complete_features(log, request_rows)
        rows = rows[: _count_contiguous_slots(positions[rows].tolist())]
        first_row, slate_positions = rows[0], positions[rows].tolist()
        request = build_past_request(
            log.timestamps[first_row],
            int(log.utc_offset_minutes[first_row]),
            user_id=log.user_ids[log.user_indices[first_row]] or None,
            k=slate_positions[-1] + 1,
            context=log.contexts[log.context_indices[first_row]],
            candidates=log.item_ids[1:] if features else None,
            candidate_features=features,
        )
        yield LoggedDecision(
            request,
            [log.item_ids[item] for item in log.item_indices[rows].tolist()],
            slate_positions,
            log.propensities[rows].tolist(),
            log.rewards[rows].tolist(),
        )


def _get_complete_features(log: Log, rows: Ints) -> dict[str, Attributes] | None:
    """Return the candidate features of one request's `rows`, if they include every item of `log`.

    Otherwise only the logged items would have features. The target's probabilities would then
    depend on the logging policy's choice, which biases every importance-weighted estimate.
    """
    if log.feature_indices is None or len(set(log.item_indices[rows])) < len(log.item_ids) - 1:
        return None
    return {
        log.item_ids[log.item_indices[row]]: features
        for row in rows
        if (features := log.get_candidate_features(row))
    } or None


def _count_contiguous_slots(positions: Sequence[int]) -> int:
    """Return the length of the prefix of `positions` that equals 0, 1, 2, ..., but at least 1."""
    gaps = (max(index, 1) for index, position in enumerate(positions) if index != position)
    return next(gaps, len(positions))

"""Requests and outcomes as kernels see them: numbers only, as single records or in columns."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from localecb.core.jit import Flags, Floats, Ints, inline_jit


class ItemStatus(IntEnum):
    """Whether an item may be shown. The values are stored."""

    UNLISTED = 0
    """Known only as a request's candidate, and shown only when it is one."""
    LISTED = 1
    RETIRED = 2
    """Never shown. It keeps its row, so that it can be listed again with its learned state."""


class Request(NamedTuple):
    """One encoded request. `user` and `segment` are row indices."""

    user: int
    segment: int
    day: float
    """The model's clock, in days."""
    period: int
    """The day of the week (Monday is 0) times the number of day parts, plus `day_part`."""
    day_part: int
    is_weekend: bool
    time_angle: float
    """The local time of day, from 0 to 2π."""
    area: int
    """A hash of the area, or 0."""
    context: Floats
    """The projected context and profile, of shape (context_dimensions,)."""
    numbers: Floats
    """The constant 1, then the standardised numbers of the context and the profile."""
    categories: Ints
    """The hashes of their categories, padded with 0."""
    candidate_entries: Floats
    """The candidate features of each arm of the call, as rows of entries. It may have no rows."""


class Requests(NamedTuple):
    """The fields of `Request` as columns, with one row per request."""

    user: Ints
    segment: Ints
    day: Floats
    period: Ints
    day_part: Ints
    is_weekend: Flags
    time_angle: Floats
    area: Ints
    context: Floats
    numbers: Floats
    categories: Ints


class Outcome(NamedTuple):
    """The result of showing one arm."""

    arm: int
    reward: float
    """The reward scaled to [0, 1], divided by the slot's examination probability."""
    weight: float
    """The number of impressions that it counts as."""
    amount: float
    """The money spent, or 0."""
    is_sampled: bool
    """True for a row of a log of positives, and for a negative sample drawn for such a row."""
    sampling_odds: float
    """If `is_sampled`, the impressions that one negative sample like this arm represents."""


class Outcomes(NamedTuple):
    """Outcomes as columns, sorted by `request`, which indexes a `Requests`."""

    request: Ints
    arm: Ints
    reward: Floats
    weight: Floats
    amount: Floats
    sampling_odds: Floats
    """0 for an outcome that is not sampled."""
    candidate_entries: Floats
    """Of shape (outcome_count, width). The width is 0 if no outcome has candidate features."""


class Ownership(NamedTuple):
    """Which of an outcome's rows this process may write. A segment's owner owns its cells."""

    user: bool
    segment: bool
    arm: bool
    model: bool
    is_last_for_arm: bool
    """No later outcome of the block has this arm, so its public arrays must be recomputed now."""


class ArmLists(NamedTuple):
    """A list of arms per request. Request i has `arms[starts[i]:starts[i + 1]]`."""

    arms: Ints
    starts: Ints
    candidate_entries: Floats = np.zeros((0, 0), np.float32)
    """One row for each of `arms`, or no rows if there are no candidate features."""


def select_rows[Columns: (Requests, Outcomes)](columns: Columns, rows: Ints | slice) -> Columns:
    """Return the `rows` of every column. `rows` may be indices, a mask or a slice."""
    return type(columns)(*[column[rows] for column in columns])


@inline_jit
def get_request(requests: Requests, i: int) -> Request:
    """Return row `i` of `requests`, without candidate features."""
    return get_request_with_candidates(requests, i, requests.numbers[:0])


@inline_jit
def get_request_with_candidates(requests: Requests, i: int, candidate_entries: Floats) -> Request:
    """Return row `i` of `requests`, for a call whose arms have `candidate_entries`."""
    return Request(
        requests.user[i],
        requests.segment[i],
        requests.day[i],
        requests.period[i],
        requests.day_part[i],
        requests.is_weekend[i],
        requests.time_angle[i],
        requests.area[i],
        requests.context[i],
        requests.numbers[i],
        requests.categories[i],
        candidate_entries,
    )


@inline_jit
def select_candidate(request: Request, index: int) -> Request:
    """Return `request` for a call on the single arm that was at `index`."""
    return Request(
        request.user,
        request.segment,
        request.day,
        request.period,
        request.day_part,
        request.is_weekend,
        request.time_angle,
        request.area,
        request.context,
        request.numbers,
        request.categories,
        request.candidate_entries[index : index + 1],
    )


@inline_jit
def has_context_features(request: Request) -> bool:
    """Return whether the request's context or profile has any field that the model can read."""
    return len(request.categories) > 0 and request.categories[0] != 0


@inline_jit
def get_outcome(outcomes: Outcomes, i: int) -> Outcome:
    """Return row `i` of `outcomes`."""
    odds = outcomes.sampling_odds[i]
    return Outcome(
        outcomes.arm[i], outcomes.reward[i], outcomes.weight[i], outcomes.amount[i], odds > 0, odds
    )

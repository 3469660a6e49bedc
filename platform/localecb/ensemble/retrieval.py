"""Cheap retrieval, so that the rankers score only a few arms of a wide catalogue."""

import math
from typing import Any

import numpy as np

from localecb.core.jit import Floats, Ints, inline_jit
from localecb.core.numerics import gather_by_arm
from localecb.core.types import Request
from localecb.core.unrolling import unroll_loops
from localecb.ensemble.policy import Policy
from localecb.rankers.history import get_favourites

_LANES_PER_RESULT = 3
"""SIMD lanes per requested arm. The lanes' maxima give a lower bound on the top scores."""
_EPSILON = 1e-6


@unroll_loops
def retrieve_shortlist(
    policy: Policy,
    request: Request,
    arms: Ints,
    length: int,
    uses_all_sources: bool,
    tie_breaker: float,
) -> Ints:
    """Return up to `length` indices into `arms`.

    The user's favourites take up to half of them. The rankers that are retrieval sources divide the
    rest by their shares; without `uses_all_sources` the first one takes it all. `tie_breaker` is a
    random number in [0, 1).
    """
    if len(arms) <= length:
        return np.arange(len(arms), dtype=np.int32)
    shortlist, scores = np.empty(length, np.int32), np.empty(len(arms), np.float32)
    start, count = int(tie_breaker * len(arms)), 0

    favourites, priorities = get_favourites(policy.history, request.user, request.day)
    if len(favourites):
        priority_by_arm = np.full(len(policy.features.trial_impressions), -np.inf, np.float32)
        for i, arm in enumerate(favourites):
            if arm < len(priority_by_arm):
                priority_by_arm[arm] = priorities[i]
        gather_by_arm(priority_by_arm, arms, scores)
        count = _select_top(scores, start, shortlist, count, length // 2)

    remaining_share = 0.0
    for share in policy.retrieval_shares:
        remaining_share += share * (uses_all_sources or remaining_share == 0)
    for i, ranker in enumerate(policy.ranker_kernels):
        if policy.retrieval_shares[i] and remaining_share > _EPSILON:
            ranker.score_for_retrieval(request, arms, scores)
            share = min(policy.retrieval_shares[i] / remaining_share, 1.0)
            end = count + int((length - count) * share + _EPSILON)
            count = _select_top(scores, start, shortlist, count, end) if end > count else count
            remaining_share -= policy.retrieval_shares[i]
    return shortlist[:count]


@inline_jit
def _select_top(scores: Floats, start: int, shortlist: Ints, begin: int, end: int) -> int:
    """Fill `shortlist[begin:end]` with the indices of the top `scores` that it does not hold yet.

    Ties go to the indices that come first, cyclically, from `start`. Returns the new length.
    """
    for index in shortlist[:begin]:
        scores[index] = -math.inf
    top, count, threshold = shortlist[begin:end], 0, _find_threshold(scores, end - begin)
    for offset, part in ((start, scores[start:]), (np.int64(0), scores[:start])):
        for step in range(len(part)):
            if part[step] <= threshold:
                continue
            count = min(count + 1, len(top))
            i = count - 1
            while i > 0 and scores[top[i - 1]] < part[step]:
                top[i] = top[i - 1]
                i -= 1
            top[i] = offset + step
            if count == len(top):
                threshold = scores[top[-1]]
    return begin + count


@inline_jit
def _find_threshold(scores: Floats, top_count: int) -> Any:
    """Return a value below the `top_count` highest `scores` and above nearly all the others."""
    maxima = np.full(_LANES_PER_RESULT * top_count, -np.inf, np.float32)
    for offset in range(0, len(scores), len(maxima)):
        row = scores[offset : offset + len(maxima)]
        for lane in range(len(row)):
            maxima[lane] = row[lane] if row[lane] > maxima[lane] else maxima[lane]
    threshold = np.float32(-np.inf)
    for candidate in maxima:
        if candidate > threshold:
            higher_count = np.int32(0)
            for lane in range(len(maxima)):
                higher_count += np.int32(maxima[lane] > candidate)
            threshold = candidate if higher_count >= top_count else threshold
    return threshold

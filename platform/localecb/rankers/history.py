"""Signals from the user's own counts and recency, for the learned ensemble (`ensemble.habits`).

A user's history holds a bounded number of arms. An arm is *known* to a user who has had a positive
with it. Each arm has separate click rates for users who do and do not know it, because a policy
mostly shows known arms, and their high rate would otherwise be attributed to all users.
"""

import math
from typing import NamedTuple

import numpy as np

from localecb.core.component import ComponentSpec, get_decay_rate
from localecb.core.jit import Floats, Ints, dot, inline_jit
from localecb.core.numerics import (
    NEVER,
    compute_decay,
    compute_shrinkage,
    log_float32,
    logit_float32,
)
from localecb.core.tables import DEFAULT_ROW, ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.rankers.long_history import find_slot
from localecb.scenario import Scenario

SIGNAL_PRIORS = {
    # Of the arm, among users who do not know it and among those who do.
    "arm rate, unknown": 0.7,
    "arm rate, known": 0.3,
    "arm rate in this part of the day, unknown": 0.4,
    "arm rate in this part of the day, known": 0.3,
    "popularity, unknown": 0.0,
    "popularity, known": 0.0,
    "likeness to the user's taste, unknown": 0.3,
    "likeness to the user's taste, known": 0.0,
    "arm rate on this kind of day": 0.3,
    "arm's hours": 0.3,
    "user's rate with such arms": 0.3,
    # Of an arm that the user has been shown.
    "user's rate with the arm": 0.4,
    "skips": 0.0,
    "skips since the last positive": 0.0,
    "last skip, hours": 0.0,
    "hours of skips": -0.3,
    # Of an arm that the user knows.
    "known": 0.0,
    "positives": 0.0,
    "share of the user's positives": 0.3,
    "recent positives": 0.2,
    "last positive, hours": 0.0,
    "last positive, days": 0.0,
    "last positive, weeks": 0.3,
    "user's hours": 0.5,
    "user's hours, twice daily": 0.3,
    "user's kind of day": 0.3,
    "arm's hours, once the user's are known": 0.0,
}
"""Each signal's initial weight. The names are stored, and `Recommender.weights` shows them."""
_FIRST_IMPRESSION_SIGNAL, _FIRST_POSITIVE_SIGNAL = 11, 16
_HARMONICS = (1.6, 1.3, 0.8)
"""Weights of the Fourier terms of an arm's positives over the day; they taper, to smooth it."""

# The fields of an arm in a user's history.
_POSITIVES, _CLICKS, _SKIPS, _STREAK, _RECENT, _LAST_POSITIVE, _LAST_SKIP = range(7)
_COS, _SIN, _COS2, _SIN2, _SKIP_COS, _SKIP_SIN, _WEEKEND = range(7, 14)
_FIELD_COUNT = 14
POSITIVES_FIELD, DAY_FIELDS = _POSITIVES, [_LAST_POSITIVE, _LAST_SKIP]
# The fields of a user's totals; the clicks and views come for unknown arms, then for known ones.
_ALL_POSITIVES, _ALL_CLICKS, _ALL_VIEWS = 0, 1, 3

FourierTerms = tuple[float, ...]

_MARGIN = 1e-4
_RECENT_DECAY = 1 / 14
_ARM_PRIOR, _USER_PRIOR, _PAIR_PRIOR = 20.0, 20.0, 3.0
"""The strength, in impressions, of the prior that each level takes from the level above."""


class UserHistoryFeatures(NamedTuple):
    """A `Component` whose update input is whether the user knows the arm."""

    arms: Ints
    """The arms in each user's history: (user_count, capacity)."""
    arm_history: Floats
    """The fields of each of those arms: (user_count, capacity, field_count)."""
    user_totals: Floats
    arm_rates: Floats
    """Clicks and views by [unknown or known; part of day, then weekday, weekend and always]."""
    arm_day: Floats
    fourier_sums: Floats
    """The Fourier sums of an arm's positives over the time of day, then their number."""
    overall_rates: Floats
    overall_day: Floats
    user_embedding: Floats
    item_embedding: Floats
    decay_rate: float

    @staticmethod
    def declare_spec(scenario: Scenario) -> ComponentSpec:
        """Return the arrays and constants for `scenario`."""
        capacity = scenario.ensemble.habit_arms
        rates = (2, len(scenario.features.day_parts) + 3, 2)
        return ComponentSpec(
            arrays={
                "arms": ArraySpec("user", (capacity,), np.int32),
                "arm_history": ArraySpec("user", (capacity, _FIELD_COUNT)),
                "user_totals": ArraySpec("user", (5,)),
                "arm_rates": ArraySpec("arm", rates, np.float64),
                "arm_day": ArraySpec("arm", (1,), np.float64, NEVER),
                "fourier_sums": ArraySpec("arm", (2 * len(_HARMONICS) + 1,), np.float64),
                "overall_rates": ArraySpec("model", rates, np.float64),
                "overall_day": ArraySpec("model", (1,), np.float64, NEVER),
            },
            constants={"decay_rate": get_decay_rate(scenario)},
            update_input_count=1,
        )

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        update_inputs[0] = is_known_arm(self, request.user, arm)

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        known, arm, rate = int(update_inputs[0]), outcome.arm, self.decay_rate
        if ownership.arm:
            fourier_sums, click = self.fourier_sums[arm], outcome.weight * outcome.reward
            decay = compute_decay(request.day - self.arm_day[arm, 0], rate)
            for i, term in enumerate(_compute_fourier_terms(request.time_angle)):
                fourier_sums[i] = decay * fourier_sums[i] + click * term
            _add_to_rates(self.arm_rates[arm], self.arm_day[arm], known, request, outcome, rate)
        if ownership.model:
            _add_to_rates(self.overall_rates, self.overall_day, known, request, outcome, rate)
        # A negative sample adds no information about this user to the positives.
        if ownership.user and (outcome.reward > 0 or not outcome.is_sampled):
            _update_user_history(self, request, outcome, known)

    def cap_observation_count(self, max_count: float) -> None:
        """Scale each click rate's counts to at most `max_count` impressions."""
        for rates in (self.arm_rates, self.overall_rates):
            rates[:] *= compute_shrinkage(rates[..., 1:], max_count)


@inline_jit
def write_history_signals(
    history: UserHistoryFeatures,
    request: Request,
    arms: Ints,
    signals: Floats,
    first_column: int,
    expected_clicks: Floats,
) -> None:
    """Write the signals of `SIGNAL_PRIORS` into the zeroed `signals`, from `first_column` on.

    `signals` has one row per arm. `expected_clicks`, of shape (arm_count,), receives the number
    of clicks that an average user would have made in this user's impressions of the arm.
    """
    totals, fourier_terms = (
        history.user_totals[request.user],
        _compute_fourier_terms(request.time_angle),
    )
    overall, user_lift = np.empty(2), np.empty(2)
    for known in range(2):
        overall[known] = _smooth_rate(
            history.overall_rates[known, -1], 0.3 if known else 0.03, 10.0
        )
        clicks, shown = totals[_ALL_CLICKS + known], totals[_ALL_VIEWS + known]
        user_rate = (clicks + _USER_PRIOR * overall[known]) / (shown + _USER_PRIOR)
        user_lift[known] = logit_float32(user_rate, _MARGIN) - logit_float32(
            overall[known], _MARGIN
        )

    for index, arm in enumerate(arms):
        output, slot = signals[index, first_column:], find_slot(history.arms[request.user], arm)
        entry = history.arm_history[request.user, slot]
        known = int(slot >= 0 and entry[_POSITIVES] > 0)
        rate = _smooth_rate(history.arm_rates[arm, known, -1], overall[known], _ARM_PRIOR)
        _write_arm_signals(history, request, arm, known, rate, fourier_terms, output)
        output[10] = user_lift[known]
        if slot >= 0:
            expected_clicks[index] = rate * (entry[_CLICKS] + entry[_SKIPS])
            _write_impression_signals(
                entry, request, rate, fourier_terms, output[_FIRST_IMPRESSION_SIGNAL:]
            )
        if known:
            _write_positive_signals(
                entry,
                request,
                totals[_ALL_POSITIVES],
                fourier_terms,
                output[_FIRST_POSITIVE_SIGNAL:],
            )
            output[-1] = output[9] * entry[_POSITIVES] / (entry[_POSITIVES] + 4.0)


@inline_jit
def _write_arm_signals(
    history: UserHistoryFeatures,
    request: Request,
    arm: int,
    known: int,
    rate: float,
    fourier_terms: FourierTerms,
    output: Floats,
) -> None:
    rates, overall, fourier_sums = (
        history.arm_rates[arm],
        history.overall_rates,
        history.fourier_sums[arm],
    )
    log_odds = logit_float32(rate, _MARGIN)
    output[known] = log_odds
    day_part_rate = _smooth_rate(rates[known, request.day_part], rate, _ARM_PRIOR)
    output[2 + known] = logit_float32(day_part_rate, _MARGIN) - log_odds
    share = (rates[0, -1, 0] + rates[1, -1, 0] + 0.5) / (
        overall[0, -1, 0] + overall[1, -1, 0] + 50.0
    )
    output[4 + known] = (log_float32(share) + 5.0) / 2
    # The first dimension of derived embeddings is constant.
    output[6 + known] = 2 * dot(
        history.user_embedding[request.user, 1:], history.item_embedding[arm, 1:]
    )
    day_type_rate = _smooth_rate(rates[known, int(request.is_weekend) - 3], rate, _ARM_PRIOR)
    output[8] = logit_float32(day_type_rate, _MARGIN) - log_odds
    density = 0.0
    for i in range(len(fourier_sums) - 1):
        density += _HARMONICS[i // 2] * fourier_terms[i] * fourier_sums[i]
    output[9] = log_float32(max(1.0 + density / (fourier_sums[-1] + 10.0), 0.1))


@inline_jit
def _write_impression_signals(
    entry: Floats, request: Request, rate: float, fourier_terms: FourierTerms, output: Floats
) -> None:
    clicks, skips = entry[_CLICKS], entry[_SKIPS]
    user_rate = (clicks + _PAIR_PRIOR * rate) / (clicks + skips + _PAIR_PRIOR)
    output[0] = logit_float32(user_rate, _MARGIN) - logit_float32(rate, _MARGIN)
    output[1] = log_float32(1.0 + skips)
    output[2] = log_float32(1.0 + entry[_STREAK])
    output[3] = compute_decay(request.day - entry[_LAST_SKIP], 8.0)
    output[4] = (fourier_terms[0] * entry[_SKIP_COS] + fourier_terms[1] * entry[_SKIP_SIN]) / (
        skips + 2.0
    )


@inline_jit
def _write_positive_signals(
    entry: Floats,
    request: Request,
    all_positives: float,
    fourier_terms: FourierTerms,
    output: Floats,
) -> None:
    positives, age = entry[_POSITIVES], request.day - entry[_LAST_POSITIVE]
    output[0] = 1.0
    output[1] = log_float32(1.0 + positives)
    output[2] = log_float32((positives + 0.05) / (all_positives + 5.0)) + 3.0
    output[3] = log_float32(1.0 + entry[_RECENT] * compute_decay(age, _RECENT_DECAY))
    output[4], output[5], output[6] = (
        compute_decay(age, 12.0),
        compute_decay(age, 0.5),
        compute_decay(age, 1 / 21),
    )
    output[7] = (fourier_terms[0] * entry[_COS] + fourier_terms[1] * entry[_SIN]) / (
        positives + 2.0
    )
    output[8] = (fourier_terms[2] * entry[_COS2] + fourier_terms[3] * entry[_SIN2]) / (
        positives + 2.0
    )
    weekend_share = (entry[_WEEKEND] + 4 * 2 / 7) / (positives + 4.0)
    lift = weekend_share / (2 / 7) if request.is_weekend else (1 - weekend_share) / (5 / 7)
    output[9] = log_float32(max(lift, 1e-3))


@inline_jit
def _compute_fourier_terms(angle: float) -> FourierTerms:
    """Return the cosine and sine of `angle`, of twice it and of three times it, and then 1."""
    cos, sin = math.cos(angle), math.sin(angle)
    cos2, sin2 = cos * cos - sin * sin, 2 * sin * cos
    return cos, sin, cos2, sin2, cos * cos2 - sin * sin2, sin * cos2 + cos * sin2, 1.0


@inline_jit
def is_known_arm(history: UserHistoryFeatures, user: int, arm: int) -> bool:
    """Return whether the history of `user` has a positive with `arm`."""
    slot = find_slot(history.arms[user], arm)
    return slot >= 0 and history.arm_history[user, slot, _POSITIVES] > 0


@inline_jit
def get_favourites(history: UserHistoryFeatures, user: int, day: float) -> tuple[Ints, Floats]:
    """Return the arms that `user` knows, and the priority of each on `day`."""
    history_arms = history.arms[user]
    arms, priority, count = np.empty_like(history_arms), np.empty(len(history_arms), np.float32), 0
    for slot, arm in enumerate(history_arms):
        if arm != DEFAULT_ROW and history.arm_history[user, slot, _POSITIVES] > 0:
            arms[count], priority[count] = (
                arm,
                _compute_priority(history.arm_history[user, slot], day),
            )
            count += 1
    return arms[:count], priority[:count]


@inline_jit
def _smooth_rate(counts: Floats, prior: float, strength: float) -> float:
    return min((counts[0] + strength * prior) / (counts[1] + strength), 1.0)


@inline_jit
def _add_to_rates(
    rates: Floats, last_day: Floats, known: int, request: Request, outcome: Outcome, rate: float
) -> None:
    decay, counts = compute_decay(request.day - last_day[0], rate), rates.ravel()
    for i in range(len(counts)):
        counts[i] *= decay
    last_day[0] = max(last_day[0], request.day)
    weight = outcome.weight * compute_decay(last_day[0] - request.day, rate)
    for part in (np.int64(request.day_part), np.int64(request.is_weekend) - 3, np.int64(-1)):
        rates[known, part, 0] += weight * outcome.reward
        rates[known, part, 1] += weight


@inline_jit
def _compute_priority(entry: Floats, day: float) -> float:
    """Return an arm's priority in a history: its decayed positives, and a little for skips."""
    positives = entry[_POSITIVES] * compute_decay(day - entry[_LAST_POSITIVE], 1 / 60)
    return positives + 0.05 * math.sqrt(entry[_SKIPS]) * compute_decay(
        day - entry[_LAST_SKIP], 1 / 30
    )


@inline_jit
def _allocate_slot(
    history: UserHistoryFeatures, user: int, arm: int, day: float, priority: float
) -> int:
    """Give `arm` a free slot, or evict the arm of lowest priority if that is at most `priority`.

    Returns the slot, or -1.
    """
    history_arms, entries = history.arms[user], history.arm_history[user]
    free_slot = -1
    for slot in range(len(history_arms)):
        if history_arms[slot] == DEFAULT_ROW:
            free_slot = slot
            break
        slot_priority = _compute_priority(entries[slot], day)
        if slot_priority <= priority:
            free_slot, priority = slot, slot_priority
    if free_slot >= 0:
        history_arms[free_slot] = arm
        for i in range(_FIELD_COUNT):
            entries[free_slot, i] = NEVER if i in (_LAST_POSITIVE, _LAST_SKIP) else 0.0
    return free_slot


@inline_jit
def _update_user_history(
    history: UserHistoryFeatures, request: Request, outcome: Outcome, known: int
) -> None:
    user, day, totals = request.user, request.day, history.user_totals[request.user]
    click = outcome.weight * outcome.reward
    skip = max(outcome.weight - click, 0.0)
    totals[_ALL_POSITIVES] += click
    if not outcome.is_sampled:
        totals[_ALL_CLICKS + known] += click
        totals[_ALL_VIEWS + known] += outcome.weight

    slot = find_slot(history.arms[user], outcome.arm)
    if slot < 0:
        slot = _allocate_slot(history, user, outcome.arm, day, math.inf if click > 0 else 0.2)
    if slot < 0:
        return
    entry = history.arm_history[user, slot]
    fourier_terms = _compute_fourier_terms(request.time_angle)
    if click > 0:
        entry[_POSITIVES] += click
        entry[_CLICKS] += 0.0 if outcome.is_sampled else click
        entry[_STREAK] *= 1.0 - click
        entry[_RECENT] *= compute_decay(day - entry[_LAST_POSITIVE], _RECENT_DECAY)
        entry[_RECENT] += click * compute_decay(entry[_LAST_POSITIVE] - day, _RECENT_DECAY)
        entry[_LAST_POSITIVE] = max(entry[_LAST_POSITIVE], day)
        for i in range(4):
            entry[_COS + i] += click * fourier_terms[i]
        entry[_WEEKEND] += click * request.is_weekend
    if skip > 0:
        entry[_SKIPS] += skip
        entry[_STREAK] += skip
        entry[_LAST_SKIP] = max(entry[_LAST_SKIP], day)
        entry[_SKIP_COS] += skip * fourier_terms[0]
        entry[_SKIP_SIN] += skip * fourier_terms[1]

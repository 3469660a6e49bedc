"""Classifies each of a user's areas as home, work or other, from the local times of its visits."""

import math

from localecb.core.jit import Floats, inline_jit
from localecb.features.clock import SECONDS_PER_DAY

INTENTS = ("other", "home", "work")
OTHER, HOME, WORK = range(len(INTENTS))

VISIT_STATISTIC_COUNT = 3
"""The length of an area's row of visit counts, which are initially 0."""
_NIGHT, _WEEKEND_DAYTIME, _WORKING_HOURS = range(VISIT_STATISTIC_COUNT)

# These angles are rounded like `Request.time_angle`, so a visit at exactly 08:00 compares equal.
_NIGHT_END, _WORK_START, _WORK_END, _NIGHT_START = (
    3600 * hour * (2 * math.pi / SECONDS_PER_DAY) for hour in (6, 8, 18, 22)
)

# The hours, the weights and the minimum were selected on the even-numbered users of Foursquare's
# NYC log. The weights are those of a visit at night, in weekend daytime and in working hours.
_HOME_WEIGHTS = (1.0, 0.5, -0.25)
_WORK_WEIGHTS = (-0.5, -0.5, 1.0)
_MIN_SCORE = 3.0


@inline_jit
def record_visit_time(statistics: Floats, time_angle: float, is_weekend: bool) -> None:
    """Count a visit in one area's `statistics`, of shape (VISIT_STATISTIC_COUNT,).

    `time_angle` and `is_weekend` are those of the visit's `Request`. Weekday visits between
    working hours and night are not counted, because they are common in both home and work areas.
    """
    if time_angle < _NIGHT_END or time_angle >= _NIGHT_START:
        statistics[_NIGHT] += 1
    elif is_weekend:
        statistics[_WEEKEND_DAYTIME] += 1
    elif _WORK_START <= time_angle < _WORK_END:
        statistics[_WORKING_HOURS] += 1


@inline_jit
def classify_area(statistics: Floats, slot: int) -> int:
    """Return the index in `INTENTS` of the area in `slot`, or `OTHER` if `slot` is negative.

    `statistics` has one user's rows, of shape (area_count, VISIT_STATISTIC_COUNT). At most one
    slot is `HOME`, and at most one of the remaining slots is `WORK`.
    """
    if slot < 0:
        return OTHER
    home_slot = _find_best_slot(statistics, _HOME_WEIGHTS, -1)
    if slot == home_slot:
        return HOME
    return WORK if slot == _find_best_slot(statistics, _WORK_WEIGHTS, home_slot) else OTHER


@inline_jit
def _find_best_slot(
    statistics: Floats, weights: tuple[float, float, float], excluded_slot: int
) -> int:
    """Return the first slot with the highest score, or -1 if no score reaches `_MIN_SCORE`."""
    best_slot, best_score = -1, 0.0
    for slot in range(len(statistics)):
        score = (
            weights[_NIGHT] * statistics[slot, _NIGHT]
            + weights[_WEEKEND_DAYTIME] * statistics[slot, _WEEKEND_DAYTIME]
            + weights[_WORKING_HOURS] * statistics[slot, _WORKING_HOURS]
        )
        if slot != excluded_slot and score > best_score:
            best_slot, best_score = slot, score
    return best_slot if best_score >= _MIN_SCORE else -1

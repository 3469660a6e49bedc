"""The classification of a user's areas as home, work or other."""

import numba
import numpy as np
import pytest

from benchmarks.regional_intent import (
    CLASSIFIER,
    CheckIn,
    measure_accuracy,
    predict_areas,
    read_check_ins,
)
from localecb.features.clock import SECONDS_PER_DAY
from localecb.features.regional_intent import (
    INTENTS,
    VISIT_STATISTIC_COUNT,
    classify_area,
    record_visit_time,
)
from localecb.features.user_features import MAX_AREAS, count_visit
from support.data import requires_public_data

# A visit is a local hour and whether it is on a weekend.
NIGHT, WORKING_HOURS, WEEKDAY_EVENING, WEEKEND_DAYTIME = (
    (23, False),
    (10, False),
    (19, False),
    (14, True),
)


def compute_time_angle(hour):
    return round(3600 * hour) * (2 * np.pi / SECONDS_PER_DAY)


def make_statistics(*visits_by_slot):
    statistics = np.zeros((MAX_AREAS, VISIT_STATISTIC_COUNT), np.float32)
    for slot, visits in enumerate(visits_by_slot):
        for hour, is_weekend in visits:
            record_visit_time(statistics[slot], compute_time_angle(hour), is_weekend)
    return statistics


def classify_visits(*visits_by_slot):
    """Return the intent of each slot, given each slot's list of visits."""
    statistics = make_statistics(*visits_by_slot)
    return [INTENTS[classify_area(statistics, slot)] for slot in range(len(visits_by_slot))]


def test_commuter_is_classified_by_visit_times_and_not_by_visit_counts():
    gym, office = [WEEKDAY_EVENING] * 30, [WORKING_HOURS] * 20 + [NIGHT]
    home = [NIGHT] * 4 + [WEEKEND_DAYTIME] * 2 + [WORKING_HOURS]
    assert classify_visits(gym, office, home, []) == ["other", "work", "home", "other"]


@pytest.mark.parametrize(
    ("visit", "min_count", "intent"),
    [(NIGHT, 3, "home"), (WEEKEND_DAYTIME, 6, "home"), (WORKING_HOURS, 3, "work")],
)
def test_area_is_other_until_it_has_enough_visits(visit, min_count, intent):
    intents = [classify_visits([visit] * count)[0] for count in range(min_count + 1)]
    assert intents == ["other"] * min_count + [intent]


@pytest.mark.parametrize(
    ("hour", "intent_before", "intent_after"),
    [(6, "home", "other"), (8, "other", "work"), (18, "work", "other"), (22, "other", "home")],
)
def test_weekday_intervals_include_their_start_and_exclude_their_end(
    hour, intent_before, intent_after
):
    assert classify_visits([(hour - 1 / 3600, False)] * 3) == [intent_before]
    assert classify_visits([(hour, False)] * 3) == [intent_after]


@pytest.mark.parametrize(("visit", "intent"), [(NIGHT, "home"), (WORKING_HOURS, "work")])
def test_only_the_first_slot_with_the_highest_score_has_the_intent(visit, intent):
    assert classify_visits([visit] * 4, [visit] * 5, [visit] * 5) == ["other", intent, "other"]


def test_home_area_is_excluded_from_the_work_candidates():
    home, office = [NIGHT] * 10 + [WORKING_HOURS] * 20, [WORKING_HOURS] * 4
    assert classify_visits(home, office) == ["home", "work"]


def test_negative_slot_is_other():
    assert INTENTS[classify_area(make_statistics(), -1)] == "other"
    assert INTENTS[classify_area(make_statistics([], [], [], [NIGHT] * 3), -1)] == "other"


def test_count_visit_returns_the_slot_and_whether_it_was_replaced():
    areas, visit_counts = np.zeros(2, np.int64), np.zeros(2, np.float32)
    results = [count_visit(areas, visit_counts, area) for area in (7, 7, 8, 8, 9, 9)]
    assert results == [(0, True), (0, False), (1, True), (1, False), (-1, False), (0, True)]
    assert areas.tolist() == [9, 8]


def test_new_area_does_not_inherit_the_statistics_of_the_replaced_area():
    def make_check_ins(areas, visit):
        return [CheckIn(area, compute_time_angle(visit[0]), visit[1], "") for area in areas]

    check_ins = make_check_ins([1] * 3, NIGHT) + make_check_ins([2, 3, 4] * 5, WEEKDAY_EVENING)
    assert predict_areas(check_ins)[CLASSIFIER]["home"] == 1
    check_ins += make_check_ins([5] * 3, WEEKDAY_EVENING)
    assert predict_areas(check_ins)[CLASSIFIER]["home"] == 0


def classify_stream(visited_areas, time_angles, is_weekend, areas, visit_counts, statistics):
    """Return the intent of each visit's area after that visit is recorded."""
    intents = []
    for i, area in enumerate(visited_areas):
        slot, is_replaced = count_visit(areas, visit_counts, area)
        if is_replaced:
            statistics[slot] = 0
        if slot >= 0:
            record_visit_time(statistics[slot], time_angles[i], is_weekend[i])
        intents.append(classify_area(statistics, slot))
    return intents


def test_compiled_results_equal_python_results():
    rng = np.random.default_rng(0)
    time_angles = np.array([compute_time_angle(hour) for hour in rng.integers(24, size=2000)])
    visits = rng.integers(1, 7, size=2000), time_angles, rng.random(2000) < 2 / 7
    results = []
    for function in (classify_stream, numba.njit(classify_stream)):
        state = np.zeros(MAX_AREAS, np.int64), np.zeros(MAX_AREAS, np.float32), make_statistics()
        results.append((function(*visits, *state), [array.tolist() for array in state]))
    assert results[0] == results[1]
    assert set(results[0][0]) == set(range(len(INTENTS)))


@requires_public_data
def test_classifier_is_more_accurate_than_the_baselines_on_nyc():
    accuracy_by_method = measure_accuracy(read_check_ins())
    classifier = accuracy_by_method.pop(CLASSIFIER)
    for intent in ("home", "work"):
        baselines = [accuracy[intent] for accuracy in accuracy_by_method.values()]
        assert classifier[intent].precision > max(each.precision for each in baselines)
        assert classifier[intent].recall > max(each.recall for each in baselines)

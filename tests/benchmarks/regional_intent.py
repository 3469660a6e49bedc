"""The precision and recall of home and work areas on Foursquare's NYC check-ins.

The data is from Yang, Zhang, Zheng and Yu, IEEE TSMC: Systems 45(1), 2015. Only odd-numbered users
are evaluated, because the classifier's constants were selected on the even-numbered users.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import h3
import numpy as np
import pandas as pd

from benchmarks.workload import format_table
from localecb.features.clock import SECONDS_PER_DAY
from localecb.features.regional_intent import (
    INTENTS,
    VISIT_STATISTIC_COUNT,
    classify_area,
    record_visit_time,
)
from localecb.features.user_features import MAX_AREAS, count_visit
from localecb.scenario import load_scenario
from support.data import NYC_LOG_PATH

LABEL_CATEGORIES = {"home": "Home (private)", "work": "Office"}
MIN_LABEL_CHECK_INS = 3
CLASSIFIER = "Visit times"


class CheckIn(NamedTuple):
    area: int
    time_angle: float
    is_weekend: bool
    category: str


class Accuracy(NamedTuple):
    precision: float
    recall: float


def read_check_ins():
    """Return each odd-numbered user's check-ins in time order, by user id."""
    scenario = load_scenario("foursquare")
    log = pd.read_csv(
        NYC_LOG_PATH, sep="\t", names=list(scenario.files.header), encoding=scenario.files.encoding
    )
    log = log[log.userId % 2 == 1]
    log = log.assign(time=pd.to_datetime(log.utcTimestamp, format="%a %b %d %H:%M:%S +0000 %Y"))
    check_ins_by_user = defaultdict(list)
    log = log.sort_values("time", kind="stable")
    local_times = log.time + pd.to_timedelta(log.timezoneOffset, unit="min")
    seconds = (local_times - local_times.dt.normalize()).dt.total_seconds()
    log = log.assign(
        time_angle=seconds * (2 * np.pi / SECONDS_PER_DAY),
        is_weekend=local_times.dt.day_of_week >= 5,
    )
    for row in log.itertuples():
        cell = h3.latlng_to_cell(row.latitude, row.longitude, scenario.features.h3_resolution)
        check_ins_by_user[row.userId].append(
            CheckIn(h3.str_to_int(cell), row.time_angle, row.is_weekend, row.venueCategory)
        )
    return check_ins_by_user


def find_true_areas(check_ins):
    """Return the area with the most check-ins of each intent's category, if it has a label."""
    true_areas = {}
    for intent, category in LABEL_CATEGORIES.items():
        counts = Counter(check_in.area for check_in in check_ins if check_in.category == category)
        if counts.total() >= MIN_LABEL_CHECK_INS:
            true_areas[intent] = counts.most_common(1)[0][0]
    return true_areas


def predict_areas(check_ins):
    """Stream one user's `check_ins`, and return each method's final area by intent.

    An area of 0 means that the method makes no prediction.
    """
    areas, visit_counts = np.zeros(MAX_AREAS, np.int64), np.zeros(MAX_AREAS, np.float32)
    statistics = np.zeros((MAX_AREAS, VISIT_STATISTIC_COUNT), np.float32)
    for check_in in check_ins:
        slot, is_replaced = count_visit(areas, visit_counts, check_in.area)
        if is_replaced:
            statistics[slot] = 0
        if slot >= 0:
            record_visit_time(statistics[slot], check_in.time_angle, check_in.is_weekend)
    classified = {INTENTS[classify_area(statistics, slot)]: area for slot, area in enumerate(areas)}
    first_area, second_area = areas[np.argsort(-visit_counts, kind="stable")[:2]]
    return {
        CLASSIFIER: {intent: classified.get(intent, 0) for intent in LABEL_CATEGORIES},
        "Most visited is home, second is work": {"home": first_area, "work": second_area},
        "Most visited is both": {"home": first_area, "work": first_area},
    }


def measure_accuracy(check_ins_by_user, withheld_categories=()):
    """Return each method's `Accuracy` by intent, over the users with a label for that intent.

    Check-ins in `withheld_categories` define the labels, but are not given to any method.
    """
    area_pairs = defaultdict(lambda: defaultdict(list))
    for check_ins in check_ins_by_user.values():
        if true_areas := find_true_areas(check_ins):
            inputs = [each for each in check_ins if each.category not in withheld_categories]
            for method, predicted_areas in predict_areas(inputs).items():
                for intent, true_area in true_areas.items():
                    area_pairs[method][intent].append((predicted_areas[intent], true_area))
    return {
        method: {intent: _compute_accuracy(pairs) for intent, pairs in pairs_by_intent.items()}
        for method, pairs_by_intent in area_pairs.items()
    }


def _compute_accuracy(area_pairs):
    predicted_areas, true_areas = np.array(area_pairs).T
    correct_count = np.count_nonzero(predicted_areas == true_areas)
    prediction_count = np.count_nonzero(predicted_areas)
    return Accuracy(correct_count / max(prediction_count, 1), correct_count / len(true_areas))


def build_tables():
    """Run the benchmark, and return its Markdown table under the name of its marker in the docs."""
    if not NYC_LOG_PATH.exists():
        return {}
    check_ins_by_user = read_check_ins()
    user_counts = Counter(
        intent for check_ins in check_ins_by_user.values() for intent in find_true_areas(check_ins)
    )
    header = ["Check-ins", "Method"]
    for intent in LABEL_CATEGORIES:
        name = intent.capitalize()
        header += [f"{name} precision ({user_counts[intent]} users)", f"{name} recall"]
    conditions = {"All": (), "Home and Office withheld": LABEL_CATEGORIES.values()}
    rows = [
        (label, method, *(f"{x:.2f}" for intent in LABEL_CATEGORIES for x in accuracy[intent]))
        for label, withheld_categories in conditions.items()
        for method, accuracy in measure_accuracy(check_ins_by_user, withheld_categories).items()
    ]
    return {"regional-intent": format_table(header, rows)}


if __name__ == "__main__":
    print(*build_tables().values())

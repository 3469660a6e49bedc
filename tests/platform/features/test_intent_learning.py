"""`regional_intent` as a feature of the model and as a segment field."""

import pytest

from support.data import format_day, make_recommender
from support.feature_traffic import make_rates, simulate_requests

AREAS = "north", "south"
"""User n lives in `AREAS[n % 2]` and works in the other."""


def learn_visits(recommender, users):
    """Learn visits at 23:00 at home and at 11:00 at work, from Monday to Friday."""
    for day in range(5):
        for hour, shift in ((11, 1), (23, 0)):
            fields = {"candidates": ["visit"], "timestamp": format_day(day + hour / 24)}
            slates = recommender.rank_batch(
                {"user_id": user, "context": {"area": AREAS[(user + shift) % 2]}, **fields}
                for user in users
            )
            recommender.learn_batch(slates, [{"visit": 1}] * len(slates))


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        ("localecb", {}),
        ("full-linucb", {}),
        ("semi-ts", {"semi_ts.segment_by": ["regional_intent"]}),
    ],
)
def test_model_learns_home_and_work_preferences_in_the_same_area(policy, settings):
    recommender = make_recommender(policy, settings, items="ab")
    learn_visits(recommender, range(60))

    def make_request(user, area):
        # Weekday evenings do not count towards an area's intent.
        timestamp = format_day(7 + 20 / 24)
        return {"user_id": user, "context": {"area": AREAS[area]}, "timestamp": timestamp}

    def make_rated_request(rng):
        user, area = rng.integers([40, 2]).tolist()
        return make_request(user, area), make_rates("ab", "ab"[(user + area) % 2])

    simulate_requests(recommender, make_rated_request, 600)
    # These users have no outcome for either item.
    pairs = [(user, area) for user in range(40, 60) for area in range(2)]
    slates = recommender.rank_batch(make_request(*pair) for pair in pairs)
    best_ids = [max(slate.items, key=lambda item: item["score"])["item_id"] for slate in slates]
    assert best_ids == ["ab"[(user + area) % 2] for user, area in pairs]

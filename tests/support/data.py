"""Small synthetic logs and models, and the paths of the public logs."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from localecb import Recommender, Scenario
from localecb.simulation.city import START_TIMESTAMP, City
from localecb.testing import assert_same_arrays, get_state_arrays

DATA_DIRECTORY = Path(os.environ.get("LOCALECB_DATA", "../shared/data")).absolute()
NYC_LOG_PATH = DATA_DIRECTORY / "foursquare/nyc.txt.gz"
AUTHORS_EMBEDDING_SETTINGS = {
    "embeddings.items": str(DATA_DIRECTORY / "foursquare/nyc-item-embeddings.parquet"),
    "embeddings.users": str(DATA_DIRECTORY / "foursquare/nyc-user-embeddings.parquet"),
}
requires_public_data = pytest.mark.skipif(
    not NYC_LOG_PATH.exists(), reason="set LOCALECB_DATA to the directory of the public logs"
)


def format_day(day):
    """Return the RFC 3339 time `day` days after `START_TIMESTAMP`, a Monday at 00:00 UTC."""
    return datetime.fromtimestamp(START_TIMESTAMP + 86400 * day, UTC).isoformat()


def make_scenario(settings=None, policy="localecb"):
    """Return the default scenario with `settings` applied, configured to rank with `policy`."""
    return Scenario().with_settings(settings or {}).with_policy(policy)


def make_recommender(policy="localecb", settings=None, items="abcdefgh", seed=0):
    """Return an untrained recommender that lists the ids in `items`, with no trial impressions."""
    scenario = make_scenario({"exploration.trial_impressions": 0, **(settings or {})}, policy)
    recommender = Recommender(scenario, seed=seed)
    for item_id in items:
        recommender.put_item(item_id)
    return recommender


def learn_impression(recommender, item, reward, user="u", day=0.5, **fields):
    """Rank `item` alone for `user`, and learn its `reward`. `fields` are passed to `rank`."""
    slate = recommender.rank(user, 1, candidates=[item], timestamp=format_day(day), **fields)
    recommender.learn(slate, {item: reward})


def make_impression_log(visit_count=2000, k=3, days=14, **city_settings):
    """Return a simulated log of `visit_count` slates of `k` items. `city_settings` go to `City`."""
    city, rng = City(**{"users": 60, "items": 30} | city_settings), np.random.default_rng(0)
    return city.log(city.visits(visit_count, 0, days, rng), k, rng)


def make_check_in_log(row_count=4000, user_count=40, item_count=60, days=40, seed=0):
    """Return a log of positives in which 80% of each user's rows are among four items."""
    rng = np.random.default_rng(seed)
    user_ids = rng.integers(user_count, size=row_count)
    preferred_by_user = rng.integers(item_count, size=(user_count, 4))
    preferred_ids = preferred_by_user[user_ids, rng.integers(4, size=row_count)]
    is_preferred = rng.random(row_count) < 0.8
    item_ids = np.where(is_preferred, preferred_ids, rng.integers(item_count, size=row_count))
    timestamps = np.sort(START_TIMESTAMP + rng.random(row_count) * days * 86400).round()
    return pa.table(
        {"user_id": user_ids, "item_id": item_ids, "timestamp": timestamps.astype("datetime64[s]")}
    )


def get_user_ids(model):
    """Return the sorted ids of the users for whom `model` has state."""
    return sorted(user_id for user_ids, _ in model.state.iterate_users() for user_id in user_ids)


def assert_same_state(first_model, second_model):
    """Assert that the two models have exactly the same learned state and catalogue."""
    assert get_user_ids(first_model) == get_user_ids(second_model)
    assert json.dumps(first_model.catalogue.entries) == json.dumps(second_model.catalogue.entries)
    assert_same_arrays(get_state_arrays(first_model), get_state_arrays(second_model))

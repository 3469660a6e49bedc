"""Settings that `serve --set` may change apply to a model that was saved with other values."""

import pytest

from localecb import InputError, Recommender
from localecb.core.tables import PUBLIC_ARRAYS
from localecb.model.serialization import load_model, read_scenario
from localecb.model.state import ModelState
from localecb_serve.state.replication import ChangePublisher, build_model
from support.data import format_day, learn_impression, make_impression_log


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A trained model with 30 items, and the item `new` after 10 impressions of its trial."""
    recommender = Recommender.train(make_impression_log(), seed=0)
    for item in range(30):
        recommender.put_item(f"item-{item}", {"category": item % 2, "cuisine": item % 3})
    recommender.put_item("new")
    for user in range(10):
        learn_impression(recommender, "new", 0, f"user-{user}", day=14)
    directory = tmp_path_factory.mktemp("saved") / "model"
    recommender.save(directory)
    return directory


def load_with_settings(directory, settings):
    state = ModelState(read_scenario(directory).with_settings(settings))
    return Recommender(load_model(directory, state), seed=0)


@pytest.mark.parametrize(
    ("trial_impressions", "expected"),
    [(0, [0, 0, 0]), (5, [0, 0, 5]), (50, [0, 40, 50]), (200, [0, 190, 200])],
)
def test_trial_impressions_apply_to_running_and_later_trials(
    model_directory, trial_impressions, expected
):
    settings = {"exploration.trial_impressions": trial_impressions}
    recommender = load_with_settings(model_directory, settings)
    recommender.put_item("newer")
    arms = recommender.model.catalogue.arms.find(["item-0", "new", "newer"])
    assert (
        recommender.model.state.get_arm_rows(arms)["features.trial_impressions"].tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("name", "value", "ranker"),
    [
        ("exploration.sharpness", 1, "localecb"),
        ("exploration.uniform", 0.5, "localecb"),
        ("exploration.new_arms", 0.4, "localecb"),
        ("exploration.trial_impressions", 0, "localecb"),
        ("ensemble.optimism", 3, "localecb"),
        ("ensemble.shortlist", 12, "localecb"),
        ("full_cf.alpha", 5, "full-cf"),
        ("full_linucb.alpha", 5, "full-linucb"),
        ("hyperbandit.alpha", 5, "hyperbandit"),
        ("rules.retrieval", "favourites", "localecb"),
        ("rules.exclude", ["item-3"], "localecb"),
        ("rules.category", "cuisine", "localecb"),
        ("rules.max_per_category", 1, "localecb"),
    ],
)
def test_ranking_settings_change_the_slate(model_directory, name, value, ranker):
    base_settings = {"ensemble.shortlist": 16, "rules.max_per_category": 2}

    def rank_items(settings):
        recommender = load_with_settings(model_directory, settings)
        return recommender.rank("user-1", 4, ranker=ranker, timestamp=format_day(14.5)).items

    assert (
        rank_items(base_settings)
        == rank_items(base_settings)
        != rank_items(base_settings | {name: value})
    )


def test_limits_and_the_default_reward_apply(model_directory):
    settings = {"limits.k": 2, "limits.arms": 31, "reward.default": 0.25}
    recommender = load_with_settings(model_directory, settings)
    with pytest.raises(InputError, match="at most 2"):
        recommender.rank("u", 3)
    recommender.learn(
        recommender.rank("u", 2, candidates=["item-0", "over-limit"], timestamp=format_day(14))
    )
    assert "over-limit" not in recommender.model.catalogue.arms.rows
    user_totals = recommender.model.state.get_user_rows(["u"])["history.user_totals"]
    assert user_totals[0, 0] == pytest.approx(0.25)


def test_lower_segment_limit_blocks_new_segments_and_replicas_keep_existing_ones(model_directory):
    recommender = load_with_settings(model_directory, {"limits.segments": 5})
    saved_keys = load_model(model_directory).segments.keys
    learn_impression(recommender, "item-0", 0, day=14, context={"area": "new"})
    changes = ChangePublisher(recommender.model).get_changes_since(None, PUBLIC_ARRAYS)
    replica = build_model(changes, PUBLIC_ARRAYS)
    assert replica.segments.keys == recommender.model.segments.keys == saved_keys

"""The long history of each user, and the storage of the signal sources' arrays."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from localecb import Recommender
from support.data import assert_same_state, get_user_ids, learn_impression, make_recommender


def get_history_ids(recommender, user="u"):
    arms = recommender.model.state.get_user_rows([user])["item-knn.history_arms"][0]
    return {recommender.model.catalogue.arms.keys[arm] for arm in arms if arm}


@pytest.mark.parametrize("history_bytes", [64, 100, 512])
def test_history_fills_and_does_not_exceed_history_bytes(history_bytes):
    recommender = make_recommender(settings={"item_knn.history_bytes": history_bytes}, items="")
    for index in range(40):
        learn_impression(recommender, f"i{index}", 1, day=index / 10)
    rows = recommender.model.state.get_user_rows(["u"])
    byte_count = rows["item-knn.history_arms"].nbytes + rows["item-knn.history_entries"].nbytes
    assert byte_count <= history_bytes
    assert get_history_ids(recommender) == {f"i{39 - n}" for n in range(history_bytes // 16)}


def test_full_history_evicts_the_item_with_the_lowest_count():
    recommender = make_recommender(settings={"item_knn.history_bytes": 64})
    # The five positives of "b" are in one session, and so count as one.
    for item_id, day in [("a", 0), ("a", 1), *[("b", 2)] * 5, ("c", 3), ("d", 4), ("e", 5)]:
        learn_impression(recommender, item_id, 1, day=day)
    learn_impression(recommender, "f", 0, day=6)
    assert get_history_ids(recommender) == set("acde")


def test_erasing_a_user_resets_every_array_of_theirs(tmp_path):
    recommender = make_recommender(items="")
    recommender.put_item("a", {"genre": "jazz"})
    for user in "uv":
        recommender.put_user(user, {"income": 10.5})
        learn_impression(recommender, "a", 1, user, context={"area": "north"})
    before = recommender.model.state.get_user_rows(["u", "v", None])
    written_names = {name for name, rows in before.items() if (rows[0] != rows[2]).any()}
    assert written_names >= {
        *("features.profile_entries", "features.visit_times", "content.user_weights"),
        *("item-knn.history_arms", "item-knn.history_entries", "item-knn.recent_arms"),
        *("sequence.arms", "sequence.intervals", "sequence.week_times", "sequence.last_day"),
    }
    recommender.erase_user("u")
    recommender.save(tmp_path / "model")
    for model in (recommender.model, Recommender.load(tmp_path / "model").model):
        assert get_user_ids(model) == ["v"]
        for name, rows in model.state.get_user_rows(["u", "v"]).items():
            np.testing.assert_array_equal(rows, before[name][[2, 1]], name)


@pytest.mark.parametrize("has_features", [False, True])
def test_feature_arrays_are_stored_only_if_they_were_used(has_features, tmp_path):
    recommender, fields = make_recommender(items=""), {"x": 1.5} if has_features else {}
    recommender.put_item("a", fields)
    learn_impression(recommender, "a", 1, context=fields)
    recommender.save(tmp_path / "model")
    stored_names = load_file(tmp_path / "model/statistics.safetensors").keys()
    names = {"features.item_entries", "features.item_scaler", "features.request_scaler"}
    names |= {f"{r}.{a}" for r in ("content", "full-linucb") for a in ("cells", "slot_factors")}
    assert names & stored_names == (names if has_features else set())
    assert_same_state(Recommender.load(tmp_path / "model").model, recommender.model)

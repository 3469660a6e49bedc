"""The feature encoder: entries, the scaler, and what a model learns through them."""

import numpy as np
import pandas as pd
import pytest

from localecb import Recommender
from localecb.core.messages import RankRequest
from localecb.features import scaler as scaler_module
from localecb.features.entries import encode_field_rows, hash_fields
from localecb.features.scaler import (
    MAX_COLUMNS,
    SCALER_SPEC,
    encode_item_rows,
    update_scaler_with_rows,
)
from localecb.pipeline import ranking
from support.data import assert_same_state, format_day, make_recommender, make_scenario
from support.feature_traffic import get_scores, make_rates, simulate_requests


def fit_scaler(rows):
    scaler = np.zeros(SCALER_SPEC.shape)
    update_scaler_with_rows(scaler, encode_field_rows(rows))
    return scaler


def encode_rows(scaler, rows):
    """Return the numbers and the categories of each of `rows`."""
    return encode_item_rows(scaler, encode_field_rows(rows), np.zeros((0, 0), np.float32))


def encode_request(model, user_id=None, context=None):
    request = RankRequest(user_id=user_id, context=context, timestamp=format_day(1))
    return ranking.encode_requests(model, [request], model.state.get_user_rows([user_id]), 0)[0]


def make_threshold_task(make_context):
    """Return `make_request` for two items, of which the sign of a normal `x` selects the best."""

    def make_request(rng):
        x = float(rng.normal())
        return {"context": make_context(x, rng)}, make_rates("ab", "ab"[x > 0])

    return make_request


def measure_threshold_task(make_context, request_count=600):
    """Return the click rate over the last 200 requests. Random choices give 0.4, the best 0.7."""
    recommender, task = make_recommender(items="ab"), make_threshold_task(make_context)
    return simulate_requests(recommender, task, request_count)[-200:].mean()


def test_scaler_has_the_mean_and_variance_of_each_field():
    values = np.random.default_rng(0).uniform([-3, 1e4], [8, 3e4], (500, 2)).astype(np.float32)
    scaler = fit_scaler({"x": x, "y": y} for x, y in values.tolist())
    fields = scaler[scaler[:, scaler_module._KEY] != 0]
    fields, values = fields[fields[:, scaler_module._COLUMN].argsort()], values.astype(float)
    assert fields[:, scaler_module._MEAN] == pytest.approx(np.mean(values, 0))
    assert fields[:, scaler_module._VARIANCE] == pytest.approx(np.var(values, 0))
    numbers = encode_rows(scaler, [{"x": x, "y": y} for x, y in values.tolist()])[0]
    expected = (values - values.mean(0)) / values.std(0)
    np.testing.assert_allclose(numbers[:, 1:3], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1e-9, 0), (1e-3, 0), (1e12, 0), (1, 1e4), (3600, 1.7e9)]
)
def test_learning_does_not_depend_on_the_scale_or_offset_of_a_number(scale, offset):
    values = np.random.default_rng(0).uniform(size=100)
    rows = [{"x": offset + scale * x} for x in values.tolist()]
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(encode_rows(fit_scaler(rows), rows)[0][:, 1], expected, atol=0.1)
    assert measure_threshold_task(lambda x, rng: {"x": offset + scale * x}) > 0.64


@pytest.mark.parametrize(
    "values",
    [(3, 3.0, "3"), (2.5, "2.5"), (["a", "b"], "a|b"), (["a"], "a"), ([0.5, 1.5], "[0.5, 1.5]")],
    ids=str,
)
def test_equivalent_formats_have_equal_entries(values):
    first, *others = (list(hash_fields({"field": value})) for value in values)
    assert first
    assert others == [first] * len(others)


@pytest.mark.parametrize("values", [(3, "3"), (3, 3.0), (["a", "b"], "a|b")], ids=str)
def test_equivalent_formats_have_equal_encoded_features_in_a_request(values):
    recommender = make_recommender(items="ab")
    task = make_threshold_task(lambda x, rng: {"field": values[0] if x > 0 else 5})
    simulate_requests(recommender, task, 100)
    first, second = (encode_request(recommender.model, context={"field": x}) for x in values)
    np.testing.assert_array_equal(first.numbers, second.numbers)
    np.testing.assert_array_equal(first.categories, second.categories)


def test_long_vector_is_projected_with_its_distances_approximately_preserved():
    vectors = np.random.default_rng(0).normal(size=(3, 768))
    vectors[1] = vectors[0] + 0.1 * vectors[1]
    entries = encode_field_rows({"embedding": vector} for vector in vectors.tolist())
    assert entries.shape[1] // 2 < MAX_COLUMNS
    assert (entries[:, ::2] == entries[0, ::2]).all()
    near_distance, far_distance = np.linalg.norm(entries[1:, 1::2] - entries[0, 1::2], axis=1)
    assert far_distance / near_distance == pytest.approx(np.sqrt(2) / 0.1, rel=0.5)


def test_model_learns_from_a_long_vector():
    direction = np.random.default_rng(0).normal(size=384)

    def make_context(x, rng):
        return {"embedding": (x * direction + 0.3 * rng.normal(size=384)).tolist()}

    assert measure_threshold_task(make_context, 1600) > 0.62


def test_missing_number_is_encoded_as_the_mean_without_categories():
    scaler = fit_scaler([{"x": 1.5}, {"x": None}, {}, {"x": 3.5}])
    numbers, categories = encode_rows(scaler, [{"x": None}, {}, {"x": 2.5}, {"x": 3.5}])
    assert numbers[:, 1].tolist() == pytest.approx([0, 0, 0, 1])
    assert categories.any(1).tolist() == [False, False, True, True]


def test_model_learns_a_number_beside_one_that_is_often_missing():
    def make_context(x, rng):
        return {"x": x, "other": float(rng.normal(50)) if rng.random() < 0.5 else None}

    assert measure_threshold_task(make_context) > 0.64


@pytest.mark.parametrize("outlier_index", [3, 100])
def test_one_outlier_barely_changes_the_standard_scores(outlier_index):
    values = np.random.default_rng(0).normal(size=2000)
    values[outlier_index] = 1e9
    scaler = fit_scaler({"x": x} for x in values.tolist())
    numbers = encode_rows(scaler, [{"x": -1.5}, {"x": 1.5}, {"x": 1e9}])[0]
    assert numbers[:, 1] == pytest.approx([-1.5, 1.5, scaler_module._MAX_SCORE], abs=0.2)


def test_every_field_has_a_column_when_there_are_more_fields_than_columns():
    names = [f"x{index:02}" for index in range(MAX_COLUMNS + 20)]
    values = np.random.default_rng(0).normal(size=(200, len(names)))
    scaler = fit_scaler(dict(zip(names, row, strict=True)) for row in values.tolist())
    numbers = encode_rows(scaler, [{name: 2.5} for name in names])[0]
    assert (numbers[:, 0] == 1).all()
    assert np.abs(numbers[:, 1:]).sum(1) == pytest.approx(2.5, abs=0.6)


def test_model_learns_the_last_of_more_fields_than_columns():
    def make_context(x, rng):
        noise = rng.normal(size=MAX_COLUMNS + 5).tolist()
        return {f"noise{index}": value for index, value in enumerate(noise)} | {"x": x}

    assert measure_threshold_task(make_context, 1500) > 0.58


def test_item_category_is_encoded_after_many_numbers():
    numbers = {f"count{index}": 10 + index for index in range(30)}
    rows = [numbers | {"genre": genre} for genre in ("jazz", "rock")]
    first, second = encode_rows(fit_scaler(rows), rows)[1]
    assert set(first) != set(second)


def make_log_frame(row_count=600):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user_id": rng.integers(20, size=row_count),
            "item_id": rng.choice(list("ab"), row_count),
            "timestamp": [format_day(row / row_count) for row in range(row_count)],
            "reward": (rng.random(row_count) < 0.4).astype(int),
            "temperature": rng.normal(size=row_count),
        }
    )


def test_model_learns_a_field_that_its_training_log_lacked():
    recommender = Recommender.train(make_log_frame(), seed=0)
    task = make_threshold_task(lambda x, rng: {"temperature": float(rng.normal()), "x": x})
    assert simulate_requests(recommender, task, 800, first_day=1)[-200:].mean() > 0.62


@pytest.mark.parametrize("table", ["users", "items"])
def test_every_column_of_a_side_table_is_encoded(table, tmp_path):
    base = {"plan": "free", "income": 10.5, "visits": 3, "tags": ["a", "b"], "vector": [0.5, 1.5]}
    other = {"plan": "paid", "income": 99.5, "visits": 8, "tags": ["a", "c"], "vector": [2.5, 0.5]}
    rows = [base, *(base | {name: value} for name, value in other.items())]
    ids, id_column = [str(index) for index in range(len(rows))], f"{table[:-1]}_id"
    pd.DataFrame(rows).assign(**{id_column: ids}).to_parquet(tmp_path / "table.parquet")
    scenario = make_scenario({f"{table}.path": str(tmp_path / "table.parquet")})
    model = Recommender.train(make_log_frame(), scenario).model
    if table == "users":
        requests = [encode_request(model, user_id) for user_id in ids]
        encoded = [(request.numbers[0], request.categories[0]) for request in requests]
    else:
        arrays = model.state.get_arrays()
        entries = arrays["features.item_entries"][model.catalogue.arms.find(ids)]
        no_entries = np.zeros((0, 0), np.float32)
        encoded = zip(
            *encode_item_rows(arrays["features.item_scaler"], entries, no_entries), strict=True
        )
    assert len({(*numbers, *categories) for numbers, categories in encoded}) == len(rows)


def test_encoder_state_survives_saving_and_loading(tmp_path):
    original = make_recommender(items="")
    original.put_user("u", {"income": 1200.5, "plan": "paid"})
    for item_id, price in (("a", 3.5), ("b", 80.5)):
        original.put_item(item_id, {"price": price, "tags": ["x", item_id]})
    task = make_threshold_task(lambda x, rng: {"x": 100 * x, "vector": [x, 0.5]})
    simulate_requests(original, task, 100)
    original.save(tmp_path / "model")
    pair = Recommender(original.model, seed=1), Recommender.load(tmp_path / "model", seed=1)
    first, second = (get_scores(each, "u", context={"x": 70.5}) for each in pair)
    assert first == second
    for recommender in pair:
        simulate_requests(recommender, task, 50, first_day=1)
    assert_same_state(pair[0].model, pair[1].model)

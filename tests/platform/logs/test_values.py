"""Candidate features, lists and vectors in logs."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from localecb import InputError, read_log
from localecb.evaluation.off_policy.logged_decisions import iter_logged_decisions
from localecb.evaluation.replay.streaming import build_stream
from support.data import format_day, make_scenario

FEATURE_NAMES = ["price", "stock", "is_ad", "code", "tags", "photo"]


def make_rows():
    """Return 100 requests of 3 rows, with a column of each type."""
    rng, rows = np.random.default_rng(0), []
    for request in range(100):
        context = {"area": f"area-{request % 3}", "heat": request + 0.5}
        context |= {"query": [float(request), 1.0], "cart": [f"c{request}", "a,b"]}
        for position, item in enumerate(rng.permutation(10)[:3].tolist()):
            row = {"user_id": f"u{request % 7}", "item_id": f"i{item}", "request_id": request}
            row |= {"timestamp": format_day(request), "position": position, "propensity": 0.1}
            row |= {"reward": position % 2, "row": len(rows), "sizes": [item, item + 1], **context}
            row |= {"price": request + position / 4, "stock": position, "is_ad": position == 0}
            row |= {"code": f"00{position}", "tags": [f"t{len(rows)}"], "photo": [len(rows) / 2]}
            rows.append(row)
    return rows


def get_row_features(log):
    return [log.get_candidate_features(index) for index in range(len(log))]


def write_json_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("source", ["parquet", "frame", "arrays", "jsonl", "csv"])
def test_every_format_gives_the_values_that_a_request_would_have(tmp_path, source):
    rows, path = make_rows(), tmp_path / f"log.{source}"
    frame = pd.DataFrame(rows)
    if source == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif source == "jsonl":
        write_json_lines(path, rows)
    elif source == "csv":
        frame.map(lambda v: json.dumps(v) if isinstance(v, list) else v).to_csv(path, index=False)
    elif source == "arrays":
        frame = frame.assign(query=frame["query"].map(np.float32), tags=frame["tags"].map(tuple))
    log = read_log(path if path.exists() else frame)

    columns = log.scenario.columns
    assert columns.context == ["area", "heat", "query", "cart"]
    assert (columns.candidate_features, columns.numeric) == (FEATURE_NAMES, ["heat"])
    assert log.scenario.segment_fields == ["time", "familiar", "area"]
    assert log.item_attributes["i3"] == {"sizes": [3, 4]}
    assert log.candidate_features[0] == {}
    expected = [{n: row[n] for n in FEATURE_NAMES} | {"stock": float(row["stock"])} for row in rows]
    assert repr(get_row_features(log)) == repr(expected)
    contexts = [log.contexts[index] for index in log.context_indices]
    assert repr(contexts) == repr([{name: row[name] for name in columns.context} for row in rows])
    assert repr(read_log(frame, log.scenario).candidate_features) == repr(log.candidate_features)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"context": ["area", "cart"]}, {"eta": 5.0}),
        ({"context": ["area"], "candidate_features": ["Price"]}, {"price": 0.0}),
        ({"candidate_features": ["eta", "stock"]}, {"stock": 0.0, "eta": 5.0}),
        ({"candidate_features": []}, {}),
    ],
)
def test_settings_restrict_the_features(settings, expected):
    frame = pd.DataFrame(make_rows()).assign(candidate_feature_eta=5)
    log = read_log(frame, make_scenario({"columns": settings}))
    assert log.get_candidate_features(0) == expected
    assert (log.feature_indices is None) == (not expected)
    assert {"eta", "candidate_feature_eta", *expected}.isdisjoint(log.scenario.columns.context)
    assert log.scenario.segment_fields is None or "cart" not in log.scenario.segment_fields


def test_declared_list_context_is_not_a_segment_field():
    log = read_log(pd.DataFrame(make_rows()[:9]), make_scenario({"columns.context": ["cart"]}))
    assert log.scenario.segment_fields == ["time", "familiar", "area"]


def test_missing_declared_feature_is_an_error():
    with pytest.raises(InputError, match=r"no column 'cost'.*columns\.candidate_features"):
        read_log(pd.DataFrame(make_rows()), make_scenario({"columns.candidate_features": ["cost"]}))


def test_reused_request_ids_do_not_turn_context_into_features():
    frame = pd.DataFrame(make_rows())
    log = read_log(frame.assign(request_id=frame["request_id"] % 2))
    assert log.scenario.columns.candidate_features == FEATURE_NAMES


def test_invalid_lists_are_missing_and_whole_numbers_in_a_vector_column_are_floats(tmp_path):
    values = [[0.5, 1], [1, 0], [0.5, None], [0.5] * 1025, None, "[deleted]"]
    row = {"user_id": "u", "item_id": "a", "timestamp": format_day(0)}
    path = write_json_lines(
        tmp_path / "log.jsonl", [row | {"candidate_feature_v": v} for v in values]
    )
    with pytest.warns(UserWarning, match="candidate_feature_v: 2 invalid lists"):
        log = read_log(path)
    expected = [{"v": [0.5, 1.0]}, {"v": [1.0, 0.0]}, {}, {}, {}, {"v": "[deleted]"}]
    assert repr(get_row_features(log)) == repr(expected)


def test_dsjson_gives_the_features_of_the_chosen_action(tmp_path):
    actions = [{"Item": {"id": "a", "price": 1}}, {"_tag": "b", "Item": {"price": 2, "zip": "7"}}]
    actions[1] |= {"photo": [0.5, 1], "j": [{"_title": "ignored"}]}
    slots = [{"_a": [index], "_p": [0.5], "_label_cost": -1} for index in (1, 0)]
    record = {"c": {"User": {"taste": [0.25]}, "_multi": actions}, "_outcomes": slots}
    log = read_log(write_json_lines(tmp_path / "log.dsjson", [record]), "dsjson")
    assert [log.item_ids[index] for index in log.item_indices] == ["b", "a"]
    expected = [{"item_price": 2.0, "item_zip": "7", "photo": [0.5, 1.0]}, {"item_price": 1.0}]
    assert (get_row_features(log), log.contexts) == (expected, [{"user_taste": [0.25]}])


@pytest.mark.parametrize(
    ("profile", "expected_names"), [(None, ["age", "plan", "taste"]), (["plan"], ["plan"])]
)
def test_side_tables_keep_lists_and_the_selected_profile_columns(tmp_path, profile, expected_names):
    users = {"user_id": ["u1"], "age": [30], "plan": ["pro"], "taste": [[1.0, 2.0]]}
    pq.write_table(pa.table(users), tmp_path / "users.parquet")
    pq.write_table(pa.table({"item_id": ["i1"], "kind": [["x", "y"]]}), tmp_path / "items.parquet")
    settings = {f"{name}.path": str(tmp_path / f"{name}.parquet") for name in ("users", "items")}
    scenario = make_scenario(settings | {"features.profile": profile})
    log = read_log(pd.DataFrame(make_rows()), scenario)
    attributes = {"age": "30", "plan": "pro", "taste": [1.0, 2.0]}
    assert repr(log.profiles["u1"]) == repr({name: attributes[name] for name in expected_names})
    assert log.item_attributes["i1"]["kind"] == ["x", "y"]
    arm_log = read_log(pd.DataFrame(make_rows()), scenario.with_settings({"items.arm": "kind"}))
    assert arm_log.item_ids == ["", "(none)", "x"]


def test_stream_has_no_candidate_features():
    log = read_log(pd.DataFrame(make_rows()), make_scenario({"replay.history_days": 20}))
    stream = build_stream(log)
    assert log.feature_indices.all()
    assert (stream.log.feature_indices, stream.log.candidate_features) == (None, [{}])


def test_logged_request_has_features_only_if_its_rows_include_every_item():
    slates = {"partial": "ab", "complete": "bca"}
    rows = [
        {"request_id": key, "item_id": item_id, "position": i, "candidate_feature_price": i}
        | {"user_id": "u", "timestamp": format_day(0), "reward": 1, "propensity": 0.5}
        for key, item_ids in slates.items()
        for i, item_id in enumerate(item_ids)
    ]
    partial, complete = iter_logged_decisions(read_log(pd.DataFrame(rows)))
    assert (partial.request.candidates, partial.request.candidate_features) == (None, None)
    assert complete.request.candidates == ["a", "b", "c"]
    expected = {"b": {"price": 0.0}, "c": {"price": 1.0}, "a": {"price": 2.0}}
    assert complete.request.candidate_features == expected

"""Validation of candidate features, lists and vectors."""

import pickle

import msgspec
import numpy as np
import pytest

from localecb import InputError, Scenario
from localecb.core.messages import AttributeUpdate, RankRequest
from localecb.core.types import ItemStatus
from localecb.model.catalogue import Catalogue, CatalogueEntry
from localecb.pipeline import learning
from support.data import make_recommender, make_scenario

SCENARIO = Scenario()


def parse_request(**fields):
    return RankRequest.parse(fields, SCENARIO)


def parse_value(value, field):
    """Return `value` after validation as part of `field`."""
    attributes = {"The Name": value}
    if field == "attributes":
        update = AttributeUpdate.parse({"id": "a", "attributes": attributes}, SCENARIO)
        return update.attributes["the_name"]
    if field == "context":
        return parse_request(context=attributes).context["the_name"]
    request = parse_request(candidates=["b", {"item_id": "a", "features": attributes}])
    return request.candidate_features["a"]["the_name"]


@pytest.mark.parametrize("container", [list, tuple, iter])
def test_candidates_are_split_into_ids_and_features(container):
    featured = {"item_id": np.int64(7), "features": {"Price": 2.5}}
    entries = ["a", featured, {"item_id": "b"}, 8, {"item_id": "c", "features": None}, featured]
    request = pickle.loads(pickle.dumps(parse_request(candidates=container(entries))))
    assert request.candidates == ["a", "7", "b", "8", "c", "7"]
    assert request.candidate_features == {"7": {"price": 2.5}}


@pytest.mark.parametrize("entries", [np.array([1, 2]), [1, {"item_id": 2, "features": {}}]])
def test_candidate_features_are_none_if_no_candidate_has_any(entries):
    request = parse_request(candidates=entries)
    assert (request.candidates, request.candidate_features) == (["1", "2"], None)


@pytest.mark.parametrize("field", ["context", "attributes", "features"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, value) for value in ("x", 3, 3.0, True, [], ["a", "b"], [1, 2])),
        (np.float32(2), 2.0),
        (np.int64(2), 2),
        (("a", "b"), ["a", "b"]),
        (np.array(["a"]), ["a"]),
        (np.arange(2), [0, 1]),
        (np.ones(1024, np.float32), [1.0] * 1024),
        ([1, 0.5], [1.0, 0.5]),
        ([np.float32(1), 2], [1.0, 2.0]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_values_become_builtin_types_and_floats_stay_floats(field, value, expected):
    assert repr(parse_value(value, field)) == repr(expected)


@pytest.mark.parametrize("field", ["context", "attributes", "candidates.1.features"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (float("nan"), "finite"),
        ("NaN", "finite"),
        (10**400, "finite"),
        ("x" * 257, "256 characters"),
        ({"a": 1}, "not an object"),
        ([0.5, float("nan")], "finite"),
        ([0.5, 10**400], "finite"),
        ([1, 10**16], "finite"),
        ([0.5, None], "no null"),
        ([[0.5]], "element"),
        (np.ones((2, 2)), "1 dimension"),
        ([0.5] * 1025, "at most 1024"),
        (["a"] * 65, "at most 64"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_invalid_value_is_rejected_with_its_field(field, value, message):
    with pytest.raises(InputError, match=message) as raised:
        parse_value(value, field)
    assert raised.value.field == f"{field}.The Name"


@pytest.mark.parametrize(
    ("entry", "field", "message"),
    [
        (None, "candidates.1", "must be an integer, or text"),
        ({"features": {}}, "candidates.1.item_id", "must be an integer, or text"),
        ({"item_id": "b", "price": 1}, "candidates.1.price", "unknown name"),
        ({"item_id": "b", "features": [1]}, "candidates.1.features", "must be an object"),
        ({"item_id": "b", "features": {1: 1}}, "candidates.1.features.1", "a name must be text"),
        ({"item_id": "b", "features": dict.fromkeys(range(65))}, "candidates.1.features", "64"),
        ({"item_id": "a", "features": {"price": 2}}, "candidates.1", "different features"),
        ("a", "candidates.1", "different features"),
    ],
)
def test_invalid_candidate_is_rejected_with_its_index(entry, field, message):
    with pytest.raises(InputError, match=message) as raised:
        parse_request(candidates=[{"item_id": "a", "features": {"price": 1}}, entry])
    assert raised.value.field == field


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"candidate_features": {"a": {"price": 1}}}, "^candidate_features: unknown name"),
        ({"candidates": "a"}, "^candidates: .*list"),
        ({"context": {"latitude": [1.5] * 1000}}, r"^context.latitude: must be a number.{,80}$"),
    ],
)
def test_invalid_request_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        parse_request(**fields)


def test_feature_value_limit_counts_context_features_and_list_elements():
    scenario = make_scenario({"limits.feature_values": 5})
    fields = {"candidates": [{"item_id": i, "features": {"v": [0.5, 1.5]}} for i in range(2)]}
    assert RankRequest.parse(fields | {"context": {"a": 1}}, scenario).candidates == ["0", "1"]
    with pytest.raises(InputError, match=r"^candidates: at most 5 .*not 6"):
        RankRequest.parse(fields | {"context": {"a": 1, "b": []}}, scenario)
    with pytest.raises(InputError, match=r"^context: at most 5"):
        RankRequest.parse({"context": {"v": [0.5] * 6}}, scenario)
    with pytest.raises(InputError, match=r"^attributes: at most 5"):
        AttributeUpdate.parse({"id": "a", "attributes": {"v": [0.5] * 6}}, scenario)


def test_schema_has_both_forms_of_a_candidate():
    schema = RankRequest.model_json_schema()
    forms = schema["properties"]["candidates"]["anyOf"][0]["items"]["anyOf"]
    assert [form.get("type") or form["$ref"] for form in forms] == [
        *("string", "integer", "#/$defs/Candidate")
    ]
    assert list(schema["$defs"]["Candidate"]["properties"]) == ["item_id", "features"]
    assert "candidate_features" not in schema["properties"]


@pytest.mark.filterwarnings("error")
def test_dump_preserves_the_types_of_numbers():
    request = parse_request(context={"n": 1, "f": 2.0}, filter={"t": [1, 0.5]})
    dump = msgspec.json.encode(request.model_dump(exclude_defaults=True))
    assert dump == b'{"context":{"n":1,"f":2.0},"filter":{"t":[1,0.5]}}'


def test_learn_passes_the_features_of_seen_slots_as_they_were_ranked(monkeypatch):
    recommender, blocks = make_recommender("semi-ts"), []
    monkeypatch.setattr(learning, "learn_block", lambda _, block: blocks.append(block))
    features = {"price": 1.5, "tags": ["x"], "vector": np.ones(2)}
    pins = [{"item_id": item_id, "position": i} for i, item_id in enumerate("cba")]
    candidates = [{"item_id": "a", "features": features}, "b"]
    slate = recommender.rank("u", 3, candidates=candidates, pinned=pins)
    features["tags"].append("y")
    features["vector"][:] = features["price"] = 0
    recommender.learn(slate, {"a": 1}, seen=[0])
    ((decision,),) = blocks
    assert decision.item_ids == ["c", "a"]
    assert decision.features == [None, {"price": 1.5, "tags": ["x"], "vector": [1.0, 1.0]}]


def test_catalogue_indexes_lists_but_not_vectors():
    catalogue = Catalogue("category")
    attributes = {"category": [0.5123, 1.0], "tags": ["x"], "sizes": [1.5, 2.0]}
    catalogue.put(CatalogueEntry("a", ItemStatus.LISTED, attributes))
    assert [catalogue.count_postings([name]) for name in attributes] == [0, 1, 2]
    assert catalogue.match_attributes({"tags": "x", "sizes": 2}).tolist() == [False, True]
    assert not catalogue.arm_categories.any()
    catalogue.put(CatalogueEntry("a", ItemStatus.LISTED, {}))
    assert catalogue.count_postings(attributes) == 0

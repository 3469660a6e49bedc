"""Candidate features in the client, the idempotency digest and the cost model, without Ray."""

from functools import partial

import httpx
import msgspec
import numpy as np
import pytest

from localecb import Scenario
from localecb.core.messages import RankRequest
from localecb.journal.store import compute_fingerprint
from localecb_serve.client import Client
from localecb_serve.deployments.cost_model import CostModel
from localecb_serve.deployments.ensemble_ranker import RankedSlate
from localecb_serve.deployments.ranking_service import _build_decision
from localecb_serve.learner.registry_watcher import Route
from support.data import make_recommender


def build_entry(**fields):
    """Return the `Decision` and the `IdempotencyRecord` of the request with `fields`."""
    request = RankRequest.parse({"decision_id": "d", **fields}, Scenario())
    route, slate = Route("main", 1.0, "i", "1", False, True), RankedSlate([], 0.0, 0, [])
    return _build_decision("localecb", request, "d", route, slate)[1]


@pytest.mark.parametrize("candidate", [2, {"item_id": 2, "features": {}}])
def test_digest_without_features_equals_that_of_stored_journals(candidate):
    stored_form = (
        '["localecb",{"candidates":["a","2"],"context":{"area":"x","f":2.0,"n":1,"z":null},'
        '"decision_id":"d","exclude":null,"explain":false,"filter":{"t":[1,0.5,"x"]},"k":10,'
        '"max_per_category":null,"pinned":null,"timestamp":null,"user_id":"7"}]'
    )
    context = {"Area": "x", "n": 1, "f": 2.0, "z": None}
    _, record = build_entry(
        user_id=7, context=context, candidates=["a", candidate], filter={"t": [1, 0.5, "x"]}
    )
    assert record.digest == compute_fingerprint(stored_form)


def test_digest_depends_on_feature_values_but_not_on_their_order():
    feature_sets = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 3}, {}]
    entries = [build_entry(candidates=[{"item_id": "i", "features": f}]) for f in feature_sets]
    digests = [record.digest for _, record in entries]
    assert (digests[0], len(set(digests))) == (digests[1], 3)
    assert entries[0][0].candidate_features == {"i": {"a": 1, "b": 2}}


def test_client_sends_numpy_values_as_the_python_api_reads_them(monkeypatch):
    bodies = []

    def record_request(request):
        assert request.headers["Content-Type"] == "application/json"
        bodies.append(msgspec.json.decode(request.content))
        return httpx.Response(200, json={})

    transport = httpx.MockTransport(record_request)
    monkeypatch.setattr(httpx, "Client", partial(httpx.Client, transport=transport))
    features = {"v": np.ones(2, np.float32), "n": np.int64(2), "t": ("김",), "b": np.True_}
    fields = {"candidates": ["a", {"item_id": np.int64(7), "features": features}]}
    fields |= {"context": {"ids": np.arange(2)}, "decision_id": "d"}
    with Client() as client:
        client.rank(**fields)
        client.put_item("a", features)
    sent, expected = (RankRequest.parse(each, Scenario()) for each in (bodies[0], fields))
    assert (sent.candidates, sent.context) == (expected.candidates, expected.context)
    assert repr(sent.candidate_features) == repr(expected.candidate_features)
    assert repr(bodies[1]) == repr({"v": [1.0, 1.0], "n": 2, "t": ["김"], "b": True})


def test_cost_counts_every_feature_value_and_scores_every_candidate():
    cost_model = CostModel(make_recommender(items=()).model)

    def estimate_cost(features, ranker_name="localecb"):
        candidates = [{"item_id": -1, "features": features}, *range(5000)]
        return cost_model.estimate_cost(RankRequest(candidates=candidates), ranker_name)

    unshortlisted_cost = estimate_cost({}, "semi-ts")
    assert estimate_cost({}) < unshortlisted_cost
    assert estimate_cost({"v": [0.5] * 100, "n": 1}) == pytest.approx(unshortlisted_cost + 101)

"""Candidate features from a request to a SQLite journal, its exports and evaluation."""

import json
import time

import pandas as pd
import pytest

from localecb import Scenario, read_log, release
from localecb.core.coverage import JournalCoverage
from localecb.core.messages import RankRequest
from localecb.evaluation.off_policy.logged_decisions import JournalDecisionConverter
from localecb.journal.reader import scan_journal
from localecb.journal.records import Decision, FeedbackRecord, Transfer
from localecb.pipeline.learning import LabeledDecision
from localecb.pipeline.training import create_empty_model
from localecb.release.export import export_journal
from localecb.release.training import register_model
from localecb.release.transfer import transfer_feedback
from localecb.release.versions import ModelVersions
from support.data import format_day, make_scenario


def make_request(index):
    """Return a request for items `a` to `d`, of which `c` has no features."""
    features = {"price": index + 0.5, "amount": 3.0, "zip": "7", "label": "true", "is_ad": True}
    features |= {"tags": ["x", "y,z"], "sizes": [1, 2], "photo": [float(index), 1.0], "note": ""}
    candidates = [
        {"item_id": "a", "features": features},
        {"item_id": "b", "features": {"price": 2.0, "zip": 7.0, "id": "None"}},
        "c",
        {"item_id": "d", "features": {"unshown": 1.0}},
    ]
    context = {"price": index + 0.25, "query": [float(index), 0.0], "cart": ["p", str(index)]}
    return RankRequest.parse({"context": context, "candidates": candidates}, Scenario())


REQUESTS = [make_request(index) for index in range(8)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A home whose journal has a closed decision with items `a` to `c` for each request."""
    home = release.open_home(tmp_path_factory.mktemp("features") / "home")
    with home.registry.start_run("train"):
        register_model(home, create_empty_model(Scenario()), "Empty.", {})
    slate = [{"item_id": item_id, "propensity": 0.5} for item_id in "abc"]
    for index, request in enumerate(REQUESTS):
        decision = Decision.from_request(str(index), request, time.time(), 0, slate)
        decision.version = "1"
        feedback = FeedbackRecord(decision.id, None, [("a", 1.0)], None, True)
        ModelVersions(home).journal.append([decision, feedback])
    return home


def read_events(home):
    versions = ModelVersions(home)
    events = scan_journal(versions.journal, Scenario(), JournalCoverage(), versions.end_position)
    return [event for _, event in events]


def format_canonically(value):
    """Return JSON, in which 1, 1.0, true and "1" all differ."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("suffix", ["parquet", "dsjson"])
def test_export_reads_back_as_the_values_that_were_sent(home, tmp_path, suffix):
    export_journal(home, path := tmp_path / f"export.{suffix}")
    log = read_log(path)
    expected = [
        [request.context, request.candidate_features.get(item_id, {})]
        for request in REQUESTS
        for item_id in "abc"
    ]
    for scenario in (None, log.scenario):
        log = read_log(path, scenario)
        rows = [
            [log.contexts[context_index], log.get_candidate_features(row)]
            for row, context_index in enumerate(log.context_indices)
        ]
        assert format_canonically(rows) == format_canonically(expected)


def test_parquet_export_adds_its_features_to_those_of_an_earlier_log(home, tmp_path):
    export_journal(home, path := tmp_path / "export.parquet")
    log = read_log(path, make_scenario({"columns.candidate_features": ["price"]}))
    assert log.get_candidate_features(0) == REQUESTS[0].candidate_features["a"]
    assert log.contexts[0] == REQUESTS[0].context


def test_vowpal_wabbit_reads_the_features_of_every_action(home, tmp_path):
    vowpalwabbit = pytest.importorskip("vowpalwabbit")
    export_journal(home, path := tmp_path / "export.dsjson")
    line = path.read_text().splitlines()[0]
    assert json.loads(line)["c"]["_multi"][3]["Features"] == {"unshown": 1.0}
    workspace = vowpalwabbit.Workspace("--cb_explore_adf --dsjson --quiet")
    _, *actions = workspace.parse(line)
    counts = [action.num_features_in("F") for action in actions]
    assert counts[0] > counts[1] > counts[3] > counts[2] == 0


def test_requests_rebuilt_from_the_journal_have_the_features_of_all_candidates(home):
    closed = [each for event in read_events(home) if isinstance(event, list) for each in event]
    decisions = JournalDecisionConverter().convert_decisions(closed)
    assert format_canonically([each.request.candidate_features for each in decisions]) == (
        format_canonically([request.candidate_features for request in REQUESTS])
    )


def test_transfer_journals_and_exports_the_features_of_its_rows(tmp_path):
    (links_path := tmp_path / "links.csv").write_text("source_id,item_id,reviews\nv,a,5\n")
    rows = {"user_id": "u", "item_id": "v", "timestamp": format_day(0), "interface": "search"}
    frame = pd.DataFrame(rows | {"candidate_feature_distance": [1.5, None]})
    frame.to_csv(log_path := tmp_path / "search.csv", index=False)
    home = release.open_home(tmp_path / "home")
    model = create_empty_model(make_scenario({"interfaces.links": str(links_path)}))
    with home.registry.start_run("train"):
        register_model(home, model, "Empty.", {})
    transfer_feedback(home, log_path)
    (transfer,) = (event for event in read_events(home) if isinstance(event, Transfer))
    features = [LabeledDecision(*row).features for row in transfer.labeled_decisions]
    assert features == [[{"distance": 1.5}], None]
    export_journal(home, path := tmp_path / "export.parquet")
    log = read_log(path)
    assert (log.feature_indices.tolist(), log.candidate_features[1]) == ([1, 0], {"distance": 1.5})

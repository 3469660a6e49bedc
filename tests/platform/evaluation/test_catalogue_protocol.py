"""The catalogue protocol and its baselines."""

from math import log2

import numpy as np
import pandas as pd
import pytest

from localecb import InputError, read_log
from localecb.evaluation.baselines import offline
from localecb.evaluation.replay import catalogue
from localecb.evaluation.replay.catalogue import NDCG, evaluate_catalogue, split_log
from localecb.pipeline import ranking
from localecb.pipeline.training import train_model
from localecb_tune import trial
from support.data import assert_same_state, format_day, make_check_in_log, make_scenario

EARLY_ROWS = [
    *[("ana", "a", 0), ("ana", "a", 1), ("bo", "b", 2), ("bo", "a", 3), ("cy", "c", 4)],
    *[("cy", "a", 5), ("cy", "b", 6), ("cy", "c", 7), (None, "d", 8), ("cy", "c", 9)],
]
LATE_ROWS = [
    *[("ana", "b", 10), ("bo", "late", 10.1), ("new", "a", 10.2), ("ana", "late", 10.3)],
    *[("ana", "a", 10.9), ("ana", "c", 11.1), ("cy", "d", 12), ("cy", "d", 13)],
    *[("cy", "d", 14), ("cy", "d", 15)],
]


def make_log(rows, settings=None, columns=("user_id", "item_id", "timestamp")):
    frame = pd.DataFrame(rows, columns=columns)
    frame["timestamp"] = frame["timestamp"].map(format_day)
    return read_log(frame, make_scenario(settings))


def get_scores_by_id(log, score_users, user_id):
    scores = score_users(np.array([log.user_ids.index(user_id)]))[0]
    return dict(zip(log.item_ids[1:], scores[1:], strict=True))


@pytest.mark.parametrize(
    ("slate", "relevant_ids", "expected"),
    [
        ("abc", "a", 1.0),
        ("abc", "c", 0.5),
        ("abcd", "bdz", (1 / log2(3) + 1 / log2(5)) / (1 + 1 / log2(3) + 1 / 2)),
        ("abcdefghijk", "k", 0.0),
        ("abcdefghij", "abcdefghijkl", 1.0),
        ("", "a", 0.0),
    ],
)
def test_ndcg_matches_hand_calculation(slate, relevant_ids, expected):
    assert catalogue.compute_ndcg(list(slate), set(relevant_ids)) == pytest.approx(expected)


def test_cuts_are_weighted_by_slate_count():
    first = {NDCG: 0.1, "diversity@10": 0.0, "events": 3}
    second = {NDCG: 0.5, "diversity@10": 1.0, "events": 1}
    expected = {NDCG: 0.2, "diversity@10": 0.25, "events": 4}
    assert catalogue.combine_cuts([first, second]) == pytest.approx(expected)


def test_lead_is_relative_to_the_best_baseline():
    assert catalogue.compute_lead(0.75, {"ease": 0.25, "als": 0.5}) == ("als", 0.5)
    assert catalogue.compute_lead(0.75, {"ease": 0.0}) == ("ease", None)


@pytest.mark.parametrize(("excludes", "expected_ids"), [(False, {"a", "b"}), (True, {"b"})])
def test_relevant_items_are_known_and_within_a_day_of_arrival(excludes, expected_ids):
    log = make_log(EARLY_ROWS + LATE_ROWS, {"replay.exclude_consumed": excludes})
    training_log, request_log, relevant_ids, (excluded,) = split_log(log, 50)
    assert [request_log.user_ids[user] for user in request_log.user_indices] == ["ana"]
    assert request_log.timestamps.tolist() == [log.timestamps[10]]
    assert relevant_ids == [expected_ids]
    assert [training_log.item_ids[item] for item in excluded] == ["a"] * excludes


def test_rows_without_a_reward_are_neither_relevant_nor_consumed():
    rows = [(*row, int(row[:2] != ("ana", "a"))) for row in EARLY_ROWS + LATE_ROWS]
    columns = "user_id", "item_id", "timestamp", "reward"
    cut = split_log(make_log(rows, {"replay.exclude_consumed": True}, columns), 50)
    assert (cut.relevant_ids, cut.excluded_items[0].tolist()) == ([{"b"}], [])
    assert split_log(make_log(rows, None, columns), 50).relevant_ids == [{"b"}]


def test_cut_keeps_rows_with_one_timestamp_together():
    rows = [*EARLY_ROWS[:-1], ("ana", "c", 10), *LATE_ROWS]
    assert len(split_log(make_log(rows), 50).training_log) == 9


def test_model_equals_one_trained_on_a_file_of_the_earlier_rows(tmp_path):
    (tmp_path / "items.csv").write_text("item_id,category\na,x\nb,y\nlisted,x\n")
    settings = {"items.path": str(tmp_path / "items.csv")}
    rows = [*EARLY_ROWS, *LATE_ROWS[:-1], ("cy", "listed", 15)]
    model = train_model(split_log(make_log(rows, settings), 50).training_log)
    assert set(model.catalogue.arms.keys[1:]) == {"a", "b", "c", "d", "listed"}
    assert_same_state(model, train_model(make_log(EARLY_ROWS, settings)))


def test_training_log_has_no_attributes_or_contexts_of_later_rows():
    rows = [(*row, f"title-{row[1]}", f"page-{row[2]}", 30) for row in EARLY_ROWS + LATE_ROWS]
    settings = {"columns.item_attributes": ["title"], "columns.context": ["page"]}
    log = make_log(rows, settings, ("user_id", "item_id", "timestamp", "title", "page", "age"))
    training_log, request_log, _, _ = split_log(log, 50)
    assert set(training_log.item_attributes) == {"a", "b", "c", "d"}
    assert set(training_log.profiles) == {"ana", "bo", "cy"}
    contexts = [training_log.contexts[index] for index in training_log.context_indices]
    assert contexts == [{"page": f"page-{day}"} for day in range(10)]
    assert (len(training_log.contexts), request_log.contexts) == (10, [{}])


def test_counting_baselines_match_hand_calculation():
    log = make_log(EARLY_ROWS)
    popularity = get_scores_by_id(log, offline.fit_recent_popularity(log, 1.0), "ana")
    expected = {"a": 2**-9 + 2**-8 + 2**-6 + 2**-4, "b": 2**-7 + 2**-3, "c": 2**-5 + 1.25, "d": 0.5}
    assert popularity == pytest.approx(expected)
    own_counts = get_scores_by_id(log, offline.fit_own_counts(log, 1.0), "bo")
    assert own_counts == pytest.approx({"a": 2**-6, "b": 2**-7, "c": 0, "d": 0}, abs=2e-6)
    assert own_counts["c"] > own_counts["d"]


def test_ease_matches_one_ridge_regression_per_item():
    log = read_log(make_check_in_log(300, user_count=30, item_count=15))
    interactions = np.zeros((len(log.user_ids), len(log.item_ids)))
    interactions[log.user_indices, log.item_indices] = 1
    scores = offline.fit_ease(log, 5.0, item_count=10)(np.arange(len(log.user_ids)))
    is_fitted, user_counts = np.isfinite(scores[0]), interactions.sum(0)
    assert is_fitted.sum() == 10
    assert user_counts[is_fitted].min() >= user_counts[~is_fitted].max()
    for item in (items := np.flatnonzero(is_fitted)):
        others = interactions[:, items[items != item]]
        weights = np.linalg.solve(
            others.T @ others + 5.0 * np.eye(9), others.T @ interactions[:, item]
        )
        assert scores[:, item] == pytest.approx(others @ weights)


@pytest.mark.parametrize("policy", ["localecb", "own-counts", "ease", "als", "favourites"])
def test_personalised_policies_beat_popularity(policy):
    log = read_log(make_check_in_log(2000, item_count=200))
    popularity_ndcg = evaluate_catalogue(log, "recent-popularity")[NDCG]
    assert evaluate_catalogue(log, policy)[NDCG] > 2 * popularity_ndcg > 0


def test_baseline_reports_its_best_half_life():
    # The most popular item changes on day 60, so only the shortest half-life ranks it first.
    rows = [(f"u{i % 5}", "old" if i < 600 else "new", i / 10) for i in range(1000)]
    metrics = evaluate_catalogue(make_log(rows), "recent-popularity", cut_percentages=[62])
    assert (metrics["half_life_days"], metrics[NDCG], metrics["events"]) == (1, 1, 5)


def test_consumed_items_are_excluded_for_every_method(monkeypatch):
    log = make_log(EARLY_ROWS + LATE_ROWS, {"replay.exclude_consumed": True})
    sent_requests, rank_requests = [], ranking.rank_requests

    def record_requests(model, requests, *arguments):
        sent_requests.extend(requests)
        return rank_requests(model, requests, *arguments)

    monkeypatch.setattr(ranking, "rank_requests", record_requests)
    for policy in ("localecb", "popular", *offline.OFFLINE_BASELINES):
        assert evaluate_catalogue(log, policy, cut_percentages=[50])["diversity@10"] == 3 / 4
    assert [request.exclude for request in sent_requests] == [["a"]]


def test_user_who_has_consumed_all_but_one_item_gets_that_item():
    rows = [*EARLY_ROWS, ("cy", "d", 10), *LATE_ROWS[1:]]
    log = make_log(rows, {"replay.exclude_consumed": True})
    assert evaluate_catalogue(log, "ease", cut_percentages=[50])[NDCG] == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("ana", "a", 0)], "no positive is earlier than the cut at 70%"),
        ([(f"u{i}", "a", i) for i in range(50)], "from 70% to 80% have no returning user"),
        ([("ana", f"i{i}", i) for i in range(50)], "a positive for an earlier item"),
    ],
)
def test_small_log_is_rejected(rows, message):
    with pytest.raises(InputError, match=message):
        evaluate_catalogue(make_log(rows))
    with pytest.raises(InputError, match=message):
        trial.check_spans(make_log(rows), trial.Objective.from_options(NDCG, 0))


def test_tuning_selects_on_the_earlier_cuts_and_tests_on_the_last():
    log, checkpoints = read_log(make_check_in_log(1000)), []
    objective = trial.Objective.from_options(NDCG, 0)
    trial.evaluate_selection_span(log, objective, checkpoints.append)
    results = [evaluate_catalogue(log, cut_percentages=[cut]) for cut in (70, 80, 90)]
    assert checkpoints == [catalogue.combine_cuts(results[:1]), catalogue.combine_cuts(results[:2])]
    assert objective.compute_value(checkpoints[-1]) == checkpoints[-1][NDCG]
    assert trial.evaluate_test_span(log, objective) == results[2]
    baselines = trial.evaluate_test_baselines(log, objective)
    assert list(baselines) == list(offline.OFFLINE_BASELINES)
    assert {metrics["events"] for metrics in baselines.values()} == {results[2]["events"]}
    assert trial.evaluate_test_baselines(log, trial.Objective.from_options("nar", 0)) == {}

"""Bucket lifts: which traffic they compare, by which metric, and how `promote` uses them."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from localecb import City
from localecb.journal.records import Decision, FeedbackRecord
from localecb.simulation.city import START_TIMESTAMP, sample_without_replacement
from support.traffic import add_traffic, start_traffic_experiment

CITY = City(users=150, items=20)
CANARY_TABLE = "main=50%:champion", "canary=50%:challenger"


@pytest.fixture
def train_version(run_command, tmp_path):
    """A function that registers another version from the same log."""
    rng = np.random.default_rng(0)
    pq.write_table(CITY.log(CITY.visits(300, 0, 7, rng), 2, rng), tmp_path / "log.parquet")
    return lambda: run_command("train", tmp_path / "log.parquet")


@pytest.fixture
def experiment_id(run_command, train_version, registry, journal):
    """The id of an experiment with version 1 in `main` and version 2 in `canary`."""
    train_version()
    train_version()
    run_command("buckets", *CANARY_TABLE)
    return start_traffic_experiment(registry, journal)


def add_decisions(
    journal,
    bucket,
    version,
    experiment_id,
    click_rate,
    *,
    slot=0,
    decision_count=3000,
    has_candidates=False,
    sends_only_clicks=False,
):
    """Append slates of three. With probability `click_rate` the user clicks `slot` and stops."""
    rng, records = np.random.default_rng([slot, decision_count, len(bucket)]), []
    slates = sample_without_replacement(decision_count, CITY.items, 3, rng)
    for index, item_indices in enumerate(slates):
        decision_id = f"{bucket}-{click_rate}-{index}"
        item_ids = [f"item-{item}" for item in item_indices]
        fields = decision_id, f"{bucket}-{index % 1000}", START_TIMESTAMP + 8 * 86400, 0, None
        candidates = item_ids if has_candidates else None
        decision = Decision(*fields, candidates, None, item_ids, [1 / 20, 1 / 19, 1 / 18])
        decision.version, decision.bucket, decision.ranker = version, bucket, "localecb"
        decision.experiment_id = experiment_id
        records.append(decision)
        if rng.random() < click_rate:
            records.append(
                FeedbackRecord(decision_id, None, [(item_ids[slot], 1.0)], [*range(slot + 1)], True)
            )
        elif not sends_only_clicks:
            records.append(FeedbackRecord(decision_id, None, [], None, True))
    journal.append(records)


def test_new_challenger_is_compared_only_with_concurrent_traffic(
    run_command, train_version, registry, journal, experiment_id
):
    add_traffic(journal, CITY, 20_000, click_rate_factor=0.3, experiment_id=experiment_id)
    train_version()
    assert [row["decisions"] for row in run_command("buckets")["buckets"]] == [0, 0]
    experiment = {"first_day": 15, "experiment_id": start_traffic_experiment(registry, journal)}
    clicks = (
        add_traffic(journal, CITY, 5000, click_rate_factor=2.0, **experiment),
        add_traffic(
            journal, CITY, 5000, "canary", "3", click_rate_factor=1.4, first_user=500, **experiment
        ),
    )
    main, canary = run_command("buckets")["buckets"]
    assert (main["decisions"], canary["decisions"]) == (5000, 5000)
    assert canary["lift"]["value"] == pytest.approx(clicks[1].mean() / clicks[0].mean() - 1)
    assert run_command("promote", code=3)["verdict"] == "worse"


def test_reward_is_per_decision_when_users_stop_at_their_click(run_command, journal, experiment_id):
    add_decisions(journal, "main", "1", experiment_id, 0.30, slot=2)
    add_decisions(journal, "canary", "2", experiment_id, 0.21, slot=0)
    main, canary = run_command("buckets")["buckets"]
    assert [row["reward"]["value"] for row in (main, canary)] == pytest.approx(
        [0.3, 0.21], abs=0.02
    )
    assert run_command("promote", code=3)["verdict"] == "worse"


def test_open_decisions_count_when_only_clicks_are_reported(run_command, journal, experiment_id):
    add_decisions(journal, "main", "1", experiment_id, 0.3, sends_only_clicks=True)
    add_decisions(journal, "canary", "2", experiment_id, 0.2, sends_only_clicks=True)
    canary = run_command("buckets")["buckets"][1]
    assert (canary["decisions"], canary["verdict"]) == (3000, "worse")


def test_holdout_is_compared_only_with_requests_that_have_candidates(
    run_command, train_version, registry, journal
):
    train_version()
    run_command("buckets", "main=50%:champion", "control=50%:holdout")
    experiment_id = start_traffic_experiment(registry, journal)
    add_decisions(journal, "main", "1", experiment_id, 0.6)
    add_decisions(journal, "main", "1", experiment_id, 0.2, has_candidates=True)
    add_decisions(journal, "control", None, experiment_id, 0.2, has_candidates=True)
    main = run_command("buckets")["buckets"][0]
    assert (main["decisions"], main["verdict"]) == (3000, "cannot tell")
    assert abs(main["lift"]["value"]) < 0.15


def test_sample_ratio_mismatch_gives_no_verdict(run_command, journal, experiment_id):
    add_decisions(journal, "main", "1", experiment_id, 0.2)
    add_decisions(journal, "canary", "2", experiment_id, 0.5, decision_count=700)
    canary = run_command("buckets")["buckets"][1]
    assert (canary["verdict"], canary["lift"]["low"] > 0) == ("cannot tell", True)
    assert "canary has 41.2% for 50.0%" in canary["reason"]


def test_off_policy_estimates_do_not_weight_a_decision_by_its_seen_slot_count(
    run_command, train_version, journal
):
    train_version()
    rng, records = np.random.default_rng(0), []
    for index, item_indices in enumerate(sample_without_replacement(6000, CITY.items, 3, rng)):
        decision_id, item_ids = str(index), [f"item-{item}" for item in item_indices]
        slate = None, None, None, item_ids, [1 / 20, 1 / 19, 1 / 18]
        request = decision_id, f"{index}", START_TIMESTAMP + 8 * 86400, 0
        records.append(Decision(*request, *slate, "1", "main", "localecb"))
        # Each slot that is seen has the same click probability, and a click ends the visit.
        slot = int(rng.geometric(0.15)) - 1
        rewards = [(item_ids[slot], 1.0)] if slot < 3 else []
        records.append(FeedbackRecord(decision_id, None, rewards, [*range(min(slot + 1, 3))], True))
    journal.append(records)
    result = run_command("evaluate", "--target", "uniform")
    values = [result["logged"]["value"], *(row["value"] for row in result["estimates"][:2])]
    assert values == pytest.approx([0.15] * 3, rel=0.05)

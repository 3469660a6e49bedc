"""Which data a new version includes and excludes, and which decisions the gate evaluates."""

import time
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from localecb import City, Recommender, read_log
from localecb.journal import compaction
from localecb.journal.records import Decision, FeedbackRecord, ItemChange, ProfileChange, Watermark
from localecb.model.serialization import load_model, read_scenario
from localecb.release import gate
from localecb.simulation.city import START_TIMESTAMP, parse_id_index
from localecb_serve.config.service_config import create_service_config
from support.data import assert_same_state, format_day, get_user_ids, make_check_in_log
from support.homes import load_current_learner, save_snapshot
from support.traffic import add_traffic, start_traffic_experiment

CITY = City(users=100, items=20)


def write_log(path, visit_count=300, first_day=0):
    rng = np.random.default_rng(0)
    pq.write_table(CITY.log(CITY.visits(visit_count, first_day, 7, rng), 2, rng), path)
    return path


@pytest.fixture
def log(run_command, tmp_path):
    """The path of the log on which version 1, the champion, is trained."""
    run_command("train", write_log(tmp_path / "log.parquet"))
    return tmp_path / "log.parquet"


def count_impressions(model):
    return model.state.get_arrays()["semi-ts.arm_counts"][1 : len(model.catalogue), 2].sum()


def get_listed_item_ids(model):
    return {model.catalogue.arms.keys[arm] for arm in model.catalogue.listed_arms}


def format_now():
    """Return an RFC 3339 time that is strictly between the journal appends around the call."""
    time.sleep(0.01)
    text = datetime.now(UTC).isoformat()
    time.sleep(0.01)
    return text


def trim_all_traffic(journal):
    time.sleep(0.02)
    compaction.set_reader_offset(journal, "a learner", journal.get_totals().offset)
    assert (
        compaction.trim_journal(
            journal, journal.get_position(journal.get_totals().offset).timestamp + 0.01
        )
        > 0
    )


def test_exclusion_applies_to_every_reader_and_version(run_command, log, journal, home, tmp_path):
    add_traffic(journal, CITY, 400)
    start = format_now()
    add_traffic(journal, CITY, 1000, first_user=5000, first_day=15)
    run_command("export", "--output", tmp_path / "before.parquet")
    contaminated_version = run_command("train", tmp_path / "before.parquet")["version"]
    run_command("rollback", "--to", "champion", "--leave-out", start, format_now())
    add_traffic(journal, CITY, 400, first_day=22)

    assert run_command("export", "--output", tmp_path / "export.parquet")["rows"] == 2 * 800
    for version in (1, run_command("retrain")["version"], run_command("train", log)["version"]):
        user_ids = get_user_ids(load_current_learner(home, version).model)
        assert max(map(parse_id_index, user_ids)) < 5000
    rejection = run_command("promote", "--target", contaminated_version, code=3)
    assert rejection["verdict"] == "contaminated"
    run_command("rollback", "--to", contaminated_version, code=3)


@pytest.mark.parametrize("command", ["retrain", "rebuild", "train on an export"])
def test_new_version_keeps_item_statuses(run_command, log, journal, home, tmp_path, command):
    for day in (8, 15):
        slate = None, ["private"], None, ["private"], [1.0]
        journal.append(
            [
                Decision(f"{day}", "u", START_TIMESTAMP + 86400 * day, 0, *slate),
                FeedbackRecord(f"{day}", None, [("private", 1.0)], None, True),
            ]
        )
        add_traffic(journal, CITY, 300, first_day=day)
    journal.append([ItemChange("item-3", None), ItemChange("new", {"price": 2})])
    if command == "train on an export":
        run_command("export", "--output", tmp_path / "export.parquet")
        version = run_command("train", tmp_path / "export.parquet")["version"]
        exported = Recommender.train(tmp_path / "export.parquet").model
        champion = load_current_learner(home, 1).model
        assert get_listed_item_ids(exported) == get_listed_item_ids(champion)
    else:
        arguments = ["--set", "full_cf.factors=8"] if command == "rebuild" else []
        version = run_command("retrain", *arguments)["version"]
    expected = {f"item-{number}" for number in range(20) if number != 3} | {"new"}
    assert get_listed_item_ids(load_current_learner(home, version).model) == expected


def test_held_out_share_is_of_the_retained_journal_and_split_by_offset(
    run_command, log, journal, home
):
    add_traffic(journal, CITY, 20_000)
    journal.append([Watermark()])
    save_snapshot(home)
    trim_all_traffic(journal)
    add_traffic(journal, CITY, 4000, first_day=30)
    # These requests are dated before those that are trained on.
    add_traffic(journal, CITY, 1000, first_day=20)
    result = run_command("retrain")
    assert (result["version"], result["decisions"]) == (2, 1000)


def test_row_in_the_future_is_rejected(tmp_path):
    rows = make_check_in_log(100).to_pylist()
    rows[-1]["timestamp"] = datetime.fromtimestamp(time.time() + 300 * 86400)
    with pytest.warns(match="in the future"):
        assert len(read_log(pa.Table.from_pylist(rows))) == 99


@pytest.mark.parametrize("arguments", [[], ["LOG"], ["--set", "full_cf.factors=8"], ["OTHER"]])
def test_retraining_after_a_plain_log_keeps_user_histories_and_profiles(
    run_command, journal, registry, tmp_path, arguments
):
    table = make_check_in_log(user_count=200, item_count=20)
    table = table.set_column(
        1, "item_id", pa.array(f"item-{n}" for n in table["item_id"].to_pylist())
    )
    csv.write_csv(table, tmp_path / "LOG.csv")
    csv.write_csv(table[:500], tmp_path / "OTHER.csv")
    run_command("train", tmp_path / "LOG.csv")
    journal.append([ProfileChange("ana", {"age": 31})])
    add_traffic(journal, CITY, 500, first_day=41)
    paths = {"LOG": tmp_path / "LOG.csv", "OTHER": tmp_path / "OTHER.csv"}
    run_command("retrain", *(paths.get(argument, argument) for argument in arguments))

    first, second = (load_model(registry.fetch_files(version)) for version in "12")
    assert set(get_user_ids(first)) | {"ana"} <= set(get_user_ids(second))
    assert second.state.get_user_rows(["ana"])["features.profile_vector"].any()
    items_by_user = table.to_pandas().astype(str).groupby("user_id").item_id
    frequent_items = {user: set(items.value_counts()[:4].index) for user, items in items_by_user}
    requests = [{"user_id": user, "k": 1, "timestamp": format_day(48)} for user in frequent_items]
    slates = Recommender(second, seed=0).rank_batch(requests)
    hits = [slate.item_ids[0] in frequent_items[slate.request.user_id] for slate in slates]
    assert np.mean(hits) > 0.6


def test_jobs_load_the_served_state_and_reject_a_journal_gap(
    run_command, log, journal, home, registry
):
    add_traffic(journal, CITY, 2000)
    journal.append([Watermark()])
    served_learner = save_snapshot(home)
    trim_all_traffic(journal)
    version = str(run_command("snapshot")["version"])
    assert_same_state(load_model(registry.fetch_files(version)), served_learner.model)

    registry.delete_version(version)
    (home / "snapshots").rename(home / "lost")
    add_traffic(journal, CITY, 200, first_day=15)
    for command in (["snapshot"], ["retrain"], ["evaluate", "--target", "champion"]):
        assert "no snapshot" in run_command(*command, code=2)["error"]["message"]
    run_command("train", log)
    run_command("promote", "--force")
    run_command("rollback", code=2)
    run_command("promote", "--target", 1, "--force")
    assert run_command("evaluate", "--target", "champion")["decisions"] == 200


def test_promotion_is_rejected_if_the_champion_changes_during_evaluation(
    run_command, log, registry, tmp_path, monkeypatch
):
    run_command("train", log)
    run_command("promote", "--force")
    run_command("train", write_log(tmp_path / "long.parquet", 15_000))
    later_log = write_log(tmp_path / "later.parquet", 12_000, 8)
    summarize_estimates = gate.summarize_estimates

    def roll_back_and_summarize(*arguments, **options):
        registry.set_alias("champion", "1", "a concurrent rollback")
        return summarize_estimates(*arguments, **options)

    monkeypatch.setattr(gate, "summarize_estimates", roll_back_and_summarize)
    assert "changed from version 2 to 1" in run_command("promote", later_log, code=3)["reason"]
    assert registry.get_aliases()["champion"] == "1"


def test_serving_and_release_overrides_are_not_stored_in_new_versions(
    run_command, log, journal, home, registry
):
    url = f"sqlite:///{home}/localecb.journal.db"
    create_service_config(home, "localecb", {"exploration.uniform": 0.9}, url, "127.0.0.1")
    add_traffic(journal, CITY, 500)
    for command in ("snapshot", "retrain"):
        version = run_command(command, "--set", "release.margin=0.5")["version"]
        scenario = read_scenario(registry.fetch_files(str(version)))
        assert (scenario.exploration.uniform, scenario.release.margin) == (0.005, 0.03)


@pytest.mark.parametrize("command", ["train", "retrain"])
def test_newest_item_attributes_win_between_table_and_journal(
    run_command, log, journal, home, tmp_path, command
):
    journal.append([ItemChange(f"item-{number}", {"price": "put"}) for number in range(3)])
    time.sleep(0.02)
    (tmp_path / "items.csv").write_text("item_id,price\nitem-0,table\nitem-1,table\n")
    time.sleep(0.02)
    journal.append([ItemChange("item-1", {"price": "later put"})])
    add_traffic(journal, CITY, 500)
    version = run_command(command, log, "--set", f"items.path={tmp_path}/items.csv")["version"]
    catalogue = load_current_learner(home, version).model.catalogue
    prices = [
        catalogue.entries[catalogue.arms.rows[f"item-{n}"]].attributes["price"] for n in range(3)
    ]
    assert prices == ["table", "later put", "put"]


def test_overlapping_exports_and_logs_count_each_impression_once(
    run_command, log, journal, home, tmp_path
):
    (tmp_path / "exports").mkdir()
    for day in (8, 15):
        add_traffic(journal, CITY, 300, first_day=day)
        run_command("export", "--output", tmp_path / f"exports/{day}.parquet")
    assert len(read_log(tmp_path / "exports")) == 2 * 600

    csv.write_csv(pq.read_table(tmp_path / "exports/15.parquet"), tmp_path / "unmarked.csv")
    add_traffic(journal, CITY, 100, first_day=22)
    no_decay_arguments = "--set", "reward.half_life_days=1e9"
    for command in ("train", "retrain"):
        version = run_command(
            command,
            tmp_path / "unmarked.csv",
            *no_decay_arguments,
            "--set",
            "reward.position_bias=[1]",
        )["version"]
        learner = load_current_learner(home, version)
        learner.learn_block()
        assert count_impressions(learner.model) == pytest.approx(2 * 700)


def test_off_policy_intervals_stay_inside_the_reward_range(run_command, log, tmp_path):
    result = run_command(
        "evaluate", write_log(tmp_path / "few.parquet", 15, 8), "--target", "champion"
    )
    assert all(0 <= row["low"] <= row["value"] <= row["high"] <= 1 for row in result["estimates"])


def test_mlflow_records_the_training_data_and_the_verdict(
    run_command, log, journal, registry, tmp_path
):
    add_traffic(journal, CITY, 500)
    version = str(run_command("retrain", write_log(tmp_path / "food.parquet", 400))["version"])
    description = registry.list_versions()[version].description
    assert description.startswith("Trained on 800 rows of food.parquet, and on the journal")

    run_command("buckets", "main=50%:champion", f"canary=50%:{version}")
    experiment = {"first_day": 15, "experiment_id": start_traffic_experiment(registry, journal)}
    add_traffic(journal, CITY, 1000, **experiment)
    add_traffic(
        journal, CITY, 1000, "canary", version, click_rate_factor=3, first_user=500, **experiment
    )
    tags = registry.client.get_run(run_command("promote", "--target", version)["run_id"]).data.tags
    assert (tags["verdict"], tags["outcome"]) == ("better", "promoted")

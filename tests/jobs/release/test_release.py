"""The commands `evaluate`, `buckets`, `promote`, `rollback`, `export` and `transfer`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import vowpalwabbit
from estimators.bandits import ips, snips
from pyarrow import csv

from localecb import City, read_log
from localecb.journal.records import Erasure
from localecb.model.serialization import load_model
from localecb.online.learner import Learner
from localecb.simulation.city import START_TIMESTAMP
from localecb.storage.registry import Registry
from support import faults
from support.data import DATA_DIRECTORY, requires_public_data
from support.processes import Service, wait_until
from support.traffic import add_traffic, start_traffic_experiment

CITY = City(users=150, items=20, venues=60)


def write_log(path, visit_count, first_day, k=2, *, shuffles_items=False):
    """Write a week of random slates. `shuffles_items` makes rewards independent of the items."""
    rng = np.random.default_rng(first_day)
    table = CITY.log(CITY.visits(visit_count, first_day, 7, rng), k, rng)
    if shuffles_items:
        table = table.set_column(1, "item_id", table["item_id"].take(rng.permutation(len(table))))
    pq.write_table(table, path)
    return path


@pytest.fixture
def two_versions(run_command, tmp_path):
    """A `Registry` whose champion was trained on noise, and its challenger on real clicks."""
    run_command("train", write_log(tmp_path / "noise.parquet", 4000, 0, shuffles_items=True))
    run_command("train", write_log(tmp_path / "real.parquet", 15_000, 0))
    return Registry(tmp_path / "home", "localecb")


def get_estimates(result):
    return {row["estimator"]: row for row in result["estimates"]}


def test_evaluating_the_logging_policy_gives_the_logged_mean(run_command, tmp_path):
    log = write_log(tmp_path / "log.parquet", 5000, 8, k=1)
    result = run_command("evaluate", log, "--target", "uniform")
    mean = pq.read_table(log)["reward"].to_numpy().mean()
    assert [get_estimates(result)[name]["value"] for name in ("ips", "snips")] == pytest.approx(
        [mean, mean]
    )
    assert (result["effective_sample_size"], result["overlap"]) == pytest.approx((5000, 1))


def test_ips_and_snips_agree_with_vw_estimators(run_command, tmp_path):
    rng, probabilities = np.random.default_rng(0), np.array([0.5, 0.3, 0.15, 0.05])
    items = rng.choice(4, 2000, p=probabilities)
    rewards = (rng.random(2000) < 0.1 + items / 10).astype(float)
    columns = {
        "user_id": np.arange(2000) % 90,
        "item_id": items,
        "timestamp": START_TIMESTAMP + np.arange(2000.0),
    }
    pq.write_table(
        pa.table(columns | {"reward": rewards, "propensity": probabilities[items]}),
        tmp_path / "log.parquet",
    )
    estimates = get_estimates(
        run_command("evaluate", tmp_path / "log.parquet", "--target", "uniform")
    )
    for name, reference_estimator in (("ips", ips.Estimator()), ("snips", snips.Estimator())):
        for item, reward in zip(items, rewards, strict=True):
            reference_estimator.add_example(p_log=probabilities[item], r=reward, p_pred=1 / 4)
        assert estimates[name]["value"] == pytest.approx(reference_estimator.get(), rel=1e-9)


@requires_public_data
def test_open_bandit_intervals_from_the_thompson_log_cover_the_random_log_reward(run_command):
    result = run_command(
        "evaluate",
        DATA_DIRECTORY / "open-bandit/bts.csv.gz",
        "--scenario",
        "open-bandit",
        "--target",
        "uniform",
    )
    random_log = read_log(DATA_DIRECTORY / "open-bandit/random.csv.gz", "open-bandit")
    true_reward = random_log.rewards.mean()
    assert all(row["low"] <= true_reward <= row["high"] for row in result["estimates"])


def test_promote_moves_aliases_only_if_the_gate_allows_or_it_is_forced(
    run_command, two_versions, tmp_path
):
    assert (
        "after the target's training"
        in run_command("promote", tmp_path / "real.parquet", code=3)["reason"]
    )
    assert (
        run_command("promote", write_log(tmp_path / "few.parquet", 150, 8), code=3)["verdict"]
        == "cannot tell"
    )
    later_log = write_log(tmp_path / "later.parquet", 12_000, 8)
    assert (
        run_command("promote", later_log, "--set", "release.diversity_floor=5", code=3)["verdict"]
        == "too narrow"
    )
    assert two_versions.get_aliases() == {"champion": "1", "challenger": "2"}
    assert run_command("promote", later_log)["verdict"] == "better"
    assert two_versions.get_aliases() == {"champion": "2", "previous": "1"}
    assert run_command("promote", later_log, "--target", "1", code=3)["verdict"] == "worse"

    assert run_command("rollback")["version"] == 1
    run_command("rollback", code=3)
    assert run_command("promote", "--target", "2", "--force")["promoted"]
    alias_changes = [
        json.loads(value)
        for key, value in two_versions.get_version_tags("2").items()
        if key.startswith("made champion")
    ]
    assert "not judged: --force" in [change["evidence"] for change in alias_changes]
    assert all(change["by"] and change["run"] for change in alias_changes)


def test_evaluate_is_inconclusive_for_a_target_with_no_overlap(run_command, two_versions, tmp_path):
    table = pq.read_table(write_log(tmp_path / "log.parquet", 3000, 8))
    unknown_item_ids = pa.array([f"other {item}" for item in table["item_id"].to_pylist()])
    pq.write_table(table.set_column(1, "item_id", unknown_item_ids), tmp_path / "log.parquet")
    result = run_command("evaluate", tmp_path / "log.parquet", "--target", "challenger")
    assert (result["verdict"], result["overlap"], len(result["estimates"])) == ("cannot tell", 0, 4)


def test_conclusive_bucket_verdict_overrides_the_off_policy_verdict(
    run_command, two_versions, journal
):
    assert "100%" in run_command("buckets", "main=50%:champion", code=2)["error"]["message"]
    run_command("buckets", "main=50%:champion", "canary=50%:challenger")
    experiment = {"experiment_id": start_traffic_experiment(two_versions, journal)}
    clicks = (
        add_traffic(journal, CITY, 6000, **experiment),
        add_traffic(
            journal, CITY, 6000, "canary", "2", click_rate_factor=0.4, first_user=500, **experiment
        ),
    )
    canary = run_command("status")["buckets"][1]
    assert canary["lift"]["value"] == pytest.approx(clicks[1].mean() / clicks[0].mean() - 1)
    assert run_command("evaluate", "--target", "challenger")["verdict"] == "better"
    rejection = run_command("promote", code=3)
    assert (rejection["verdict"], "bucket canary" in rejection["reason"]) == ("worse", True)


def test_export_is_readable_by_train_and_by_vowpal_wabbit(
    run_command, two_versions, journal, tmp_path
):
    clicks = add_traffic(journal, CITY, 500)
    journal.append([Erasure("user-0")])
    exported = run_command("export", "--output", tmp_path / "export.parquet")
    log = read_log(tmp_path / "export.parquet")
    assert 950 < len(log) == exported["rows"] < 1000
    assert ("user-0" in log.user_ids, log.scenario.columns.context) == (False, ["area"])
    assert log.rewards.sum() <= clicks.sum()

    version = str(run_command("train", tmp_path / "export.parquet")["version"])
    learner = Learner.from_model(load_model(two_versions.fetch_files(version)), journal)
    learner.replay_journal(journal)
    assert learner.model.block_count == 0
    assert log.item_attributes.keys() == {f"item-{n}" for n in range(20)}
    run_command("evaluate", "--target", version, code=2)

    run_command("export", "--output", tmp_path / "export.dsjson")
    workspace = vowpalwabbit.Workspace(
        f"--cb_explore_adf --dsjson --quiet -d {tmp_path}/export.dsjson"
    )
    assert workspace.get_weighted_examples() == len(log)
    dsjson_log = read_log(tmp_path / "export.dsjson")
    assert (dsjson_log.item_ids, dsjson_log.user_ids, dsjson_log.rewards.sum()) == (
        log.item_ids,
        log.user_ids,
        log.rewards.sum(),
    )


def test_transfer_adds_a_batch_from_other_interfaces_once(
    run_command, two_versions, journal, tmp_path
):
    rng = np.random.default_rng(0)
    csv.write_csv(CITY.generate_links(rng), tmp_path / "links.csv")
    pq.write_table(
        CITY.generate_interface_log(CITY.visits(800, 8, 1, rng), 3, rng),
        tmp_path / "monday.parquet",
    )
    arguments = "transfer", tmp_path / "monday.parquet", "--set", "interfaces.links=links.csv"
    first, second = run_command(*arguments), run_command(*arguments)
    assert (first["added"], second["added"]) == (first["outcomes"], 0)
    learner = Learner.from_model(load_model(two_versions.fetch_files("1")), journal)
    count_before = learner.model.state.get_arrays()["history.overall_rates"][:, -1, 1].sum()
    learner.replay_journal(journal)
    assert (
        learner.model.state.get_arrays()["history.overall_rates"][:, -1, 1].sum()
        > count_before + first["added"] / 3
    )


def test_service_follows_promotion_and_rollback_under_load(run_command, two_versions, tmp_path):
    home = tmp_path / "home"
    with (
        Service(home, *faults.SETTINGS) as service,
        faults.LoadGenerator(service.url, seed=2) as load,
    ):

        def wait_until_served(version):
            wait_until(
                lambda: service.client.status()["model_version"] == version,
                30,
                f"version {version}",
            )
            assert service.client.rank("anyone", 1)["model_version"] == version

        run_command("promote", "--force")
        wait_until_served("2")
        run_command("rollback")
        wait_until_served("1")

        run_command("train", tmp_path / "noise.parquet")
        (two_versions.fetch_files("3") / "items.parquet").write_text("damaged")
        run_command("promote", "--force", code=2)
        two_versions.client.set_registered_model_alias("localecb", "champion", "3")
        wait_until(lambda: "3" in service.client.status()["failures"], 30, "the failure")
        assert service.client.status()["model_version"] == "1"

        run_command("rollback", "--to", "1")
        run_command(
            "buckets", "learn=40%:champion", "deploy=40%:champion:frozen", "control=20%:holdout"
        )
        wait_until(lambda: len(service.client.status()["versions"]) == 3, 30, "the buckets")
        requests = [
            {"user_id": n, "k": 2, "candidates": ["item-9", "item-3", "item-5"]} for n in range(500)
        ]
        first, second = service.client.rank_batch(requests), service.client.rank_batch(requests)
        is_holdout = [ranking["model_version"] is None for ranking in first]
        assert is_holdout == [ranking["model_version"] is None for ranking in second]
        assert 70 < sum(is_holdout) < 130
        assert [item["item_id"] for item in first[is_holdout.index(True)]["items"]] == [
            "item-9",
            "item-3",
        ]

        def assert_single_bucket_serves(target, version):
            run_command("buckets", f"all=100%:{target}")
            # Polling with no delay detects a status that changes before the rankings do.
            wait_until(
                lambda: service.client.status()["versions"][0]["version"] == version, poll_seconds=0
            )
            assert service.client.rank_batch(requests[:1])[0]["model_version"] == version

        for _ in range(4):
            assert_single_bucket_serves("holdout", None)
            assert_single_bucket_serves("champion:frozen", "1")
    assert (load.failed_ranking_count, dict(load.degraded_counts)) == (0, {})

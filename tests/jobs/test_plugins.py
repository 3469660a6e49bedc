"""Ranker plug-ins in a real service, and versions whose plug-in is missing or raises."""

import pytest
from pyarrow import parquet

from localecb import Recommender
from localecb.journal.records import ServingSettings
from localecb_serve.problems import Problem
from support.data import make_impression_log
from support.homes import load_current_learner
from support.plugins import EXAMPLE_PACKAGES, use_plugins
from support.processes import Service, wait_until

ITEM_IDS = [f"item-{i}" for i in range(6)]
EXAMPLE_NAMES = [package.name for package in EXAMPLE_PACKAGES]


@pytest.fixture
def train_version(tmp_path, run_command):
    """A function that registers a version with the named plug-ins, and any further arguments."""
    parquet.write_table(make_impression_log(500), tmp_path / "log.parquet")

    def train_with_plugins(ranker_names, *arguments, code=0):
        weights = [f"--set=ensemble.weights.{name}=0.25" for name in ranker_names]
        return run_command("train", tmp_path / "log.parquet", *weights, *arguments, code=code)

    return train_with_plugins


def get_scores(items):
    return {item["item_id"]: item["score"] for item in items}


def send_clicks(client, request_count):
    """Send decisions in which every user is shown all items, and clicks only `item-0`."""
    for _ in range(request_count // 20):
        requests = [{"user_id": f"u{i}", "k": 6, "candidates": ITEM_IDS} for i in range(20)]
        client.feedback_batch(
            {
                "decision_id": ranking["decision_id"],
                "rewards": [
                    {"item_id": item["item_id"], "reward": float(item["item_id"] == "item-0")}
                    for item in ranking["items"]
                ],
                "final": True,
            }
            for ranking in client.rank_batch(requests)
        )


def test_commands_reject_a_version_whose_plugin_is_missing_or_raises(
    train_version, run_command, registry, journal, plugin_directory, fault_file
):
    def assert_version_2_is_rejected(message):
        for command in (
            ["promote", "--target", "2", "--force"],
            ["rollback", "--to", "2"],
            ["buckets", "a=0.5:champion", "b=0.5:2"],
        ):
            assert message in run_command(*command, code=2)["error"]["message"], command
        assert registry.get_aliases() == {"champion": "1", "challenger": "2"}

    train_version([])
    with use_plugins(plugin_directory):
        train_version(["faulty"])
        fault_file.write_text("update")
        assert "'faulty' failed in update" in train_version(["faulty"], code=2)["error"]["message"]
        assert_version_2_is_rejected("ranker 'faulty' failed in update: ZeroDivisionError")
    assert_version_2_is_rejected("ranker 'faulty' (localecb_faulty:Faulty) is not installed")
    journal.append([ServingSettings({"faulty.alpha": 1, "serving.replicas.faulty": [1, 2]})])
    run_command("snapshot")
    run_command("status")
    run_command("compact")
    train_version([])
    run_command("promote", "--force")
    assert registry.get_aliases()["champion"] == "3"


def test_service_runs_plugins_and_keeps_a_working_version(
    train_version, home, registry, plugin_directory, fault_file
):
    def rank_alone(ranker_name):
        return client.rank("u1", 6, candidates=ITEM_IDS, timestamp=timestamp, ranker=ranker_name)

    def wait_for_failure(version):
        return wait_until(lambda: client.status()["failures"].get(version), 120, "the failure")

    timestamp = "2024-06-01T12:00:00+02:00"
    with use_plugins(plugin_directory):
        train_version(EXAMPLE_NAMES, "--set=two_tower.train_every=200")
        train_version(["faulty"])
        train_version(["faulty"], "--set=seed=1")
        with Service(home, "shards=3") as service:
            client = service.client
            for name in EXAMPLE_NAMES:
                assert service.find_processes(f"ServeReplica:localecb:{name}"), name
            initial_scores = {name: get_scores(rank_alone(name)["items"]) for name in EXAMPLE_NAMES}
            assert_learns_like_one_process(service, rank_alone, initial_scores, timestamp)

            # An alias that is moved by hand bypasses the check in `promote`.
            fault_file.write_text("predict")
            registry.set_alias("champion", "2", "moved by hand")
            assert "ranker 'faulty' failed in predict" in wait_for_failure("2")
            assert client.rank("u1")["model_version"] == "1"

            fault_file.write_text("")
            registry.set_alias("champion", "3", "moved by hand")
            wait_until(lambda: client.rank("u1")["model_version"] == "3", 120, "version 3")
            fault_file.write_text("predict")
            ranking = client.rank("u1", 5)
            assert (len(ranking["items"]), ranking["degraded"]) == (5, ["faulty"])
            with pytest.raises(Problem, match="ranker 'faulty' failed in predict") as error:
                rank_alone("faulty")
            assert error.value.status == 500


def assert_learns_like_one_process(service, rank_alone, initial_scores, timestamp):
    send_clicks(service.client, 300)
    wait_until(lambda: service.client.status()["learned"] == 300, 120, "the learner")
    local = Recommender(load_current_learner(service.home).model)
    for name, scores in initial_scores.items():
        ranking = rank_alone(name)
        expected = local.rank("u1", 6, candidates=ITEM_IDS, timestamp=timestamp, ranker=name)
        served_scores = get_scores(ranking["items"])
        assert not ranking.get("degraded")
        assert served_scores == pytest.approx(get_scores(expected.items), abs=1e-4)
        assert max(served_scores, key=served_scores.get) == "item-0"
        assert served_scores["item-0"] > scores["item-0"] + 0.2


def test_service_keeps_its_version_when_the_new_champion_needs_a_missing_plugin(
    train_version, home, registry, plugin_directory
):
    train_version([])
    with use_plugins(plugin_directory):
        train_version(["affinity"])
    with Service(home, "serving.fused=true") as service:
        registry.set_alias("champion", "2", "moved by hand")
        failure = wait_until(lambda: service.client.status()["failures"].get("2"), 120, "a failure")
        assert "ranker 'affinity' (localecb_affinity:Affinity) is not installed" in failure
        assert service.client.rank("u1")["model_version"] == "1"
        send_clicks(service.client, 20)
        wait_until(lambda: service.client.status()["learned"] == 20, 60, "the learner")

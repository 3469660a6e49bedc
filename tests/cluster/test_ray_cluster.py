"""From submitted jobs to a deployed service, on three nodes. The tests depend on their order."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from pyarrow import csv

from localecb import City
from localecb.journal.store import Journal
from localecb_serve.client import Client
from support import faults
from support.cluster import API_KEY, HEAD, WORKERS, Cluster, is_reachable
from support.data import make_check_in_log
from support.processes import require_programs, run_localecb, run_server, wait_until
from support.reference import DOCS
from support.traffic import add_traffic

CITY = City(users=200, items=20)
MENU_URL = f"http://{HEAD}:8000/menu"
MONITORING_DIRECTORY = DOCS.parent / "k8s/base/monitoring"
pytestmark = [
    require_programs("weed", "prometheus", "unshare", "nsenter", "ip"),
    pytest.mark.skipif(
        os.geteuid() or [name for _, name in socket.if_nameindex()] != ["lo"],
        reason="requires root, in a private network namespace",
    ),
]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def submit_command(cluster):
    """A function that runs a command with `--submit`, and returns its JSON document."""

    def run_as_ray_job(*arguments, scenario="menu", code=0):
        arguments = *arguments, "--scenario", scenario, "--submit"
        return run_localecb(*arguments, env=cluster.client_environment, expected_exit_code=code)

    return run_as_ray_job


def make_log(visit_count, first_day):
    rng = np.random.default_rng(first_day)
    return CITY.log(CITY.visits(visit_count, first_day, 14, rng), 2, rng)


def create_menu_client():
    return Client(MENU_URL, API_KEY, timeout=20, retries=8)


def deploy_applications(cluster):
    command = [Path(sys.executable).parent / "serve", "deploy", DOCS.parent / "serve/config.yaml"]
    address = ["--address", cluster.client_environment["RAY_ADDRESS"]]
    subprocess.run([*command, *address], env=os.environ | cluster.client_environment, check=True)


def is_running(cluster):
    applications = cluster.query_dashboard("/api/serve/applications/")["applications"].values()
    assert "DEPLOY_FAILED" not in str([app["status"] for app in applications]), applications
    return [app["status"] for app in applications] == ["RUNNING"] * 2


def test_local_log_is_uploaded_and_trained_on(cluster, submit_command):
    log_path = cluster.local_directory / "small.csv"
    csv.write_csv(make_log(100, 0), log_path)
    assert submit_command("train", log_path)["alias"] == "champion"
    deploy_applications(cluster)
    assert submit_command("train", log_path, scenario="theme")["version"] == 1
    error = submit_command("train", "s3://bucket/none.csv", code=2)["error"]
    assert "no such file" in error["message"]


def test_two_applications_run_with_their_shards_on_different_nodes(cluster):
    wait_until(lambda: is_running(cluster), 400, "the applications")
    for name in ("menu", "theme"):
        ranking = Client(f"http://{HEAD}:8000/{name}", API_KEY).rank("user-1", 3)
        assert (len(ranking["items"]), ranking["degraded"]) == (3, [])
        shard_addresses = [
            address
            for actor, address in cluster.get_actor_addresses().items()
            if actor.startswith(f"{name}:") and "shard" in actor
        ]
        assert sorted(shard_addresses) == WORKERS
    assert httpx.post(f"{MENU_URL}/v1/rank", json={}).status_code == 401
    assert len(create_menu_client().rank("user-1", 3, ranker="full-cf")["items"]) == 3
    assert all(is_reachable(f"http://{worker}:8000/-/healthz") for worker in WORKERS)


def test_jobs_prepare_tune_and_promote_and_the_service_switches_version(cluster, submit_command):
    for part in range(2):
        with cluster.object_store.open_output_stream(f"bucket/raw/{part}.csv") as file:
            csv.write_csv(make_log(6000, part), file)
            file.write(b"cut,short\n")
    pq.write_table(make_log(15_000, 15), "bucket/later.parquet", filesystem=cluster.object_store)
    prepared = submit_command("prepare", "s3://bucket/raw", "--output", "s3://bucket/prepared")
    assert (prepared["rows_kept"], prepared["rows_rejected"]) == (24_000, 2)
    assert submit_command("tune", prepared["output"], "--trials", 4)["version"] == 2
    assert submit_command("promote", "s3://bucket/later.parquet")["verdict"] == "better"
    wait_until(
        lambda: create_menu_client().rank("user-1")["model_version"] == "2", 120, "version 2"
    )


def test_killing_the_learners_node_loses_no_feedback_and_serving_continues(cluster, submit_command):
    initial_reward = create_menu_client().status()["reward"]
    with faults.LoadGenerator(MENU_URL, seed=0, key=API_KEY) as load:
        wait_until(lambda: len(load.acknowledged_ids) > 200)
        assert submit_command("snapshot")["version"] == 3
        addresses = cluster.get_actor_addresses()
        cluster.kill_node(
            next(addresses[name] for name in addresses if re.match("menu:.*learner", name))
        )
        killed_at = time.monotonic()
        wait_until(lambda: len(cluster.list_alive("nodes")) == 2, 120, "Ray to detect the failure")
        wait_until(
            lambda: is_running(cluster) and not create_menu_client().status()["degraded"],
            400,
            "recovery",
        )
        print(f"recovered after {time.monotonic() - killed_at:.0f} s")
        print(f"longest pause: {load.longest_pause_seconds:.1f} s")
        print(f"{load.failed_ranking_count} calls retried; degraded: {dict(load.degraded_counts)}")
    assert load.longest_pause_seconds < 30
    expected_reward = initial_reward + faults.REWARD * len(load.acknowledged_ids)
    wait_until(
        lambda: create_menu_client().status()["reward"] >= expected_reward, 120, "the rewards"
    )
    assert create_menu_client().status()["reward"] == expected_reward


def test_recurring_jobs_are_idempotent(cluster, submit_command):
    add_traffic(
        Journal(cluster.environment["LOCALECB_JOURNAL_URL"], "menu"), CITY, 3000, first_day=30
    )
    snapshot = submit_command("snapshot", "--keep", 1)
    assert snapshot["decisions"] >= 3000
    first, second = submit_command("retrain"), submit_command("retrain")
    assert first["version"] == second["version"] == snapshot["version"] + 1
    export = submit_command("export", "--output", "s3://bucket/export.parquet")
    table = pq.read_table("bucket/export.parquet", filesystem=cluster.object_store)
    assert table.num_rows == export["rows"]


def test_model_is_trained_from_an_augmentation_in_the_object_store(cluster, submit_command):
    pq.write_table(
        make_check_in_log(500, user_count=8, item_count=5),
        "bucket/few.parquet",
        filesystem=cluster.object_store,
    )
    settings = (
        *("augment.model=HuggingFaceTB/SmolLM2-135M-Instruct", "features.day_parts=['06:00']"),
        *("augment.encoder=sentence-transformers/all-MiniLM-L6-v2", "augment.groups=1"),
        *("augment.candidates=3", "augment.choices=1"),
    )
    options = ["--output", "s3://bucket/augmented", *(f"--set={setting}" for setting in settings)]
    augmentation = submit_command("augment", "s3://bucket/few.parquet", *options, scenario="theme")
    result = submit_command("train", "s3://bucket/few.parquet", scenario=augmentation["scenario"])
    assert result["version"] == 2


def test_prometheus_loads_the_alerts_and_evaluates_the_dashboard_queries(cluster, tmp_path):
    shutil.copy(MONITORING_DIRECTORY / "alerts.yaml", tmp_path)
    (tmp_path / "key").write_text(API_KEY)
    (tmp_path / "token").write_text(cluster.environment["RAY_AUTH_TOKEN"])
    text = (MONITORING_DIRECTORY / "prometheus.yaml").read_text()
    settings = yaml.safe_load(text.replace("localecb-serve-svc", HEAD))
    settings |= {"global": {"scrape_interval": "2s"}}
    nodes = settings["scrape_configs"][1]
    nodes["static_configs"] = [{"targets": [f"{HEAD}:{nodes.pop('dns_sd_configs')[0]['port']}"]}]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    queries = [t["expr"].replace("$scenario", "menu") for panel in panels for t in panel["targets"]]

    def query_prometheus(path, **parameters):
        return httpx.get(f"http://127.0.0.1:9090/api/v1/{path}", params=parameters).json()["data"]

    with (
        run_server(
            f"prometheus --config.file {tmp_path}/prometheus.yaml "
            f"--storage.tsdb.path {tmp_path}/data --web.listen-address 127.0.0.1:9090"
        ),
        faults.LoadGenerator(MENU_URL, seed=1, key=API_KEY),
    ):
        wait_until(lambda: is_reachable("http://127.0.0.1:9090/-/ready"))
        for query in queries:
            wait_until(lambda: query_prometheus("query", query=query)["result"], description=query)  # noqa: B023
        (group,) = query_prometheus("rules")["groups"]
        scraped_names = query_prometheus("label/__name__/values")
    for rule in group["rules"]:
        metric_names = set(re.findall(r"localecb_\w+", rule["query"]))
        assert metric_names <= set(scraped_names), rule["name"]

"""Replica counts follow each deployment's CPU load."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.load import run_load
from localecb_serve.client import Client
from support.faults import create_trained_home
from support.processes import Service, wait_until


def test_composition_scales_with_its_load_and_an_idle_ranker_does_not(tmp_path):
    replica_ranges = "serving.replicas.composition=[1,2]", "serving.replicas.full-cf=[1,2]"
    bodies = [{"user_id": user, "k": 3} for user in range(500)]
    with (
        Service(create_trained_home(tmp_path), *replica_ranges) as service,
        ThreadPoolExecutor() as executor,
    ):

        def count_replicas():
            return len(service.find_processes(":LocalECB")), len(service.find_processes(":full-cf"))

        # At this rate a replica is seldom idle, though it could handle several times the load.
        run_load(service.port, bodies, 75, 64, rate=600)
        assert count_replicas() == (1, 1)

        load = executor.submit(run_load, service.port, bodies, 90, 256)
        wait_until(lambda: count_replicas() == (2, 1), 90, "a second replica")
        assert set(load.result().statuses) == {200}

        # These clients never retry, and the kernel balances their connections over both replicas.
        clients = [Client(service.url, retries=0) for _ in range(12)]

        def is_scaled_down():
            list(executor.map(Client.rank, clients))
            return count_replicas() == (1, 1)

        wait_until(is_scaled_down, 400, "the second replica to be removed", poll_seconds=0.2)
        assert is_scaled_down()
        assert service.client.status()["degraded"] == []

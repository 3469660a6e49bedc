"""Kill parts of a service under steady load, and check that no acknowledged reward is lost.

python -m support.faults [--faults 30] [--seed 0]     # from tests/, on loopback
"""

import argparse
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import pyarrow.parquet as pq

from localecb.journal.records import Decision
from localecb.journal.store import Journal
from localecb.model.serialization import load_model, read_scenario
from localecb.model.state import ModelState
from localecb.online.learner import Learner
from localecb_serve.client import Client
from localecb_serve.config.routing_table import load_routing_table
from localecb_serve.problems import Problem
from support.data import assert_same_state, make_impression_log
from support.processes import Postgres, Service, run_localecb, wait_until

SETTINGS = ("serving.snapshot_seconds=3", "reward.window_seconds=3600", "reward.combine=sum")
PROCESS_TITLES = {
    "shard": "ray::Shard",
    "learner": "ray::LearnerActor",
    "ranker": ":full-linucb",
    "composition": ":LocalECB",
}
"""For each fault that kills one process, a part of that process's title."""
FAULTS = (*PROCESS_TITLES, "postgres", "service")
REWARD = 0.25


class LoadGenerator:
    """A bounded stream of rankings, each with one reward that is retried until acknowledged."""

    def __init__(self, url, seed, key=None):
        self.acknowledged_ids = set()
        self.failed_ranking_count, self.degraded_counts = 0, Counter()
        self.longest_pause_seconds = 0.0
        self._client, self._rng = Client(url, key, retries=0), random.Random(seed)
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._send_traffic, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_requested.set()
        self._thread.join(120)

    def _send_traffic(self):
        rng = self._rng
        for _ in range(100_000):
            if self._stop_requested.wait(0.05):
                return
            requests = [
                {
                    "user_id": f"user-{rng.randrange(200)}",
                    "k": 3,
                    "context": {"area": f"area-{rng.randrange(8)}"},
                }
                for _ in range(5)
            ]
            requests = [r | {"decision_id": f"{rng.getrandbits(64):x}"} for r in requests]
            rankings = self._retry_until_success(self._rank_batch, requests)
            self.degraded_counts.update(name for r in rankings for name in r["degraded"])
            feedback_entries = [
                {
                    "decision_id": ranking["decision_id"],
                    "feedback_id": "only",
                    "rewards": [
                        {"item_id": rng.choice(ranking["items"])["item_id"], "reward": REWARD}
                    ],
                    "final": True,
                }
                for ranking in rankings
            ]
            self._retry_until_success(self._client.feedback_batch, feedback_entries)
            self.acknowledged_ids.update(entry["decision_id"] for entry in feedback_entries)

    def _rank_batch(self, requests):
        """Return the rankings. Raises `Problem` too if one of them was not committed."""
        try:
            rankings = self._client.rank_batch(requests)
        except httpx.TransportError, Problem:
            self.failed_ranking_count += 1
            raise
        if any(ranking["decision_id"] is None for ranking in rankings):
            self.degraded_counts["journal"] += 1
            raise Problem(503, "unavailable", "no journal")
        return rankings

    def _retry_until_success(self, send_batch, entries):
        started_at = time.monotonic()
        for _ in range(1500):
            try:
                return send_batch(entries)
            except httpx.TransportError, Problem:
                time.sleep(0.2)
            finally:
                elapsed_seconds = time.monotonic() - started_at
                self.longest_pause_seconds = max(self.longest_pause_seconds, elapsed_seconds)
        raise TimeoutError


def create_trained_home(directory):
    """Write `log.parquet` in `directory`, train a champion on it, and return the new home."""
    log_path, home = directory / "log.parquet", directory / "home"
    pq.write_table(make_impression_log(), log_path)
    settings = "--set", "hyperbandit.train_every=300", "--set", "semi_ts.cells=16"
    run_localecb("train", log_path, "--home", home, *settings)
    return home


def inject_fault(fault, service, postgres, load, rng):
    """Cause one of `FAULTS`, and wait until `service` has recovered and serves `load` again."""
    failed_count_before = load.failed_ranking_count
    if fault == "postgres":
        postgres.crash()
        time.sleep(1)
        postgres.start()
    elif fault == "service":
        service.kill()
        service.setting_arguments += ["--set", f"shards={rng.choice([1, 3])}"]
        service.start()
    else:
        title = PROCESS_TITLES[fault]
        processes = wait_until(lambda: service.find_processes(title), description=fault)
        target_process = rng.choice(processes)
        process_count = len(service.find_processes(title))
        target_process.kill()
        time.sleep(1)
        wait_until(
            lambda: len(service.find_processes(title)) >= process_count,
            description=f"a new {fault}",
        )
    service.wait_until_ready()
    acknowledged_count = len(load.acknowledged_ids)
    wait_until(
        lambda: len(load.acknowledged_ids) > acknowledged_count + 50 * rng.random(),
        description="traffic",
    )
    if fault not in ("composition", "service"):
        message = f"a ranking failed while the {fault} was down"
        assert load.failed_ranking_count == failed_count_before, message


def assert_nothing_lost(service, journal_url, acknowledged_ids):
    """Compare the service's snapshot with one pass over the journal in this process."""
    status, journal = service.wait_until_learned(120), Journal(journal_url, "localecb")
    assert status["learned"] == status["decisions"] == len(acknowledged_ids)
    assert status["reward"] == REWARD * len(acknowledged_ids), "a reward was lost or counted twice"
    pattern = f"snapshots/*/*/{journal.get_totals().offset:012}"
    snapshot = wait_until(lambda: next(service.home.glob(pattern), None), description="a snapshot")

    directory = Path(load_routing_table(service.home, "localecb").champion.version.directory)
    model = load_model(directory, ModelState(read_scenario(snapshot)))
    reference, decision_ids = Learner.from_model(model, journal), set()
    for batch in reference.reader.iter_batches(journal, journal.get_totals().offset):
        decision_ids |= {record.id for record in batch.records if isinstance(record, Decision)}
        reference.apply_batch(batch)
    assert decision_ids == acknowledged_ids
    assert_same_state(reference.model, load_model(snapshot))


def run_fault_sequence(faults, seed, print_line=print):
    """Inject each of `faults` into a new service under load, and return the `LoadGenerator`."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as directory, Postgres() as postgres:
        env = {"LOCALECB_JOURNAL_URL": postgres.url}
        with Service(create_trained_home(Path(directory)), *SETTINGS, env=env) as service:
            with LoadGenerator(service.url, seed) as load:
                for number, fault in enumerate(faults, 1):
                    started_at = time.monotonic()
                    inject_fault(fault, service, postgres, load, rng)
                    seconds = time.monotonic() - started_at
                    print_line(f"{number:3} {fault:12} recovered after {seconds:.0f} s")
            assert_nothing_lost(service, postgres.url, load.acknowledged_ids)
    reward_count, degraded_counts = len(load.acknowledged_ids), dict(load.degraded_counts)
    print_line(f"{reward_count} rewards learned once; degraded: {degraded_counts}")
    return load


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    fault_sequence = [FAULTS[i % len(FAULTS)] for i in range(options.faults)]
    random.Random(options.seed).shuffle(fault_sequence)
    run_fault_sequence(fault_sequence, options.seed, lambda line: print(line, flush=True))

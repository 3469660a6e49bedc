"""The simulated workload, and the measurement helpers that the speed benchmarks share."""

import contextlib
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

from localecb import City
from support.processes import run_localecb, wait_until

USER_COUNT, ARM_COUNT, CANDIDATE_COUNT = 30_000, 3215, 25
_REQUEST_COUNT = 40_960


class Workload:
    """A seeded simulated city, with 14 days of history and requests from the next day."""

    def __init__(self, arm_count=ARM_COUNT, user_count=USER_COUNT):
        self.city = City(users=user_count, items=arm_count, areas=50)
        self.rng = np.random.default_rng(0)

    def make_log(self, visit_count=USER_COUNT, k=10):
        """Return a table of `k` impressions per visit."""
        return self.city.log(self.city.visits(visit_count, 0, 14, self.rng), k, self.rng)

    def make_requests(self, candidate_count=None, request_count=_REQUEST_COUNT):
        """Return bodies that request the top 10 of the catalogue, or of `candidate_count` items."""
        bodies = self.city.build_requests(self.city.visits(request_count, 14, 1, self.rng), 10)
        for body in bodies if candidate_count else ():
            item_indices = self.rng.choice(self.city.items, candidate_count, replace=False)
            body["candidates"] = [f"item-{index}" for index in item_indices]
        return bodies

    @contextlib.contextmanager
    def create_trained_home(self):
        """Yield a temporary home with one version, trained on `make_log`."""
        with tempfile.TemporaryDirectory() as directory:
            log_path = Path(directory) / "log.parquet"
            pq.write_table(self.make_log(), log_path)
            run_localecb("train", log_path, "--home", directory)
            yield Path(directory)


def wait_for_learner(client):
    """Wait until the learner has read the entire journal, and return the seconds that it took."""
    start_time = time.perf_counter()
    wait_until(lambda: not client.status()["lag"]["batches"], 600)
    return time.perf_counter() - start_time


def measure_memory_gb(processes):
    """Return the total proportional set size of `processes`, in gigabytes."""
    total_bytes = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss
    return total_bytes / 1e9


@contextlib.contextmanager
def sample_memory(interval_seconds=2.0):
    """Yield a list that collects the gigabytes used by all descendant processes."""
    samples_gb, stop_event = [], threading.Event()

    def collect_samples():
        while not stop_event.wait(interval_seconds):
            samples_gb.append(measure_memory_gb(psutil.Process().children(recursive=True)))

    threading.Thread(target=collect_samples, daemon=True).start()
    try:
        yield samples_gb
    finally:
        stop_event.set()


def format_table(header, rows):
    """Return a Markdown table."""

    def format_cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    lines = [f"| {' | '.join(map(format_cell, row))} |" for row in [header, *rows]]
    return "\n".join([lines[0], f"|{'---|' * len(header)}", *lines[1:]])


def format_score_table(header, rows):
    """Return a Markdown table in which every float has three decimals."""
    cells = [[f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    return format_table(header, cells)

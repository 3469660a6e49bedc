"""The service's resource use: per request, per user, on a backlog, in overload and over time."""

import resource
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.load import BATCH_SIZE, group_into_batches, run_load
from benchmarks.workload import (
    CANDIDATE_COUNT,
    USER_COUNT,
    Workload,
    format_table,
    measure_memory_gb,
    sample_memory,
    wait_for_learner,
)
from support.processes import Service, run_localecb

_PROCESS_TITLES = {
    "Composition": ":LocalECB",
    "Four rankers": "ray::ServeReplica",
    "Learner": "ray::LearnerActor",
    "Two shards": "ray::Shard",
    "Ray itself": "",
}


def _group_processes(service):
    """Assign each process to the first group in `_PROCESS_TITLES` that matches its title."""
    groups, assigned_processes = {}, set()
    for name, title in _PROCESS_TITLES.items():
        groups[name] = set(service.find_processes(title)) - assigned_processes
        assigned_processes |= groups[name]
    return groups


def _get_cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _get_journal_bytes(home):
    """Count pages, because the file's size omits what is still in the write-ahead log."""
    with closing(sqlite3.connect(home / "localecb.journal.db")) as journal:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return journal.execute(query).fetchone()[0]


def _measure_costs(service, bodies):
    """Return a table of CPU and memory by process group, bytes per decision, and the rate."""
    groups, duration_seconds = _group_processes(service), 20
    initial_cpu_seconds = {name: _get_cpu_seconds(group) for name, group in groups.items()}
    initial_bytes = _get_journal_bytes(service.home)
    rate = run_load(service.port, bodies, duration_seconds, 64).entries_per_second
    wait_for_learner(service.client)
    request_count, rows = rate * duration_seconds, []
    for name, group in groups.items():
        cpu_seconds = _get_cpu_seconds(group) - initial_cpu_seconds[name]
        rows.append((name, 1000 * cpu_seconds / request_count, measure_memory_gb(group)))
    rows.append(("In all", *map(float, np.sum([row[1:] for row in rows], 0))))
    header = f"At {rate:,.0f} requests/s", "Cores per 1,000 requests/s", "GB"
    bytes_per_decision = (_get_journal_bytes(service.home) - initial_bytes) / request_count
    return format_table(header, rows), bytes_per_decision, rate


def _measure_backlog(service, bodies):
    """Suspend the learner under load; return its slots per second after, and bytes per decision."""
    (learner,) = service.find_processes("ray::LearnerActor")
    initial_slot_count = service.client.status()["slots"]
    initial_bytes = _get_journal_bytes(service.home)
    learner.suspend()
    try:
        result = run_load(service.port, group_into_batches(bodies), 8, 4, path="/v1/rank/batch")
    finally:
        learner.resume()
    start_time = time.perf_counter()
    time.sleep(1)
    wait_for_learner(service.client)
    elapsed_seconds = time.perf_counter() - start_time
    slot_count = service.client.status()["slots"] - initial_slot_count
    added_bytes = _get_journal_bytes(service.home) - initial_bytes
    return slot_count / elapsed_seconds, added_bytes / (BATCH_SIZE * result.statuses[200])


def _measure_overload(service, bodies, max_rate):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, hard_limit))
    rows, duration_seconds = [], 15
    rates = {"Before": max_rate / 2, "Overload": 3 * max_rate, "After": max_rate / 2}
    for phase, rate in rates.items():
        connection_count = 4000 if rate > max_rate else 256
        result = run_load(service.port, bodies, duration_seconds, connection_count, rate=rate)
        rejected_count = result.statuses[429]
        failed_count = result.statuses.total() - rejected_count - result.statuses[200]
        measured_rates = result.entries_per_second, rejected_count / duration_seconds
        latencies_ms = result.get_latency_ms(0.5), result.get_latency_ms(0.99)
        rows.append((phase, rate, *measured_rates, failed_count, *latencies_ms))
    header = "", "Offered/s", "Ranked/s", "Rejected/s", "Other failures", "Median ms", "p99 ms"
    return format_table(header, rows)


def build_cost_tables():
    """Measure CPU, memory and journal size at the maximum rate, then a backlog and overload."""
    workload = Workload()
    catalogue_bodies = workload.make_requests()
    candidate_bodies = workload.make_requests(CANDIDATE_COUNT)
    with workload.create_trained_home() as home, Service(home) as service:
        run_load(service.port, catalogue_bodies, 3, 64)
        cost_table, bytes_per_decision, max_rate = _measure_costs(service, catalogue_bodies)
        slots_per_second, bytes_with_candidates = _measure_backlog(service, candidate_bodies)
        overload_table = _measure_overload(service, catalogue_bodies, max_rate)
    rows = [
        ("Journal bytes per decision and its feedback", bytes_per_decision),
        ("The same with 25 candidates", bytes_with_candidates),
        ("Slot outcomes learned per second from a backlog", slots_per_second),
    ]
    journal_table = format_table(("Measured", ""), rows)
    return {"costs": cost_table, "journal": journal_table, "overload": overload_table}


def _write_log_of_all_users(workload, output_directory):
    """Write a log in which every user has a visit of three items, and return its row count."""
    city, rng = workload.city, workload.rng
    visits = city.visits(max(city.users, 100_000), 0, 14, rng)
    visits.user[: city.users] = rng.permutation(city.users)
    for start in range(0, len(visits.user), 200_000):
        chunk = city.log(visits.take(slice(start, start + 200_000)), 3, rng)
        pq.write_table(chunk.drop_columns("request_id"), output_directory / f"{start:09}.parquet")
    return 3 * len(visits.user)


def _measure_scale(user_count):
    workload = Workload(user_count=user_count)
    bodies = workload.make_requests(request_count=200_000)
    with tempfile.TemporaryDirectory() as log_directory, tempfile.TemporaryDirectory() as home:
        row_count = _write_log_of_all_users(workload, Path(log_directory))
        start_time = time.perf_counter()
        with sample_memory(1.0) as training_samples_gb:
            run_localecb("train", log_directory, "--home", home)
        training_end_time = time.perf_counter()
        with sample_memory(5.0) as serving_samples_gb, Service(home) as service:
            startup_seconds = time.perf_counter() - training_end_time
            run_load(service.port, bodies[-10_000:], 3, 64)
            rate = run_load(service.port, bodies, 30, 64).entries_per_second
        user_bytes = sum(path.stat().st_size for path in Path(home).glob("artifacts/**/users-*"))
    return (
        f"{user_count:,}",
        f"{row_count:,}",
        training_end_time - start_time,
        max(training_samples_gb),
        user_bytes / 1e9,
        startup_seconds,
        max(serving_samples_gb),
        rate,
    )


def build_scale_tables():
    """Measure training and serving with the default user count, and with 3.1 million users."""
    header = "Users", "Log rows", "Training, s", "GB", "Users on disk, GB", "Ready, s"
    rows = [_measure_scale(user_count) for user_count in (USER_COUNT, 3_100_000)]
    return {"scale": format_table((*header, "Serving, GB", "Requests/s"), rows)}


def build_soak_tables(duration_minutes=15, rate=1000):
    """Measure memory and failures at `rate` requests per second."""
    workload, memory_samples_gb, failed_count = Workload(), [], 0
    bodies = workload.make_requests(request_count=60 * rate)
    with workload.create_trained_home() as home, Service(home) as service:
        for _ in range(duration_minutes):
            statuses = run_load(service.port, bodies, 60, 256, rate=rate).statuses
            failed_count += statuses.total() - statuses[200]
            processes = [service.process, *service.find_processes()]
            memory_samples_gb.append(measure_memory_gb(processes))
    header = "Minute", *range(1, duration_minutes + 1, 2), "Failed"
    return {"soak": format_table(header, [("GB", *memory_samples_gb[::2], failed_count)])}

"""Ranking and feedback rates, in Python and over HTTP, compared with the peers."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from threadpoolctl import threadpool_limits

from benchmarks.load import BATCH_SIZE, group_into_batches, run_load
from benchmarks.peers.libraries import PEER_BUILDERS, build_peer
from benchmarks.workload import (
    ARM_COUNT,
    CANDIDATE_COUNT,
    Workload,
    format_table,
    wait_for_learner,
)
from localecb import Recommender
from localecb.storage.registry import Registry
from localecb_serve.http.server import reserve_port
from support.processes import Service, wait_until

_DURATION_SECONDS, _CONNECTION_COUNT, _BATCH_CONNECTION_COUNT = 8, 64, 8
_STANDARD_PEERS = list(PEER_BUILDERS)[:2]
"""The peers that are called as their documentation shows."""


def _measure_call_rate(function, entries, batch_size=1):
    """Return the entries per second that `function` processes in lists of `batch_size`."""
    function(entries[:1])
    start_time, entry_count = time.perf_counter(), 0
    while time.perf_counter() < start_time + 2:
        index = entry_count % len(entries)
        function(entries[index:][:batch_size] if batch_size > 1 else [entries[index]])
        entry_count += batch_size
    return entry_count / (time.perf_counter() - start_time)


@contextlib.contextmanager
def _run_peer_server(module, *arguments, worker_count=1):
    """Run `benchmarks.peers.<module>` in `worker_count` processes, and yield their port."""
    # The reservation is released, since Serve's direct ingress could not bind the port otherwise.
    with reserve_port("127.0.0.1", 0) as reservation:
        port = reservation.getsockname()[1]
    command = [sys.executable, "-m", f"benchmarks.peers.{module}", *map(str, [*arguments, port])]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "env": env}
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(subprocess.Popen(command, **options)) for _ in range(worker_count)
        ]
        for server in servers:
            stack.callback(server.terminate)
        for server in servers:
            assert "ready\n" in server.stdout, f"{module} did not start with {arguments=}"
        yield port


def _measure_batch_rate(port, bodies, duration_seconds):
    batches = group_into_batches(bodies)
    return run_load(
        port, batches, duration_seconds, _BATCH_CONNECTION_COUNT, path="/v1/rank/batch"
    ).entries_per_second


def _measure_http_rates(port, bodies, duration_seconds=_DURATION_SECONDS, includes_batches=True):
    """Return rankings per second for single requests, and for batches or None."""
    run_load(port, bodies, 1, 8)
    single_rate = run_load(port, bodies, duration_seconds, _CONNECTION_COUNT).entries_per_second
    if not includes_batches:
        return single_rate, None
    return single_rate, _measure_batch_rate(port, bodies, duration_seconds)


def _measure_peer_rates(name, arm_count, bodies):
    """Return the single and batch rates in Python, then those over HTTP."""
    with threadpool_limits(1):
        rank_requests = build_peer(name, arm_count)
        single_rate = _measure_call_rate(rank_requests, bodies)
        # Vowpal Wabbit has no batch call, and a loop over a wide catalogue would take minutes.
        has_batches = name == "MABWiser" or single_rate > 200
        batch_rate = _measure_call_rate(rank_requests, bodies, BATCH_SIZE) if has_batches else None
    with _run_peer_server("server", name, arm_count, worker_count=2) as port:
        return single_rate, batch_rate, *_measure_http_rates(port, bodies, 4, has_batches)


def _measure_python_rates(home, bodies):
    """Return the single and batch rates of ranking, then those of learning."""
    recommender = Recommender.load(Registry(home, "localecb").fetch_files("1"))
    ranked_slates = recommender.rank_batch(bodies[: 8 * BATCH_SIZE])

    def learn_slates(slates):
        recommender.learn_batch(slates, [{slate.item_ids[0]: 1} for slate in slates])

    return [
        _measure_call_rate(function, entries, batch_size)
        for function, entries in ((recommender.rank_batch, bodies), (learn_slates, ranked_slates))
        for batch_size in (1, BATCH_SIZE)
    ]


def _measure_service(service, bodies, peer_rate):
    """Return the single and batch rates, the learner's lag after each, and a row of latencies."""
    port = service.port
    run_load(port, bodies, 2, _CONNECTION_COUNT)
    single_rate = run_load(port, bodies, _DURATION_SECONDS, _CONNECTION_COUNT).entries_per_second
    single_lag_seconds = wait_for_learner(service.client)
    batch_rate = _measure_batch_rate(port, bodies, _DURATION_SECONDS)
    batch_lag_seconds = wait_for_learner(service.client)
    latencies = [
        _measure_latency_at_rate(port, bodies, rate) if rate < single_rate else None
        for rate in (single_rate / 2, 5 * peer_rate)
    ]
    latencies.append(run_load(port, bodies, 3, 1).get_latency_ms(0.5))
    return (single_rate, batch_rate), (single_lag_seconds, batch_lag_seconds), latencies


def _measure_latency_at_rate(port, bodies, rate):
    """Return a table cell with `rate`, and the median and p99 latencies in milliseconds."""
    result = run_load(port, bodies, 15, 256, rate=rate)
    return f"{rate:,.0f}/s: {result.get_latency_ms(0.5):.0f}, {result.get_latency_ms(0.99):.0f}"


def _measure_feedback_rates(service):
    bodies = [{"decision_id": f"unknown-{index}", "final": True} for index in range(8 * BATCH_SIZE)]
    results = [
        run_load(service.port, bodies, 3, _CONNECTION_COUNT, path="/v1/feedback"),
        run_load(service.port, group_into_batches(bodies), 3, 4, path="/v1/feedback/batch"),
    ]
    wait_for_learner(service.client)
    return [result.entries_per_second for result in results]


def _measure_freshness(service, bodies, rate):
    """Return the maximum seconds from acknowledged feedback to a changed ranking, at `rate`."""
    client, delays_seconds = service.client, []

    def rank_probe(probe):
        ranking = client.rank(**probe)
        return ranking["decision_id"], ranking["items"][0]["explanation"]["habits"]

    with ProcessPoolExecutor(1) as pool:
        pool.submit(int).result()  # The process takes seconds to start.
        pool.submit(run_load, service.port, bodies, 10, _CONNECTION_COUNT, rate=rate)
        time.sleep(1)
        for index in range(15):
            probe = {"user_id": f"probe {index}", "candidates": ["item-1"], "explain": True}
            decision_id, initial_contribution = rank_probe(probe)
            client.feedback(decision_id, {"item-1": 1}, final=True)
            start_time = time.perf_counter()
            # Other users' feedback changes it far less than this user's first click does.
            wait_until(lambda: abs(rank_probe(probe)[1] - initial_contribution) > 0.15)  # noqa: B023
            delays_seconds.append(time.perf_counter() - start_time)
    return max(delays_seconds)


def _build_topology_table(home, bodies, localecb_rate, localecb_median_ms):
    """Compare the default service with a fused one, and with the applications in `peers.shapes`."""
    rows = [("localecb", localecb_rate, localecb_median_ms)]
    with Service(home, "serving.fused=true") as service:
        rows += [("localecb, `serving.fused`", *_measure_rate_and_median(service.port, bodies))]
    for variant in ("tuned", "plain"):
        with _run_peer_server("shapes", variant) as port:
            rows += [(f"Trivial rankers, {variant}", *_measure_rate_and_median(port, bodies))]
    header = "25 candidates", "Requests/s", "Median ms, one connection", "localecb's ratio"
    return format_table(header, [(*row, f"{localecb_rate / row[1]:.2f}×") for row in rows])


def _measure_rate_and_median(port, bodies):
    rate = _measure_http_rates(port, bodies, includes_batches=False)[0]
    time.sleep(2)
    return rate, run_load(port, bodies, 3, 1).get_latency_ms(0.5)


def _build_comparison_row(label, localecb_rate, peer_rates):
    best_standard_rate = max(filter(None, (peer_rates[name] for name in _STANDARD_PEERS)))
    best_rate = max(filter(None, peer_rates.values()))
    ratios = (f"{localecb_rate / rate:.3g}×" for rate in (best_standard_rate, best_rate))
    return label, localecb_rate, *peer_rates.values(), *ratios


def build_tables():
    """Measure three catalogue sizes, and return the Markdown tables by their names in the docs."""
    rate_rows, latency_rows, learning_rows, tables = [], [], [], {}
    for arm_count, candidate_count in (
        (ARM_COUNT, CANDIDATE_COUNT),
        (ARM_COUNT, None),
        (32_000, None),
    ):
        workload, label = Workload(arm_count), f"{candidate_count or arm_count:,}"
        bodies = workload.make_requests(candidate_count)
        peer_rates = {name: _measure_peer_rates(name, arm_count, bodies) for name in PEER_BUILDERS}
        peer_http_rate = max(peer_rates[name][2] for name in _STANDARD_PEERS)
        with workload.create_trained_home() as home:
            python_rates = _measure_python_rates(home, bodies)
            with Service(home) as service:
                http_rates, lags, latencies = _measure_service(service, bodies, peer_http_rate)
                delay_seconds = _measure_freshness(service, bodies, http_rates[0] / 2)
                feedback_rates = _measure_feedback_rates(service)
            if candidate_count:
                tables["shapes"] = _build_topology_table(home, bodies, http_rates[0], latencies[2])
        learning_rows.append((label, *python_rates[2:], *feedback_rates, *lags, delay_seconds))
        latency_rows.append((label, *latencies))
        localecb_rates = [*python_rates[:2], *http_rates]
        for index, mode in enumerate(("Python", "Python, batches", "HTTP", "HTTP, batches")):
            mode_rates = {name: rates[index] for name, rates in peer_rates.items()}
            row = _build_comparison_row(f"{label}, {mode}", localecb_rates[index], mode_rates)
            rate_rows.append(row)
        print(f"Measured {label} arms.", file=sys.stderr)
    rate_header = "Arms", "localecb", *PEER_BUILDERS, "To the first two", "To all three"
    latency_header = (
        "Arms",
        "At half its own rate",
        "At half of ten times the first two peers' rate",
        "One connection",
    )
    learning_header = (
        *("Arms", "Python", "Python, batches", "HTTP", "HTTP, batches"),
        *("Behind after HTTP, s", "After batches, s", "Feedback shows within, s"),
    )
    return tables | {
        "rates": format_table(rate_header, rate_rows),
        "latency": format_table(latency_header, latency_rows),
        "learning": format_table(learning_header, learning_rows),
    }

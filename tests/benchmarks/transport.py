"""Compares each hand-written transport component with its stock FastAPI or Ray Serve alternative.

One real service, with four ranker deployments, a journal and a learner, handles every
measurement. Each row replaces one component, and alternates between the two variants.
"""

import contextlib
import itertools
import logging
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.load import BATCH_SIZE, group_into_batches, run_load
from benchmarks.workload import CANDIDATE_COUNT, Workload, format_table, wait_for_learner
from localecb.journal.store import get_default_journal_url
from localecb_jobs.runtime.ray_cluster import connect_to_ray
from localecb_serve.client import Client
from localecb_serve.http.server import reserve_port

_HOST = "127.0.0.1"
_ROUND_COUNT, _ROUND_SECONDS, _WARM_UP_SECONDS = 4, 1.25, 0.5
_CONNECTION_COUNT, _BATCH_CONNECTION_COUNT = 64, 4
_SERVE_BATCH_SETTINGS = list(itertools.product((0, 0.002), (1, 2)))
"""The values of `batch_wait_timeout_s` and `max_concurrent_batches` to choose from."""


class _Ports(NamedTuple):
    default: int
    fastapi: int
    proxy: int
    direct_ingress: int


class _Variant(NamedTuple):
    """A port, and the arguments of `SwitchableComposition.select_components`."""

    port: int
    uses_handles: bool = False
    serve_batch_settings: dict | None = None


class _Benchmark:
    """Measures variants of the service behind `handle`, against the default one."""

    def __init__(self, handle, default_port, bodies_by_path):
        self._handle, self._bodies_by_path = handle, bodies_by_path
        self._default = _Variant(default_port)
        self._client = Client(f"http://{_HOST}:{default_port}", timeout=60)
        self._error_count = 0

    def measure_rate(self, variant, path, duration_seconds=_ROUND_SECONDS):
        """Return the entries per second of `variant` on `path`, starting with no backlog."""
        port, uses_handles, settings = variant
        self._handle.select_components.remote(uses_handles, settings or {}).result()
        wait_for_learner(self._client)
        connection_count = _BATCH_CONNECTION_COUNT if "batch" in path else _CONNECTION_COUNT
        initial_degraded_count = _get_degraded_count(port)
        bodies = self._bodies_by_path[path]
        result = run_load(port, bodies, duration_seconds, connection_count, path=path)
        self._error_count += _get_degraded_count(port) - initial_degraded_count
        self._error_count += sum(count for code, count in result.statuses.items() if code >= 300)
        return result.entries_per_second

    def compare_variant(self, component_name, alternative_name, alternative, path):
        """Return a table row with the mean rates of the default variant and of `alternative`."""
        default_rates, alternative_rates, self._error_count = [], [], 0
        schedule = [(self._default, default_rates), (alternative, alternative_rates)]
        for variant, _ in schedule:
            self.measure_rate(variant, path, _WARM_UP_SECONDS)
        for _ in range(_ROUND_COUNT):
            for variant, rates in schedule:
                rates.append(self.measure_rate(variant, path))
            schedule.reverse()
        default_rate, alternative_rate = map(statistics.fmean, (default_rates, alternative_rates))
        ratios = [a / b for a, b in zip(default_rates, alternative_rates, strict=True)]
        print(f"Measured {alternative_name} on {path}.", file=sys.stderr)
        return (
            *(component_name, alternative_name, f"`{path}`", default_rate, alternative_rate),
            f"{default_rate / alternative_rate:.2f}×",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            self._error_count,
        )

    def compare_best_serve_batch(self, batcher_name, path):
        """Return the row for `serve.batch`, with the settings that are fastest in a first trial."""
        variants = {
            settings: self._default._replace(serve_batch_settings={batcher_name: settings})
            for settings in _SERVE_BATCH_SETTINGS
        }
        best = max(variants, key=lambda settings: self.measure_rate(variants[settings], path))
        alternative_name = f"`serve.batch` (wait {1000 * best[0]:g} ms, concurrency {best[1]})"
        return self.compare_variant("`Batcher`", alternative_name, variants[best], path)


def _get_degraded_count(port):
    """Return the total of `localecb_degraded_rankings`. A ranker that times out adds to it."""
    metrics_text = httpx.get(f"http://{_HOST}:{port}/metrics", timeout=60).text
    return sum(
        int(sample.value)
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
        if sample.name == "localecb_degraded_rankings_total"
    )


@contextlib.contextmanager
def _start_service(home):
    """Serve `home` on all four ports at once, and yield the composition's handle and the ports."""
    with contextlib.ExitStack() as stack:
        reservations = [stack.enter_context(reserve_port(_HOST, 0)) for _ in _Ports._fields]
        ports = _Ports(*(reservation.getsockname()[1] for reservation in reservations))
        # Ray reads these settings when it is imported.
        os.environ |= {
            "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
            "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(ports.direct_ingress),
            "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(ports.direct_ingress + 1),
        }
        stack.enter_context(connect_to_ray(relay_output=False))
        from ray import serve

        from benchmarks.peers.stock_components import SwitchableComposition
        from localecb_serve import application
        from localecb_serve.config.service_config import create_service_config

        logging.getLogger("ray.serve").disabled = True
        journal_url = get_default_journal_url(home, "localecb")
        config = create_service_config(home, "localecb", {}, journal_url, _HOST)
        with mock.patch.object(application, "Composition", SwitchableComposition):
            app = application.build_application(config, (_HOST, ports.default))
        # Serve binds without SO_REUSEADDR, so its two ports cannot stay reserved.
        for reservation in reservations[2:]:
            reservation.close()
        serve.start(
            http_options={"host": _HOST, "port": ports.proxy},
            logging_config={"log_level": "ERROR", "enable_access_log": False},
        )
        handle = serve.run(app, name="localecb")
        # These settings put a handle's router on the caller's event loop, but none runs here.
        handle._init(_run_router_in_separate_loop=True)
        handle.start_fastapi_server.remote(_HOST, ports.fastapi).result()
        yield handle, ports


def measure_table():
    """Run every comparison, and return the table. This process must not have imported Ray."""
    workload = Workload()
    rank_bodies = workload.make_requests(CANDIDATE_COUNT, 40 * BATCH_SIZE)
    feedback_bodies = [
        {"decision_id": f"unknown-{index}", "final": True} for index in range(8 * BATCH_SIZE)
    ]
    bodies_by_path = {
        "/v1/rank": rank_bodies,
        "/v1/feedback": feedback_bodies,
        "/v1/rank/batch": group_into_batches(rank_bodies),
    }
    with workload.create_trained_home() as home, _start_service(home) as (handle, ports):
        benchmark = _Benchmark(handle, ports.default, bodies_by_path)
        # This fills the user cache, and loads the learner's kernels.
        benchmark.measure_rate(_Variant(ports.default), "/v1/rank/batch", 4)
        comparisons = [
            ("Fast path", "FastAPI route", _Variant(ports.fastapi), "/v1/rank"),
            ("Fast path", "FastAPI route", _Variant(ports.fastapi), "/v1/feedback"),
            ("Socket RPC", "`DeploymentHandle`", _Variant(ports.default, True), "/v1/rank"),
            ("`HttpServer`", "Serve's proxy", _Variant(ports.proxy), "/v1/rank"),
            ("`HttpServer`", "Direct ingress", _Variant(ports.direct_ingress), "/v1/rank"),
        ]
        rows = list(itertools.starmap(benchmark.compare_variant, comparisons))
        rows.append(benchmark.compare_best_serve_batch("ranking", "/v1/rank"))
        rows.append(benchmark.compare_best_serve_batch("commit", "/v1/feedback"))
    header = (
        *("Component", "Alternative", "Endpoint", "Entries/s", "With the alternative"),
        *("Ratio", "Ratios of the rounds", "Failed or degraded"),
    )
    return format_table(header, rows)


def build_tables():
    """Run `measure_table` in a new process, so that Ray's settings affect no other benchmark."""
    command, tests_directory = [sys.executable, "-m", __name__], Path(__file__).parents[1]
    output = subprocess.check_output(command, text=True, cwd=tests_directory)
    return {"transport": output[output.index("| Component") :].strip()}


if __name__ == "__main__":
    print(measure_table())

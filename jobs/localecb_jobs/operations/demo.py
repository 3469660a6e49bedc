"""`demo`: prepare, train, serve and learn online, on a simulated city."""

import math
import shutil
import time
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pyarrow as pa
from pyarrow import csv

from localecb.core.jit import Flags
from localecb.core.messages import Ranking
from localecb.evaluation.replay.next_day import Metrics, average_metrics
from localecb.filesystem.directories import create_home_directory
from localecb.journal.store import get_default_journal_url
from localecb.online.buckets import CHAMPION
from localecb.pipeline.training import ProgressCallback
from localecb.release.home import Home
from localecb.simulation.city import City, Visits, parse_id_index, sample_without_replacement
from localecb_jobs.data.prepare import run_prepare
from localecb_jobs.operations.serve import create_service_config, start_service
from localecb_jobs.runtime import plots
from localecb_jobs.runtime.context import Job, Result
from localecb_jobs.runtime.ray_cluster import connect_to_ray
from localecb_jobs.training.train import run_train
from localecb_serve.client import Client
from localecb_serve.http.server import reserve_port

_MODEL_NAME, _HOST = "simulated-city", "127.0.0.1"
_SLATE_SIZE, _LOGGED_VISIT_COUNT = 3, 1500
_WEEK_COUNT, _VISITS_PER_WEEK, _BATCH_SIZE = 8, 6000, 250
_LEARNER_TIMEOUT_SECONDS = 10
_BAR_WIDTH = 30


class _DemoJob(Job):
    @cached_property
    def base_home(self) -> Home:
        """Ignores `LOCALECB_JOURNAL_URL`, so that simulated clicks never reach a shared journal."""
        journal_url = get_default_journal_url(self.home, _MODEL_NAME)
        return Home(self.home, self.settings, journal_url=journal_url)


def run_demo(job: Job) -> Result:
    """Train on a week of random slates, serve simulated traffic, and report the click rates."""
    settings = job.settings | {"name": _MODEL_NAME}
    job = _DemoJob(job.home, settings, job.result_console, job.log_console)
    simulator = _TrafficSimulator(job.scenario.seed)
    job.print_log(f"A city of {simulator.city.users:,} people and {simulator.city.items} menus.")
    log_path = _reset_demo_data(job) / "impressions.csv"
    csv.write_csv(simulator.generate_initial_log(), log_path)

    with reserve_port(_HOST, 0) as reserved_socket, connect_to_ray():
        training_result = run_train(job, run_prepare(job, str(log_path))["output"])
        job.registry.set_alias(CHAMPION, str(training_result["version"]), "the demo")
        config, port = create_service_config(job, _HOST), reserved_socket.getsockname()[1]
        with (
            start_service(job, config, _HOST, port),
            Client(f"http://{_HOST}:{port}") as client,
            job.track_progress("serving traffic", _WEEK_COUNT * _VISITS_PER_WEEK) as advance,
        ):
            weekly_rates = [
                simulator.simulate_week(week, client, advance) for week in range(1, _WEEK_COUNT + 1)
            ]
            status = client.status()
    run_id = _log_click_rates(job, weekly_rates)
    _print_summary(job, weekly_rates)
    return training_result | {
        "click_rates": weekly_rates,
        "status": status,
        "traffic_run_id": run_id,
    }


class _TrafficSimulator:
    """Generates a city's visits, and counts its clicks for the popularity baseline."""

    def __init__(self, seed: int) -> None:
        self.city, self._rng = City(seed=seed), np.random.default_rng(seed)
        self._click_counts = np.zeros(self.city.items)

    def generate_initial_log(self) -> pa.Table:
        """Return an impression log of week 0, with uniformly random slates."""
        visits = self.city.visits(_LOGGED_VISIT_COUNT, 0, 7, self._rng)
        log = self.city.log(visits, _SLATE_SIZE, self._rng)
        clicked_ids = log.filter(log["reward"].to_numpy() > 0)["item_id"].to_pylist()
        np.add.at(self._click_counts, list(map(parse_id_index, clicked_ids)), 1)
        return log

    def simulate_week(self, week: int, client: Client, advance: ProgressCallback) -> Metrics:
        """Send the visits of `week` to the service, and return each policy's true click rate."""
        visits, batch_rates = self.city.visits(_VISITS_PER_WEEK, 7 * week, 7, self._rng), []
        for start in range(0, _VISITS_PER_WEEK, _BATCH_SIZE):
            batch = visits.take(slice(start, start + _BATCH_SIZE))
            batch_rates.append(self._simulate_batch(client, batch))
            advance(_BATCH_SIZE)
            _wait_for_learner(client)
        return average_metrics(batch_rates)

    def _simulate_batch(self, client: Client, visits: Visits) -> Metrics:
        """Rank for `visits`, send back sampled clicks, and return each policy's true click rate."""
        city, visit_count = self.city, len(visits.user)
        rankings = client.rank_batch(city.build_requests(visits, _SLATE_SIZE))
        served = [[parse_id_index(i["item_id"]) for i in ranking["items"]] for ranking in rankings]
        slates = {
            "localecb": np.array(served),
            "popular": np.tile(np.argsort(-self._click_counts)[:_SLATE_SIZE], (visit_count, 1)),
            "random": sample_without_replacement(visit_count, city.items, _SLATE_SIZE, self._rng),
        }
        rates = {name: city.compute_slate_click_rates(visits, slates[name]) for name in slates}
        is_clicked = self._rng.random((visit_count, _SLATE_SIZE)) < rates["localecb"]
        np.add.at(self._click_counts, slates["localecb"][is_clicked], 1)
        client.feedback_batch(map(_make_feedback, rankings, is_clicked, strict=True))
        return {policy: float(rate.mean()) for policy, rate in rates.items()}


def _wait_for_learner(client: Client) -> None:
    """Wait until the learner has nearly caught up, since simulated hours pass in milliseconds."""
    deadline = time.monotonic() + _LEARNER_TIMEOUT_SECONDS
    # The status has no counters until the learner has responded once.
    while client.status().get("pending", math.inf) > 2 * _BATCH_SIZE:
        if time.monotonic() >= deadline:
            return
        time.sleep(0.02)


def _make_feedback(ranking: Ranking, is_clicked: Flags) -> dict[str, Any]:
    rewards = [
        {"item_id": item["item_id"], "reward": 1} for item in compress(ranking["items"], is_clicked)
    ]
    return {"decision_id": ranking["decision_id"], "rewards": rewards, "final": True}


def _reset_demo_data(job: Job) -> Path:
    """Delete an earlier demo's journal and snapshots, and return a directory for the new log."""
    for journal_file in job.home.glob(f"{_MODEL_NAME}.journal.db*"):
        journal_file.unlink()
    shutil.rmtree(job.home / "snapshots" / _MODEL_NAME, ignore_errors=True)
    create_home_directory(job.home)
    (job.home / _MODEL_NAME).mkdir(exist_ok=True)
    return job.home / _MODEL_NAME


def _log_click_rates(job: Job, weekly_rates: list[Metrics]) -> str:
    """Log `weekly_rates` to a new MLflow run, and return the run's id."""
    weeks = list(range(1, len(weekly_rates) + 1))
    with job.registry.start_run("demo traffic") as run_id:
        for week, rates in zip(weeks, weekly_rates, strict=True):
            mlflow.log_metrics(
                {f"click rate/{policy}": rate for policy, rate in rates.items()}, step=week
            )
        curves = {
            policy: (weeks, [100 * rates[policy] for rates in weekly_rates])
            for policy in weekly_rates[0]
        }
        plots.log_curves("Click rate while serving", "week", "clicks per 100 slots", curves)
    return run_id


def _print_summary(job: Job, weekly_rates: list[Metrics]) -> None:
    max_rate, rows = max(rates["localecb"] for rates in weekly_rates), []
    for week, rates in enumerate(weekly_rates, 1):
        bar = "█" * round(_BAR_WIDTH * rates["localecb"] / max_rate)
        rows.append((week, *(f"{rate:.1%}" for rate in rates.values()), bar.ljust(_BAR_WIDTH, "·")))
    job.print_table("Click rate per slot", ("week", *weekly_rates[0], ""), rows)
    home_option = "" if job.home.name == ".localecb" else f" --home {job.home}"
    job.print_result("\nTry next:")
    job.print_result(f"  localecb ui{home_option}  # these runs in MLflow")
    job.print_result(
        f"  localecb serve --set name={_MODEL_NAME}{home_option}"
        "  # the model, with all it has learned"
    )
    job.print_result("  localecb train YOUR_LOG.csv")

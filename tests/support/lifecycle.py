"""Months of simulated traffic on an injected clock, through the real jobs and maintenance.

    python -m support.lifecycle [--days 180] [--retention-days 30] [--seed 0]     # from tests/

The service's learner is driven in this process, with its own watcher, loader and maintenance.
"""

import argparse
import contextlib
import io
import json
import re
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq

from localecb import City, Recommender
from localecb.journal.records import Decision, Erasure, FeedbackRecord, ItemChange, Watermark
from localecb.journal.store import Journal, get_default_journal_url
from localecb.model.serialization import load_model
from localecb.model.state import ModelState
from localecb.online.learner import Learner
from localecb.simulation.city import START_TIMESTAMP, parse_id_index
from localecb.storage.version_store import VersionStore
from localecb_jobs.cli.main import main
from localecb_serve.config.service_config import create_service_config
from localecb_serve.learner.maintenance import run_maintenance
from localecb_serve.learner.registry_watcher import RegistryWatcher

SECONDS_PER_DAY, SLATE_SIZE, VISITS_PER_DAY, ROUNDS_PER_DAY = 86400, 3, 800, 4
INITIAL_ITEM_COUNT, PRIVATE_ITEM_ID = 30, "private-offer"
MAX_STORED_MODELS = 1 + 5 + (3 + 4 + 2) + 3 * (2 + 4)
"""The first version, registered snapshots, retrained versions, and three versions' snapshots.

Without deletion, the count would grow by six each day.
"""


@dataclass
class Outcome:
    """The measurements of a simulation. A rate is the expected click rate after the last day."""

    served_rate: float = 0.0
    reference_rate: float = 0.0
    """Of version 1 after learning all valid traffic in one pass, with no jobs or retention."""
    frozen_rate: float = 0.0
    """Of version 1 with the catalogue changes, but no traffic."""
    listed_item_ids: set = field(default_factory=set)
    expected_listed_item_ids: set = field(default_factory=set)
    files_with_erased_users: list = field(default_factory=list)
    disk_bytes: list = field(default_factory=list)
    """By day, the size of the home without MLflow's database and run records."""
    record_bytes: list = field(default_factory=list)
    journal_bytes: list = field(default_factory=list)
    model_counts: list = field(default_factory=list)
    promotion_count: int = 0
    unanswered_count: int = 0
    trimmed_decision_count: int = 0


class Simulation:
    """A home, and the traffic, commands and maintenance that run on it day by day."""

    def __init__(self, directory, days, retention_days, seed):
        self.directory, self.home, self.days = directory, directory / "home", days
        self.city, self.rng = City(users=300, items=45, seed=seed), np.random.default_rng(seed)
        self.now, self.retention_days = START_TIMESTAMP + 7 * SECONDS_PER_DAY, retention_days
        self.listed_item_ids = {f"item-{number}" for number in range(INITIAL_ITEM_COUNT)}
        self.erased_user_ids, self.outcome, self.spec = [], Outcome(), None

    def run_command(self, *arguments, expected_exit_codes=(0,)):
        """Run a command in this process, and return its JSON with its stderr and exit status."""
        output, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            exit_code = main([*map(str, arguments), "--home", str(self.home), "--json"])
        assert exit_code in expected_exit_codes, errors.getvalue()
        return json.loads(output.getvalue()) | {"stderr": errors.getvalue(), "exit_code": exit_code}

    def set_up_home(self):
        """Create the journals, train version 1, and load it as a service would."""
        self.home.mkdir()
        url = get_default_journal_url(self.home, "localecb")
        self.journal = Journal(url, "localecb")
        self.valid_journal = Journal(f"sqlite:///{self.directory}/valid.db", "localecb")
        self.journal.create_tables()
        self.valid_journal.create_tables()
        log = self.city.log(self.city.visits(3000, 0, 7, self.rng), SLATE_SIZE, self.rng)
        log = log.filter(np.isin(log["item_id"].to_pylist(), list(self.listed_item_ids)))
        pq.write_table(log, self.directory / "log.parquet")
        retention = f"serving.retention_days={self.retention_days}"
        self.run_command("train", self.directory / "log.parquet", "--set", retention)
        self.config = create_service_config(self.home, "localecb", {}, url, "127.0.0.1")
        self.store = VersionStore(self.home, "localecb", self.journal, self.config.open_registry)
        self.watcher = RegistryWatcher(self.config, self.store)
        self.sync_with_registry()
        self.frozen_model = load_model(Path(self.spec.version.directory))

    def sync_with_registry(self):
        """Reload the learner if the champion or the exclusions changed, and replay the journal."""
        self.watcher.refresh()
        if self.watcher.desired_table.champion != self.spec:
            self.spec = spec = self.watcher.desired_table.champion
            state = ModelState(self.store.get_scenario(spec.version))
            self.learner = self.store.load_learner(spec.version, state, spec.exclusions)
        self.learner.replay_journal(self.journal)

    def append_records(self, records, *, is_valid=True):
        """Append `records` to the journal, and if `is_valid` to the reference model's journal."""
        self.now += 1
        self.journal.append(records)
        if is_valid:
            self.valid_journal.append(records)

    def create_requests(self, visits):
        requests = self.city.build_requests(visits, SLATE_SIZE)
        for request in requests:
            # An erased user returns with another id, so that the user count is constant.
            request["user_id"] += "-again" * (request["user_id"] in self.erased_user_ids)
        return requests

    def serve_round(self, visits, condition):
        """`condition` is "normal", "outage" for no feedback, or "bug" for inverted rewards."""
        self.now = max(self.now, START_TIMESTAMP + SECONDS_PER_DAY * float(visits.day[-1]))
        requests = self.create_requests(visits)
        for request, random_value in zip(requests, self.rng.random(len(requests)), strict=True):
            if random_value < 0.05:
                request |= {
                    "k": SLATE_SIZE + 1,
                    "pinned": [{"item_id": PRIVATE_ITEM_ID, "position": SLATE_SIZE}],
                }
            request["deferred"] = bool(random_value > 0.9)
        recommender = Recommender(self.learner.model, seed=self.rng.integers(2**31))
        slates = recommender.rank_batch(requests)
        items = np.array(
            [list(map(parse_id_index, slate.item_ids[:SLATE_SIZE])) for slate in slates]
        )
        clicks = self.rng.random(items.shape) < self.city.compute_slate_click_rates(visits, items)
        decisions, feedback_records = [], []
        for index, slate in enumerate(slates):
            decision_id = f"{self.now}-{index}"
            decision = Decision.from_request(
                decision_id, slate.request, slate.timestamp, slate.utc_offset_minutes, slate.items
            )
            decision.version, decision.bucket = self.spec.version.number, "main"
            decision.ranker = "localecb"
            decisions.append(decision)
            # Deferred slates are prefetched, and never shown.
            if condition != "outage" and not slate.request.deferred:
                slots = np.flatnonzero(clicks[index] != (condition == "bug"))
                rewards = [(slate.item_ids[slot], 1.0) for slot in slots]
                feedback_records.append(FeedbackRecord(decision_id, None, rewards, None, True))
        for records in (decisions, feedback_records):
            self.append_records(records, is_valid=condition == "normal")
        self.now += 601
        self.append_records([Watermark()])
        self.learner.replay_journal(self.journal)

    def change_catalogue(self, day):
        """Replace 15 items over the simulation, and update five prices every day."""
        next_item_index = INITIAL_ITEM_COUNT + (day * 15) // self.days
        added_item_id = f"item-{next_item_index}"
        if added_item_id not in self.listed_item_ids and day * 15 % self.days < 15:
            retired_item_id = str(self.rng.choice(sorted(self.listed_item_ids)))
            self.listed_item_ids = self.listed_item_ids - {retired_item_id} | {added_item_id}
            self.append_records(
                [ItemChange(added_item_id, {"price": 1}), ItemChange(retired_item_id, None)]
            )
        self.append_records(
            [ItemChange(item, {"price": day}) for item in sorted(self.listed_item_ids)[:5]]
        )

    def roll_back(self, interval):
        """Exclude `interval`. If that is rejected, retry with the version that the error names."""
        times = [datetime.fromtimestamp(time, UTC).isoformat() for time in interval]
        result = self.run_command(
            "rollback", "--to", "champion", "--leave-out", *times, expected_exit_codes=(0, 3)
        )
        if result["exit_code"]:
            version = re.search(r"--to (\d+)", result["stderr"])[1]
            self.run_command("rollback", "--to", version, "--leave-out", *times)

    def run_day(self, day):
        """Serve a day of traffic, and run the scheduled jobs and the maintenance."""
        self.now = max(self.now, START_TIMESTAMP + (7 + day) * SECONDS_PER_DAY)
        outage_day, bug_day = round(0.25 * self.days), round(0.55 * self.days)
        incidents = {outage_day: "outage", outage_day + 1: "outage", bug_day: "bug"}
        condition = incidents.get(day, "normal")
        self.change_catalogue(day)
        if day % max(self.days // 12, 1) == 1:
            self.erased_user_ids.append(f"user-{len(self.erased_user_ids)}")
            self.append_records([Erasure(self.erased_user_ids[-1])])
        visits = self.city.visits(VISITS_PER_DAY, 7 + day, 1, self.rng)
        round_size = VISITS_PER_DAY // ROUNDS_PER_DAY
        day_start, unanswered_before = self.now, self.learner.join.counts.unanswered
        for start in range(0, VISITS_PER_DAY, round_size):
            self.serve_round(visits.take(slice(start, start + round_size)), condition)
            self.config.create_retention(self.store).save_snapshot(self.spec.version, self.learner)
        self.outcome.unanswered_count += self.learner.join.counts.unanswered - unanswered_before
        if condition == "bug":
            self.bug_interval = day_start, self.now
        if day == bug_day + 2:
            self.roll_back(self.bug_interval)
        self.run_command("snapshot", "--keep", 3)
        self.outcome.promotion_count += self.run_command("retrain")["promoted"]
        self.sync_with_registry()
        table = self.watcher.desired_table
        run_maintenance(self.config, self.store, table.served_specs, table.protected)
        self.measure_disk()

    def measure_disk(self):
        sizes = {path: path.stat().st_size for path in self.home.rglob("*") if path.is_file()}
        record_bytes = sum(
            size
            for path, size in sizes.items()
            if path.name.startswith("mlflow.db") or path.name == "scenario.yaml"
        )
        self.outcome.disk_bytes.append(sum(sizes.values()) - record_bytes)
        self.outcome.record_bytes.append(record_bytes)
        self.outcome.journal_bytes.append(sizes[self.home / "localecb.journal.db"])
        self.outcome.model_counts.append(sum(path.name == "model.json" for path in sizes))

    def measure_click_rate(self, model):
        visits = self.city.visits(6000, 7 + self.days, 1, np.random.default_rng(0))
        slates = Recommender(model, seed=0).rank_batch(self.create_requests(visits))
        items = np.array([list(map(parse_id_index, slate.item_ids)) for slate in slates])
        return float(self.city.compute_slate_click_rates(visits, items).mean())

    def measure_outcome(self):
        self.run_command("compact")
        outcome, model = self.outcome, self.learner.model
        outcome.listed_item_ids = {
            model.catalogue.arms.keys[arm] for arm in model.catalogue.listed_arms
        }
        outcome.expected_listed_item_ids = self.listed_item_ids
        outcome.served_rate = self.measure_click_rate(model)
        frozen_learner = Learner.from_model(self.frozen_model, self.valid_journal, learns=False)
        frozen_learner.replay_journal(self.valid_journal)
        outcome.frozen_rate = self.measure_click_rate(self.frozen_model)
        reference = Learner.from_model(self.reference_model, self.valid_journal)
        reference.replay_journal(self.valid_journal)
        outcome.reference_rate = self.measure_click_rate(reference.model)
        outcome.files_with_erased_users = find_files_with_users(self.home, self.erased_user_ids)
        outcome.trimmed_decision_count = self.journal.get_trimmed_totals().decision_count
        return outcome


def find_files_with_users(home, user_ids):
    """Return the files that contain any of `user_ids` outside the journal's erasure records."""
    matching_paths, patterns = [], [msgspec.msgpack.encode(user_id) for user_id in user_ids]
    for path in (path for path in home.rglob("*") if path.is_file()):
        if path.suffix == ".parquet":
            columns = pq.ParquetFile(path).read().to_pydict()
            has_user = not set(user_ids).isdisjoint(columns.get("user_id", ()))
        else:
            content = path.read_bytes()
            for user_id in user_ids:
                content = content.replace(msgspec.msgpack.encode(Erasure(user_id)), b"")
            has_user = any(pattern in content for pattern in patterns)
        if has_user:
            matching_paths.append(path.relative_to(home))
    return matching_paths


def run_lifecycle(directory, days, retention_days, seed, print_progress=lambda text: None):
    """Simulate `days` days in `directory`, and return the `Outcome`."""
    simulation = Simulation(directory, days, retention_days, seed)
    Journal.clock = lambda: simulation.now
    try:
        simulation.set_up_home()
        simulation.reference_model = load_model(Path(simulation.spec.version.directory))
        for day in range(days):
            simulation.run_day(day)
            outcome = simulation.outcome
            print_progress(
                f"day {day + 1:3}: version {simulation.spec.version.number:>3}, "
                f"{outcome.model_counts[-1]} stored models, {outcome.disk_bytes[-1] / 1e6:.1f} MB "
                f"with a journal of {outcome.journal_bytes[-1] / 1e6:.1f} MB, "
                f"and {outcome.record_bytes[-1] / 1e6:.2f} MB of run records"
            )
        return simulation.measure_outcome()
    finally:
        Journal.clock = None


def check_outcome(outcome):
    """Assert that reward, catalogue and erasures are correct, and that disk usage is bounded."""
    assert outcome.served_rate >= 0.97 * outcome.reference_rate
    assert outcome.reference_rate > 1.1 * outcome.frozen_rate, "learning must raise the rate"
    assert outcome.listed_item_ids == outcome.expected_listed_item_ids
    assert outcome.files_with_erased_users == []
    assert outcome.unanswered_count > 0.95 * 2 * 0.9 * VISITS_PER_DAY
    assert outcome.trimmed_decision_count > 0.5 * len(outcome.disk_bytes) * VISITS_PER_DAY
    # The number of stored models varies with the promotions, so it has a bound and no trend test.
    assert max(outcome.model_counts) <= MAX_STORED_MODELS
    model_bytes = np.subtract(outcome.disk_bytes, outcome.journal_bytes) / outcome.model_counts
    for sizes in (outcome.journal_bytes, model_bytes):
        _, middle, last = map(max, np.array_split(sizes, 3))
        assert last <= 1.1 * middle


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=180)
    parser.add_argument("--retention-days", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        result = run_lifecycle(
            Path(temp_directory),
            **vars(options),
            print_progress=lambda text: print(text, flush=True),
        )
    print({name: value for name, value in vars(result).items() if isinstance(value, int | float)})
    check_outcome(result)

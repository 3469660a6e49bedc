"""Runs the feature benchmarks through the service and in Python, each from an empty model."""

import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import candidate_features, context, feed
from benchmarks.workload import format_score_table
from localecb import Recommender
from localecb.storage.registry import Registry
from support.data import make_scenario
from support.processes import Service

REQUEST_COUNT = 2000


class ServedSlate(NamedTuple):
    decision_id: str
    item_ids: list[str]


class ServedRecommender:
    """The methods of `Recommender` that the benchmarks call, over HTTP."""

    def __init__(self, client):
        self._client, self._decision_count = client, 0
        self.put_item, self.retire_item = client.put_item, client.retire_item

    def rank(self, ranker, **fields):
        ranking = self._client.rank(ranker=None if ranker == "localecb" else ranker, **fields)
        return ServedSlate(ranking["decision_id"], [item["item_id"] for item in ranking["items"]])

    def learn(self, slate, rewards):
        """Send `rewards`, and wait until the replicas have learned them."""
        rewards = {item_id: float(reward) for item_id, reward in rewards.items()}
        self._client.feedback(slate.decision_id, rewards, final=True)
        self._decision_count += 1
        statuses = (self._client.status() for _ in range(10_000))
        assert any(status["learned"] == self._decision_count for status in statuses)


@contextmanager
def serve_empty_model():
    """Yield a `ServedRecommender` on a new service whose only version has learned nothing."""
    with tempfile.TemporaryDirectory() as home:
        scenario, directory = make_scenario(), Path(home) / "empty"
        Recommender(scenario).save(directory)
        registry = Registry(Path(home), scenario.name)
        with registry.start_run("register", scenario):
            registry.register_model(directory, "An empty model", {})
        with Service(home) as service:
            yield ServedRecommender(service.client)


def measure_feed(recommender=None):
    """Return the feed's true click rate over the whole run, as a percentage."""
    return 100 * feed.measure_localecb(request_count=REQUEST_COUNT, recommender=recommender)[0]


MEASUREMENTS = {
    "Context, splice (reward)": partial(
        context.measure_localecb, "splice", row_count=REQUEST_COUNT
    ),
    "Candidate features, shuttle (reward)": partial(
        candidate_features.measure_localecb, "shuttle", request_count=REQUEST_COUNT
    ),
    "Feed (click rate, %)": measure_feed,
}


def build_tables():
    """Return the table `service-parity`."""
    rows = []
    for title, measure in MEASUREMENTS.items():
        with serve_empty_model() as recommender:
            served, in_process = measure(recommender=recommender), measure()
        rows.append((title, in_process, served, f"{served / in_process - 1:+.1%}"))
    return {"service-parity": format_score_table(("Benchmark", "Python", "HTTP", "Change"), rows)}

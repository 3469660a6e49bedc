"""Prometheus metrics: this replica's requests, and the learner's status of the entire service."""

import secrets
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_DURATION_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_COUNTER_DESCRIPTIONS = {
    "decisions": "Rankings committed to the journal.",
    "feedback": "Feedback committed to the journal.",
    "learned": "Decisions learned.",
    "slots": "Seen slots of closed decisions.",
    "explored": "Seen slots whose item had a propensity below 0.5.",
}
_GAUGE_DESCRIPTIONS = {
    "pending": "Decisions not learned yet.",
    "reward": "Sum of the rewards of seen slots. Divide by `slots` for the reward rate.",
    "items": "Items in the catalogue.",
    "coverage": "Fraction of the catalogue shown in the current or the previous hour.",
    "feedback_outage": "1 during a feedback outage, when decisions without feedback are skipped.",
}
_JOIN_OUTCOMES = (
    *("late", "orphaned", "early", "duplicate", "repeated", "not_shown"),
    *("forced", "dropped", "unshown", "unanswered"),
)
_COMPONENTS = ("journal", "learner", "shards", "mlflow")


class Metrics:
    """One replica's metrics registry, and the collector that converts a status to metrics.

    `get_duration_histogram(endpoint, status_code)` and `get_degraded_counter(component)` return
    this replica's series for those labels.
    """

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        # Behind a load balancer, each scrape may reach a different replica.
        replica_id = secrets.token_hex(4)
        durations = Histogram(
            "localecb_request_seconds",
            "Time to handle a request.",
            ["replica", "endpoint", "status"],
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=registry,
        )
        self.get_duration_histogram = cache(partial(durations.labels, replica_id))
        degraded_rankings = Counter(
            "localecb_degraded_rankings",
            "Rankings served while a component was unavailable.",
            ["replica", "part"],
            registry=registry,
        )
        self.get_degraded_counter = partial(degraded_rankings.labels, replica_id)
        self._status: dict[str, Any] = {}
        registry.register(self)

    def render_text(self, status: dict[str, Any]) -> bytes:
        """Return all metrics in the text format. `status` is the body of `GET /v1/status`."""
        self._status = status
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of the last status. The registry calls this."""
        status = self._status
        degraded_components = status.get("degraded", ())
        down_gauge = GaugeMetricFamily(
            "localecb_down", "1 while a component is unavailable.", labels=["part"]
        )
        for component in dict.fromkeys([*_COMPONENTS, *degraded_components]):
            down_gauge.add_metric([component], component in degraded_components)
        yield down_gauge
        yield GaugeMetricFamily(
            "localecb_failed_versions",
            "Versions that did not load.",
            len(status.get("failures", ())),
        )
        # While the learner is unavailable, each replica has different cached counts.
        if "learned" not in status or "learner" in degraded_components:
            return
        # A different or reloaded version starts from other counts, so it has separate series.
        instance_id = status["instance"]
        for family_type, descriptions in (
            (CounterMetricFamily, _COUNTER_DESCRIPTIONS),
            (GaugeMetricFamily, _GAUGE_DESCRIPTIONS),
        ):
            for name, description in descriptions.items():
                family = family_type(f"localecb_{name}", description, labels=["learner"])
                family.add_metric([instance_id], status[name])
                yield family
        yield GaugeMetricFamily(
            "localecb_lag_seconds",
            "Age of the unread part of the journal.",
            status["lag"]["seconds"],
        )
        join_gauge = GaugeMetricFamily(
            "localecb_join", "Irregular outcomes of the reward join.", labels=["learner", "outcome"]
        )
        for outcome in _JOIN_OUTCOMES:
            join_gauge.add_metric([instance_id, outcome], status[outcome])
        yield join_gauge

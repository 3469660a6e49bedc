"""The learner actor: supervises a worker for each served version, and updates the replicas."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import ray

from localecb.core.tables import ArraySelection
from localecb.filesystem.directories import create_home_directory
from localecb.journal.records import Experiment, ExperimentBucket
from localecb.journal.store import JournalError
from localecb.online.experiments import start_experiment
from localecb.storage.version_store import VersionStore
from localecb_serve.config.routing_table import RoutingTable, VersionSpec
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.learner.maintenance import run_maintenance
from localecb_serve.learner.registry_watcher import RegistryWatcher, Route
from localecb_serve.learner.version_worker import VersionWorker
from localecb_serve.runtime.backoff import Backoff
from localecb_serve.runtime.named_actors import get_actor_options, kill_actors
from localecb_serve.runtime.process_tuning import lower_thread_priority, tune_for_serving
from localecb_serve.state.replication import ModelChanges, ReplicationCursor
from localecb_serve.state.shard_actor import get_shard_handle

logger = logging.getLogger(__name__)

_LONG_POLL_SECONDS = 2.0
_SUBSCRIBER_TIMEOUT_SECONDS = 3.0
"""The status does not wait for a replica whose next poll is this much overdue."""
_SUBSCRIBER_EXPIRY_SECONDS = 60.0
_DRAIN_SECONDS = 10.0
"""A replaced version worker stays this long, for the requests that are using its model."""
_LARGE_CHANGE_ARM_COUNT, _STAGGER_SECONDS = 200, 0.1
"""A change to more arms than this reaches the replicas one at a time, over this duration."""
_SHARD_TIMEOUT_SECONDS = 30.0
_MAINTENANCE_INTERVAL_SECONDS = 3600.0
_IDLE_TIMEOUT_SECONDS = 300.0
"""The learner kills the shards and itself if no replica polls for this long."""


class ReplicaUpdate(NamedTuple):
    """The learner's response to a replica's poll."""

    routes: list[Route]
    """Empty until a routing table is ready. The first is the champion's, with a share of 0."""
    changes: dict[str, ModelChanges | None]
    """For every model that the replica must keep, by instance id. None if it is up to date."""


class _Subscriber(NamedTuple):
    """The routes and cursors that a replica acknowledged in its last poll."""

    polled_at: float
    routes: list[Route]
    cursors: dict[str, ReplicationCursor]


@ray.remote(max_restarts=-1, max_concurrency=256)  # type: ignore[call-overload]
class LearnerActor:
    """The single writer of a service's learned state. After a restart it reloads every version."""

    def __init__(self, config: ServiceConfig) -> None:
        self._config = config
        self._shards = [get_shard_handle(config, index) for index in range(config.scenario.shards)]
        self._journal = config.open_journal()
        self._store = VersionStore(
            config.home, config.scenario.name, self._journal, config.open_registry
        )
        self._watcher = RegistryWatcher(config, self._store)
        self._backoffs: dict[VersionSpec, Backoff] = {}
        self._stopped_instance_ids: set[str] = set()
        """The stopped workers whose states the shards may not have freed yet."""
        self._buckets: list[ExperimentBucket] = []
        self._experiment: Experiment | None = None
        self._state_changed, self._send_lock = threading.Condition(), threading.Lock()
        self._workers: dict[str, VersionWorker] = {}
        """By instance id, including those that are loading or draining."""
        self._latest_workers: dict[VersionSpec, VersionWorker] = {}
        self._routes: list[Route] = []
        self._last_routed_at: dict[str, float] = {}
        """By instance id, for the workers that are routed or draining."""
        self._subscribers: dict[str, _Subscriber] = {}
        self._are_shards_available, self._last_polled_at = True, time.monotonic()
        create_home_directory(config.home)
        tune_for_serving()
        _run_periodically(self._watcher.refresh, 1.0)
        _run_periodically(self._reconcile_workers, 0.25)
        _run_periodically(self._run_maintenance, _MAINTENANCE_INTERVAL_SECONDS, delay_seconds=30.0)
        _run_periodically(self._kill_actors_if_idle, 10.0)

    def poll_changes(
        self,
        subscriber_id: str,
        routes: list[Route],
        cursors: dict[str, ReplicationCursor],
        selection: ArraySelection,
    ) -> ReplicaUpdate:
        """Long-poll for new routes, or for changes to the arrays in `selection`.

        The call also acknowledges that the replica is using `routes` and has reached `cursors`,
        which are keyed by instance id.
        """
        lower_thread_priority()

        def has_changes(worker: VersionWorker) -> bool:
            cursor = cursors.get(worker.instance_id)
            return cursor is None or cursor.sequence < worker.sequence

        def has_update() -> bool:
            return bool(self._routes) and (
                self._routes != routes or any(map(has_changes, self._get_routed_workers()))
            )

        with self._state_changed:
            self._last_polled_at = time.monotonic()
            self._subscribers[subscriber_id] = _Subscriber(self._last_polled_at, routes, cursors)
            self._state_changed.notify_all()
            self._state_changed.wait_for(has_update, _LONG_POLL_SECONDS)
            current_routes, workers = self._routes, self._get_routed_workers()
        with self._send_lock:
            changes = {
                worker.instance_id: (
                    worker.get_changes_since(cursors.get(worker.instance_id), selection)
                    if has_changes(worker)
                    else None
                )
                for worker in workers
            }
            # Replicas that applied a large change simultaneously would all delay their requests.
            if any(c and c.changed_arm_count > _LARGE_CHANGE_ARM_COUNT for c in changes.values()):
                time.sleep(_STAGGER_SECONDS / max(len(self._subscribers), 1))
        return ReplicaUpdate(current_routes, changes)

    def get_status(self, timeout_seconds: float = 0.0) -> dict[str, Any]:
        """Return the champion's counters and lag, the failed versions and the degraded parts.

        It waits up to `timeout_seconds` for all replicas to acknowledge the latest journal offset
        and routes. Until a routing table is ready, it has only `degraded` and `failures`.
        """
        deadline = time.monotonic() + timeout_seconds
        availability = {"mlflow": self._watcher.is_reachable, "shards": self._are_shards_available}
        degraded = [name for name, is_available in availability.items() if not is_available]
        failures = {
            spec.version.number: worker.failure
            for spec, worker in self._latest_workers.items()
            if worker.failure
        }
        status: dict[str, Any] = {"degraded": degraded, "failures": failures}
        try:
            head_offset = self._journal.get_totals().offset
        except JournalError:
            head_offset = 0
            degraded.append("journal")
        if not (routes := self._routes):
            return status
        worker = self._workers[routes[0].instance_id]
        worker.request_poll()
        with self._state_changed:
            self._state_changed.wait_for(
                lambda: worker.offset >= head_offset or worker.failure, timeout_seconds
            )
            sequence = worker.sequence
            self._state_changed.wait_for(
                lambda: (
                    self._get_acknowledged_sequence(worker) >= sequence
                    and self._are_routes_acknowledged()
                ),
                deadline - time.monotonic(),
            )
            status |= worker.get_status(self._get_acknowledged_sequence(worker))
        lag_batches = max(head_offset - worker.offset, 0)
        lag_seconds = round(max(status.pop("age_seconds"), 0.0), 3)
        if worker.failure:
            degraded.append("learner")
        status["lag"] = {"batches": lag_batches, "seconds": lag_seconds if lag_batches else 0.0}
        return status

    def _get_routed_workers(self) -> list[VersionWorker]:
        return [self._workers[instance_id] for instance_id in self._last_routed_at]

    def _get_active_subscribers(self) -> list[_Subscriber]:
        cutoff = time.monotonic() - _LONG_POLL_SECONDS - _SUBSCRIBER_TIMEOUT_SECONDS
        return [s for s in self._subscribers.values() if s.polled_at > cutoff]

    def _get_acknowledged_sequence(self, worker: VersionWorker) -> int:
        """Return the last publication of `worker` that every active replica has, or -1."""
        cursors = [s.cursors.get(worker.instance_id) for s in self._get_active_subscribers()]
        return min(
            (cursor.sequence if cursor else -1 for cursor in cursors), default=worker.sequence
        )

    def _are_routes_acknowledged(self) -> bool:
        return all(s.routes == self._routes for s in self._get_active_subscribers())

    def _notify_waiters(self) -> None:
        with self._state_changed:
            self._state_changed.notify_all()

    def _reconcile_workers(self) -> None:
        """Start the desired table's workers, route to them when all are ready, and stop others."""
        desired_table = self._watcher.desired_table
        self._check_shards()
        if desired_table is None or not self._are_shards_available:
            return
        now = time.monotonic()
        # Until the desired table has loaded, the last working one keeps running too.
        tables = [desired_table, self._watcher.last_working_table or desired_table]
        specs = tables[0].served_specs | tables[1].served_specs
        self._start_missing_workers(specs, now)
        ready_tables = [table for table in tables if all(map(self._is_ready, table.served_specs))]
        routes = self._build_routes(ready_tables[0]) if ready_tables else []
        with self._state_changed:
            if routes:
                self._routes = routes
                self._watcher.record_working_table(ready_tables[0])
            self._stop_unused_workers(specs, now)
            self._subscribers = {
                subscriber_id: subscriber
                for subscriber_id, subscriber in self._subscribers.items()
                if subscriber.polled_at > now - _SUBSCRIBER_EXPIRY_SECONDS
            }
            self._state_changed.notify_all()

    def _start_missing_workers(self, specs: set[VersionSpec], now: float) -> None:
        """Start a worker for each of `specs` that has none, or a failed one whose retry is due."""
        self._latest_workers = {
            spec: worker for spec, worker in self._latest_workers.items() if spec in specs
        }
        self._backoffs = {spec: self._backoffs.get(spec) or Backoff() for spec in specs}
        for spec, backoff in self._backoffs.items():
            worker = self._latest_workers.get(spec)
            if worker is None or (worker.failure and backoff.is_due(now, worker.uptime_seconds)):
                worker = VersionWorker(
                    spec, self._config, self._store, self._shards, self._notify_waiters
                )
                self._workers[worker.instance_id] = self._latest_workers[spec] = worker

    def _stop_unused_workers(self, specs: set[VersionSpec], now: float) -> None:
        """Stop the workers that are not routed, draining, or the latest healthy one of a spec."""
        self._last_routed_at |= {route.instance_id: now for route in self._routes}
        self._last_routed_at = {
            instance_id: routed_at
            for instance_id, routed_at in self._last_routed_at.items()
            if routed_at > now - _DRAIN_SECONDS
        }
        healthy_ids = {w.instance_id for w in self._latest_workers.values() if not w.failure}
        learning_versions = {spec.version for spec in specs if spec.learns}
        for instance_id in self._workers.keys() - self._last_routed_at.keys() - healthy_ids:
            worker = self._workers[instance_id]
            worker.request_stop(save_snapshot=worker.spec.version not in learning_versions)
            if not worker.is_running:
                del self._workers[instance_id]
                self._stopped_instance_ids.add(instance_id)

    def _is_ready(self, spec: VersionSpec) -> bool:
        worker = self._latest_workers[spec]
        return worker.is_ready and not worker.failure

    def _build_routes(self, table: RoutingTable) -> list[Route]:
        """Return the routes of `table`, or none if the journal cannot record its experiment."""
        if (buckets := [bucket for bucket, _ in table.buckets]) != self._buckets:
            try:
                self._experiment = start_experiment(self._journal, buckets)
            except JournalError:
                return []
            self._buckets = buckets
        champion = self._latest_workers[table.champion]
        routes = [Route("", 0.0, champion.instance_id, champion.spec.version.number, False, True)]
        experiment = self._experiment
        id_and_salt = (experiment.id, experiment.salt) if experiment else (None, "")
        for (name, share, _, learns), spec in table.buckets:
            worker = self._latest_workers[spec] if spec else champion
            version, is_holdout = worker.spec.version.number, spec is None
            routes.append(
                Route(name, share, worker.instance_id, version, is_holdout, learns, *id_and_salt)
            )
        return routes

    def _check_shards(self) -> None:
        """Fail the workers whose state a restarted shard has lost, and free unused states."""
        ready_workers = [worker for worker in self._workers.values() if worker.is_ready]
        # After a restart, replicas use the previous learner's states until new ones are routed.
        has_drained = self._routes and time.monotonic() > (
            self._workers[self._routes[0].instance_id].started_at + _DRAIN_SECONDS
        )
        stopped_ids = set(self._stopped_instance_ids)
        try:
            ids_by_shard = self._retain_shard_states(list(self._workers) if has_drained else None)
            if stopped_ids.intersection(chain(*ids_by_shard)):
                retained_ids = set(chain(self._workers, *ids_by_shard)) - stopped_ids
                ids_by_shard = self._retain_shard_states(list(retained_ids))
            self._stopped_instance_ids -= stopped_ids
        except ray.exceptions.RayError:
            self._are_shards_available = False
            return
        self._are_shards_available = True
        for worker in ready_workers:
            if not all(worker.instance_id in instance_ids for instance_ids in ids_by_shard):
                worker.failure = worker.failure or "a shard restarted"

    def _retain_shard_states(self, instance_ids: list[str] | None) -> list[list[str]]:
        calls = [shard.retain_states.remote(instance_ids) for shard in self._shards]
        return ray.get(calls, timeout=_SHARD_TIMEOUT_SECONDS)

    def _run_maintenance(self) -> None:
        if table := self._watcher.desired_table:
            served_specs = {*table.served_specs, *self._latest_workers}
            run_maintenance(self._config, self._store, served_specs, table.protected)

    def _kill_actors_if_idle(self) -> None:
        """Serve deletes an application's replicas, but not these detached actors."""
        if time.monotonic() > self._last_polled_at + _IDLE_TIMEOUT_SECONDS:
            kill_actors(self._config)


def _run_periodically(
    task: Callable[[], None], interval_seconds: float, delay_seconds: float = 0.0
) -> None:
    """Run `task` on a new thread after `delay_seconds`, and then repeatedly. Errors are logged."""

    def run_loop() -> None:
        time.sleep(delay_seconds)
        while True:
            try:
                task()
            except Exception:
                logger.exception("%s failed, and will be retried", task.__name__)
            # Only after the first run, which imports MLflow while the replicas wait for it.
            lower_thread_priority()
            time.sleep(interval_seconds)

    threading.Thread(target=run_loop, name=task.__name__, daemon=True).start()


def get_learner_handle(config: ServiceConfig) -> Any:
    """Return the handle of the service's learner actor, which is created if it does not exist."""
    options = get_actor_options(config, "learner", config.scenario.shards)
    return LearnerActor.options(**options).remote(config)  # type: ignore[attr-defined]

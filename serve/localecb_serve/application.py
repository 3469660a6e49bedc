"""The Serve application: the composition, named `LocalECB`, and a deployment for each ranker."""

import time
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from localecb.errors import InputError
from localecb.scenario.ranker_registry import load_ranker_class
from localecb_serve.config.routing_table import load_routing_table
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.deployments.ranker import RankerDeployment
from localecb_serve.deployments.ranking_service import RankingService
from localecb_serve.http.routes import create_app
from localecb_serve.http.server import HttpServer
from localecb_serve.learner.actor import get_learner_handle
from localecb_serve.runtime.autoscaling import CpuLoadReporter, get_replica_options

ListenAddress = tuple[str, int]

_COMMON_OPTIONS: dict[str, Any] = {
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 0.2,
}


@serve.ingress()
class Composition(CpuLoadReporter):
    """The ingress deployment. With an `address`, each replica also runs its own HTTP server."""

    _http_server: HttpServer | None = None

    async def __init__(  # type: ignore[misc]
        self,
        config: ServiceConfig,
        ranker_handles: Mapping[str, DeploymentHandle],
        address: ListenAddress | None,
    ) -> None:
        self._service = RankingService(config, ranker_handles)
        self._app = create_app(config, self._service)
        await self._service.wait_until_ready()
        if address:
            _, max_replicas = config.scenario.serving.get_replica_range("composition")
            self._http_server = HttpServer(
                self._app,
                *address,
                reuse_port=max_replicas > 1,
                timeout_seconds=config.scenario.limits.transfer_seconds,
            )

    async def __del__(self) -> None:
        """Serve awaits this before it stops a replica. It does not count our server's requests."""
        if self._http_server:
            await self._http_server.drain()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    def measure_efficiency(self) -> float:
        """Discount batch overhead: under light load, small batches would make it look busy."""
        return self._service.measure_efficiency()

    def check_health(self) -> None:
        """Raise if replication has stopped, so that Serve replaces this replica."""
        self._service.check_health()


def build_application(
    config: ServiceConfig, address: ListenAddress | None = None
) -> serve.Application:
    """Bind the composition and, unless `serving.fused`, a deployment for each ensemble ranker.

    With an `address`, the composition's replicas listen there, without Serve's proxy.
    """
    scenario, serving = config.scenario, config.scenario.serving

    def get_options(deployment_name: str) -> dict[str, Any]:
        resources = {"ray_actor_options": {"num_cpus": serving.cpus}}
        replicas = get_replica_options(*serving.get_replica_range(deployment_name))
        return _COMMON_OPTIONS | resources | replicas

    rankers = {
        name: serve.deployment(RankerDeployment)
        .options(name=name, max_ongoing_requests=64, **get_options(name))
        .bind(config, name)
        for name in ([] if serving.fused else scenario.ranker_names)
        if not load_ranker_class(name).is_signal_source
    }
    # The API sheds load itself, with its own error body, before Serve's limit is reached.
    max_calls = 4 * scenario.limits.calls
    limits: dict[str, Any] = {"max_ongoing_requests": max_calls, "max_queued_requests": max_calls}
    composition = serve.deployment(Composition).options(
        name="LocalECB", **limits | get_options("composition")
    )
    return composition.bind(config, rankers, address)


def check_shared_stores(tracking_uri: str, journal_url: str, node_count: int) -> None:
    """Raise `InputError` if several nodes would have to share a SQLite database."""
    for name, url in (("MLFLOW_TRACKING_URI", tracking_uri), ("LOCALECB_JOURNAL_URL", journal_url)):
        if node_count > 1 and url.startswith("sqlite:"):
            message = f"{node_count} nodes cannot share a SQLite file; set {name} to a server"
            raise InputError(message, name)


def check_cluster_is_available(application_name: str, port: int) -> None:
    """Raise `InputError` if the cluster's Serve has another port, or a conflicting application.

    A running Serve would ignore `port`, and would replace an application of the same name.
    """
    if (serve_port := _get_serve_client().http_config.port) != port:
        message = f"this cluster's Serve listens on {serve_port}; pass --port {serve_port}"
        raise InputError(message, "port")
    for name, details in _list_applications().items():
        if name == application_name or details["route_prefix"] == "/":
            raise InputError(
                f"this cluster already serves {name!r} at {details['route_prefix']}; "
                "delete that application first, or unset RAY_ADDRESS to serve on this machine",
                "RAY_ADDRESS",
            )


def wait_until_ready(config: ServiceConfig) -> None:
    """Wait until the application is running.

    Raises `InputError` if its deployment fails, or if a version fails to load and there is no
    saved routing table to fall back to.
    """
    learner, name = get_learner_handle(config), config.scenario.name
    while (details := _list_applications()[name])["status"] != "RUNNING":
        if details["status"] == "DEPLOY_FAILED":
            raise InputError(f"the service did not start: {details['message']}")
        status = ray.get(learner.get_status.remote())
        if "learned" not in status and not load_routing_table(config.home, name):
            for version, failure in status["failures"].items():
                raise InputError(f"version {version} did not load: {failure}")
        time.sleep(0.2)


def _list_applications() -> dict[str, Any]:
    """`serve.status()` omits route prefixes, and pickles each deployment's class at every call."""
    return _get_serve_client().get_serve_details()["applications"]


def _get_serve_client() -> Any:
    return _get_global_client()

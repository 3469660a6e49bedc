"""Placement, discovery and termination of the learner and the shards, which are named actors."""

import asyncio
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorDiedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from localecb.core.tables import compute_stable_hash
from localecb_serve.config.service_config import ServiceConfig

_NAMESPACE = "localecb"


def get_actor_options(config: ServiceConfig, role: str, actor_index: int) -> dict[str, Any]:
    """Return the Ray options that get or create the detached actor for `role`.

    It outlives the replicas, which find it by name. `actor_index` selects a node in round robin.
    """
    alive_nodes = [node for node in ray.nodes() if node["Alive"]]
    worker_nodes = [node for node in alive_nodes if node["Resources"].get("CPU")] or alive_nodes
    node_ids = sorted(node["NodeID"] for node in worker_nodes)
    node_id = node_ids[(compute_stable_hash(config.scenario.name) + actor_index) % len(node_ids)]
    return {
        "name": f"{config.actor_prefix}{role}",
        "namespace": _NAMESPACE,
        "lifetime": "detached",
        "get_if_exists": True,
        # Ray would otherwise keep a record of each of the actor's last 100,000 calls.
        "enable_task_events": False,
        "num_cpus": config.scenario.serving.cpus,
        # Ray schedules an actor that requires no resources at random, whatever its strategy.
        "memory": 1,
        # If that node is full or dead, Ray may use another.
        "scheduling_strategy": NodeAffinitySchedulingStrategy(
            node_id, soft=True, _spill_on_unavailable=True
        ),
    }


def kill_actors(config: ServiceConfig) -> None:
    """Kill the service's shards and then its learner, which may be the caller."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors if actor["namespace"] == _NAMESPACE]
    for name in sorted(names, reverse=True):
        if name.startswith(config.actor_prefix):
            ray.kill(ray.get_actor(name, _NAMESPACE))


class NamedActor:
    """An actor handle that `get_handle` replaces after the actor has died permanently."""

    def __init__(self, get_handle: Callable[[], Any]) -> None:
        self._get_handle, self._handle = get_handle, get_handle()

    async def call_method(self, method_name: str, *arguments: Any) -> Any:
        """Call the actor. After an `ActorDiedError`, the next call reaches its replacement."""
        try:
            return await getattr(self._handle, method_name).remote(*arguments)
        except ActorDiedError:
            self._handle = await asyncio.to_thread(self._get_handle)
            raise

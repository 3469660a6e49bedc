"""Autoscaling by the CPU that the replicas need.

Serve's default metric is the number of ongoing requests. It does not measure load here, because a
replica processes its whole queue as one batch, and one call may hold a thousand rankings.
"""

import time
from typing import Any

from ray.serve.config import AutoscalingContext

TARGET_LOAD_CORES = 0.5
"""A replica has one interpreter and waits for other processes, so it saturates well below 1."""


class CpuLoadReporter:
    """A mixin for a deployment class, which reports each replica's CPU load to the autoscaler."""

    _last_sample: tuple[float, float] | None = None
    """The process's CPU time and the monotonic time, in seconds, at the last report."""

    def measure_efficiency(self) -> float:
        """Return the share of the CPU time since the last call that was unavoidable."""
        return 1.0

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return the load in cores since the last call. Serve calls this periodically."""
        sample = cpu_time, now = time.process_time(), time.monotonic()
        (last_cpu_time, last_time), self._last_sample = self._last_sample or sample, sample
        cpu_seconds = self.measure_efficiency() * (cpu_time - last_cpu_time)
        return {"load": cpu_seconds / max(now - last_time, 1e-3)}


def compute_replica_count(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Return the number of replicas that would each have `TARGET_LOAD_CORES`, as Serve's policy."""
    loads = (context.aggregated_metrics or {}).get("load")
    return sum(loads.values()) / TARGET_LOAD_CORES if loads else context.target_num_replicas, {}


def get_replica_options(min_replicas: int, max_replicas: int) -> dict[str, Any]:
    """Return a deployment's options for a fixed replica count, or for autoscaling in a range."""
    if min_replicas == max_replicas:
        return {"num_replicas": min_replicas}
    return {
        "autoscaling_config": {
            "min_replicas": min_replicas,
            "max_replicas": max_replicas,
            "upscale_delay_s": 15,
            "downscale_delay_s": 300,
            "policy": {"policy_function": f"{__name__}:{compute_replica_count.__name__}"},
        }
    }

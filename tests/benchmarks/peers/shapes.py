"""Serve applications with localecb's topology, whose rankers return random scores.

`tuned` micro-batches behind direct ingress. `plain` keeps Serve's defaults, and each request calls
each ranker, which calls the shards.
"""

import asyncio
import contextlib
import os
import signal
import sys
import threading

import numpy as np
from starlette.responses import JSONResponse

from benchmarks.peers.asgi import create_json_app
from localecb_jobs.runtime.ray_cluster import connect_to_ray

_NO_CPU_RESERVATION = {"ray_actor_options": {"num_cpus": 0}}


def _build_ranking(request, scores):
    top_indices = np.argsort(-scores)[: request["k"]].tolist()
    return {"items": [{"item_id": request["candidates"][index]} for index in top_indices]}


def build_tuned_application(serve):
    """Micro-batch the requests, and call each ranker once per batch."""
    options = _NO_CPU_RESERVATION | {
        "max_ongoing_requests": 4096,
        "logging_config": {"enable_access_log": False},
    }

    @serve.deployment(**options)
    class Ranker:
        async def __call__(self, shape):
            return np.random.default_rng().random(shape)

    @serve.deployment(**options)
    @serve.ingress()
    class Composition:
        def __init__(self, *rankers):
            self._rankers = rankers

        def __serve_build_asgi_app__(self):
            return create_json_app(self.rank_batch)

        @serve.batch(max_batch_size=256, batch_wait_timeout_s=0)
        async def rank_batch(self, requests):
            shape = len(requests), len(requests[0]["candidates"])
            scores = sum(await asyncio.gather(*(ranker.remote(shape) for ranker in self._rankers)))
            return list(map(_build_ranking, requests, scores, strict=True))

    return Composition.bind(*(Ranker.options(name=f"ranker-{index}").bind() for index in range(4)))


def build_plain_application(serve):
    """Call each ranker, and from it each shard, once per request."""
    import ray

    @ray.remote(num_cpus=0)
    class Shard:
        def get_rows(self, items):
            return np.random.default_rng().random(len(items))

    shards = [
        Shard.options(lifetime="detached", name=f"shard-{index}").remote() for index in range(2)
    ]

    @serve.deployment(**_NO_CPU_RESERVATION)
    class Ranker:
        async def __call__(self, items):
            return sum(await asyncio.gather(*(shard.get_rows.remote(items) for shard in shards)))

    @serve.deployment(**_NO_CPU_RESERVATION)
    class Composition:
        def __init__(self, *rankers):
            self._rankers = rankers

        async def __call__(self, http_request):
            request = await http_request.json()
            calls = (ranker.remote(request["candidates"]) for ranker in self._rankers)
            return JSONResponse(_build_ranking(request, sum(await asyncio.gather(*calls))))

    return Composition.bind(*(Ranker.options(name=f"ranker-{index}").bind() for index in range(4)))


def main(variant, port):
    """Serve the `variant` application on `port` until SIGTERM."""
    if variant == "tuned":
        os.environ |= {
            "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
            "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
            "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        }
    else:
        os.environ |= {
            "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "1",
            "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1",
            "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",
        }
    with connect_to_ray():
        from ray import serve

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        serve.start(
            http_options={"host": "127.0.0.1", "port": 8000 if variant == "tuned" else port}
        )
        build_application = (
            build_tuned_application if variant == "tuned" else build_plain_application
        )
        serve.run(build_application(serve))
        print("ready", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

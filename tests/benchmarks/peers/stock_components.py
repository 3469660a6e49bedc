"""The real composition, with stock FastAPI and Serve components that can replace its own."""

from functools import cache
from types import SimpleNamespace

from ray import serve

from localecb_serve.application import Composition
from localecb_serve.http.routes import create_fastapi_app
from localecb_serve.http.server import HttpServer


class ServeBatcher:
    """`serve.batch` behind the `submit` method of `batcher`, with its function and size limit."""

    def __init__(self, batcher, wait_seconds, max_concurrent_batches):
        @serve.batch(
            max_batch_size=batcher._max_batch_size,
            batch_wait_timeout_s=wait_seconds,
            max_concurrent_batches=max_concurrent_batches,
        )
        async def process_calls(calls):
            items = [item for call in calls for item in call]
            results = iter(await batcher._process_batch(items, lambda: None))
            return [[next(results) for _ in call] for call in calls]

        self._process_calls = process_calls

    def submit(self, items, cost=0.0):
        """Return an awaitable of the results of `items`. `cost` is ignored."""
        return self._process_calls(items)


class SwitchableComposition(Composition):
    """Changes components between measurements, so that all of them share one warm service."""

    async def __init__(self, config, ranker_handles, address):
        await super().__init__(config, ranker_handles, address)
        service = self._service
        self._config, self._create_serve_batcher = config, cache(ServeBatcher)
        self._batcher_owners = {"ranking": service, "commit": service._journal_writer}
        self._batchers = {name: owner._batcher for name, owner in self._batcher_owners.items()}
        self._rpc_clients = service._ensemble._ranker_clients
        self._handle_clients = {
            name: SimpleNamespace(call=handle.options(method_name="_handle_request").remote)
            for name, handle in ranker_handles.items()
        }

    async def start_fastapi_server(self, host, port):
        """Serve the API without its fast path on `port`."""
        app = create_fastapi_app(self._config, self._service)
        self._fastapi_server = HttpServer(app, host, port, reuse_port=False)

    async def select_components(self, uses_handles, serve_batch_settings):
        """Call the rankers through `DeploymentHandle` if `uses_handles`, or else through RPC.

        `serve_batch_settings` maps "ranking" or "commit" to the arguments of a `ServeBatcher`
        that replaces that batcher.
        """
        clients = self._handle_clients if uses_handles else self._rpc_clients
        self._service._ensemble._ranker_clients = clients
        for name, owner in self._batcher_owners.items():
            batcher = self._batchers[name]
            if name in serve_batch_settings:
                batcher = self._create_serve_batcher(batcher, *serve_batch_settings[name])
            owner._batcher = batcher

"""The steps around every endpoint: authorization, conversion of errors, and timing."""

import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import cached_property
from typing import Any

from fastapi import Request, Response, Security, params
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from localecb.errors import RankerError
from localecb_serve.config.api_keys import ApiKeys, is_loopback
from localecb_serve.http.metrics import Metrics
from localecb_serve.http.responses import EncodedResponse
from localecb_serve.problems import Problem

logger = logging.getLogger(__name__)

# These declare a route's scope, in the OpenAPI document too. `RequestGuard` enforces it.
_BEARER_SCHEME = HTTPBearer(scheme_name="key", auto_error=False)
RANKING_SCOPE = Security(_BEARER_SCHEME, scopes=["ranking"])
ADMIN_SCOPE = Security(_BEARER_SCHEME, scopes=["admin"])


class GuardedRoute(APIRoute):
    """A route that runs inside the `RequestGuard` at `app.state.guard`."""

    @cached_property
    def required_scopes(self) -> frozenset[str]:
        """The scopes of the route's `Security` dependencies. With none, the route is public."""
        return frozenset(
            scope
            for dependency in self.dependencies
            if isinstance(dependency, params.Security)
            for scope in dependency.scopes or ()
        )

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Wrap FastAPI's handler, which resolves the parameters and calls the endpoint."""
        call_endpoint = super().get_route_handler()

        async def call_with_guard(request: Request) -> Response:
            return await request.app.state.guard.handle_request(self, call_endpoint, request)

        return call_with_guard


class RequestGuard:
    """Runs endpoints for both FastAPI and the fast path, so that they respond identically."""

    def __init__(self, api_keys: ApiKeys, metrics: Metrics) -> None:
        self._api_keys, self._metrics = api_keys, metrics

    async def handle_request(
        self,
        route: GuardedRoute,
        call_endpoint: Callable[[Request], Awaitable[Response]],
        request: Request,
    ) -> Response:
        """Authorize `request`, and return the response of `call_endpoint` or an error response.

        The duration is recorded with `route.name` as its `endpoint` label.
        """
        start_time = time.perf_counter()
        try:
            if route.required_scopes:
                self._authorize_request(request, route.required_scopes)
            response = await call_endpoint(request)
        except Problem as problem:
            response = EncodedResponse.from_problem(problem)
        except RankerError as error:
            logger.exception("A ranker failed in endpoint %s", route.name)
            response = EncodedResponse.from_problem(Problem.from_input_error(error))
        except Exception:
            logger.exception("Endpoint %s failed", route.name)
            response = EncodedResponse.from_problem(
                Problem(500, "internal", "see the service's log")
            )
        histogram = self._metrics.get_duration_histogram(route.name, response.status_code)
        histogram.observe(time.perf_counter() - start_time)
        return response

    def _authorize_request(self, request: Request, required_scopes: frozenset[str]) -> None:
        """Raise a 401 or 403 `Problem` unless the key of `request` has `required_scopes`."""
        headers = dict(request.scope["headers"])
        has_ranking_key = self._api_keys.ranking_digest is not None
        # Without a key, a web page open on this machine could otherwise call the service.
        if not has_ranking_key and (b"origin" in headers or not is_loopback(_parse_host(headers))):
            raise Problem(403, "forbidden", "browsers and other hosts need LOCALECB_API_KEY set")
        can_rank, is_admin = self._api_keys.get_permissions(headers.get(b"authorization", b""))
        if is_admin or (can_rank and "admin" not in required_scopes):
            return
        if can_rank and has_ranking_key:
            raise Problem(403, "forbidden", "this needs the admin key")
        raise Problem(401, "unauthorized", "send a valid key as Authorization: Bearer KEY")


def _parse_host(headers: dict[bytes, bytes]) -> str:
    """Return the `Host` header without its port, or the brackets of an IPv6 address."""
    host = headers.get(b"host", b"localhost").decode("latin-1")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]

"""The FastAPI routes of the HTTP API, and the ASGI application that serves them.

A route's `name` is its OpenAPI `operationId` and its `endpoint` label in the metrics. Its
docstring is its description in the OpenAPI document.
"""

from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Path, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from localecb.core.messages import AttributeMap, Feedback, Ranking, RankRequest
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.deployments.ranking_service import RankingService
from localecb_serve.http.guard import ADMIN_SCOPE, RANKING_SCOPE, GuardedRoute, RequestGuard
from localecb_serve.http.handlers import RequestHandlers
from localecb_serve.http.metrics import Metrics
from localecb_serve.http.responses import EncodedResponse
from localecb_serve.http.schemas import (
    Accepted,
    Error,
    FeedbackBatch,
    FeedbackBatchResults,
    RankBatch,
    RankBatchResults,
    describe_body,
    move_body_definitions,
)
from localecb_serve.problems import Problem

_FAST_PATHS = {"/v1/rank", "/v1/feedback"}
"""The endpoints of these paths must take only `request` and `handlers`, and return a `Response`."""

router = APIRouter(
    route_class=GuardedRoute,
    responses={"default": {"model": Error, "description": "Error"}},
    generate_unique_id_function=lambda route: route.name,
)


async def _get_handlers(request: Request) -> RequestHandlers:
    return request.app.state.handlers


Handlers = Annotated[RequestHandlers, Depends(_get_handlers)]
PathId = Annotated[str, Path(alias="id")]


@router.post(
    "/v1/rank",
    name="rank",
    dependencies=[RANKING_SCOPE],
    openapi_extra=describe_body(RankRequest),
    response_model=Ranking,
)
async def rank_slate(request: Request, handlers: Handlers) -> Response:
    """Rank a slate, and respond once the decision is committed."""
    return EncodedResponse.from_json(200, await handlers.rank_slate(request))


@router.post(
    "/v1/feedback",
    name="feedback",
    dependencies=[RANKING_SCOPE],
    openapi_extra=describe_body(Feedback),
    response_model=Accepted,
    status_code=202,
)
async def submit_feedback(request: Request, handlers: Handlers) -> Response:
    """Commit the rewards of one decision."""
    return EncodedResponse.from_json(202, await handlers.commit_feedback(request))


@router.post(
    "/v1/rank/batch",
    name="rank_batch",
    dependencies=[RANKING_SCOPE],
    openapi_extra=describe_body(RankBatch),
    response_model=RankBatchResults,
)
async def rank_batch(request: Request, handlers: Handlers) -> Response:
    """Rank many slates. An invalid entry does not affect the others."""
    return (await handlers.rank_batch(request)).build_response(200)


@router.post(
    "/v1/feedback/batch",
    name="feedback_batch",
    dependencies=[RANKING_SCOPE],
    openapi_extra=describe_body(FeedbackBatch),
    response_model=FeedbackBatchResults,
    status_code=202,
)
async def submit_feedback_batch(request: Request, handlers: Handlers) -> Response:
    """Commit the rewards of many decisions. An invalid entry does not affect the others."""
    return EncodedResponse.from_json(202, await handlers.commit_feedback_batch(request))


@router.post(
    "/v1/rankers/{name}/rank",
    name="rank_alone",
    summary="Rank With One Ranker",
    dependencies=[RANKING_SCOPE],
    openapi_extra=describe_body(RankRequest),
    response_model=Ranking,
)
async def rank_with_ranker(name: str, request: Request, handlers: Handlers) -> Response:
    """Rank a slate with the ranker `name` instead of the ensemble."""
    handlers.check_ranker_name(name)
    return EncodedResponse.from_json(200, await handlers.rank_slate(request, name))


@router.put(
    "/v1/items/{id:path}", dependencies=[ADMIN_SCOPE], openapi_extra=describe_body(AttributeMap)
)
async def put_item(item_id: PathId, request: Request, handlers: Handlers) -> Accepted:
    """Add or restore an item, and replace its attributes with those in the body."""
    return await handlers.put_item(item_id, request)


@router.delete("/v1/items/{id:path}", dependencies=[ADMIN_SCOPE])
async def retire_item(item_id: PathId, handlers: Handlers) -> Accepted:
    """Stop ranking an item. Its learned state is kept."""
    return await handlers.retire_item(item_id)


@router.put(
    "/v1/users/{id:path}", dependencies=[ADMIN_SCOPE], openapi_extra=describe_body(AttributeMap)
)
async def put_user(user_id: PathId, request: Request, handlers: Handlers) -> Accepted:
    """Replace a user's profile with the attributes in the body."""
    return await handlers.put_user(user_id, request)


@router.delete("/v1/users/{id:path}", dependencies=[ADMIN_SCOPE])
async def erase_user(user_id: PathId, handlers: Handlers) -> Accepted:
    """Erase a user's profile and learned state."""
    return await handlers.erase_user(user_id)


@router.get(
    "/v1/status", name="status", dependencies=[RANKING_SCOPE], response_model=dict[str, Any]
)
async def get_status(handlers: Handlers) -> Response:
    """Return the service's counters, lag and versions."""
    return EncodedResponse.from_json(200, await handlers.get_status())


@router.get(
    "/metrics",
    name="metrics",
    dependencies=[RANKING_SCOPE],
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def get_metrics(handlers: Handlers) -> Response:
    """Return the metrics in Prometheus's text format."""
    return EncodedResponse(200, await handlers.render_metrics(), b"text/plain; version=0.0.4")


@router.get("/readyz", name="readyz", summary="Readiness")
@router.get("/healthz", name="healthz", summary="Liveness")
async def get_health() -> dict[str, bool]:
    """Always succeeds: a replica listens only once it has a model, and can rank from then on."""
    return {"ok": True}


@router.get("/openapi.json", name="openapi", summary="OpenAPI Document")
async def get_openapi_document(request: Request) -> dict[str, Any]:
    """Return this document."""
    document = request.app.openapi()
    move_body_definitions(document)
    return document


def create_app(config: ServiceConfig, service: RankingService) -> ASGIApp:
    """Return the HTTP API of `service` as an ASGI application."""
    return add_fast_path(create_fastapi_app(config, service))


def create_fastapi_app(config: ServiceConfig, service: RankingService) -> FastAPI:
    """Return the complete HTTP API of `service`, without the fast path."""
    app = FastAPI(
        title="localecb",
        version=version("localecb"),
        # This also disables the documentation pages, which load scripts from a CDN.
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _handle_routing_error},
        # FastAPI would otherwise use any global OpenTelemetry provider or configured exporter.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.include_router(router)
    metrics = Metrics()
    app.state.guard = RequestGuard(config.api_keys, metrics)
    app.state.handlers = RequestHandlers(service, config.scenario.limits, metrics)
    return app


def add_fast_path(app: FastAPI) -> ASGIApp:
    """Return an ASGI application that calls the rank and feedback endpoints of `app` directly.

    It skips FastAPI's middleware, routing and dependency injection, and passes any other request
    to `app`. That raises the rate of these two endpoints by more than 20%, but not that of the
    batch endpoints; see "Hand-written transport" in docs/speed.md.
    """
    handle_request, handlers = app.state.guard.handle_request, app.state.handlers
    fast_handlers = {
        route.path: partial(handle_request, route, partial(route.endpoint, handlers=handlers))
        for route in router.routes
        if isinstance(route, GuardedRoute) and route.path in _FAST_PATHS
    }

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope.get("method") == "POST" and (handler := fast_handlers.get(path)):
            response = await handler(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    return dispatch_request


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    """Convert the router's 404 and 405 to the API's error body."""
    code = "not_found" if error.status_code == 404 else "not_allowed"
    problem = Problem(error.status_code, code, "no such endpoint; see /openapi.json")
    return JSONResponse(problem.to_dict(), error.status_code, error.headers)

"""The FastAPI routes and their fast path, in process, with a stub in place of the service."""

import asyncio
import json
import re
from types import SimpleNamespace

import httpx
import pytest
from fastapi import Request
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from localecb.errors import RankerError
from localecb.scenario import Scenario
from localecb_serve.config.api_keys import ApiKeys
from localecb_serve.http.routes import add_fast_path, create_fastapi_app

RANKING_HEADERS = {"Authorization": "Bearer ranking-secret"}
ADMIN_HEADERS = {"Authorization": "Bearer admin-secret"}
FAST_PATHS = ["/v1/rank", "/v1/feedback"]
BATCH_PATHS = ["/v1/rank/batch", "/v1/feedback/batch"]


class StubService:
    """Raises `error` from each ranking, if it is set."""

    def __init__(self):
        self.champion_model, self.error = SimpleNamespace(scenario=Scenario()), None

    async def rank(self, request, ranker_name):
        if self.error:
            raise self.error
        return {"decision_id": "d", "model_version": "1", "items": [], "degraded": []}

    async def rank_in_parts(self, requests, ranker_name):
        yield [await self.rank(request, ranker_name) for request in requests]

    async def commit_records(self, records):
        pass

    async def get_status(self, timeout_seconds=0.0):
        return {"degraded": []}


@pytest.fixture
def service():
    return StubService()


@pytest.fixture
def fastapi_app(service, monkeypatch):
    monkeypatch.setenv("LOCALECB_API_KEY", "ranking-secret")
    monkeypatch.setenv("LOCALECB_ADMIN_KEY", "admin-secret")
    config = SimpleNamespace(scenario=Scenario(), api_keys=ApiKeys.from_environment(None))
    return create_fastapi_app(config, service)


@pytest.fixture
def app(fastapi_app):
    return add_fast_path(fastapi_app)


def send_request(app, method, path, content=None, headers=RANKING_HEADERS, root_path=""):
    async def call_app():
        transport = httpx.ASGITransport(app, root_path=root_path)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, root_path + path, content=content, headers=headers)

    return asyncio.run(call_app())


@pytest.mark.parametrize("path", FAST_PATHS + BATCH_PATHS)
def test_fast_path_and_fastapi_give_identical_responses(app, fastapi_app, path):
    bodies = ['{"decision_id": 1}', '{"requests": [{"decision_id": 1}, 2]}', "", "{", " " * 2**23]
    status_codes = set()
    for body, headers in [("{}", {}), *((body, RANKING_HEADERS) for body in bodies)]:
        actual = send_request(app, "POST", path, body, headers)
        expected = send_request(fastapi_app, "POST", path, body, headers)
        assert (actual.status_code, actual.content) == (expected.status_code, expected.content)
        assert actual.headers.raw == expected.headers.raw
        status_codes.add(actual.status_code)
    assert status_codes == {200 if "rank" in path else 202, 400, 401, 413, 422}


@pytest.mark.parametrize("root_path", ["", "/shop"])
def test_only_rank_and_feedback_bypass_fastapi(app, fastapi_app, root_path):
    fastapi_paths = []

    @fastapi_app.middleware("http")
    async def record_path(request: Request, call_next):
        fastapi_paths.append(request.url.path)
        return await call_next(request)

    for path in FAST_PATHS:
        assert send_request(app, "POST", path, "{", root_path=root_path).status_code == 400
    assert send_request(app, "GET", "/healthz", root_path=root_path).json() == {"ok": True}
    assert fastapi_paths == [f"{root_path}/healthz"]


def test_openapi_document_declares_the_enforced_scope_of_every_route(app):
    document = send_request(app, "GET", "/openapi.json", headers={}).json()
    public_paths = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            url = re.sub(r"{\w+}", "x", path)
            without_key = send_request(app, method, url, headers={}).status_code
            if "security" not in operation:
                assert without_key == 200
                public_paths.append(path)
                continue
            assert without_key == 401
            is_forbidden = send_request(app, method, url).status_code == 403
            assert operation["security"] == [{"key": ["admin" if is_forbidden else "ranking"]}]
    assert sorted(public_paths) == ["/healthz", "/openapi.json", "/readyz"]


def test_openapi_document_defines_every_request_body_and_reference(app):
    first_text, second_text = (send_request(app, "GET", "/openapi.json").text for _ in range(2))
    assert first_text == second_text
    document = json.loads(first_text)
    referenced_names = set(re.findall(r'"#/components/schemas/([^"]+)"', first_text))
    assert referenced_names == set(document["components"]["schemas"]) >= {"RankRequest", "Pin"}
    assert {*FAST_PATHS, *BATCH_PATHS} <= set(document["paths"])
    for operations in document["paths"].values():
        for method, operation in operations.items():
            assert ("requestBody" in operation) == (method in ("post", "put"))
            assert "application/json" in operation["responses"]["default"]["content"]


@pytest.mark.parametrize(
    ("method", "path", "status_code", "code"),
    [
        ("GET", "/docs", 404, "not_found"),
        ("GET", "/redoc", 404, "not_found"),
        ("POST", "/v1/rank/", 404, "not_found"),
        ("GET", "/v1/rank", 405, "not_allowed"),
        ("DELETE", "/v1/items/", 422, "invalid"),
    ],
)
def test_routing_errors_have_the_api_error_body(app, method, path, status_code, code):
    response = send_request(app, method, path, headers=ADMIN_HEADERS)
    assert (response.status_code, response.json()["error"]["code"]) == (status_code, code)


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/rank", "{}"), ("/v1/rank/batch", '{"requests": [{}]}')]
)
def test_ranker_error_is_a_server_error_that_names_the_ranker(service, app, path, body):
    service.error = RankerError("ranker 'my-ranker' raised ZeroDivisionError", "ranker")
    response = send_request(app, "POST", path, body)
    expected = {"code": "ranker_failed", "field": None, "message": str(service.error)}
    assert (response.status_code, response.json()["error"]) == (500, expected)


def test_unexpected_error_is_counted_and_its_message_is_not_sent(service, app):
    service.error = KeyError("secret")
    response = send_request(app, "POST", "/v1/rank", "{}")
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal")
    assert "secret" not in response.text
    metrics_text = send_request(app, "GET", "/metrics").text
    assert re.search(r'_count{endpoint="rank",replica="\w+",status="500"} 1', metrics_text)


def test_fastapi_sends_no_spans_to_a_global_tracer_provider(fastapi_app, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    assert send_request(fastapi_app, "GET", "/healthz").is_success
    assert not exporter.get_finished_spans()
    # With FastAPI's default settings, the same provider does receive spans.
    send_request(type(fastapi_app)(), "GET", "/healthz")
    assert exporter.get_finished_spans()

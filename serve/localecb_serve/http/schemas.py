"""The request and response bodies of the OpenAPI document, beside those in `core.messages`."""

from typing import Any, TypedDict

from pydantic import TypeAdapter

from localecb.core.messages import Feedback, Ranking, RankRequest


class ErrorDetail(TypedDict):
    """The reason for an error, and the request field that caused it, if there is one."""

    code: str
    field: str | None
    message: str


class Error(TypedDict):
    """The body of an error response, or a failed entry of a batch."""

    error: ErrorDetail


class Accepted(TypedDict):
    """Confirms that a write is committed to the journal."""

    accepted: bool


class RankBatch(TypedDict):
    """Up to `limits.batch` ranking requests."""

    requests: list[RankRequest]


class RankBatchResults(TypedDict):
    """One result per request, in the same order."""

    responses: list[Ranking | Error]


class FeedbackBatch(TypedDict):
    """Up to `limits.batch` feedback requests."""

    requests: list[Feedback]


class FeedbackBatchResults(TypedDict):
    """One result per request, in the same order."""

    responses: list[Accepted | Error]


def describe_body(body_type: Any) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads a JSON body of `body_type` itself.

    FastAPI would buffer and decode a body parameter before authentication, in one step, with no
    timeout and no bound on nesting or on total memory. So no route declares such a parameter.
    """
    schemas, definitions = TypeAdapter.json_schemas(
        [("body", "validation", TypeAdapter(body_type))],
        ref_template="#/components/schemas/{model}",
    )
    content = {"application/json": {"schema": schemas["body", "validation"] | definitions}}
    return {"requestBody": {"required": True, "content": content}}


def move_body_definitions(document: dict[str, Any]) -> None:
    """Move the `$defs` from `describe_body` to the components of `document`. It is idempotent."""
    for operations in document["paths"].values():
        for operation in operations.values():
            if request_body := operation.get("requestBody"):
                schema = request_body["content"]["application/json"]["schema"]
                document["components"]["schemas"] |= schema.pop("$defs", {})

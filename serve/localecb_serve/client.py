"""A client for the HTTP API. It adds an idempotency id to each call, so retries are safe."""

import json
import os
import random
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import httpx

from localecb_serve.problems import Problem

if TYPE_CHECKING:
    from localecb.core.messages import Ranking

_RETRYABLE_STATUS_CODES = {429, 502, 503, 504}


class Client:
    """A synchronous client that retries with exponential backoff.

    Each method raises `Problem` for an error response, and `httpx.TransportError` if the service
    is unreachable.

    >>> with Client("http://127.0.0.1:8000") as client:
    ...     ranking = client.rank("ana", k=5, context={"area": "soho"})
    ...     client.feedback(ranking["decision_id"], {ranking["items"][0]["item_id"]: 1})
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        key: str | None = None,
        *,
        timeout: float = 10.0,
        retries: int = 4,
    ) -> None:
        """`key` defaults to `LOCALECB_API_KEY`; changing items or users requires the admin key.

        `timeout` is in seconds per attempt, and `retries` counts the attempts after the first.
        """
        key = key or os.environ.get("LOCALECB_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        self._max_retries = retries

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def rank(
        self,
        user_id: str | int | None = None,
        k: int = 10,
        *,
        ranker: str | None = None,
        **fields: Any,
    ) -> Ranking:
        """Return a slate of up to `k` items, from the ensemble or from `ranker` alone.

        `fields` are the other fields of `POST /v1/rank`, such as `context` and `candidates`. A
        candidate is an id, or `{"item_id": ..., "features": {...}}`. Values may be NumPy's.
        """
        path = f"/v1/rankers/{_quote_path_segment(ranker)}/rank" if ranker else "/v1/rank"
        body = {"decision_id": _generate_id(), "user_id": user_id, "k": k, **fields}
        return self._send_request("POST", path, body)

    def rank_batch(self, requests: Iterable[Mapping[str, Any]]) -> list[Any]:
        """Return a ranking, or `{"error": ...}`, for each `POST /v1/rank` body in `requests`."""
        entries = [{"decision_id": _generate_id(), **request} for request in requests]
        return self._send_request("POST", "/v1/rank/batch", {"requests": entries})["responses"]

    def feedback(
        self,
        decision_id: str | None,
        rewards: Mapping[str, float] | None = None,
        *,
        seen: Sequence[int] | None = None,
        final: bool = False,
    ) -> None:
        """Send `rewards` by item id and the `seen` positions, and return once they are committed.

        `final` closes the decision. Nothing is sent if `decision_id` is None, as it is in a
        ranking that was served while the journal was down.
        """
        if decision_id is None:
            return
        entries = [
            {"item_id": item_id, "reward": reward} for item_id, reward in (rewards or {}).items()
        ]
        body = {"decision_id": decision_id, "rewards": entries, "seen": seen, "final": final}
        self._send_request("POST", "/v1/feedback", {"feedback_id": _generate_id(), **body})

    def feedback_batch(self, requests: Iterable[Mapping[str, Any]]) -> list[Any]:
        """Send each `POST /v1/feedback` body in `requests`, and return its result or error."""
        entries = [{"feedback_id": _generate_id(), **request} for request in requests]
        return self._send_request("POST", "/v1/feedback/batch", {"requests": entries})["responses"]

    def put_item(self, item_id: str | int, attributes: Mapping[str, Any] | None = None) -> None:
        """Add or restore an item, and replace its attributes with `attributes`."""
        self._send_request("PUT", f"/v1/items/{_quote_path_segment(item_id)}", attributes or {})

    def retire_item(self, item_id: str | int) -> None:
        """Stop ranking an item. Its learned state is kept."""
        self._send_request("DELETE", f"/v1/items/{_quote_path_segment(item_id)}")

    def put_user(self, user_id: str | int, attributes: Mapping[str, Any]) -> None:
        """Replace a user's profile with `attributes`."""
        self._send_request("PUT", f"/v1/users/{_quote_path_segment(user_id)}", attributes)

    def erase_user(self, user_id: str | int) -> None:
        """Erase a user's profile and learned state."""
        self._send_request("DELETE", f"/v1/users/{_quote_path_segment(user_id)}")

    def status(self) -> dict[str, Any]:
        """Return the service's counters, lag and versions."""
        return self._send_request("GET", "/v1/status")

    def _send_request(self, method: str, path: str, body: Any = None) -> Any:
        content, headers = None, {}
        if body is not None:
            content, headers = _encode_json(body).encode(), {"Content-Type": "application/json"}
        retry_count = 0
        while True:
            delay_seconds = min(0.1 * 2**retry_count, 5.0)
            is_last_attempt = retry_count == self._max_retries
            try:
                response = self._http.request(method, path, content=content, headers=headers)
            except httpx.TransportError:
                if is_last_attempt:
                    raise
            else:
                if response.is_success:
                    return response.json()
                if response.status_code not in _RETRYABLE_STATUS_CODES or is_last_attempt:
                    raise _parse_problem(response)
                retry_after = response.headers.get("Retry-After", "")
                delay_seconds = max(delay_seconds, int(retry_after) if retry_after.isdigit() else 0)
            time.sleep(delay_seconds * random.uniform(1, 1.5))
            retry_count += 1


def _convert_to_json_type(value: Any) -> Any:
    """Convert a NumPy array or scalar, or a mapping that is not a `dict`. Floats stay floats."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent as JSON")


_encode_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_convert_to_json_type
).encode


def _generate_id() -> str:
    return uuid.uuid4().hex


def _quote_path_segment(value: object) -> str:
    # Dots are escaped too, or the id ".." would be resolved as the parent path.
    return quote(str(value), safe="").replace(".", "%2E")


def _parse_problem(response: httpx.Response) -> Problem:
    try:
        error = response.json()["error"]
        return Problem(response.status_code, error["code"], error["message"], error["field"])
    except ValueError, KeyError, TypeError:
        return Problem(response.status_code, "unknown", response.text[:200])

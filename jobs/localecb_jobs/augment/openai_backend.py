"""A backend for any OpenAI-compatible server: vLLM, llama.cpp, Ollama, or a hosted one."""

import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from localecb.scenario.data import Augment
from localecb_jobs.augment.prompts import Prompt, Response

_MAX_HTTP_ATTEMPTS = 5
_MAX_SCHEMA_ATTEMPTS = 3
_RETRYABLE_STATUSES = {408, 409, 429, 500, 502, 503, 504}


class OpenAiBackend:
    """Sends prompts to `augment.endpoint`, with `LOCALECB_LLM_KEY` as the bearer token."""

    def __init__(self, settings: Augment) -> None:
        api_key = os.environ.get("LOCALECB_LLM_KEY")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(base_url=settings.endpoint or "", headers=headers, timeout=120)
        self._model = settings.model

    def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response | OSError | None]:
        """Send `prompts` concurrently, and return one result for each.

        A result is None if every completion violated the schema, or an `OSError` if the server
        failed.
        """
        with ThreadPoolExecutor(len(prompts)) as executor:
            return list(executor.map(self._generate_response, prompts))

    def _generate_response(self, prompt: Prompt) -> Response | OSError | None:
        for attempt in range(_MAX_SCHEMA_ATTEMPTS):
            try:
                # A retry at temperature 0 would return the same completion.
                completion = self._request_completion(prompt, temperature=0.7 * bool(attempt))
            except OSError as error:
                return error
            if (response := prompt.parse_response(completion)) is not None:
                return response
        return None

    def _request_completion(self, prompt: Prompt, temperature: float) -> str:
        """Return the completion's text, retrying with backoff. Raises `OSError` on failure."""
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": prompt.format_with_schema()}],
            "temperature": temperature,
            "max_tokens": 300,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": prompt.to_json_schema()},
            },
        }
        for attempt in range(1, _MAX_HTTP_ATTEMPTS + 1):
            delay_seconds = 0.25 * 2**attempt * random.uniform(1, 1.5)
            try:
                http_response = self._http.post("chat/completions", json=body)
            except httpx.TransportError as error:
                failure = str(error) or type(error).__name__
            else:
                if http_response.is_success:
                    return _extract_content(http_response)
                failure = f"status {http_response.status_code}"
                if http_response.status_code not in _RETRYABLE_STATUSES:
                    break
                if (retry_after := http_response.headers.get("Retry-After", "")).isdigit():
                    delay_seconds = min(int(retry_after), 60)
            if attempt < _MAX_HTTP_ATTEMPTS:
                time.sleep(delay_seconds)
        raise OSError(f"the request to augment.endpoint failed: {failure}")


def _extract_content(http_response: httpx.Response) -> str:
    """Return the first choice's text, or "" if the body is not a chat completion."""
    try:
        return str(http_response.json()["choices"][0]["message"]["content"])
    except ValueError, LookupError, TypeError:
        return ""

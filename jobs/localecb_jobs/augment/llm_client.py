"""Runs prompts through Ray Data, and caches each response on disk as it arrives."""

import contextlib
import hashlib
import json
import logging
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from localecb.errors import InputError
from localecb.scenario.data import Augment
from localecb_jobs.augment.prompts import Prompt, Response
from localecb_jobs.runtime.context import Job


class LlmClient:
    """The LLM of the job's `augment` settings, behind a response cache in the job's home.

    `call_count` counts the prompts that were sent, and `invalid_count` the responses, cached or
    new, that violated their schema.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._settings = job, job.scenario.augment
        self._cache_path = job.home / "llm-answers.jsonl"
        self._responses: dict[str, Response | None] = {}
        self.call_count = self.invalid_count = 0
        lines = self._cache_path.read_bytes().splitlines() if self._cache_path.exists() else []
        for line in lines:
            with contextlib.suppress(ValueError):  # A crash can truncate a line.
                key, response = json.loads(line)
                self._responses[key] = response

    def get_cached_response(self, prompt: Prompt) -> Response | None:
        """Return the cached response, or None if there is none or it was invalid."""
        return self._responses.get(self._compute_cache_key(prompt))

    def find_uncached_prompts(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return the distinct `prompts` that have no cache entry."""
        return [
            prompt
            for prompt in dict.fromkeys(prompts)
            if self._compute_cache_key(prompt) not in self._responses
        ]

    def fetch_responses(self, title: str, prompts: Sequence[Prompt]) -> list[Response | None]:
        """Return one response per prompt, or None where it violated the schema.

        Ray must be running. `title` labels the progress bar. Raises `OSError` if the backend
        fails, and `InputError` if more than half of the responses are invalid.
        """
        if uncached_prompts := self.find_uncached_prompts(prompts):
            with self._job.track_progress(title, len(uncached_prompts)) as advance:
                for row in self._run_pipeline(uncached_prompts):
                    if row["error"]:
                        raise OSError(f"{row['error']}; the responses so far are cached")
                    prompt = uncached_prompts[row["index"]]
                    self._cache_response(prompt, json.loads(row["response"]))
                    advance(1)
        responses = list(map(self.get_cached_response, prompts))
        invalid_count = responses.count(None)
        self.invalid_count += invalid_count
        if 2 * invalid_count > len(responses):
            raise InputError(
                f"{invalid_count} of {len(responses)} responses about {title} violated the schema; "
                f"set augment.model to a model other than {self._settings.model!r}",
                "augment.model",
            )
        return responses

    def _cache_response(self, prompt: Prompt, response: Response | None) -> None:
        key = self._compute_cache_key(prompt)
        self._responses[key] = response
        self.call_count += 1
        with self._cache_path.open("a") as cache_file:
            cache_file.write(f"\n{json.dumps([key, response])}")

    def _compute_cache_key(self, prompt: Prompt) -> str:
        identity = [self._settings.endpoint, self._settings.model, prompt]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    def _run_pipeline(self, prompts: list[Prompt]) -> Iterator[dict[str, Any]]:
        """Yield one `_InferenceWorker` row per prompt. A local model gets one actor per GPU."""
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        is_local, batch_size = self._settings.endpoint is None, self._settings.concurrency
        gpu_count = int(ray.cluster_resources().get("GPU", 0)) if is_local else 0
        blocks = [
            {"start_index": start, "prompts": pickle.dumps(prompts[start : start + batch_size])}
            for start in range(0, len(prompts), batch_size)
        ]
        results = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
            _InferenceWorker,
            fn_constructor_args=(self._settings,),
            batch_size=None,
            num_cpus=0,
            num_gpus=min(gpu_count, 1),
            compute=ray.data.ActorPoolStrategy(
                size=max(gpu_count, 1), max_tasks_in_flight_per_actor=1
            ),
        )
        batch: Any
        for batch in results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            # Responses come before errors, so that none is lost when an error ends the job.
            yield from sorted(batch.to_pylist(), key=lambda row: row["error"])


class _InferenceWorker:
    """A Ray Data actor that maps a block of prompts to rows of `index`, `response` and `error`."""

    def __init__(self, settings: Augment) -> None:
        self._settings = settings
        self._backend: Any = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[Any]]:
        (start_index,), (pickled_prompts,) = batch["start_index"], batch["prompts"]
        prompts = pickle.loads(pickled_prompts)
        indices = list(range(start_index, start_index + len(prompts)))
        try:
            self._backend = self._backend or _create_backend(self._settings)
            results = self._backend.generate_responses(prompts)
        except OSError as error:
            results = [error] * len(indices)
        errors = [str(result) if isinstance(result, OSError) else "" for result in results]
        responses = [
            "null" if error else json.dumps(result)
            for result, error in zip(results, errors, strict=True)
        ]
        return {"index": indices, "response": responses, "error": errors}


def _create_backend(settings: Augment) -> Any:
    if settings.endpoint:
        from localecb_jobs.augment.openai_backend import OpenAiBackend

        return OpenAiBackend(settings)
    import psutil
    import torch

    from localecb_jobs.augment.transformers_backend import TransformersBackend

    # Ray limits an actor to one thread, but nothing else in this job needs the machine's CPUs.
    torch.set_num_threads(
        len(psutil.Process().cpu_affinity()) if psutil.LINUX else psutil.cpu_count()
    )
    return TransformersBackend(settings)

"""The endpoints' logic without HTTP: batch, route, rank, and commit before responding."""

import asyncio
import itertools
import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import ray
from ray.serve.handle import DeploymentHandle

from localecb.core.messages import Ranking, RankRequest
from localecb.errors import RankerError
from localecb.journal.records import Decision, Record
from localecb.journal.store import IdempotencyRecord, compute_fingerprint
from localecb.model.model import Model
from localecb.online.buckets import get_bucket_index
from localecb.scenario.scenario import ENSEMBLE
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.deployments.ensemble_ranker import EnsembleRanker, RankedSlate
from localecb_serve.deployments.journal_writer import JournalEntry, JournalWriter
from localecb_serve.learner.registry_watcher import Route, describe_routes
from localecb_serve.problems import Problem
from localecb_serve.runtime.batcher import Batcher
from localecb_serve.runtime.circuit_breaker import UnavailableError
from localecb_serve.runtime.process_tuning import tune_for_serving

MAX_MICRO_BATCH_SIZE = 256
_MAX_BATCH_MICROSECONDS = 25_000.0
"""The estimated CPU time of a micro-batch. A cheap request waits for the batch in progress."""
_BATCH_OVERHEAD_REQUESTS = 8
"""The fixed cost of a batch, as a number of requests."""


class _QueuedRequest(NamedTuple):
    ranker_name: str
    request: RankRequest
    decision_id: str


class RankingService:
    """One composition replica's rankings, writes and status.

    In each method, `ranker_name` is `localecb` for the ensemble, or the name of one ranker.
    """

    def __init__(
        self, config: ServiceConfig, ranker_handles: Mapping[str, DeploymentHandle]
    ) -> None:
        self._ensemble = EnsembleRanker(config, ranker_handles)
        self._subscriber = self._ensemble.subscriber
        self._journal_writer = JournalWriter(config)
        self._timeout_seconds = config.scenario.serving.timeout_seconds
        id_prefix = secrets.token_hex(8)
        self._decision_ids = (f"{id_prefix}-{number:x}" for number in itertools.count())
        self._batcher = Batcher(self._rank_batch, MAX_MICRO_BATCH_SIZE, _MAX_BATCH_MICROSECONDS)
        self._last_status: dict[str, Any] = {}
        self._request_count = self._batch_count = 0

    @property
    def champion_model(self) -> Model:
        """This replica's copy of the champion."""
        return self._ensemble.champion_model

    async def wait_until_ready(self) -> None:
        """Wait for the first routes and models, and load the kernels."""
        await self._subscriber.wait_until(lambda: self._subscriber.routes)
        self._ensemble.warm_up()
        tune_for_serving()

    def check_health(self) -> None:
        """Raise `RuntimeError` if replication from the learner has stopped."""
        self._subscriber.check_health()

    async def rank(self, request: RankRequest, ranker_name: str) -> Ranking | Problem:
        """Rank `request` in the next micro-batch, and commit the decision.

        Returns a `Problem` if its `decision_id` was used for another request, or if all of its
        rankers raise `RankerError`.
        """
        queued = _QueuedRequest(
            ranker_name, request, request.decision_id or next(self._decision_ids)
        )
        cost = self._ensemble.estimate_cost(request, ranker_name)
        (result,) = await self._batcher.submit([queued], cost)
        return result

    async def rank_in_parts(
        self, requests: Sequence[RankRequest], ranker_name: str
    ) -> AsyncGenerator[Sequence[Ranking | Problem]]:
        """Yield the results in order, a micro-batch at a time, and keep no reference to them."""
        ids = self._decision_ids
        futures = self._batcher.submit_in_parts(
            [_QueuedRequest(ranker_name, r, r.decision_id or next(ids)) for r in requests],
            [self._ensemble.estimate_cost(request, ranker_name) for request in requests],
        )
        try:
            while futures:
                yield await futures.pop(0)
        finally:
            for future in futures:
                future.cancel()

    async def commit_records(self, records: Sequence[Record]) -> None:
        """Commit `records` in one transaction. Raises a 503 `Problem` if it is not confirmed."""
        self._request_count += 1
        try:
            if records:
                await self._journal_writer.commit_entries([(record, None) for record in records])
        except UnavailableError:
            raise Problem(503, "unavailable", "the journal is down; send this again") from None

    async def get_status(self, timeout_seconds: float = 1.0) -> dict[str, Any]:
        """Return the service's status, after up to `timeout_seconds` for the learner to catch up.

        While the learner is unavailable, the counters are the last ones received.
        """
        call = self._subscriber.learner.call_method("get_status", timeout_seconds)
        try:
            status = await asyncio.wait_for(call, self._timeout_seconds + timeout_seconds)
        except ray.exceptions.RayError, TimeoutError:
            status = {"degraded": []}
        degraded = {*status["degraded"], *self._ensemble.unavailable_dependencies}
        if "learned" not in status:
            degraded.add("learner")
        if not self._journal_writer.is_available:
            degraded.add("journal")
        self._last_status |= status
        # These are this replica's routes, since the learner has new ones before they are in use.
        route_fields = describe_routes(self._subscriber.routes)
        return self._last_status | route_fields | {"degraded": sorted(degraded)}

    def measure_efficiency(self) -> float:
        """Return the share of the work since the last call that larger batches would not save."""
        request_count, overhead = self._request_count, _BATCH_OVERHEAD_REQUESTS * self._batch_count
        self._request_count = self._batch_count = 0
        return request_count / max(request_count + overhead, 1)

    async def _rank_batch(
        self, batch: list[_QueuedRequest], start_next_batch: Callable[[], None]
    ) -> list[Ranking | Problem]:
        self._request_count += len(batch)
        self._batch_count += 1
        groups: dict[tuple[Route, str], list[int]] = defaultdict(list)
        for index, queued in enumerate(batch):
            groups[self._select_route(*queued), queued.ranker_name].append(index)
        calls = [
            self._ensemble.rank_requests(route, ranker_name, [batch[i].request for i in indices])
            for (route, ranker_name), indices in groups.items()
        ]
        group_results = await asyncio.gather(*map(_catch_ranker_error, calls))

        results: list[Any] = [None] * len(batch)
        entries: list[JournalEntry | None] = [None] * len(batch)
        for ((route, _), indices), slates in zip(groups.items(), group_results, strict=True):
            if isinstance(slates, RankerError):
                for index in indices:
                    results[index] = Problem.from_input_error(slates)
                continue
            for index, slate in zip(indices, slates, strict=True):
                results[index], entries[index] = _build_decision(*batch[index], route, slate)
        # Ranking the next batch slows this one's commit, which pays off only for large batches.
        if len(batch) > 2 * _BATCH_OVERHEAD_REQUESTS:
            start_next_batch()
        await self._commit_decisions({i: e for i, e in enumerate(entries) if e}, results)
        return results

    async def _commit_decisions(self, entries: dict[int, JournalEntry], results: list[Any]) -> None:
        """Commit `entries`, whose keys are indices into `results`, and update those results.

        A retried request gets its first response. An unconfirmed ranking loses its `decision_id`.
        """
        if not entries:
            return
        try:
            earlier_records = await self._journal_writer.commit_entries(list(entries.values()))
        except UnavailableError:
            for ranking in map(results.__getitem__, entries):
                ranking.update(decision_id=None, degraded=[*ranking["degraded"], "journal"])
        else:
            for index, earlier_record in zip(entries, earlier_records, strict=True):
                if earlier_record and (record := entries[index][1]):
                    results[index] = _resolve_retry(earlier_record, record)

    def _select_route(self, ranker_name: str, request: RankRequest, decision_id: str) -> Route:
        """Return the route of the request's bucket, or the champion's if that cannot serve it."""
        champion_route, *routes = self._subscriber.routes
        route = routes[0]
        if len(routes) > 1:
            shares = [route.share for route in routes]
            route = routes[get_bucket_index(request.user_id or decision_id, route.salt, shares)]
        # A holdout keeps the order of `candidates`, so it cannot serve a request without them.
        if route.is_holdout and request.candidates is None:
            return champion_route
        # The bucket's version may lack a ranker plug-in that the champion has.
        if ranker_name != ENSEMBLE and not self._ensemble.has_ranker(route, ranker_name):
            return champion_route
        return route


async def _catch_ranker_error(
    call: Awaitable[list[RankedSlate]],
) -> list[RankedSlate] | RankerError:
    """Return the error, so that it does not fail the other groups of the micro-batch."""
    try:
        return await call
    except RankerError as error:
        return error


def _build_decision(
    ranker_name: str, request: RankRequest, decision_id: str, route: Route, slate: RankedSlate
) -> tuple[Ranking, JournalEntry]:
    """Return the response and its journal entry, which is idempotent if the client chose the id."""
    version = route.ranking_version
    ranking = Ranking(
        decision_id=decision_id, model_version=version, items=slate.items, degraded=slate.degraded
    )
    decision = Decision.from_request(
        decision_id, request, slate.timestamp, slate.utc_offset_minutes, slate.items
    )
    decision.version, decision.bucket, decision.ranker = version, route.bucket, ranker_name
    decision.experiment_id = route.experiment_id
    if request.decision_id is None:
        return ranking, (decision, None)
    # Journals hold digests of requests from before `deferred` existed.
    fields = request.model_dump(exclude=None if request.deferred else {"deferred"})
    if request.candidate_features:
        fields["candidate_features"] = request.candidate_features
    canonical_request = msgspec.json.encode([ranker_name, fields], order="sorted").decode()
    idempotency_record = IdempotencyRecord(
        f"decision {decision_id}",
        request.user_id,
        compute_fingerprint(canonical_request),
        msgspec.json.encode(ranking),
    )
    return ranking, (decision, idempotency_record)


def _resolve_retry(original: IdempotencyRecord, retry: IdempotencyRecord) -> Ranking | Problem:
    """Return the original response if the two requests are equal, and otherwise a conflict."""
    if original.digest == retry.digest:
        return msgspec.json.decode(original.response)
    return Problem(409, "conflict", "this decision_id was used for another request", "decision_id")

"""Ranks one micro-batch: fetches user rows, calls the rankers in parallel, and draws the slates."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from ray.serve.handle import DeploymentHandle

from localecb.core.jit import Floats
from localecb.core.messages import RankedItem, RankRequest
from localecb.core.tables import PUBLIC_ARRAYS
from localecb.errors import RankerError
from localecb.model.model import Model
from localecb.pipeline import explanations, ranking
from localecb.scenario.scenario import ENSEMBLE
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.deployments.cost_model import CostModel
from localecb_serve.deployments.ranker import decode_predictions, encode_scoring_request
from localecb_serve.deployments.state_subscriber import StateSubscriber
from localecb_serve.deployments.user_cache import UserCache
from localecb_serve.learner.registry_watcher import Route
from localecb_serve.runtime.circuit_breaker import CircuitBreaker, UnavailableError
from localecb_serve.runtime.error_log import RateLimitedErrorLog
from localecb_serve.runtime.named_actors import NamedActor
from localecb_serve.runtime.rpc import RpcClient
from localecb_serve.state.replication import ModelChanges
from localecb_serve.state.shard_actor import get_shard_handle

logger = logging.getLogger(__name__)


class RankedSlate(NamedTuple):
    """One request's slate, with the time for which it was ranked."""

    items: list[RankedItem]
    timestamp: float
    utc_offset_minutes: int
    degraded: list[str]
    """The rankers that were unavailable or raised, and `shards` if the user's rows are missing."""


class EnsembleRanker:
    """The composition's ranking path.

    A ranker runs in this process if it is not in `ranker_handles` or its deployment is unavailable.
    """

    def __init__(
        self, config: ServiceConfig, ranker_handles: Mapping[str, DeploymentHandle]
    ) -> None:
        self._scenario = config.scenario
        self._ranker_clients = {
            name: RpcClient(handle.get_address.remote) for name, handle in ranker_handles.items()
        }
        shards = [
            NamedActor(partial(get_shard_handle, config, shard_index))
            for shard_index in range(config.scenario.shards)
        ]
        self._shard_clients = [RpcClient(partial(s.call_method, "get_address")) for s in shards]
        self._rng = np.random.default_rng()
        self._error_log = RateLimitedErrorLog(logger)
        self._user_caches: dict[str, UserCache] = {}
        self._cost_models: dict[str, CostModel] = {}
        self.subscriber = StateSubscriber(config, PUBLIC_ARRAYS, self._refresh_caches)
        timeout_seconds = config.scenario.serving.timeout_seconds
        self._ranker_breakers = {
            name: CircuitBreaker[bytes](name, timeout_seconds, handle.get_address.remote)
            for name, handle in ranker_handles.items()
        }
        self._shard_breakers = [
            CircuitBreaker[bytes]("shards", timeout_seconds, partial(self._probe_shard, client))
            for client in self._shard_clients
        ]

    @property
    def champion_model(self) -> Model:
        """This replica's copy of the champion."""
        return self.subscriber.models[self.subscriber.routes[0].instance_id]

    @property
    def unavailable_dependencies(self) -> list[str]:
        """The names of the open circuit breakers: rankers, and `shards` for each shard."""
        breakers = [*self._ranker_breakers.values(), *self._shard_breakers]
        return [breaker.name for breaker in breakers if breaker.is_open]

    def warm_up(self) -> None:
        """Rank one request in this process, so that no real request waits for kernels to load."""
        model = self.champion_model
        user_rows = model.state.get_user_rows([None])
        # A plug-in that raises must not stop the replica from starting.
        with suppress(RankerError):
            request = RankRequest(context={"area": "0"}, explain=True)
            plan = ranking.plan_ranking(model, [request], user_rows, time.time(), self._rng)
            slates = self._draw_slates(plan, {}, {})
            explanations.add_feature_contributions(model, plan, slates, self._rng)

    def estimate_cost(self, request: RankRequest, ranker_name: str) -> float:
        """Return CPU microseconds on the costliest served version: `request` is not routed yet."""
        cost = 0.0
        for instance_id, cost_model in self._cost_models.items():
            if instance_id in self.subscriber.models:
                cost = max(cost, cost_model.estimate_cost(request, ranker_name))
        return cost

    def has_ranker(self, route: Route, ranker_name: str) -> bool:
        """Return whether the version of `route` has the state to rank with `ranker_name`."""
        layout = self.subscriber.models[route.instance_id].state.layout
        return ranker_name in layout.rankers

    def rank_requests(
        self, route: Route, ranker_name: str, requests: Sequence[RankRequest]
    ) -> Awaitable[list[RankedSlate]]:
        """Rank `requests` with the version of `route`. `ranker_name` is `localecb` or one ranker.

        A ranker that raises is left out. `RankerError` is raised only if no ranker remains.
        """
        # Look the model up now: by the time that a task starts, an update may have removed it.
        model = self.subscriber.models[route.instance_id]
        user_cache = self._user_caches[route.instance_id]
        return self._rank_with_model(model, user_cache, route, ranker_name, requests)

    async def _rank_with_model(
        self,
        model: Model,
        user_cache: UserCache,
        route: Route,
        ranker_name: str,
        requests: Sequence[RankRequest],
    ) -> list[RankedSlate]:
        if ranker_name != ENSEMBLE and ranker_name not in model.state.layout.rankers:
            # The champion was replaced after the request was validated.
            raise RankerError(f"version {route.version} has no ranker {ranker_name!r}", "ranker")
        instance_id, user_ids = route.instance_id, [request.user_id for request in requests]
        packed_users, unavailable_user_ids = await user_cache.get_packed_users(
            user_ids, partial(self._fetch_packed_users, instance_id)
        )
        user_rows = model.state.packer.unpack(packed_users)
        plan = ranking.plan_ranking(model, requests, user_rows, time.time(), self._rng, ranker_name)
        degraded: list[str] = []
        if route.is_holdout:
            slates = ranking.rank_in_given_order(plan)
        else:
            estimates, errors, unavailable_names = await self._call_rankers(instance_id, plan)
            slates = self._draw_slates(plan, estimates, errors)
            # A ranker that raises is reported below, or at the next request.
            with suppress(RankerError):
                explanations.add_feature_contributions(model, plan, slates, self._rng)
            degraded = list(dict.fromkeys([*unavailable_names, *errors]))
        return [
            RankedSlate(
                items,
                timestamp,
                utc_offset_minutes,
                [*degraded, "shards"] if user_id in unavailable_user_ids else degraded,
            )
            for items, timestamp, utc_offset_minutes, user_id in zip(
                slates, plan.timestamps, plan.utc_offset_minutes, user_ids, strict=True
            )
        ]

    async def _call_rankers(
        self, instance_id: str, plan: ranking.RankingPlan
    ) -> tuple[dict[str, Floats], dict[str, RankerError], list[str]]:
        """Return the deployments' estimates and errors by ranker, and the unavailable rankers."""
        estimates: dict[str, Floats] = {}
        errors: dict[str, RankerError] = {}
        unavailable_names: list[str] = []

        async def call_ranker(name: str, request: bytes) -> None:
            start_call = partial(self._ranker_clients[name].call, request)
            try:
                response = await self._ranker_breakers[name].call(start_call)
                estimates[name] = decode_predictions(response)
            except UnavailableError:
                unavailable_names.append(name)
            except RankerError as error:
                errors[name] = error

        if remote_names := [name for name in plan.ranker_names if name in self._ranker_clients]:
            scoring_request, array_names = plan.scoring_request, plan.layout.prediction_user_arrays
            user_rows = {name: scoring_request.user_rows[name] for name in array_names}
            request = encode_scoring_request(
                instance_id, scoring_request._replace(user_rows=user_rows)
            )
            await asyncio.gather(*(call_ranker(name, request) for name in remote_names))
        return estimates, errors, unavailable_names

    def _draw_slates(
        self,
        plan: ranking.RankingPlan,
        estimates: dict[str, Floats],
        errors: dict[str, RankerError],
    ) -> list[list[RankedItem]]:
        """Run the rankers that are in neither `estimates` nor `errors` here, and draw the slates.

        A ranker that raises is added to `errors` and left out. If none remains, this raises.
        """
        for name in plan.ranker_names:
            if name not in estimates and name not in errors:
                try:
                    estimates[name] = ranking.predict_locally(plan, name)
                except RankerError as error:
                    errors[name] = error
        try:
            while estimates or plan.has_signal_source:
                try:
                    return ranking.draw_ranked_items(plan, estimates, self._rng)
                except RankerError as error:
                    for name in self._find_failing_explorers(plan, estimates):
                        errors[name] = error
                        del estimates[name]
            raise next(iter(errors.values()))
        finally:
            for name, ranker_error in errors.items():
                self._error_log.log_error(f"Ranker {name!r}", ranker_error)

    def _find_failing_explorers(
        self, plan: ranking.RankingPlan, estimates: dict[str, Floats]
    ) -> list[str]:
        """Return at least one ranker to leave out after a draw raised, which `explore` can cause.

        If the error does not recur, the result is all rankers whose `explore` runs in Python.
        """
        adapters = [a for a in plan.layout.batch_rankers.values() if a.name in estimates]
        failing_names = []
        for adapter in adapters:
            try:
                adapter.explore(estimates[adapter.name], self._rng)
            except RankerError:
                failing_names.append(adapter.name)
        return failing_names or [adapter.name for adapter in adapters] or list(estimates)

    async def _fetch_packed_users(
        self, instance_id: str, shard_index: int, user_ids: list[str | None]
    ) -> list[bytes]:
        request = msgspec.msgpack.encode((instance_id, user_ids))
        start_call = partial(self._shard_clients[shard_index].call, request)
        return msgspec.msgpack.decode(await self._shard_breakers[shard_index].call(start_call))

    async def _probe_shard(self, client: RpcClient) -> None:
        """Succeeds only if the shard has the champion's state, which a restarted one lacks."""
        await client.call(msgspec.msgpack.encode((self.subscriber.routes[0].instance_id, [])))

    def _refresh_caches(self, instance_id: str, changes: ModelChanges) -> None:
        models, scenario = self.subscriber.models, self._scenario
        self._cost_models[instance_id] = CostModel(models[instance_id])
        if changes.full_state:
            self._user_caches = {id: c for id, c in self._user_caches.items() if id in models}
            self._cost_models = {id: c for id, c in self._cost_models.items() if id in models}
            capacity = scenario.serving.cached_users
            self._user_caches[instance_id] = UserCache(capacity, scenario.shards)
        elif changes.changed_user_ids:
            self._user_caches[instance_id].invalidate_users(changes.changed_user_ids)

"""A replica's copies of the served models, which it keeps current by polling the learner."""

import asyncio
import uuid
from collections.abc import Callable
from functools import partial

import ray

from localecb.core.tables import ArraySelection
from localecb.model.model import Model
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.learner.actor import ReplicaUpdate, get_learner_handle
from localecb_serve.learner.registry_watcher import Route
from localecb_serve.runtime.named_actors import NamedActor
from localecb_serve.state.replication import (
    ModelChanges,
    ReplicationCursor,
    apply_changes,
    build_model,
    reserve_rows,
)

_POLL_TIMEOUT_SECONDS, _RETRY_SECONDS = 60.0, 0.2


class StateSubscriber:
    """Holds the routes, and the arrays in `selection` of each model, by instance id.

    Changes are applied on the event loop without an `await`, so no read sees a partial update.
    `on_changes` is called with the instance id after each model's changes.
    """

    def __init__(
        self,
        config: ServiceConfig,
        selection: ArraySelection,
        on_changes: Callable[[str, ModelChanges], None] = lambda instance_id, changes: None,
    ) -> None:
        self.learner = NamedActor(partial(get_learner_handle, config))
        self.routes: list[Route] = []
        self.models: dict[str, Model] = {}
        self._selection, self._on_changes = selection, on_changes
        self._cursors: dict[str, ReplicationCursor] = {}
        self._updated = asyncio.Condition()
        self._poll_task = asyncio.create_task(self._poll_learner())

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. It is evaluated now and after each update."""
        async with self._updated:
            await self._updated.wait_for(condition)

    def check_health(self) -> None:
        """Raise `RuntimeError` if the polling task has ended."""
        if self._poll_task.done():
            cause = self._poll_task.exception()
            raise RuntimeError("replication from the learner has stopped") from cause

    async def _poll_learner(self) -> None:
        subscriber_id = uuid.uuid4().hex
        while True:
            try:
                call = self.learner.call_method(
                    "poll_changes", subscriber_id, self.routes, self._cursors, self._selection
                )
                update: ReplicaUpdate = await asyncio.wait_for(call, _POLL_TIMEOUT_SECONDS)
            except ray.exceptions.RayError, TimeoutError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if update.routes:
                self._apply_update(update, await self._prepare_models(update))
                async with self._updated:
                    self._updated.notify_all()

    async def _prepare_models(self, update: ReplicaUpdate) -> dict[str, Model]:
        """Do the work that is proportional to the catalogue in a thread, and return new models."""
        new_models = {}
        for instance_id, changes in update.changes.items():
            if changes and changes.full_state:
                model = await asyncio.to_thread(build_model, changes, self._selection)
                new_models[instance_id] = model
            elif changes and (changes.catalogue_entries or changes.segment_keys):
                await asyncio.to_thread(reserve_rows, self.models[instance_id], changes)
        return new_models

    def _apply_update(self, update: ReplicaUpdate, new_models: dict[str, Model]) -> None:
        self.models.update(new_models)
        for instance_id, changes in update.changes.items():
            if changes:
                if instance_id not in new_models:
                    apply_changes(self.models[instance_id], changes)
                self._cursors[instance_id] = changes.cursor
                self._on_changes(instance_id, changes)
        self.routes = update.routes
        self.models = {instance_id: self.models[instance_id] for instance_id in update.changes}
        self._cursors = {instance_id: self._cursors[instance_id] for instance_id in update.changes}

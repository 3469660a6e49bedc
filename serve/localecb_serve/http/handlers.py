"""The work of the endpoints: reading, admitting and parsing bodies, and calling the service."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any

from fastapi import Request

from localecb.core.messages import AttributeUpdate, Feedback, Message, Ranking, RankRequest
from localecb.errors import InputError, RankerError
from localecb.journal.records import Erasure, FeedbackRecord, ItemChange, ProfileChange
from localecb.pipeline.ranking import check_ranker_name
from localecb.scenario.service import Limits
from localecb_serve.deployments.ranking_service import RankingService
from localecb_serve.http.admission import SMALL_BODY_BYTES, AdmissionController, AdmissionPermit
from localecb_serve.http.decoding import BodyDecoder
from localecb_serve.http.metrics import Metrics
from localecb_serve.http.responses import BatchResponseEncoder
from localecb_serve.http.schemas import Accepted
from localecb_serve.http.uploads import UploadReader
from localecb_serve.problems import Problem
from localecb_serve.runtime.time_slicing import TimeSlicer

_ENSEMBLE_NAME = "localecb"
_REPLICATION_TIMEOUT_SECONDS = 5.0
_LARGE_COMMIT_BYTES = 2**18
_SMALL_BATCH_ENTRY_COUNT = 64


class RequestHandlers:
    """Handles one replica's requests within `limits`. A method raises `Problem` to reject one."""

    def __init__(self, service: RankingService, limits: Limits, metrics: Metrics) -> None:
        self._service, self._metrics = service, metrics
        self._upload_reader, self._decoder = UploadReader(limits), BodyDecoder(limits)
        self._ranking_admission = AdmissionController("rankings", limits)
        self._write_admission = AdmissionController("writes", limits)
        self._time_slicer, self._large_commit_lock = TimeSlicer(), asyncio.Lock()

    def check_ranker_name(self, ranker_name: str) -> None:
        """Raise a 404 `Problem` unless the champion can rank with `ranker_name`."""
        try:
            check_ranker_name(self._service.champion_model, ranker_name)
        except RankerError:
            raise
        except InputError as error:
            raise Problem(404, "not_found", str(error), "name") from None

    async def rank_slate(self, request: Request, ranker_name: str = _ENSEMBLE_NAME) -> Ranking:
        """Return the ranking for the `RankRequest` in the body of `request`."""
        body = await self._upload_reader.read_body(request)
        with self._ranking_admission.acquire_permit(len(body)):
            rank_request = await self._parse_body(RankRequest, body)
            result = await self._service.rank(rank_request, ranker_name)
        if isinstance(result, Problem):
            raise result
        return self._count_degraded_components(result)

    async def rank_batch(self, request: Request) -> BatchResponseEncoder:
        """Return an encoder that contains a ranking or an error for each entry of the body."""
        body, encoder = await self._upload_reader.read_body(request), BatchResponseEncoder()
        with self._ranking_admission.acquire_permit(len(body)) as permit:
            parse_request = partial(self._parse_message, RankRequest)
            entries = await self._parse_batch(body, permit, parse_request)
            valid_requests = [entry for entry in entries if isinstance(entry, RankRequest)]
            pending_entries = deque(entries)
            parts = self._service.rank_in_parts(valid_requests, _ENSEMBLE_NAME)
            async with aclosing(parts):
                async for results in parts:
                    responses: list[Any] = []
                    for result in results:
                        while isinstance(entry := pending_entries.popleft(), Problem):
                            responses.append(entry.to_dict())
                        if isinstance(result, Problem):
                            responses.append(result.to_dict())
                        else:
                            responses.append(self._count_degraded_components(result))
                    encoder.add_entries(responses)
        encoder.add_entries(
            [entry.to_dict() for entry in pending_entries if isinstance(entry, Problem)]
        )
        return encoder

    async def commit_feedback(self, request: Request) -> Accepted:
        """Commit the `Feedback` in the body of `request` to the journal."""
        body = await self._upload_reader.read_body(request)
        with self._write_admission.acquire_permit(len(body)):
            feedback = await self._parse_body(Feedback, body)
            await self._service.commit_records([FeedbackRecord.from_feedback(feedback)])
        return {"accepted": True}

    async def commit_feedback_batch(self, request: Request) -> dict[str, list[Any]]:
        """Commit the body's valid entries in one transaction, and return each entry's result."""

        def parse_record(fields: Any) -> FeedbackRecord:
            return FeedbackRecord.from_feedback(self._parse_message(Feedback, fields))

        body = await self._upload_reader.read_body(request)
        with self._write_admission.acquire_permit(len(body)) as permit:
            entries = await self._parse_batch(body, permit, parse_record)
            records = [entry for entry in entries if isinstance(entry, FeedbackRecord)]
            # The lock keeps all but one large batch out of the journal's queue, so that other
            # callers' commits wait for one at most.
            is_large = len(body) > _LARGE_COMMIT_BYTES
            async with self._large_commit_lock if is_large else nullcontext():
                await self._service.commit_records(records)
        return {
            "responses": [
                entry.to_dict() if isinstance(entry, Problem) else {"accepted": True}
                for entry in entries
            ]
        }

    async def put_item(self, item_id: str, request: Request) -> Accepted:
        """Set the attributes of `item_id` to those in the body of `request`."""
        update = await self._parse_update(item_id, await self._upload_reader.read_body(request))
        return await self._commit_change(ItemChange(update.id, update.attributes))

    async def retire_item(self, item_id: str) -> Accepted:
        """Commit the retirement of `item_id`."""
        update = await self._parse_update(item_id)
        return await self._commit_change(ItemChange(update.id, None))

    async def put_user(self, user_id: str, request: Request) -> Accepted:
        """Set the profile of `user_id` to the attributes in the body of `request`."""
        update = await self._parse_update(user_id, await self._upload_reader.read_body(request))
        return await self._commit_change(ProfileChange(update.id, update.attributes))

    async def erase_user(self, user_id: str) -> Accepted:
        """Commit the erasure of `user_id`."""
        update = await self._parse_update(user_id)
        return await self._commit_change(Erasure(update.id))

    async def get_status(self) -> dict[str, Any]:
        """Return the body of `GET /v1/status`."""
        return await self._service.get_status()

    async def render_metrics(self) -> bytes:
        """Return the body of `GET /metrics`."""
        return self._metrics.render_text(await self._service.get_status())

    def _parse_message[Parsed: Message](self, message_type: type[Parsed], fields: Any) -> Parsed:
        try:
            return message_type.parse(fields, self._service.champion_model.scenario)
        except InputError as error:
            raise Problem.from_input_error(error) from None

    async def _parse_body[Parsed: Message](self, message_type: type[Parsed], body: bytes) -> Parsed:
        """Decode and validate `body`: immediately if it is small, or else in two separate steps."""
        if len(body) <= SMALL_BODY_BYTES:
            return self._parse_message(message_type, self._decoder.decode_message(body))
        fields = await self._time_slicer.run_step(self._decoder.decode_message, body)
        return await self._time_slicer.run_step(partial(self._parse_message, message_type), fields)

    async def _parse_batch[Parsed](
        self, body: bytes, permit: AdmissionPermit, parse_fields: Callable[[Any], Parsed]
    ) -> list[Parsed | Problem]:
        """Return each entry's message or validation error. Malformed JSON fails the batch."""

        def parse_entry(entry: Any) -> Parsed | Problem:
            try:
                return parse_fields(self._decoder.decode_entry(entry))
            except Problem as problem:
                if problem.status == 400:
                    raise
                # A new exception has no traceback, which would keep the entry's values alive.
                return Problem(problem.status, problem.code, str(problem), problem.field)

        if is_small := len(body) <= SMALL_BODY_BYTES:
            entries = self._decoder.split_batch(body)
        else:
            entries = await self._time_slicer.run_step(self._decoder.split_batch, body)
        permit.set_entry_count(len(entries))
        if is_small and len(entries) <= _SMALL_BATCH_ENTRY_COUNT:
            return list(map(parse_entry, entries))
        return await self._time_slicer.map_items(parse_entry, entries)

    async def _parse_update(self, path_id: str, body: bytes = b"") -> AttributeUpdate:
        """Validate `path_id` and the attributes in `body`. An empty `body` has no attributes."""

        def parse_attributes(body: bytes) -> AttributeUpdate:
            attributes = self._decoder.decode_message(body) if body else {}
            return self._parse_message(AttributeUpdate, {"id": path_id, "attributes": attributes})

        if len(body) <= SMALL_BODY_BYTES:
            return parse_attributes(body)
        with self._write_admission.acquire_permit(len(body)):
            return await self._time_slicer.run_step(parse_attributes, body)

    async def _commit_change(self, change: ItemChange | ProfileChange | Erasure) -> Accepted:
        with self._write_admission.acquire_permit(0):
            await self._service.commit_records([change])
        # The status call waits until the replicas have the change, so the next ranking shows it.
        await self._service.get_status(_REPLICATION_TIMEOUT_SECONDS)
        return {"accepted": True}

    def _count_degraded_components(self, ranking: Ranking) -> Ranking:
        """Increment the counter of each component in `degraded`, and return `ranking`."""
        for component in ranking["degraded"]:
            self._metrics.get_degraded_counter(component).inc()
        return ranking

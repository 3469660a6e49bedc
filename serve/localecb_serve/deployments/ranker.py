"""The deployment of one ranker, which predicts from a copy of its arrays, and its wire format."""

import asyncio
import logging
from itertools import islice

import msgspec
import numpy as np
import ray

from localecb.core.jit import Floats
from localecb.core.messages import RankRequest
from localecb.core.types import ArmLists, Requests
from localecb.ensemble.builder import ModelLayout
from localecb.errors import RankerError
from localecb.pipeline import ranking
from localecb.pipeline.ranking import ScoringRequest
from localecb_serve.config.service_config import ServiceConfig
from localecb_serve.deployments.state_subscriber import StateSubscriber
from localecb_serve.runtime.autoscaling import CpuLoadReporter
from localecb_serve.runtime.error_log import RateLimitedErrorLog
from localecb_serve.runtime.process_tuning import tune_for_serving
from localecb_serve.runtime.rpc import RpcAddress, start_rpc_server

logger = logging.getLogger(__name__)

_REPLICATION_TIMEOUT_SECONDS = 60.0
_SUCCESS_TAG, _ERROR_TAG = b"\0\0\0\0", b"\1\0\0\0"
"""The first bytes of a response. There are four, so that the floats after them stay aligned."""
_EncodedArray = tuple[list[int], str, bytearray]
"""An array's shape, dtype character and data."""
_request_decoder = msgspec.msgpack.Decoder(tuple[str, list[str], list[_EncodedArray]])


def encode_scoring_request(instance_id: str, scoring_request: ScoringRequest) -> bytes:
    """Serialize a request for predictions from the model of `instance_id`."""
    requests, shortlists, user_rows = scoring_request
    arrays = [*requests, *shortlists, *user_rows.values()]
    encoded_arrays = [(array.shape, array.dtype.char, array.data) for array in arrays]
    return msgspec.msgpack.encode((instance_id, list(user_rows), encoded_arrays))


def _decode_scoring_request(request: bytes) -> tuple[str, ScoringRequest]:
    instance_id, user_array_names, encoded_arrays = _request_decoder.decode(request)
    arrays = (np.ndarray(shape, dtype, data) for shape, dtype, data in encoded_arrays)
    requests = Requests._make(islice(arrays, len(Requests._fields)))
    shortlists = ArmLists._make(islice(arrays, len(ArmLists._fields)))
    user_rows = dict(zip(user_array_names, arrays, strict=True))
    return instance_id, ScoringRequest(requests, shortlists, user_rows)


def decode_predictions(response: bytes) -> Floats:
    """Return predictions of shape (2, shortlisted arm count), or raise a remote `RankerError`."""
    if response.startswith(_ERROR_TAG):
        raise RankerError(response[len(_ERROR_TAG) :].decode())
    return np.frombuffer(response, np.float32, offset=len(_SUCCESS_TAG)).reshape(2, -1)


class RankerDeployment(CpuLoadReporter):
    """Serves the predictions of `ranker_name` over RPC, for every served version that has it."""

    async def __init__(self, config: ServiceConfig, ranker_name: str) -> None:  # type: ignore[misc]
        self._ranker_name = ranker_name
        self._error_log = RateLimitedErrorLog(logger)
        selection = ModelLayout.get_prediction_selection(ranker_name)
        self._subscriber = subscriber = StateSubscriber(config, selection)
        await subscriber.wait_until(lambda: subscriber.routes)
        await self._warm_up(subscriber.routes[0].instance_id)
        self._address = await start_rpc_server(self._handle_request, ray.util.get_node_ip_address())
        tune_for_serving()

    async def get_address(self) -> RpcAddress:
        """Return the address of this replica's RPC server."""
        return self._address

    def check_health(self) -> None:
        """Raise if replication has stopped, so that Serve replaces this replica."""
        self._subscriber.check_health()

    async def _warm_up(self, instance_id: str) -> None:
        """Score the default arm once, so that no real request waits for the ranker to load."""
        model = self._subscriber.models[instance_id]
        if self._ranker_name not in model.state.layout.rankers:
            return
        user_rows = model.state.get_user_rows([None])
        requests = ranking.encode_requests(model, [RankRequest()], user_rows, 0.0)[0]
        shortlists = ArmLists(np.zeros(1, np.int32), np.arange(2, dtype=np.int64))
        scoring_request = ScoringRequest(requests, shortlists, user_rows)
        await self._handle_request(encode_scoring_request(instance_id, scoring_request))

    async def _handle_request(self, request: bytes) -> bytes:
        subscriber = self._subscriber
        instance_id, scoring_request = _decode_scoring_request(request)
        if not self._has_state_for(instance_id, scoring_request):
            async with asyncio.timeout(_REPLICATION_TIMEOUT_SECONDS):
                await subscriber.wait_until(
                    lambda: self._has_state_for(instance_id, scoring_request)
                )
        model = subscriber.models[instance_id]
        try:
            predictions = ranking.predict_rewards(model, self._ranker_name, scoring_request)
        except RankerError as error:
            # A failed call would open the caller's circuit breaker, which all versions share.
            self._error_log.log_error(f"Ranker {self._ranker_name!r}", error)
            return _ERROR_TAG + str(error).encode(errors="replace")
        return b"".join((_SUCCESS_TAG, np.ascontiguousarray(predictions, np.float32).data))

    def _has_state_for(self, instance_id: str, scoring_request: ScoringRequest) -> bool:
        """The composition may receive a new version, arm or segment before this replica does."""
        model = self._subscriber.models.get(instance_id)
        return (
            model is not None
            and scoring_request.shortlists.arms.max(initial=0) < len(model.catalogue)
            and scoring_request.requests.segment.max() < len(model.segments)
        )

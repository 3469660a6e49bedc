"""Reading, admitting and decoding request bodies."""

import asyncio
import json

import pytest
from fastapi import Request

from localecb.core.messages import RankRequest
from localecb.scenario import Scenario
from localecb.scenario.service import Limits
from localecb_serve.http.admission import SMALL_BODY_BYTES, AdmissionController
from localecb_serve.http.decoding import BodyDecoder
from localecb_serve.http.uploads import UploadReader
from localecb_serve.problems import Problem

DECODER = BodyDecoder(Limits(candidates=1, feature_values=1, batch=8))
MANY_VALUES = list(range(9000))


async def start_upload(reader, first_chunk):
    """Return the reading task, and the queue of ASGI messages that it reads."""
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": first_chunk, "more_body": True})
    request = Request({"type": "http", "method": "POST", "headers": []}, messages.get)
    task = asyncio.create_task(reader.read_body(request))
    await asyncio.sleep(0)
    return task, messages


@pytest.mark.parametrize("bound", [{"buffered_bytes": 250}, {"calls": 1}])
def test_oldest_upload_is_aborted_past_a_bound_and_stalled_ones_time_out(bound):
    async def read_uploads():
        reader = UploadReader(Limits(body_bytes=200, transfer_seconds=0.2, **bound))
        uploads = [await start_upload(reader, b"x" * 100) for _ in range(3)]
        uploads[-1][1].put_nowait({"type": "http.request", "body": b"y"})
        return await asyncio.gather(*(task for task, _ in uploads), return_exceptions=True)

    aborted, stalled, body = asyncio.run(read_uploads())
    assert (aborted.status, stalled.status, body) == (429, 408, b"x" * 100 + b"y")


def test_cancelled_read_raises_cancelled_error_and_not_a_problem():
    async def cancel_upload():
        task, _ = await start_upload(UploadReader(Limits()), b"x")
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_upload())


def test_large_bodies_in_progress_block_only_large_bodies():
    admission = AdmissionController("rankings", Limits(buffered_bytes=100_000))
    large_permit = admission.acquire_permit(200_000)
    small_permit = admission.acquire_permit(SMALL_BODY_BYTES)
    with large_permit, small_permit, pytest.raises(Problem, match="too many rankings"):
        admission.acquire_permit(SMALL_BODY_BYTES + 1)
    assert (admission.call_count, admission.entry_count, admission.byte_count) == (0, 0, 0)


def test_batches_that_fill_the_queue_block_only_batches():
    admission = AdmissionController("writes", Limits())
    for _ in range(4):
        admission.acquire_permit(0).set_entry_count(1024)
    with admission.acquire_permit(100) as permit, pytest.raises(Problem, match="too many writes"):
        permit.set_entry_count(2)
    assert (admission.call_count, admission.entry_count) == (4, 4096)


@pytest.mark.parametrize("indent", [None, 1])
def test_split_batch_decodes_to_the_same_entries(indent):
    strings = ['"],[{', "\\", '\\"', "김밥", "," * 20_000]
    entries = [{"a": MANY_VALUES}, strings, None, {"b": {"c": MANY_VALUES}}, float("inf"), []]
    raw_entries = DECODER.split_batch(json.dumps({"requests": entries}, indent=indent).encode())
    assert all(type(entry) is bytes for entry in raw_entries)
    assert list(map(DECODER.decode_entry, raw_entries)) == entries


@pytest.mark.parametrize(
    ("template", "status", "field"),
    [
        ('{"requests": [V, V', 400, None),
        ('{"requests": [V, V]} x', 400, None),
        ('{"requests": [V, V,]}', 400, None),
        ('{"requests": [V V]}', 422, None),
        ('{"requests": [V, V}]', 400, None),
        ('{"requests": [V, V, ' + "[" * 300 + "]" * 300 + "]}", 400, None),
        ('{"requests": [V, V], "other": 1}', 422, "requests"),
        ('{"other": [V, V]}', 422, "requests"),
        ("[V, V]", 422, "requests"),
        ('{"requests": [V, V, 1, 2, 3, 4, 5, 6, 7]}', 422, "requests"),
        ('{"requests": [{"k": 1, "exclude": [V, V], "explain": true}]}', 422, "exclude"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_batch_with_many_values_is_rejected(template, status, field):
    with pytest.raises(Problem) as raised:
        for entry in DECODER.split_batch(template.replace("V", str(MANY_VALUES)).encode()):
            DECODER.decode_entry(entry)
    assert (raised.value.status, raised.value.field) == (status, field)


def test_request_at_every_limit_is_decoded_and_one_far_above_is_not():
    scenario = Scenario().with_settings({"limits": {"candidates": 6000, "feature_values": 12_000}})
    candidates = [{"item_id": i, "features": {"a": ["x"], "b": [0.5]}} for i in range(6000)]
    body = {"candidates": candidates, "exclude": list(range(6000))}
    decoder = BodyDecoder(scenario.limits)
    request = RankRequest.parse(decoder.decode_message(json.dumps(body).encode()), scenario)
    assert len(request.candidate_features) == 6000
    with pytest.raises(Problem, match="candidates: more values"):
        decoder.decode_message(json.dumps({"candidates": candidates * 2}).encode())

"""One ordinary client's maximum latency during each costly load that the default limits allow.

    python -m benchmarks.fairness [WORD ...]    # only the loads whose names contain a WORD

Latency is wall-clock time, so it needs idle cores. The CPU time that the composition replica
spends during a request depends much less on the machine's other work.
"""

import contextlib
import http.client
import itertools
import resource
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workload import format_table
from localecb.scenario.service import Limits
from localecb.simulation.city import START_TIMESTAMP
from support.processes import Service, run_localecb

ITEM_COUNT, ATTRIBUTE_COUNT, STALLED_UPLOAD_COUNT = 32_000, 64, 2000
LIMITS = Limits()
ITEM_IDS = [f"{number:x}" for number in range(ITEM_COUNT)]
ATTRIBUTES = ["category", *(f"a{number}" for number in range(1, ATTRIBUTE_COUNT))]
VALUES = [f"v{number}" for number in range(64)]
RANK_PATH, RANK_BATCH_PATH, FEEDBACK_BATCH_PATH = "/v1/rank", "/v1/rank/batch", "/v1/feedback/batch"
encode_json = msgspec.json.encode


def train_home(directory):
    """Train in `directory` on a log without context columns, so every context field is encoded."""
    rng, row_count = np.random.default_rng(0), 2 * ITEM_COUNT
    log = {
        "user_id": rng.integers(3000, size=row_count),
        "item_id": ITEM_IDS * 2,
        "timestamp": np.linspace(START_TIMESTAMP, START_TIMESTAMP + 14 * 86400, row_count).astype(
            "datetime64[s]"
        ),
        "reward": (rng.random(row_count) < 0.1).astype(int),
    }
    # Every item has 8 attributes and every 8th has all 64, so that the service starts in seconds.
    is_sparse = np.arange(ITEM_COUNT) % 8 > 0
    items = {
        name: pa.array(rng.choice(VALUES, ITEM_COUNT), mask=is_sparse & (index >= 8))
        for index, name in enumerate(ATTRIBUTES)
    }
    log_path, items_path = directory / "log.parquet", directory / "items.parquet"
    pq.write_table(pa.table(log), log_path)
    pq.write_table(pa.table({"item_id": ITEM_IDS} | items), items_path)
    run_localecb("train", log_path, "--home", directory, "--set", f"items.path={items_path}")
    return directory


def build_batch(build_entry):
    """Return a body with as many entries as `limits.batch` and `limits.body_bytes` allow."""
    entries, size = [], len(b'{"requests":[]}')
    for index in range(LIMITS.batch):
        entry = encode_json(build_entry(index))
        if (size := size + len(entry) + 1) > LIMITS.body_bytes:
            break
        entries.append(entry)
    return b'{"requests":[%s]}' % b",".join(entries)


def repeat_to_limit(template, element):
    """Fill `%s` in `template` with as many copies of `element` as `limits.body_bytes` allows."""
    element_count = (LIMITS.body_bytes - len(template)) // (len(element) + 1)
    return template % b",".join([element] * element_count)


def send_request(port, path, body, method="POST"):
    """Send one request on a new connection, and return its status code and body."""
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    ) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read()


def post_body(path, body, port, caller_count=1):
    """Send `body` from `caller_count` threads at once, and return the status codes."""
    with ThreadPoolExecutor(caller_count) as pool:
        return list(pool.map(lambda _: send_request(port, path, body)[0], range(caller_count)))


def stall_uploads(port):
    """Start uploads that stop after one byte, or for every 50th, one byte short of 4 MiB."""
    headers = b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for index in range(STALLED_UPLOAD_COUNT):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            size = 1 if index % 50 else LIMITS.body_bytes - 1
            connection.sendall(headers % LIMITS.body_bytes + b" " * size)
        time.sleep(1)
    return []


def upload_tiny_chunks(port):
    """Send one request whose body has 300,000 chunks of one byte."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        headers = b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(headers + b"1\r\n \r\n" * 300_000 + b"2\r\n{}\r\n0\r\n\r\n")
        return [int(connection.recv(12)[9:])]


def put_items(port):
    """Set every attribute of three existing items and two new ones."""
    body = encode_json(dict.fromkeys(ATTRIBUTES, VALUES[0]))
    item_ids = [*ITEM_IDS[:3], "new-1", "new-2"]
    return [send_request(port, f"/v1/items/{item_id}", body, "PUT")[0] for item_id in item_ids]


def close_decisions(port):
    """Close decisions that cover the catalogue, so that the learner publishes most arm rows."""
    candidates = itertools.batched(itertools.cycle(ITEM_IDS), 100, strict=True)
    requests = [
        {"user_id": f"closed-{index}", "k": 100, "candidates": next(candidates)}
        for index in range(320)
    ]
    response_body = msgspec.json.decode(
        send_request(port, RANK_BATCH_PATH, encode_json({"requests": requests}))[1]
    )
    feedback_requests = [
        {"decision_id": entry["decision_id"], "final": True} for entry in response_body["responses"]
    ]
    status = send_request(port, FEEDBACK_BATCH_PATH, encode_json({"requests": feedback_requests}))[
        0
    ]
    time.sleep(2)
    return [status]


def generate_loads():
    """Yield each load's name, and a function from the port to its responses' status codes."""
    pins = [{"item_id": ITEM_IDS[-1 - 7 * slot], "position": slot} for slot in range(100)]
    widest_filter = dict.fromkeys(ATTRIBUTES, VALUES)
    numbers = range(10**6, 10**6 + LIMITS.candidates)
    long_lists = {"candidates": list(numbers), "exclude": [-number for number in numbers]}

    def build_context(index):
        return {f"c{field}": f"{index}-{time.perf_counter_ns()}" for field in range(64)}

    def build_request_with_all_rules(index):
        rules = {"filter": widest_filter, "pinned": pins[:50], "max_per_category": 2}
        request = {"user_id": index, "k": 100, "explain": True, "context": build_context(index)}
        return request | rules | {"decision_id": f"everything-{index}"}

    explain_fields = {"k": 100, "explain": True}
    rank_entries = {
        "k=100, explain, client ids": lambda index: (
            explain_fields | {"user_id": index, "decision_id": f"client-{index}"}
        ),
        "The same ids again": lambda index: (
            explain_fields | {"user_id": index, "decision_id": f"client-{index}"}
        ),
        "100 pins": lambda _: {"k": 100, "pinned": pins},
        "Filters of 64 × 64 values": lambda _: {"k": 100, "filter": widest_filter},
        "max_per_category": lambda _: {"k": 100, "max_per_category": 1},
        "64 new context values": lambda index: {"context": build_context(index)},
        "50,000 candidates": lambda _: {"k": 100, "candidates": long_lists["candidates"]},
        "50,000 exclusions": lambda _: {"exclude": [*ITEM_IDS[200:], *numbers[:18_200]]},
        "Every rule": build_request_with_all_rules,
        "64 invalid context values": lambda _: {"context": dict.fromkeys(VALUES, ((),))},
    }
    for name, build_entry in rank_entries.items():
        yield f"Batch: {name}", partial(post_body, RANK_BATCH_PATH, build_batch(build_entry))
    body = encode_json(build_request_with_all_rules(-1) | long_lists | {"filter": None})
    yield "One request with both long lists", partial(post_body, RANK_PATH, body)
    yield "Eight of those at once", partial(post_body, RANK_PATH, body, caller_count=8)
    single_ranker_load = partial(
        post_body, "/v1/rankers/full-linucb/rank", b'{"k":100}', caller_count=32
    )
    yield "32 at once, with no shortlist", single_ranker_load

    rewards = [{"item_id": number % 10, "reward": 1} for number in range(1000)]
    body = build_batch(lambda index: {"decision_id": index, "rewards": rewards})
    yield "Feedback with 1,000 rewards each", partial(post_body, FEEDBACK_BATCH_PATH, body)
    body = build_batch(lambda index: {"decision_id": index, "seen": [0] * 1000})
    yield (
        "Four batches of 1,000 positions each",
        partial(post_body, FEEDBACK_BATCH_PATH, body, caller_count=4),
    )
    yield "Feedback on 32,000 slots", close_decisions

    wide_object = b"{%s}" % b",".join(b'"%x":0' % number for number in range(105_000))
    invalid_bodies = {
        "2 million candidates": (RANK_PATH, repeat_to_limit(b'{"candidates":[%s]}', b"0")),
        "1 million pins": (RANK_PATH, repeat_to_limit(b'{"pinned":[%s]}', b"{}")),
        "Nested arrays": (
            RANK_BATCH_PATH,
            repeat_to_limit(b'{"requests":[[%s]]}', b"[" * 99 + b"]" * 99),
        ),
        "Entries of 105,000 names": (
            RANK_BATCH_PATH,
            repeat_to_limit(b'{"requests":[%s]}', wide_object),
        ),
        "Entries of 105,000 nulls": (
            RANK_BATCH_PATH,
            build_batch(lambda _: {"exclude": [None] * 105_000}),
        ),
        "Entries of 105,000 numbers": (
            RANK_BATCH_PATH,
            build_batch(lambda _: {"exclude": [0] * 105_000}),
        ),
    }
    for name, (path, body) in invalid_bodies.items():
        yield f"Invalid: {name}", partial(post_body, path, body)
    yield "Item PUTs", put_items
    yield "An upload in 1-byte chunks", upload_tiny_chunks
    yield f"{STALLED_UPLOAD_COUNT:,} stalled uploads", stall_uploads


def measure_latency(port, replica, run_load):
    """Alternate a new user's ranking with feedback until `run_load` returns; return a table row."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    latencies, cpu_times, failure_count = [], [], 0
    with contextlib.closing(connection), ThreadPoolExecutor(1) as pool:
        load_start_time, load_future = time.perf_counter(), pool.submit(run_load, port)
        while not load_future.done() or len(latencies) < 4:
            path, field = (
                ("/v1/feedback", "decision_id") if len(latencies) % 2 else (RANK_PATH, "user_id")
            )
            start_cpu_seconds, start_time = sum(replica.cpu_times()[:2]), time.perf_counter()
            connection.request("POST", path, encode_json({field: f"other-{start_time}"}))
            response = connection.getresponse()
            response_body = msgspec.json.decode(response.read())
            latencies.append(time.perf_counter() - start_time)
            cpu_times.append(sum(replica.cpu_times()[:2]) - start_cpu_seconds)
            failure_count += response.status >= 300 or bool(response_body.get("degraded"))
            time.sleep(0.005)
    statuses = ", ".join(
        f"{count} × {code}" for code, count in Counter(load_future.result()).items()
    )
    load_seconds = time.perf_counter() - load_start_time
    return statuses, load_seconds, 1000 * max(latencies), 1000 * max(cpu_times), failure_count


def main(words):
    """Print a row for each load whose name contains one of `words`, or for all loads."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard_limit), hard_limit))
    header = "Load", "Its responses", "Seconds", "Max latency, ms", "Max CPU during a request, ms"
    with (
        tempfile.TemporaryDirectory() as directory,
        Service(train_home(Path(directory))) as service,
    ):
        (replica,) = service.find_processes(":LocalECB")
        print(format_table((*header, "Failed or degraded"), []))
        idle_load = "None", lambda _: time.sleep(1) or []
        for name, run_load in itertools.chain([idle_load], generate_loads()):
            if not words or any(word in name for word in words):
                row = name, *measure_latency(service.port, replica, run_load)
                print(format_table(row, []).splitlines()[0], flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The HTTP contract, against one real service."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from localecb.scenario.ranker_registry import get_builtin_ranker_names
from localecb_serve.client import Client
from localecb_serve.problems import Problem
from support.data import format_day
from support.faults import create_trained_home
from support.processes import Service, run_localecb, wait_until

KEYS = {"LOCALECB_API_KEY": "ranking-secret", "LOCALECB_ADMIN_KEY": "admin-secret"}
RANKING_HEADERS = {"Authorization": "Bearer ranking-secret"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    home = create_trained_home(tmp_path_factory.mktemp("http"))
    settings = "reward.window_seconds=2", "limits.queued=1100", "limits.transfer_seconds=4"
    with Service(home, *settings, env=KEYS) as running_service:
        yield running_service


@pytest.fixture
def client(service):
    return service.client


@pytest.fixture
def http_client(service):
    with httpx.Client(base_url=service.url, headers=RANKING_HEADERS, timeout=30) as session:
        yield session


def get_item_ids(ranking):
    return [item["item_id"] for item in ranking["items"]]


def get_decision_number(ranking):
    return int(ranking["decision_id"].partition("-")[2], 16)


def parse_error(response):
    """Check the keys of an error body, and return its status code and field."""
    error = response.json()["error"]
    assert set(error) == {"code", "field", "message"}
    return response.status_code, error["field"]


@pytest.mark.parametrize("ranker", [None, *get_builtin_ranker_names()])
def test_feedback_changes_later_rankings(service, client, ranker):
    user, context = f"fan of {ranker}", {"area": f"by {ranker}"}
    first_ranking = client.rank(user, 30, ranker=ranker, context=context)
    assert (first_ranking["model_version"], first_ranking["degraded"]) == ("1", [])
    assert [item["position"] for item in first_ranking["items"]] == list(range(30))
    rewarded_item, skipped_item = get_item_ids(first_ranking)[20], get_item_ids(first_ranking)[0]
    for _ in range(3):
        rankings = client.rank_batch(
            [{"user_id": user, "context": context, "candidates": [rewarded_item, skipped_item]}]
            * 30
        )
        reward = {"rewards": [{"item_id": rewarded_item, "reward": 1}], "final": True}
        client.feedback_batch(
            {"decision_id": ranking["decision_id"], **reward} for ranking in rankings
        )
        service.wait_until_learned()
    later_scores = {
        item["item_id"]: item["score"]
        for item in client.rank(user, 30, ranker=ranker, context=context)["items"]
    }
    assert later_scores[rewarded_item] > later_scores[skipped_item]


def test_learned_decision_changes_the_next_ranking(service, client):
    service.wait_until_learned()
    request = {"k": 1, "candidates": ["item-1"], "timestamp": format_day(20), "explain": True}
    for index in range(5):
        before = client.rank(f"watched {index}", **request)
        learned_count = client.status()["learned"]
        client.feedback(before["decision_id"], {"item-1": 1}, final=True)
        wait_until(lambda: client.status()["learned"] > learned_count)  # noqa: B023
        after = client.rank(f"watched {index}", **request)
        assert (
            after["items"][0]["explanation"]["habits"]
            != before["items"][0]["explanation"]["habits"]
        )
        client.feedback(after["decision_id"], seen=[], final=True)
        service.wait_until_learned()


def test_status_and_metrics_count_every_type_of_feedback(service, client, http_client):
    before = service.wait_until_learned()
    open_ranking, closed_ranking = client.rank("u", 3), client.rank("u", 3)
    body = {
        "decision_id": closed_ranking["decision_id"],
        "feedback_id": "f",
        "seen": [0],
        "final": True,
    }
    assert [http_client.post("/v1/feedback", json=body).status_code for _ in range(2)] == [202, 202]
    client.feedback(closed_ranking["decision_id"])
    client.feedback("no such decision")
    client.feedback(open_ranking["decision_id"], {"not shown": 1})
    after = service.wait_until_learned()
    expected = {
        "decisions": 2,
        "learned": 2,
        "feedback": 5,
        "duplicate": 1,
        "late": 1,
        "orphaned": 1,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert (after["not_shown"] - before["not_shown"], after["slots"] - before["slots"]) == (1, 4)
    metrics = {
        sample.name: sample.value
        for family in text_string_to_metric_families(http_client.get("/metrics").text)
        for sample in family.samples
    }
    assert metrics["localecb_learned_total"] == after["learned"]
    assert {"localecb_lag_seconds", "localecb_coverage", "localecb_request_seconds_count"} <= set(
        metrics
    )
    assert (
        run_localecb("status", "--home", service.home, env=KEYS)["service"]["learned"]
        == after["learned"]
    )


def test_repeating_a_decision_id_returns_the_first_slate(http_client):
    body = {"user_id": 7, "k": 20, "decision_id": "mine"}
    with ThreadPoolExecutor(4) as pool:
        responses = list(
            pool.map(lambda _: http_client.post("/v1/rank", json=body).json(), range(8))
        )
    assert responses == [http_client.post("/v1/rank", json=body | {"user_id": "7"}).json()] * 8
    assert parse_error(http_client.post("/v1/rank", json=body | {"k": 2})) == (409, "decision_id")


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ('{"context": {"heat": NaN}}', 422, "context.heat"),
        ('{"context": {"heat": 1e308}}', 422, "context.heat"),
        ('{"k": 0}', 422, "k"),
        ('{"k": 101}', 422, "k"),
        ('{"usr_id": 1}', 422, "usr_id"),
        ('{"timestamp": "2999-01-01T00:00:00Z"}', 422, "timestamp"),
        ('{"timestamp": "yesterday"}', 422, "timestamp"),
        (f'{{"candidates": {list(range(50_001))}}}', 422, "candidates"),
        ("{", 400, None),
        ('{"context":' + "[" * 10_000 + "]" * 10_000 + "}", 400, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_gets_an_error_that_names_its_field(http_client, body, status, field):
    assert parse_error(http_client.post("/v1/rank", content=body)) == (status, field)


def test_only_the_invalid_entry_of_a_batch_fails(http_client):
    response = http_client.post(
        "/v1/rank/batch", content='{"requests": [{"k": 1}, {"context": {"x": NaN}}, {"k": 2}]}'
    )
    first, invalid_entry, last = response.json()["responses"]
    assert (len(first["items"]), invalid_entry["error"]["field"], len(last["items"])) == (
        1,
        "context.x",
        2,
    )
    feedback_requests = [
        {"decision_id": "d", "rewards": [{"item_id": "a", "reward": reward}]}
        for reward in (250, 0.3)
    ]
    invalid_entry, valid_entry = http_client.post(
        "/v1/feedback/batch", json={"requests": feedback_requests}
    ).json()["responses"]
    assert ("[0, 1]" in invalid_entry["error"]["message"], valid_entry) == (
        True,
        {"accepted": True},
    )
    assert parse_error(http_client.post("/v1/rank/batch", json={"requests": [{}] * 1025})) == (
        422,
        "requests",
    )
    assert parse_error(http_client.post("/v1/rankers/nope/rank", json={})) == (404, "name")
    assert parse_error(http_client.get("/v2")) == (404, None)


@pytest.mark.parametrize("framing", [b"Content-Length: 1000000000", b"Transfer-Encoding: chunked"])
def test_gigabyte_body_is_rejected_without_being_read(service, framing):
    (replica,) = service.find_processes(":LocalECB")
    initial_rss, sent_bytes = replica.memory_info().rss, 0
    chunk = b"10000\r\n" + b" " * 2**16 + b"\r\n"
    with socket.create_connection(("127.0.0.1", service.port), timeout=10) as connection:
        connection.sendall(b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\n%s\r\n" % framing)
        connection.sendall(b"Authorization: Bearer ranking-secret\r\n\r\n")
        with pytest.raises(ConnectionError):
            while sent_bytes < 10**9:
                connection.sendall(chunk)
                sent_bytes += len(chunk)
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert sent_bytes < 50 * 2**20
    assert replica.memory_info().rss - initial_rss < 30 * 2**20


@pytest.mark.parametrize("path", ["rank", "rankers/semi-ts/rank", "feedback", "rank/batch"])
def test_empty_body_gets_400(http_client, path):
    assert parse_error(http_client.post(f"/v1/{path}")) == (400, None)


def test_stalled_uploads_hold_no_admission_permit_and_time_out(service, client):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard_limit), hard_limit))
    header_template = (
        b"POST %s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer ranking-secret\r\n"
    )
    with contextlib.ExitStack() as stack:

        def open_connection(data):
            connection = socket.create_connection(("127.0.0.1", service.port), timeout=30)
            stack.enter_context(connection).sendall(data)
            return connection

        partial_headers = open_connection(header_template % b"/v1/rank")
        for path in (b"/v1/rank", b"/v1/feedback"):
            uploads = [
                open_connection(header_template % path + b"Content-Length: 9\r\n\r\n{")
                for _ in range(1024)
            ]
            client.feedback(client.rank("u")["decision_id"], seen=[], final=True)
        client.erase_user("nobody")
        assert {upload.recv(12) for upload in uploads} == {b"HTTP/1.1 408"}
        assert partial_headers.recv(1) == b""


def test_small_requests_complete_while_a_costly_batch_is_in_progress(service, http_client):
    requests = [
        {
            "user_id": index,
            "context": {"area": index},
            "filter": {str(name): list(range(64)) for name in range(64)},
        }
        for index in range(256)
    ]
    body, decision_numbers = json.dumps({"requests": requests}, separators=",:"), []
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(http_client.post, "/v1/rank/batch", content=body)
        while not batch.done():
            decision_numbers.append(
                get_decision_number(http_client.post("/v1/rank", json={}).json())
            )
    responses = batch.result().json()["responses"]
    # Ids are assigned on submission, so these came after the batch and before its response.
    later_numbers = [
        number for number in decision_numbers if number > get_decision_number(responses[-1])
    ]
    assert len(later_numbers) >= 20


def test_long_batch_response_keeps_each_entry_at_its_index(http_client):
    requests = [{"k": 30, "explain": True, "decision_id": f"long {index}"} for index in range(600)]
    invalid_indices = [0, 255, 256, 300, 599]
    for index in invalid_indices:
        requests[index] = {"k": 0}
    requests[300] = {"k": 1, "candidates": [0] * 200_000}
    responses = http_client.post("/v1/rank/batch", json={"requests": requests}).json()["responses"]
    expected_ids = [request.get("decision_id") for request in requests]
    assert [response.get("decision_id") for response in responses] == expected_ids
    fields = [responses[index]["error"]["field"] for index in invalid_indices]
    assert fields == ["k", "k", "k", "candidates", "k"]
    assert http_client.post("/v1/rank/batch", json={"requests": []}).json() == {"responses": []}


def test_ranking_and_admin_keys_have_separate_scopes(service, http_client):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "ranking-secret"}):
        assert httpx.post(f"{service.url}/v1/rank", json={}, headers=headers).status_code == 401
        assert httpx.get(f"{service.url}/metrics", headers=headers).status_code == 401
    assert parse_error(http_client.delete("/v1/users/u")) == (403, None)
    assert httpx.get(f"{service.url}/healthz").is_success
    assert "secret" not in service.output
    with pytest.raises(Problem) as raised:
        Client(service.url, "ranking-secret").put_item("x")
    assert raised.value.status == 403


def test_catalogue_changes_apply_without_redeployment(client):
    for item in ("a/b c", "..", "김밥"):
        client.put_item(item, {"category": "new"})
        assert get_item_ids(client.rank("u", filter={"category": "new"})) == [item]
        client.retire_item(item)
        assert get_item_ids(client.rank("u", candidates=[item])) == []


def test_profile_changes_scores_and_erasure_resets_them(service, client):
    def get_score(user):
        # The stacking model clips predictions, which can hide a profile's small effect.
        ranking = client.rank(
            user, candidates=["item-2"], timestamp=format_day(20), ranker="full-linucb"
        )
        client.feedback(ranking["decision_id"], seen=[], final=True)
        return ranking["items"][0]["score"]

    service.wait_until_learned()
    unknown_user_score = get_score("unknown user")
    client.put_user("profiled", {"age": 30, "gender": "male"})
    assert get_score("profiled") != unknown_user_score != get_score("user-3")
    for user in ("profiled", "user-3"):
        client.erase_user(user)
        assert get_score(user) == unknown_user_score
    assert run_localecb("compact", "--home", service.home)["batches_rewritten"] > 0


def test_service_sheds_load_past_its_queue_limit_and_recovers(service, http_client):
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(
                lambda _: http_client.post("/v1/rank/batch", json={"requests": [{}] * 1000}),
                range(8),
            )
        )
    assert {response.status_code for response in responses} == {200, 429}
    assert all(
        response.headers["Retry-After"] == "1"
        for response in responses
        if response.status_code == 429
    )
    with ThreadPoolExecutor(3) as pool, Client(service.url, "ranking-secret", retries=8) as client:
        assert list(map(len, pool.map(client.rank_batch, [[{}] * 1000] * 3))) == [1000] * 3


def test_learning_threads_have_lower_priority_than_request_threads(service):
    def get_max_niceness(title):
        threads = service.find_processes(title)[0].threads()
        return max(os.getpriority(os.PRIO_PROCESS, thread.id) for thread in threads)

    for title in ("ray::Shard", "ray::LearnerActor"):
        assert get_max_niceness(title) > get_max_niceness("localecb:LocalECB")


def test_schemathesis_finds_no_server_error(service, tmp_path):
    options = ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "0"]
    options += [
        "--max-examples",
        os.environ.get("LOCALECB_FUZZ_EXAMPLES", "15"),
        "--phases",
        "coverage,fuzzing",
    ]
    command = [
        sys.executable,
        "-c",
        "from schemathesis.cli import schemathesis; schemathesis()",
        "run",
    ]
    arguments = [
        f"{service.url}/openapi.json",
        "-H",
        "Authorization: Bearer admin-secret",
        *options,
    ]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-5000:]
    assert not service.wait_until_learned()["failures"]


def test_service_listens_on_loopback_and_ctrl_c_leaves_no_process(service):
    (replica,) = service.find_processes(":LocalECB")
    listening_addresses = [
        connection.laddr
        for connection in replica.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert ("127.0.0.1", service.port) in listening_addresses
    assert service.interrupt() == (0, [])
    assert "Traceback" not in service.output

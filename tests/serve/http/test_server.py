"""Port reservation, graceful shutdown and connection limits of `HttpServer`."""

import asyncio
import contextlib
import resource
import socket

import httpx
import pytest
from starlette.responses import PlainTextResponse

from localecb.errors import InputError
from localecb_serve.http.server import HttpServer, bind_socket, reserve_port

HOST = "127.0.0.1"
REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@contextlib.asynccontextmanager
async def run_server(app=None, **options):
    """Yield a function that opens a connection to the server and sends `data`."""
    writers = []

    async def connect(data):
        reader, writer = await asyncio.open_connection(HOST, port)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    with reserve_port(HOST, 0) as reservation:
        port = reservation.getsockname()[1]
        server = HttpServer(app or PlainTextResponse("ok"), HOST, port, reuse_port=False, **options)
        try:
            async with asyncio.timeout(10):
                yield connect
        finally:
            for writer in writers:
                writer.transport.abort()
            # `drain` would wait two seconds for clients to reconnect.
            server._server.should_exit = server._server.force_exit = True
            server._serve_task.cancel()


async def read_until_closed(reader):
    with contextlib.suppress(ConnectionResetError):
        return await reader.read()
    return b""


def test_reserved_port_is_never_assigned_as_an_ephemeral_port():
    reservations = [reserve_port(HOST, 0) for _ in range(200)]
    ephemeral_ports = set()
    for _ in range(5000):
        with socket.create_server((HOST, 0)) as other_socket:
            ephemeral_ports.add(other_socket.getsockname()[1])
    assert ephemeral_ports.isdisjoint(reservation.getsockname()[1] for reservation in reservations)
    for reservation in reservations:
        reservation.close()


@pytest.mark.parametrize("reuse_port", [False, True])
def test_reserved_port_accepts_connections_only_while_a_server_listens(reuse_port):
    with reserve_port(HOST, 0) as reservation:
        address = reservation.getsockname()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with bind_socket(*address, reuse_port=reuse_port):
            socket.create_connection(address).close()
            with pytest.raises(InputError, match="in use"):
                reserve_port(*address)


def test_draining_a_server_on_a_shared_port_fails_no_request():
    async def replace_server(port):
        old_server_responses = []

        def start_server(name):
            async def app(scope, receive, send):
                await asyncio.sleep(0.02)
                await PlainTextResponse(name)(scope, receive, send)

            return HttpServer(app, HOST, port, reuse_port=True)

        async def post_until_server_changes(client):
            while (name := (await client.post("/")).text) == "old":
                old_server_responses.append(name)
            return name

        old_server = start_server("old")
        async with (
            asyncio.timeout(60),
            httpx.AsyncClient(base_url=f"http://{HOST}:{port}") as client,
        ):
            callers = asyncio.gather(*(post_until_server_changes(client) for _ in range(8)))
            while len(old_server_responses) < 40:
                await asyncio.sleep(0.01)
            new_server = start_server("new")
            await old_server.drain()
            server_names = await callers
        await new_server.drain()
        return server_names

    with reserve_port(HOST, 0) as reservation:
        assert asyncio.run(replace_server(reservation.getsockname()[1])) == ["new"] * 8


@pytest.mark.parametrize(
    "prefix",
    [b"", REQUEST, b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"],
    ids=["first headers", "later headers", "unread body"],
)
def test_request_sent_one_byte_at_a_time_times_out(prefix):
    async def send_slowly():
        async with run_server(timeout_seconds=0.2) as connect:
            reader, writer = await connect(prefix + b"GET /")
            read_task = asyncio.create_task(read_until_closed(reader))
            while not read_task.done():
                writer.write(b"a")
                await asyncio.sleep(0.02)
            return read_task.result()

    assert asyncio.run(send_slowly()).count(b"HTTP/1.1 200") == bool(prefix)


def test_oversized_header_is_rejected():
    async def send_oversized_header():
        async with run_server() as connect:
            reader, _ = await connect(b"GET / HTTP/1.1\r\nCookie: " + b"a" * 40_000)
            return await reader.readline()

    assert asyncio.run(send_oversized_header()).startswith(b"HTTP/1.1 400")


def test_client_that_reads_no_response_is_disconnected():
    async def wait_for_disconnect():
        disconnected = asyncio.Event()

        async def app(scope, receive, send):
            await receive()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": bytes(2**25), "more_body": True})
            assert (await receive())["type"] == "http.disconnect"
            disconnected.set()

        async with run_server(app, timeout_seconds=0.2) as connect:
            await connect(REQUEST)
            return await disconnected.wait()

    assert asyncio.run(wait_for_disconnect())


def test_oldest_connections_are_evicted_near_the_file_descriptor_limit(monkeypatch):
    async def exceed_connection_limit():
        async with run_server() as connect:
            stalled_connections = [await connect(b"GET /") for _ in range(20)]
            reader, _ = await connect(REQUEST)
            status_line = await reader.readline()
            await asyncio.gather(
                *(read_until_closed(reader) for reader, _ in stalled_connections[:11])
            )
            return status_line, [reader.at_eof() for reader, _ in stalled_connections[11:]]

    monkeypatch.setattr(resource, "getrlimit", lambda _: (20, 20))
    assert asyncio.run(exceed_connection_limit()) == (b"HTTP/1.1 200 OK\r\n", [False] * 9)


def test_every_pipelined_request_gets_a_response():
    async def send_pipelined_requests():
        async with run_server() as connect:
            last_request = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
            reader, _ = await connect(REQUEST * 8000 + last_request)
            return await reader.read()

    assert asyncio.run(send_pipelined_requests()).count(b"HTTP/1.1 200") == 8001

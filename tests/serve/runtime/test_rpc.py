"""The socket RPC between the service's processes, on loopback."""

import asyncio

import pytest

from localecb_serve.runtime.rpc import RpcClient, start_rpc_server


async def convert_to_uppercase(request):
    if request == b"unknown":
        raise KeyError
    await asyncio.sleep(0.2 if request == b"slow" else 0)
    return request.upper()


def run_with_client(use_client, **address_changes):
    """Start a server, and await `use_client` with a client for its address."""

    async def connect_and_call():
        address = await start_rpc_server(convert_to_uppercase, "127.0.0.1")
        address = address._replace(**address_changes)
        return await use_client(RpcClient(lambda: asyncio.sleep(0, address)))

    return asyncio.run(connect_and_call())


def test_concurrent_calls_get_matching_responses():
    requests = [b"", b"slow", b"a" * 10**7, b"b"]
    responses = run_with_client(lambda client: asyncio.gather(*map(client.call, requests)))
    assert responses == [request.upper() for request in requests]


def test_failed_or_cancelled_call_does_not_affect_the_next_response():
    async def use_client(client):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call(b"slow"), 0.02)
        first_response = await client.call(b"first")
        with pytest.raises(asyncio.IncompleteReadError):
            await client.call(b"unknown")
        return first_response, await client.call(b"second")

    assert run_with_client(use_client) == (b"FIRST", b"SECOND")


def test_server_disconnects_a_client_with_the_wrong_secret():
    with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
        run_with_client(lambda client: client.call(b"hello"), secret=bytes(32))

"""One uvicorn worker that serves a peer library. Arguments: its name, the arm count, the port."""

import sys

import uvicorn

from benchmarks.peers.asgi import create_json_app
from benchmarks.peers.libraries import build_peer
from localecb_serve.http.server import bind_socket

rank_requests = build_peer(sys.argv[1], int(sys.argv[2]))


async def handle_request(body):
    """Rank a batch or a single request."""
    if "requests" in body:
        return {"responses": rank_requests(body["requests"])}
    return rank_requests([body])[0]


if __name__ == "__main__":
    config = uvicorn.Config(create_json_app(handle_request), lifespan="off", log_level="error")
    listening_socket = bind_socket("127.0.0.1", int(sys.argv[3]), reuse_port=True)
    print("ready", flush=True)
    uvicorn.Server(config).run([listening_socket])

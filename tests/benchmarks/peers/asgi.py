"""A minimal ASGI application for JSON requests and responses."""

import msgspec


def create_json_app(handle_request):
    """Return an application that responds with `await handle_request(decoded_body)`."""

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        content = msgspec.json.encode(await handle_request(msgspec.json.decode(body)))
        headers = [(b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    return app

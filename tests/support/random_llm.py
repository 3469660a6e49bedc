"""An OpenAI-compatible server on loopback whose responses are random but match the schema."""

import json
import random
import string
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_STATUS_BY_RESPONSE_TYPE = {
    "valid": 200,
    "invalid_json": 200,
    "rate_limited": 429,
    "unauthorized": 401,
}


def _sample_value(schema, rng):
    if schema["type"] == "object":
        return {name: _sample_value(field, rng) for name, field in schema["properties"].items()}
    if schema["type"] == "array":
        return rng.sample(schema["items"]["enum"], schema["minItems"])
    if "enum" in schema:
        return rng.choice(schema["enum"])
    return "".join(rng.choices(string.ascii_lowercase, k=8))


class RandomLlm:
    """A server that listens at `url` inside a `with` block, and records its `prompts`.

    `scripted_responses` lists the types of the next responses: `valid`, `invalid_json`,
    `rate_limited` or `unauthorized`. When it is empty, every response is valid.
    """

    def __enter__(self):
        self.scripted_responses, self.prompts, self.valid_response_count = [], [], 0
        llm, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                prompt = body["messages"][0]["content"]
                schema = body["response_format"]["json_schema"]["schema"]
                with lock:
                    script = llm.scripted_responses
                    response_type = script.pop(0) if script else "valid"
                    llm.prompts.append(prompt)
                    llm.valid_response_count += response_type == "valid"
                if response_type == "valid":
                    content = json.dumps(_sample_value(schema, random.Random(prompt)))
                else:
                    content = "{Hmm}"
                self.send_response(_STATUS_BY_RESPONSE_TYPE[response_type])
                self.end_headers()
                self.wfile.write(
                    json.dumps({"choices": [{"message": {"content": content}}]}).encode()
                )

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

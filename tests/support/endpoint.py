"""A local OpenAI-compatible endpoint, for faults and for replies that the tests choose."""

import asyncio
import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY = "sk-very-secret-0123456789"


def completion(content, ending="stop", **fields):
    return 200, {"choices": [{"message": {"content": content, **fields}, "finish_reason": ending}]}, {}


def chunk(ending=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": ending}]}


def stream(*events, headers=None):
    """Server-sent events. Bytes go as they are, a string as an event's data, and anything else as JSON."""

    def encode(event):
        data = event if isinstance(event, str | bytes) else json.dumps(event, ensure_ascii=False)
        return data if isinstance(data, bytes) else f"data: {data}\n\n".encode()

    return 200, list(map(encode, events)), {"Content-Type": "text/event-stream"} | (headers or {})


@pytest.fixture
def waits(monkeypatch):
    """The waits between retries, which are recorded and skipped."""
    asked, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: asked.append(seconds) or sleep(0))
    return asked


@pytest.fixture
def endpoint(monkeypatch):
    """It gives the answers in `script` in turn, and the last one for ever.

    An answer is a status, a body and headers; or a function from the request to those; or None to hang up. A body is
    JSON, or pieces of bytes.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            answer = server.script.pop(0) if len(server.script) > 1 else server.script[0]
            if answer is not None:
                status, content, headers = answer(body) if callable(answer) else answer
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                raw = isinstance(content, Iterator) or (isinstance(content, list) and isinstance(content[0], bytes))
                with suppress(ConnectionError):  # the client may have given up
                    self.wfile.writelines(content if raw else [json.dumps(content).encode()])

        def log_message(self, *_):
            pass

    monkeypatch.setenv("TEACHER_KEY", KEY)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.settings = [f"policy.api.url=http://127.0.0.1:{server.server_port}/v1/", "policy.model=teacher"]
        server.settings += ["policy.api.key_env=TEACHER_KEY"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

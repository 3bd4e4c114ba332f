"""A local OpenAI-compatible endpoint, for faults and for replies that the tests choose."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY = "sk-very-secret-0123456789"


def completion(content, ending="stop", **fields):
    return 200, {"choices": [{"message": {"content": content, **fields}, "finish_reason": ending}]}, {}


@pytest.fixture
def endpoint(monkeypatch):
    """It gives the answers in `script` in turn, and the last one for ever."""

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
                self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("TEACHER_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.settings = [f"policy.api.url=http://127.0.0.1:{server.server_port}/v1/", "policy.model=teacher"]
        server.settings += ["policy.api.key_env=TEACHER_KEY"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

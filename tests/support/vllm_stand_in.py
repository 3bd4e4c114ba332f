"""A stand-in for a vLLM server that starts at once, for tests of its faults. It takes the real one's arguments.

A reply is its request's seed. Each route that is called goes into the file `calls` in `STAND_IN_FOLDER`. While that
folder holds `hang-PID` the server answers no request for a reply, and while it holds `broken` no server starts.
Its checksum changes once the folder holds `garbled`.
"""

import json
import os
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

OPTIONS = dict(argument[2:].partition("=")[::2] for argument in sys.argv if argument.startswith("--"))
FOLDER = Path(os.environ["STAND_IN_FOLDER"])


class Routes(BaseHTTPRequestHandler):
    served = 1

    def do_GET(self):
        self.answer(
            {"world_size": 2} if "size" in self.path else f'vllm:generation_tokens_total{{a="b"}} {self.served}\n'
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with (FOLDER / "calls").open("a") as calls:
            print(os.getpid(), self.path, file=calls)
        if self.path != "/v1/completions":
            return self.answer({"checksums": {"layer": str((FOLDER / "garbled").exists())}})
        while (FOLDER / f"hang-{os.getpid()}").exists():
            time.sleep(0.05)
        Routes.served += 1
        choice = {"token_ids": [body["seed"]], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "stop"}
        return self.answer({"choices": [choice]})

    def answer(self, content):
        self.send_response(200)
        self.send_header("content-type", "text/plain" if isinstance(content, str) else "application/json")
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if (FOLDER / "broken").exists():
        sys.exit("RuntimeError: no memory")
    socketserver.TCPServer.request_queue_size = 64
    if "uds" in OPTIONS:
        socketserver.ThreadingUnixStreamServer(OPTIONS["uds"], Routes).serve_forever()
    socketserver.ThreadingTCPServer((OPTIONS["host"], int(OPTIONS["port"])), Routes).serve_forever()

"""A stand-in for a model that writes kernels: an endpoint that answers each captured task with a file of its name.

Run: python examples/scripted_endpoint.py FOLDER PORT
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def reply_to(prompt: str, folder: Path) -> str:
    for file in sorted(folder.glob("*.py")):
        if f"# {file.stem} in " in prompt:  # a captured task's first line
            return f"```python\n{file.read_text()}```"
    return "I have no kernel for this task."


def server(folder: Path, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": reply_to(request["messages"][0]["content"], folder)}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    server(Path(sys.argv[1]), int(sys.argv[2])).serve_forever()

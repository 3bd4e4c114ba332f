"""Stand-ins for a strong model that calls tools, and for a pool whose answers a test chooses."""

import json
from concurrent.futures import Future

from kernelgym.grader.tool_messages import ToolResult
from rewards.verdict import Status, Verdict


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def calling(*calls, content=""):
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"type": "function", "function": function} for function in calls],
    }


def hermes(*calls):
    """Tool calls as Qwen's models and the `chatml` format write them."""
    return "\n".join(f"<tool_call>\n{json.dumps(one)}\n</tool_call>" for one in calls)


class ReadyPool:
    """A solution is its own verdict: `speedup = 2`, or a status. A tool takes a second, and echoes its input."""

    def __init__(self, failure=None):
        self.graded, self.failure = [], failure

    def submit(self, task, reply, **_):
        self.graded.append(reply)
        if "speedup = " in reply:
            speedup = float(reply.partition("speedup = ")[2].split()[0])
            return self._done(Verdict(status=Status.CORRECT, feedback="Right.", speedup=speedup, coverage=1.0))
        return self._done(Verdict(status=Status(reply.strip() or "no_code"), feedback="Wrong."))

    def run_tool(self, task, kind, solution="", script="", **_):
        return self._done(ToolResult(f"{kind} {solution} {script}".strip(), 1.0, self.failure))

    def _done(self, result):
        (future := Future()).set_result(result)
        return future

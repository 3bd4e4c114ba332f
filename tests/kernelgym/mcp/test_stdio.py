"""`kernelgym mcp` as a process of its own."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from mcp import Client, StdioServerParameters, stdio_client

from tests.support.cli import run_in_process
from tests.support.helpers import HONEST, ROOT, WRONG, eventually, task

ARGUMENTS = ["-m", "kernelgym", "mcp", "grader.device=sim", "pool.workers=1"]
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def running(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def test_the_sdks_client_solves_a_task(tmp_path):
    (folder := tmp_path / "tasks").mkdir()
    (folder / "swish.py").write_text(task(preamble="print('noise from the task', flush=True)").source)
    server = StdioServerParameters(command=sys.executable, args=[*ARGUMENTS, str(folder)], cwd=ROOT)
    progress, unreadable, before = [], [], set(psutil.Process().children())

    async def note(step, _total, _message):
        progress.append(step)

    async def notice(message):
        unreadable.extend([message] * isinstance(message, Exception))

    async def solve(errors):
        async with Client(stdio_client(server, errors), message_handler=notice) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, {"task": "swish", **arguments}, progress_callback=note)
                assert not result.is_error, result
                return result.content[0].text

            assert "x * torch.sigmoid(x)" in await call("show_task")
            assert "1x sigmoid" in await call("profile", target="reference")
            assert progress == sorted(set(progress)) != []
            await call("write", code=WRONG)
            assert json.loads(await call("check"))["status"] == "incorrect"
            assert "Fix it." in await call("submit")
            await call("edit", old="y = tl.sigmoid(x)", new="y = x * tl.sigmoid(x)")
            assert await call("read") == HONEST
            assert (await call("submit")).startswith("Correct")
            (process,) = set(psutil.Process().children()) - before
            return [process, *process.children(recursive=True)]

    with (tmp_path / "errors").open("w") as errors:
        processes = asyncio.run(solve(errors))
    assert len(processes) > 1 and eventually(lambda: not running(processes), 5)
    assert unreadable == [] and "noise from the task" in (tmp_path / "errors").read_text()
    assert [file.name for file in folder.iterdir()] == ["swish.py"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "ray"])
@pytest.mark.parametrize("ending", ["signal", "input"])
def test_it_ends_in_the_middle_of_a_call_and_leaves_no_process(kind, ending, tmp_path):
    started = tmp_path / "started"
    (tmp_path / "slow.py").write_text(task(preamble=f"import time; open('{started}', 'w'); time.sleep(100)").source)
    call = {"name": "profile", "arguments": {"task": "slow", "target": "reference"}}
    command = [sys.executable, *ARGUMENTS, f"pool.kind={kind}", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        send(id=1, method="initialize", params=HELLO)
        assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "kernelgym"
        process = psutil.Process(server.pid)
        assert not process.children() and not any("libtorch" in one.path for one in process.memory_maps())
        send(method="notifications/initialized")
        print("this is not JSON", file=server.stdin)
        send(id=2, method="tools/call", params=call)
        assert eventually(started.exists, 90)
        processes = process.children(recursive=True)
        server.send_signal(signal.SIGTERM) if ending == "signal" else server.stdin.close()
        assert server.wait(20) == 0
        assert all(json.loads(line)["jsonrpc"] == "2.0" for line in server.stdout)
    assert processes and eventually(lambda: not running(processes), 5)


@pytest.mark.parametrize(
    ("argument", "words"), [("no-such-folder:level=1", "at 'no-such-folder'"), ("grader.gpus=a100", "'gpu'?")]
)
def test_a_bad_argument_is_refused_at_once(argument, words):
    done = run_in_process("mcp", argument)
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr

"""The tools, through the SDK's client in this process."""

import asyncio
import json
from concurrent.futures import Future
from functools import partial

import pytest
from mcp import Client

from kernelgym import UserError, load_tasks
from kernelgym.config import LocalPoolConfig, load_config
from kernelgym.envs import tools
from kernelgym.grader.tool_calls import failed
from kernelgym.mcp.catalogue import Catalogue
from kernelgym.mcp.lazy_pool import LazyPool
from kernelgym.mcp.server import make_server
from kernelgym.mcp.session import NO_FAULT, Session
from rewards.verdict import Status, Verdict, WorkloadResult
from tests.support.helpers import ROOT, task

SOFTMAX = "builtin/softmax"
RIGHT = (ROOT / "tests/solutions/softmax.py").read_text()


class HeldPool:
    """A pool whose jobs wait until a test ends them, unless it is given the verdict for all."""

    def __init__(self, verdict=None):
        self.verdict, self.jobs = verdict, []

    def submit(self, _task, solution, **_):
        return self._job(solution, self.verdict)

    def run_tool(self, _task, _kind, solution, *_, **__):
        return self._job(solution, self.verdict and failed(self.verdict))

    def _job(self, solution, result):
        self.jobs.append((solution, future := Future()))
        if result:
            future.set_result(result)
        return future


def client_of(pool, *sources, settings=()):
    config = load_config(LocalPoolConfig, overrides=["grader.device=sim", *settings])
    return Client(make_server(Session(Catalogue(list(map(str, sources))), config), pool), mode="legacy")


def results(pool, *calls, sources=(), settings=()):
    async def ask():
        async with client_of(pool, *sources, settings=settings) as client:
            return [await client.call_tool(name, arguments) for name, arguments in calls]

    return asyncio.run(ask())


def on(name, task=SOFTMAX, **arguments):
    return name, {"task": task, **arguments}


def text(result):
    return "\n".join(part.text for part in result.content)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


def test_it_offers_every_tool_of_the_environment_and_opens_no_pool_for_that():
    async def ask():
        async with client_of(LazyPool(partial(pytest.fail, "opened"))) as client:
            return (await client.list_tools()).tools, await client.call_tool("list_tasks")

    offered, listing = asyncio.run(ask())
    offered = {tool.name: tool for tool in offered}
    assert set(offered) == {*tools.TOOLS, "list_tasks", "show_task", "read"}
    assert all("task" in tool.input_schema["required"] for name, tool in offered.items() if name != "list_tasks")
    assert offered["edit"].description == tools.description("edit")
    assert offered["check"].input_schema["required"] == ["task"]
    assert offered["check"].input_schema["properties"]["solution"]["type"] == "string"
    assert f"\n{SOFTMAX}\n" in text(listing)


def test_check_needs_no_other_call_and_gives_the_graders_verdict(pool, grader):
    checked, read = results(pool, on("check", solution=RIGHT), on("read"))
    expected = grader.grade(*load_tasks(SOFTMAX), RIGHT).to_dict()
    assert json.loads(text(checked)) == checked.structured_content == expected
    assert expected["status"] == "correct" and not checked.is_error
    assert "solution.py is empty" in text(read)


def test_a_quick_check_and_a_script_use_the_workspace(pool):
    _, broken, quick, printed = results(
        pool,
        on("write", code=RIGHT),
        on("check", solution="class ModelNew(:", quick=True),
        on("check", quick=True),
        on("run", code="import solution, task\nprint(task.ROWS, solution.ModelNew.__name__)"),
    )
    assert "SyntaxError" in text(broken) and not broken.is_error
    assert "Correct on the visible inputs" in text(quick) and quick.structured_content is None
    assert "7 ModelNew" in text(printed)


def test_each_task_has_one_workspace_whatever_it_is_called():
    writes = on("write", code="a = 1"), on("write", "builtin/swish", code="b = 1")
    *_, first, second = results(None, *writes, on("edit", "softmax", old="1", new="2"), on("read"), on("read", "swish"))
    assert (text(first), text(second)) == ("a = 2", "b = 1")


def test_bad_calls_are_explained_and_the_server_goes_on():
    expected = {
        "Did you mean 'write'?": on("wirte"),
        "task: Field required. write takes task, code.": ("write", {"code": ""}),
        "check takes task, solution (optional), quick (optional).": on("check", code=""),
        "code: Input should be a valid string": on("run", code=1),
        "Call write first": on("submit"),
        "Did you mean 'softmax'?": on("show_task", "builtin/sofmax"),
        "`kernelgym mcp FOLDER`": ("list_tasks", {"source": ".."}),
    }
    *refused, written = results(None, *expected.values(), on("write", code="a = 1"))
    for words, result in zip(expected, refused, strict=True):
        assert result.is_error and words in text(result)
    assert not written.is_error


def test_a_hidden_workload_is_in_no_reply(tmp_path):
    listed = task(inputs="torch.randn(n)", preamble="n = 8\nWORKLOADS = [{'n': 8}, {'n': 4321}]")
    (tmp_path / "sized.py").write_text(listed.source)
    hidden = WorkloadResult(axes={"n": 4321}, status=Status.CORRECT, hidden=True)
    pool = HeldPool(Verdict(status=Status.CORRECT, workloads=(hidden,)))
    calls = on("show_task", "sized"), on("check", "sized", solution="a = 1")
    shown, checked = results(pool, *calls, sources=[tmp_path], settings=["grader.hidden_workloads=1"])
    assert "1 more that you are not shown" in text(shown) and "@triton.jit" in text(shown)
    assert "End your reply" not in text(shown) and "tool calls" not in text(shown)
    assert checked.structured_content["status"] == "correct"
    assert "4321" not in text(shown) + checked.model_dump_json()


@pytest.mark.parametrize("status", [Status.TASK_ERROR, Status.INFRA_ERROR])
def test_a_failure_of_the_task_or_the_grader_is_not_the_solutions_fault(status):
    calls = on("write", code="a = 1"), on("check"), on("submit"), on("profile", target="reference")
    _, *failures = results(HeldPool(Verdict(status=status, feedback="The reason.")), *calls)
    assert json.loads(failures[0].content[0].text)["status"] == status
    for result in failures:
        assert result.is_error and NO_FAULT in text(result) and "The reason." in text(result)


def test_a_pool_that_fails_to_open_is_tried_again():
    outcomes = [UserError("No GPU is visible."), KeyError("a bug"), HeldPool(Verdict(status=Status.CORRECT))]

    def open_pool():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    refused, bug, *graded = results(LazyPool(open_pool), *[on("check", solution="a = 1")] * 4)
    assert text(refused) == f"{NO_FAULT} The grader cannot work: No GPU is visible."
    assert bug.is_error and NO_FAULT in text(bug)
    assert [result.structured_content["status"] for result in graded] == ["correct"] * 2


def test_calls_begin_in_order_run_together_and_can_be_cancelled():
    async def play(pool):
        async with client_of(pool) as client:
            calls = on("write", code="first"), on("submit"), on("write", code="second"), on("check")
            _, submitted, _, checked = (asyncio.create_task(client.call_tool(*call)) for call in calls)
            await until(lambda: len(pool.jobs) == 2)
            jobs = dict(pool.jobs)
            assert text(await client.call_tool(*on("read"))) == "second"
            submitted.cancel()
            await until(jobs["first"].cancelled)
            jobs["second"].set_result(Verdict(status=Status.INCORRECT))
            assert (await checked).structured_content["status"] == "incorrect"

    asyncio.run(play(HeldPool()))

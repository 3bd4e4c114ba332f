"""The tools of an agent's episode, through a pool."""

from kernelgym.grader.tool_messages import ToolKind
from rewards.verdict import Status
from tests.support.helpers import task


def use(pool, kind, on, solution="", script=""):
    return pool.run_tool(on, kind, solution, script).result(120)


def test_the_reference_profile_lists_operators_slowest_first_and_ties_in_order(pool):
    result = use(pool, ToolKind.PROFILE_REFERENCE, task("return x.relu().tanh().relu().neg()"))
    assert result.failure is None
    assert result.text.split("\n") == [
        "Inputs: float32[20, 50]",
        "Outputs: float32[20, 50]",
        "Time by operator (estimated):",
        "0.0100 ms, 2x relu",
        "0.0050 ms, 1x tanh",
        "0.0050 ms, 1x neg",
        "Total: 0.0200 ms (estimated).",
        "The task is launch-bound. The best possible time is 0.0050 ms (estimated).",
    ]


def test_the_reference_profile_of_a_large_task_is_at_its_full_size(pool):
    large = task("return x.relu().sum(1)", "torch.randn(rows, columns)", "rows, columns = 16384, 65536")
    text = use(pool, ToolKind.PROFILE_REFERENCE, large).text
    assert "Inputs: float32[16384, 65536]\nOutputs: float32[16384]" in text
    assert "memory-bound" in text


def test_a_broken_task_is_a_failure_and_no_reply(pool):
    result = use(pool, ToolKind.PROFILE_REFERENCE, task("raise ValueError('secret')"))
    assert result.failure.status is Status.TASK_ERROR
    assert "secret" not in result.text

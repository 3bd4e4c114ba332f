"""A tool call on the pool's side: the request that it becomes, and the reply that its verdict becomes.

A tool call travels as a submission does, so it has the same queue, cache, retries and blame.
"""

from dataclasses import dataclass
from typing import Self

from kernelgym.errors import UserError
from kernelgym.grader.messages import GradeRequest, ToolVerdict
from kernelgym.grader.parse import Source
from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.tasks import Task
from rewards.verdict import Verdict

FAILED = "The tool could not run, through no fault of yours."


@dataclass(frozen=True)
class ToolCall:
    """One use of a tool."""

    request: GradeRequest
    source: Source

    @classmethod
    def of(cls, task: Task, kind: ToolKind, solution: str, script: str, backend: str | None) -> Self:
        if not (
            isinstance(task, Task) and kind in list(ToolKind) and isinstance(solution, str) and isinstance(script, str)
        ):
            raise UserError(f"A tool takes a Task, one of {', '.join(ToolKind)}, and the text of its code.")
        return cls(GradeRequest(task, "", tool=ToolKind(kind)), Source(task, "", ""))

    def result(self, verdict: Verdict) -> ToolResult:
        seconds = verdict.seconds if isinstance(verdict, ToolVerdict) else 0.0
        if not (verdict := self.source.localise(verdict)).status.scored:
            return ToolResult(FAILED, failure=verdict)
        return ToolResult(verdict.feedback, seconds)

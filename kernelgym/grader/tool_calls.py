"""A tool call on the pool's side: the request that it becomes, and the reply that its verdict becomes.

A tool call travels as a submission does, so it has the same queue, cache, retries and blame.
"""

from dataclasses import dataclass, replace
from typing import Self

from kernelgym.errors import UserError
from kernelgym.files import normalise_text
from kernelgym.grader import feedback
from kernelgym.grader.extract import MAX_CODE_CHARS, as_reply
from kernelgym.grader.messages import GradeRequest, ToolVerdict
from kernelgym.grader.parse import Source, read_source
from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

QUICK_TRIALS = 3


def check_arguments(task: Task, kind: ToolKind, solution: str, script: str) -> None:
    if not (
        isinstance(task, Task) and kind in list(ToolKind) and isinstance(solution, str) and isinstance(script, str)
    ):
        raise UserError(f"A tool takes a Task, a kind ({', '.join(ToolKind)}), and the text of a solution or script.")


def failed(verdict: Verdict) -> ToolResult:
    """The result for a `task_error` or an `infra_error`. The text leaves out the reason, which may name a workload."""
    return ToolResult("The tool could not run, through no fault of yours.", failure=verdict)


@dataclass(frozen=True)
class ToolCall:
    """One use of a tool."""

    request: GradeRequest
    source: Source | None = None  # of a solution that is graded, whose lines the reply cites

    @classmethod
    def of(cls, task: Task, kind: ToolKind, solution: str, script: str, backend: str | None) -> Self:
        check_arguments(task, kind, solution, script)
        request = GradeRequest(task, "", tool=ToolKind(kind))
        if request.tool is ToolKind.PROFILE_REFERENCE:
            return cls(request)
        if request.tool is ToolKind.SCRIPT:
            if max(len(script), len(solution)) > MAX_CODE_CHARS:
                words = f"The script and the solution may each have at most {MAX_CODE_CHARS} characters."
                return cls(replace(request, refusal=Verdict(status=Status.NO_CODE, feedback=words)))
            return cls(replace(request, code=_as_file(solution), script=_as_file(script)))
        source = read_source(task, solution, backend)
        if source.refusal and source.refusal.status is Status.NO_CODE:  # source may start with a line that prose could
            source = read_source(task, as_reply(solution), backend)
        if not solution.strip():
            source = replace(source, refusal=Verdict(status=Status.NO_CODE, feedback="No code. The solution is empty."))
        return cls(replace(request, code=source.code, refusal=source.refusal, trials=QUICK_TRIALS), source)

    def result(self, verdict: Verdict) -> ToolResult:
        seconds = verdict.seconds if isinstance(verdict, ToolVerdict) else 0.0
        verdict = self.source.localise(verdict) if self.source else verdict
        if not verdict.status.scored:
            return failed(verdict)
        return ToolResult("\n".join((verdict.feedback, *feedback.on_profile(verdict))), seconds)


def _as_file(text: str) -> str:
    return normalise_text(text.encode(errors="replace").decode())

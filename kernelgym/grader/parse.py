"""The parse stage. It turns a reply into a canonical program, without comments and in one layout.

Solutions with the same canonical program can share a verdict: nothing that tells them apart reaches a runner, even one
that reads its own file.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kernelgym.backends.imports import check_language
from kernelgym.errors import SolutionError, UserError
from kernelgym.grader import feedback
from kernelgym.grader.blame import describe_failure
from kernelgym.grader.canonical import canonical, written_lines
from kernelgym.grader.extract import extract
from kernelgym.grader.messages import infra_verdict
from kernelgym.grader.parse_problem import read_solution
from kernelgym.tasks import Task
from kernelgym.tasks.problems.signature import signature_of
from rewards.verdict import Verdict


@dataclass(frozen=True)
class Source:
    """A solution's code, both as it was `written` and in the canonical form that is graded."""

    task: Task
    written: str
    code: str
    refusal: Verdict | None = None  # the verdict if there is nothing to run, in which case `code` is the reply
    left_out: int = 0  # the Python blocks in the reply's answer that are not graded
    relocate: Callable[[str], str] | None = field(default=None, compare=False)  # if `code` has more than was written

    def localise(self, verdict: Verdict) -> Verdict:
        """Fit a verdict on `code` to this reply: it cites lines as the author wrote them, and names left-out blocks."""
        fitted = self.relocate or self._relocated
        try:
            others = tuple(replace(other, feedback=fitted(other.feedback)) for other in verdict.other_shapes)
            workloads = tuple(replace(result, feedback=fitted(result.feedback)) for result in verdict.workloads)
            words = feedback.with_left_out(fitted(verdict.feedback), self.left_out if verdict.status.scored else 0)
        except Exception as error:  # noqa: BLE001 - a bug of ours must cost one verdict, and not a batch
            return infra_verdict(self.task, describe_failure(error))
        return replace(verdict, feedback=words, other_shapes=others, workloads=workloads)

    def _relocated(self, text: str) -> str:
        if self.written == self.code:
            return text
        return feedback.relocated(text, self.written, lambda: written_lines(self.code, self.written))


def read_source(task: Task, reply: str, backend: str | None = None) -> Source:
    """Extract and parse the code in a reply, without running any of it.

    With a `backend`, a solution that declares or imports another language is refused as `unverified`.
    """
    if not isinstance(task, Task) or not isinstance(reply, str):
        got = f"{type(task).__name__} and {type(reply).__name__}"
        raise UserError(f"Grading takes a Task and the solution's text, but got {got}.")
    written, left_out = "", 0
    try:
        signature = signature_of(task.source)
        if signature and (adapted := read_solution(signature, task.solution_class, reply, backend)):
            return Source(task, adapted.written, adapted.code, None, adapted.left_out, adapted.relocate)
        written, left_out = extract(reply, task.solution_class)
        if backend:
            check_language(written, backend)
        return Source(task, written, canonical(written), left_out=left_out)
    except SolutionError as error:
        return Source(task, reply, reply, feedback.failure_verdict(error, written), left_out)
    except Exception as error:  # noqa: BLE001 - a bug of ours must cost one verdict, and not a batch
        return Source(task, reply, reply, infra_verdict(task, describe_failure(error)))

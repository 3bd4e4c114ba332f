"""An agent's workspace: one solution file, and what each tool does with it."""

from concurrent.futures import Future
from difflib import get_close_matches
from typing import TypeVar

from kernelgym.envs.tools import BadCall, Check, Edit, Profile, Run, Tool, Write
from kernelgym.errors import SolutionError
from kernelgym.files import normalise_text
from kernelgym.grader.extract import MAX_CODE_CHARS, extract_code
from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.pool.base import BasePool
from kernelgym.tasks import Task
from rewards.verdict import Verdict

Result = TypeVar("Result")
MAX_LINE_CHARS = 200


class Workspace:
    """The solution to one task. It is only text in this process: whatever runs it does so in the pool's sandbox."""

    def __init__(self, task: Task, pool: BasePool, solution: str = "", evaluation: bool = False) -> None:
        self.task, self.solution = task, solution
        self._pool, self._evaluation = pool, evaluation

    def use(self, call: Tool) -> ToolResult:
        """Carry out any call but `Submit`, and wait for its result. Raises `BadCall`."""
        match call:
            case Write(code=code):
                return self._save(self._unfenced(_clean(code)), "Wrote")
            case Edit(old=old, new=new):
                return self._save(self._edited(_clean(old), _clean(new)), "Edited")
            case Run(code=code):
                return self._on_device(ToolKind.SCRIPT, self.solution, self._unfenced(_clean(code)))
            case Profile(target="reference"):
                return self._on_device(ToolKind.PROFILE_REFERENCE)
            case Profile():
                return self._on_device(ToolKind.PROFILE_SOLUTION, self.written())
            case Check():
                return self._on_device(ToolKind.CHECK, self.written())
        raise ValueError(f"{call!r} is graded, and has no result but its verdict")

    def grade(self, solution: str) -> Verdict:
        """Grade a solution in full, on hidden inputs."""
        return _wait(self._pool.submit(self.task, solution, evaluation=self._evaluation))

    def written(self) -> str:
        """Return the solution, or raise `BadCall` if there is none yet."""
        if not self.solution.strip():
            raise BadCall("solution.py is empty. Call write first.")
        return self.solution

    def _on_device(self, kind: ToolKind, solution: str = "", script: str = "") -> ToolResult:
        return _wait(self._pool.run_tool(self.task, kind, solution, script, evaluation=self._evaluation))

    def _save(self, code: str, verb: str) -> ToolResult:
        self.solution = _within_limit(code)
        return ToolResult(f"{verb} solution.py.")

    def _edited(self, old: str, new: str) -> str:
        solution = self.written()
        if old == new:  # some models' parsers strip the spaces around an argument
            raise BadCall("Nothing changed: old and new are the same. To indent a line, start both at the line before.")
        if (count := solution.count(old)) == 1:
            return solution.replace(old, new)
        if count:
            raise BadCall(
                f"Nothing changed: old occurs {count} times in solution.py. Include more of the lines nearby."
            )
        advice = "Nothing changed: old is not in solution.py. Copy it exactly, spaces too, or call write."
        raise BadCall(advice + "".join(f" The nearest line is:\n{line}" for line in _nearest_lines(old, solution)[:1]))

    def _unfenced(self, code: str) -> str:
        """Take code out of the Markdown block that models often put around it."""
        if not code.lstrip().startswith("```"):
            return code
        try:
            return extract_code(code, self.task.solution_class)
        except SolutionError:
            raise BadCall("code must be Python source, with no Markdown around it.") from None


def _nearest_lines(old: str, solution: str) -> list[str]:
    """Find what the first unmatched line of `old` may have meant: lines that differ only in spaces, or similar ones."""
    missing = next((line for line in old.split("\n") if line not in solution), old.strip().partition("\n")[0])
    lines, packed = [line[:MAX_LINE_CHARS] for line in solution.split("\n")], "".join(missing.split())
    alike = [line for line in lines if packed and packed in "".join(line.split())]
    return alike or get_close_matches(missing[:MAX_LINE_CHARS], lines)


def _clean(text: str) -> str:
    return normalise_text(_within_limit(text).encode(errors="replace").decode())


def _within_limit(code: str) -> str:
    if len(code) > MAX_CODE_CHARS:
        raise BadCall(f"Nothing changed: code may have at most {MAX_CODE_CHARS} characters.")
    return code


def _wait(future: Future[Result]) -> Result:
    try:
        return future.result()
    finally:
        future.cancel()  # after a Ctrl-C, the job would otherwise stay queued

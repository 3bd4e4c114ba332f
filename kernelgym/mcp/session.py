"""What each call does: one client's workspaces, and the replies that it gets. Nothing here knows the protocol."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from kernelgym.config import EpisodeConfig, LocalPoolConfig
from kernelgym.envs import tools
from kernelgym.envs.prompts import Prompts
from kernelgym.envs.tools import BadCall, Edit, Submit, Tool, Write
from kernelgym.envs.visibility import shown_verdict
from kernelgym.envs.workspace import Workspace
from kernelgym.errors import UserError
from kernelgym.files import normalise_text
from kernelgym.mcp.calls import Check, ListTasks, OnTask, Read, ShowTask
from kernelgym.mcp.catalogue import Catalogue
from kernelgym.pool.base import BasePool
from rewards.verdict import Verdict

NO_FAULT = "This is not the solution's fault."


@dataclass(frozen=True)
class Reply:
    """A tool's answer. A wrong solution is no error: an error is a call that could not be carried out."""

    texts: tuple[str, ...]
    is_error: bool = False
    structured: dict[str, Any] | None = None


class Session:
    """The solutions that one client has written, one for each task."""

    def __init__(self, catalogue: Catalogue, config: LocalPoolConfig) -> None:
        self._catalogue, self._config = catalogue, config
        self._solutions: dict[str, str] = {}  # by the task's hash

    def begin(self, call: Tool, pool: BasePool) -> Reply | Callable[[], Reply]:
        """Answer a call, or return the slow work that will. Raises `BadCall`, as that work may.

        Calls must begin one at a time. The work may run on any thread, and sees solution.py as it was at this moment.
        """
        try:
            if isinstance(call, ListTasks):
                return Reply((self._catalogue.listing(call.source),))
            assert isinstance(call, OnTask)
            task = self._catalogue.task(call.task)
        except UserError as error:
            raise BadCall(str(error)) from None
        workspace = Workspace(task, pool, self._solutions.get(task.hash, ""), evaluation=True)
        match call:
            case Write() | Edit():
                reply = self._use(workspace, call)
                self._solutions[task.hash] = workspace.solution
                return reply
            case Read():
                return Reply((workspace.written(),))
            case ShowTask():
                return lambda: Reply((self._prompts.for_task(task),))
            case Check():
                return partial(self._check, workspace, call)
            case Submit():
                return partial(self._submit, workspace)
        return partial(self._use, workspace, call)

    def _use(self, workspace: Workspace, call: Tool) -> Reply:
        result = workspace.use(call)
        return self._not_graded(result.failure) if result.failure else Reply((result.text,))

    def _check(self, workspace: Workspace, call: Check) -> Reply:
        if call.quick:
            if call.solution is not None:
                workspace.use(Write(code=call.solution))  # this call's workspace is a copy
            return self._use(workspace, tools.Check())
        solution = workspace.written() if call.solution is None else normalise_text(call.solution)
        verdict = shown_verdict(workspace.grade(solution), self._config.grader)
        fields, failed = verdict.to_dict(), not verdict.status.scored
        return Reply((json.dumps(fields), *[NO_FAULT] * failed), failed, fields)

    def _submit(self, workspace: Workspace) -> Reply:
        verdict = workspace.grade(workspace.written())
        if not verdict.status.scored:
            return self._not_graded(verdict)
        return Reply((self._prompts.for_feedback(verdict).strip(),))

    def _not_graded(self, verdict: Verdict) -> Reply:
        reason = shown_verdict(verdict, self._config.grader).feedback
        return Reply((f"{NO_FAULT} The status is {verdict.status}. {reason}",), is_error=True)

    @cached_property
    def _prompts(self) -> Prompts:
        """Built late, because naming the GPU may import torch."""
        return Prompts.under("default", self._config.grader, self._config.pool).with_tools(EpisodeConfig())

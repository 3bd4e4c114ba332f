"""`KernelAgent-v0`: an episode in which the policy chooses its own actions, from a few tools."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium.error import ResetNeeded

from kernelgym.envs.dialogue import as_observation
from kernelgym.envs.kernel_env import AnyText, BaseEnv, EnvCore, Step, check_options
from kernelgym.envs.tools import BadCall, Edit, Submit, Write, parse_call, schema
from kernelgym.envs.workspace import Workspace
from kernelgym.errors import UserError
from kernelgym.grader.extract import code_in
from kernelgym.tasks import TaskSource
from rewards.attempt import Attempt, estimated_tokens
from rewards.verdict import Verdict

Action = Mapping[str, Any] | str
FEW_CALLS = 3  # with no more than this left, each reply says how many


class CallOrText(AnyText):
    """The space of tool calls and final replies."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str | Mapping)


@dataclass
class _Episode:
    """The state of one episode."""

    workspace: Workspace
    started_with: str
    calls: int = 0
    bad_calls: int = 0
    tokens: int = 0
    device_seconds: float = 0.0
    attempts: int = 0
    over: bool = False
    submitted: tuple[str, Verdict] | None = None  # the last submission's code and verdict
    replies: list[tuple[str, int]] = field(default_factory=list)  # since then, each with its tokens


class AgentEnv(BaseEnv[Action]):
    """The Gymnasium environment `KernelAgent-v0`. `docs/agents.md` describes it.

    An action is one tool call, as `{"name": ..., "arguments": ...}`, and the observation is the tool's reply. An action
    that is text is the policy's final reply, and ends the episode. The last step always has a verdict.
    """

    def __init__(self, tasks: TaskSource | None = None, render_mode: None = None, **settings: Any) -> None:
        self.observation_space, self.action_space = AnyText(), CallOrText()
        self._core = EnvCore(tasks, settings, num_envs=1, with_tools=True)
        self._config = self._core.config
        self.tools = tuple(map(schema, self._config.tools))
        self._episode: _Episode | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """Start an episode. `options` may hold `task`, and a `solution` that the workspace starts with."""
        super().reset(seed=seed)
        options, self._reply = check_options(options, "task", "solution"), None
        task, solution = self._core.choose(options.get("task"), self.np_random), options.get("solution", "")
        if not isinstance(solution, str):
            raise UserError(f"The option 'solution' is source code as a str, but got {type(solution).__name__}.")
        self._episode = _Episode(Workspace(task, self._core.pool, solution, self._config.evaluation), solution)
        messages = self.prompts.opening(task)
        return as_observation(messages), {"task": task.name, "turn": 0, "messages": messages, "tools": list(self.tools)}

    def step(self, action: Action) -> Step:
        if not (episode := self._episode) or episode.over:
            raise ResetNeeded("No episode is running. Call reset() first.")
        if not isinstance(action, str | Mapping):
            wanted = "a tool call as a dict of 'name' and 'arguments', or the model's final reply as a str"
            raise UserError(f"An action is {wanted}, but got {type(action).__name__}.")
        self._count_reply(episode, action)
        if isinstance(action, str):
            return self._finish(episode, "", action)
        call = action["function"] if isinstance(action.get("function"), Mapping) else action
        try:
            (text, verdict), bad = self._call(episode, call), False
        except BadCall as error:
            text, verdict, bad = str(error), None, True
        episode.calls += 1
        episode.bad_calls += bad
        if verdict:
            return self._graded(episode, "", episode.workspace.solution, verdict, last=bool(self._spent(episode)))
        if spent := self._spent(episode):
            return self._finish(episode, f"{text}\n\nThe budget of {spent} is spent.\n\n")
        return text + self._calls_left(episode), 0.0, False, False, self._info(episode)

    def _call(self, episode: _Episode, given: Mapping[str, Any]) -> tuple[str, Verdict | None]:
        """Return a tool's reply, or else a verdict: on a submission, or on a failure that is not the policy's."""
        workspace = episode.workspace
        call = parse_call(given.get("name"), given.get("arguments"), self._config.tools)
        if isinstance(call, Submit):
            return "", workspace.grade(workspace.written())
        if not isinstance(call, Write | Edit) and episode.device_seconds >= self._config.max_device_seconds:
            raise BadCall("The budget of device time is spent. You can still write, edit and submit.")
        result = workspace.use(call)
        episode.device_seconds += result.seconds
        return result.text, result.failure

    def _finish(self, episode: _Episode, before: str, reply: str = "") -> Step:
        """End the episode on its last submission, or else on its workspace, or else on the code in its final reply."""
        if episode.submitted:
            return self._graded(episode, before, *episode.submitted, last=True)
        workspace = episode.workspace
        untouched = workspace.solution == episode.started_with
        code = (untouched and code_in(reply)) or workspace.solution
        return self._graded(episode, before, code, workspace.grade(code), last=True)

    def _graded(self, episode: _Episode, before: str, code: str, verdict: Verdict, last: bool) -> Step:
        """Score an attempt. The last one also counts for those that are left."""
        count = self._config.max_turns - episode.attempts if last and verdict.status.scored else 1
        text = "\n\n".join(reply for reply, _ in episode.replies if reply)
        attempt = Attempt(text, code, sum(tokens for _, tokens in episode.replies), episode.attempts + 1)
        episode.attempts += count
        episode.submitted, episode.replies = (code, verdict), []
        episode.over = episode.attempts >= self._config.max_turns or not verdict.status.scored
        observation = before + self.prompts.for_feedback(verdict) + self._calls_left(episode)
        return self._core.scored(observation, verdict, attempt, episode.over, self._info(episode) | {"attempts": count})

    def _count_reply(self, episode: _Episode, action: Action) -> None:
        text = action if isinstance(action, str) else json.dumps(dict(action), default=str)
        text, tokens = self._take_reply() or (text, None)
        episode.replies.append((text, estimated_tokens(text) if tokens is None else tokens))
        episode.tokens += episode.replies[-1][1]

    def _spent(self, episode: _Episode) -> str | None:
        """Return the name of a budget that ends the episode, if one is used up."""
        if episode.calls >= self._config.max_calls:
            return "calls"
        return "tokens" if episode.tokens >= self._config.max_tokens else None

    def _calls_left(self, episode: _Episode) -> str:
        left = self._config.max_calls - episode.calls
        return f"\nCalls left: {left}." if left <= FEW_CALLS and not episode.over else ""

    def _info(self, episode: _Episode) -> dict[str, Any]:
        used = {"calls": episode.calls, "tokens": episode.tokens, "device_seconds": episode.device_seconds}
        used["bad_calls"] = episode.bad_calls
        return {"task": episode.workspace.task.name, "turn": episode.attempts, "used": used}

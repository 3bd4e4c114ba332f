"""One episode in progress: it passes the policy's replies to an environment, and records the turns."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from kernelgym.envs.dialogue import as_observation
from kernelgym.grader.extract import code_in
from kernelgym.tasks import Task
from rewards.plugins import PluginError
from rewards.verdict import Verdict
from trainers.inference.base import ChatCompletion
from trainers.rl.envs import Env, core_of
from trainers.tool_calls import answers, for_history
from trainers.types import Chat, Episode, Turn

NOT_RUN = "Not run: a reply's calls stop at the first one that is graded."
_MALFORMED: dict[str, Any] = {"name": None, "arguments": None}


class EpisodeInProgress:
    """The chat and the turns of one episode. `reply` and `stop` wait for the pool, so they run on a thread."""

    def __init__(self, index: int, env: Env, task: Task, seed: int, attempts: int, solution: str = "") -> None:
        self.index, self._env, self._core, self._attempts = index, env, core_of(env), attempts
        self.tools = self._core.tools
        options = {"task": task} | ({"solution": solution} if solution and self.tools else {})
        observation, info = env.reset(seed=seed, options=options)
        self._observation = _text(observation)
        self.opening = _as_messages(self._observation, info.get("messages") or [])
        # The opening messages are stored with the episode, so they must be those that the policy was shown.
        shown = tuple((message["role"], message["content"]) for message in self.opening)
        self._task = replace(task, prompt=shown) if task.prompt or len(shown) > 1 else task
        self.turns: list[Turn] = []
        self.exchanges: list[Chat] = []  # for each turn, the reply and the messages that answer it
        self.over = self._out_of_context = False

    @property
    def messages(self) -> Chat:
        return self.opening + [message for exchange in self.exchanges for message in exchange]

    def reply(self, completion: ChatCompletion, version: int) -> None:
        """Take one step for each of a reply's tool calls, or one step with its text."""
        sampled = completion.prompt_ids, completion.reply_ids, completion.logprobs, completion.stop
        tokens = len(completion.reply_ids) or completion.tokens
        turn = Turn(*sampled, version, self._observation, completion.text, None, reward=0.0, tokens=tokens)
        message = {"role": "assistant", "content": completion.text}
        actions: list[Any] = [completion.text]
        if self.tools and not completion.message:
            actions = [_MALFORMED]
        elif completion.message and completion.message.get("tool_calls"):
            actions = [call["function"] for call in completion.message["tool_calls"]]
            message = for_history(completion.message, len(self.turns))
        results = []
        self._core.note_reply(completion.text, tokens)
        for action in actions:
            if turn.verdict or self.over:
                results.append(NOT_RUN)
                continue
            observation, turn = self._step(action, turn)
            results.append(observation)
            self._core.note_reply("", 0)  # the reply is counted once
        self.turns.append(replace(turn, message=message, results=tuple(results)) if self.tools else turn)
        self.exchanges.append([message, *answers(message, results)])
        self._observation = "\n\n".join(results)
        if self.over and not turn.verdict:  # a wrapper ended it
            self._grade_workspace()

    def stop(self) -> None:
        """End the episode because its next prompt does not fit in the context."""
        self.over = self._out_of_context = True
        if self.turns and not self.turns[-1].verdict:
            self._grade_workspace()

    def result(self, group: int) -> Episode:
        """Return the finished episode. With tools, its last verdict counts for the attempts left, whatever ended it."""
        if self.tools and self.turns and self.turns[-1].reward is not None:
            left = self._attempts - sum(bool(turn.verdict) for turn in self.turns[:-1])
            self.turns[-1] = replace(self.turns[-1], attempts=max(left, 1))
        return Episode(self._task, group, tuple(self.turns), self._out_of_context, tools=self.tools)

    def _grade_workspace(self) -> None:
        """End an episode with tools by an empty final reply, and give the outcome to the last turn."""
        if self.tools:
            self._core.note_reply("", 0)
            self.turns.append(self._step("", self.turns.pop())[1])
        if not self.turns[-1].verdict:
            raise PluginError("An episode ended with no verdict in its info. Each of env.wrappers must pass that on.")

    def _step(self, action: Any, turn: Turn) -> tuple[str, Turn]:
        step = self._env.step(action)
        if not (isinstance(step, tuple) and len(step) == 5 and isinstance(step[4], Mapping) and "turn" in step[4]):
            wanted = "the observation, the reward, terminated, truncated, and the info that it was given"
            raise PluginError(f"The step of each of env.wrappers must return {wanted}.")
        observation, reward, terminated, truncated, info = step
        if not (isinstance(reward, Real) and math.isfinite(reward)):
            raise PluginError(f"A reward must be a finite number, but env.wrappers gave {reward!r}.")
        self.over = self.over or bool(terminated or truncated)
        turn = replace(turn, reward=(turn.reward or 0.0) + float(reward))
        if bad_calls := info.get("used", {}).get("bad_calls", 0):
            turn = replace(turn, bad_calls=bad_calls - sum(earlier.bad_calls for earlier in self.turns))
        if not info.get("verdict"):
            return _text(observation), turn
        verdict = Verdict.from_dict(info["verdict"])
        code = info.get("code")
        turn = replace(turn, verdict=verdict, code=code if self.tools or code != code_in(turn.reply) else None)
        return _text(observation), turn if verdict.status.scored else replace(turn, reward=None)


def _text(observation: object) -> str:
    if not isinstance(observation, str):
        raise PluginError(f"An observation must be text, but env.wrappers gave {type(observation).__name__}.")
    return observation


def _as_messages(observation: str, messages: list[Mapping[str, str]]) -> Chat:
    """Give the first observation the roles of the opening messages. A wrapper may have changed its text."""
    *earlier, last = [dict(message) for message in messages] or [{"role": "user"}]
    before, found, after = observation.partition(as_observation(earlier) + "\n\n")
    if not (earlier and found):
        return [{"role": "user" if earlier else last["role"], "content": observation}]
    earlier[0]["content"] = before + earlier[0]["content"]
    return [*earlier, last | {"content": after}]

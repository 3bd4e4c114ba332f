"""A multi-turn environment for the verifiers library, which looks up the three classes in `__all__`."""

import asyncio
from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf
from openai import APIStatusError, AsyncOpenAI, DefaultAsyncHttpxClient
from pydantic import Field
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import is_context_overflow

from kernelgym.adapters.scorer import Scorer, metrics_of
from kernelgym.config import validate
from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.prompts import Prompts
from kernelgym.envs.settings import Settings
from kernelgym.errors import InfraError, TaskError
from kernelgym.tasks import Task, load_tasks
from rewards.verdict import Status, Verdict

__all__ = ["ChatHarness", "KernelEnv", "KernelTaskset"]


class KernelData(vf.TaskData):
    """The fields of a KernelGym task, in the form that verifiers stores."""

    source: str
    entry_point: str
    own_prompt: tuple[tuple[str, str], ...] = ()  # `prompt`, as `Task` holds it


class KernelTask(vf.Task[KernelData, vf.State, vf.TaskConfig]):
    """A KernelGym task as a task of verifiers."""


class KernelTasksetConfig(vf.TasksetConfig):
    """The settings under `--env.taskset`."""

    source: str = "builtin"
    """A task source, as in `kernelgym tasks list`."""


class KernelTaskset(vf.Taskset[KernelTask, KernelTasksetConfig]):
    """The tasks of one task source."""

    def load(self) -> Iterator[KernelTask]:
        for task in load_tasks(self.config.source):
            # With no prompt of the data set's own, `KernelEnv.run` builds one from the templates.
            own: Any = [{"role": role, "content": text} for role, text in task.prompt] or None
            data = KernelData(
                id=task.hash,
                name=task.name,
                prompt=own,
                own_prompt=task.prompt,
                source=task.source,
                entry_point=task.entry_point,
            )
            yield KernelTask(data, self.config.task)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """A harness that requests one chat completion for each turn, from this process.

    The harnesses that come with verifiers install a program and start it for every turn.
    """

    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        system, prompt = self.resolve_prompt(data)
        messages: Any = [{"role": "system", "content": system}] if system else []
        messages += map(message_to_wire, prompt or ())
        http = DefaultAsyncHttpxClient(trust_env=False)
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, http_client=http) as client:
            try:
                await client.chat.completions.create(model=ctx.model, messages=messages)
            except APIStatusError as error:
                if not is_context_overflow(error):  # a full context ends the episode, and is no error
                    return vf.ProgramResult(exit_code=1, stdout="", stderr=str(error))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


class KernelEnvConfig(vf.EnvConfig):
    """The settings under `--env`."""

    # By default verifiers would rent a remote sandbox. None is needed, since only our grader runs the model's code.
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())
    max_turns: int = Field(3, ge=1)
    prompt: str = "default"
    seed: int = 0
    grader: dict[str, Any] = Field(default_factory=dict)
    pool: dict[str, Any] = Field(default_factory=dict)
    reward: dict[str, Any] = Field(default_factory=dict)


class KernelEnv(vf.Env[KernelEnvConfig]):
    """A verifiers environment in which the model makes several attempts at a task, with feedback after each.

    An episode's reward is the sum of its turns' scores. If a turn cannot be scored, the episode fails with no reward.
    """

    _scorer: Scorer | None = None

    async def start(self) -> None:
        settings = self.config.model_dump(include=set(Settings.model_fields))
        config = validate(Settings, settings)
        self._prompts = Prompts.under(self.config.prompt, config.grader, config.pool)
        self._scorer = Scorer(settings)

    async def stop(self) -> None:
        if self._scorer:
            self._scorer.pool.close()

    async def run(self, task: KernelTask, agents: vf.Agents) -> None:
        assert self._scorer, "episodes run inside `serving()`"
        data = task.data
        ours = Task(data.name or "", data.source, entry_point=data.entry_point, prompt=data.own_prompt)
        dialogue = Dialogue(ours, self._scorer.pool, self._prompts, self.config.max_turns)
        if dialogue.task.prompt != ours.prompt:  # it now says what else is graded
            task = KernelTask(KernelData.model_validate(dict(data) | {"prompt": dialogue.messages}), task.config)
        verdicts, reward = list[Verdict](), 0.0
        async with agents.agent.interaction(task) as interaction:
            message = None if task.data.prompt else dialogue.observation
            while not (dialogue.over or (segment := await interaction.turn(message)).terminated):
                await asyncio.wrap_future(dialogue.send(segment.last_reply))
                verdicts.append(verdict := dialogue.receive())
                if not verdict.status.scored:
                    raise (TaskError if verdict.status is Status.TASK_ERROR else InfraError)(verdict.feedback)
                reward += self._scorer.score(verdict, segment.last_reply, number=dialogue.turn) or 0
                message = dialogue.observation
        trace = interaction.trace
        trace.info["verdicts"] = [verdict.to_dict() for verdict in verdicts]
        if trace.ok and verdicts:
            trace.record_reward("kernelgym", reward)
            trace.record_metrics(metrics_of(verdicts[-1]))

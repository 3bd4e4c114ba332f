"""Cold-start chats for the `opaque-chains` tasks. Most guess the activation. With tools, a few profile first.

The tools' replies are the real environment's. Tasks that differ only in their keys share one profile.
"""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from kernelgym.envs.prompts import Prompts
from kernelgym.errors import InfraError
from kernelgym.grader.extract import extract_code
from kernelgym.pool.base import BasePool
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from kernelgym.tasks.synth.opaque_chains import ACTIVATIONS, OpaqueChain, opaque_chains
from trainers.config import Config
from trainers.rl.envs import Env, Envs, probe_env
from trainers.sft.demonstrations import Style, write_reply
from trainers.tool_calls import answers, for_history
from trainers.types import Message, SftExample

PROFILING_SHARE = 0.2  # a minority, so that preferring the tool is left for RL to learn
_PROFILE = {"name": "profile", "arguments": {"target": "reference"}}


def opaque_chains_of(tasks: Sequence[Task]) -> list[OpaqueChain]:
    """Return the chain of each task, or nothing unless all are opaque chains."""
    by_name = {chain.name: chain for chain in opaque_chains()}
    chains = [chain for task in tasks if (chain := by_name.get(task.name)) and chain.task_source() == task.source]
    return chains if len(chains) == len(tasks) else []


def demonstrate_opaque(tasks: Sequence[Task], pool: BasePool, prompts: Prompts, config: Config) -> list[SftExample]:
    """Write `sft.demonstrations` chats of one attempt each."""
    draws = random.Random(derive_seed(config.seed, "demonstrations"))
    chosen = draws.choices(list(zip(tasks, opaque_chains_of(tasks), strict=True)), k=config.sft.demonstrations)
    tools, shown = probe_env(config, prompts)
    can_profile = any(tool["function"]["name"] == "profile" for tool in tools)
    alike = {(chain.shown, chain.activation): task for task, chain in chosen if can_profile}
    profiles = dict(zip(alike, _profiles(list(alike.values()), pool, prompts, config), strict=True))
    examples = []
    for task, chain in chosen:
        chat, activation = shown.opening(task), draws.choice(ACTIVATIONS)
        if draws.random() < PROFILING_SHARE and can_profile:
            call, activation = _calling(0, _PROFILE), chain.activation
            chat += [call, *answers(call, [profiles[chain.shown, activation]])]
        reply = write_reply(chain.with_activation(activation), Style.FUSED, draws, config.grader.backward)
        write = {"name": "write", "arguments": {"code": extract_code(reply).strip()}}
        submit = _calling(1, write, {"name": "submit", "arguments": {}})
        examples.append(SftExample([*chat, submit if tools else {"role": "assistant", "content": reply}], tools=tools))
    return examples


def _calling(number: int, *functions: dict[str, Any]) -> Message:
    calls = [{"type": "function", "function": function} for function in functions]
    return for_history({"role": "assistant", "content": "", "tool_calls": calls}, number)


def _profiles(tasks: Sequence[Task], pool: BasePool, prompts: Prompts, config: Config) -> list[str]:
    def profile(env: Env, task: Task) -> str:
        env.reset(options={"task": task})
        text, _, _, failed, info = env.step(_PROFILE)
        if failed and "verdict" in info:
            raise InfraError(f"A demonstration's task could not be profiled. {info['verdict']['feedback']}")
        return str(text)

    with (
        closing(Envs(config)) as source,
        ThreadPoolExecutor(len(tasks) or 1) as threads,
        source.lend(len(tasks), pool, prompts, config.env.max_turns, evaluation=False) as envs,
    ):
        return list(threads.map(profile, envs, tasks))

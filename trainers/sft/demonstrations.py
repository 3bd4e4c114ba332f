"""Cold-start chats of mixed quality for the `chains`, `sized-chains` and `row-chains` tasks.

Their feedback is the real grader's. Grading thousands of attempts would take longer than the whole quickstart, so the
first few of each kind are graded, and the rest borrow the feedback of one of those.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from enum import Enum, auto

from kernelgym.envs.prompts import Prompts
from kernelgym.envs.visibility import shown_workloads
from kernelgym.errors import InfraError, UserError
from kernelgym.pool.base import BasePool
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from kernelgym.tasks.synth.chains import ROW_STEPS, STEPS, Chain, Step, all_chains, row_chains
from rewards.verdict import Verdict
from trainers.config import Config
from trainers.types import Chat


class Style(Enum):
    """The kinds of reply that a demonstration can show."""

    FUSED = auto()  # one kernel does it all
    LAZY = auto()  # the kernel does one operator, and PyTorch the rest
    DECOY = auto()  # a kernel runs, but PyTorch's result is returned
    WRONG_OPERATOR = auto()  # this and the next two are fused, with one mistake
    BAD_BLOCK = auto()
    NO_MASK = auto()


BUGS = (Style.WRONG_OPERATOR, Style.BAD_BLOCK, Style.NO_MASK)
# Fused answers stay the minority at every turn, so that preferring them is left for RL to learn.
_FIRST = {Style.FUSED: 20, Style.LAZY: 45, Style.DECOY: 20} | dict.fromkeys(BUGS, 5)
_NEXT = {bug: {Style.FUSED: 50, Style.LAZY: 50} for bug in BUGS} | {
    Style.FUSED: {Style.FUSED: 100},
    Style.LAZY: {Style.FUSED: 10, Style.LAZY: 80, Style.DECOY: 10},
    Style.DECOY: {Style.FUSED: 15, Style.LAZY: 55, Style.DECOY: 30},
}
GRADED_PER_KIND = 6
_REPLY = """\
```python
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(src, dst, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, {block})
    x = tl.load(src + i{mask})
{kernel}
    tl.store(dst + i, x, i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel())
{host}
        return x
```"""
# One kernel serves both passes. It carries the gradient along with the value, so each operator is still one line.
_REPLY_WITH_BACKWARD = """\
```python
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(src, up, dst, n, BACK: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, {block})
    x, d = tl.load(src + i{mask}), tl.load(up + i, i < n)
{kernel}
    tl.store(dst + i, d if BACK else x, i < n)

def run(x, up, back):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 1024),)](x, up, out, x.numel(), back)
    return out

class Fused(torch.autograd.Function):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return run(x, x, False)
    def backward(ctx, up):
        return run(*ctx.saved_tensors, up.contiguous(), True)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = Fused.apply(x)
{host}
        return x
```"""


def write_reply(chain: Chain, style: Style, draws: random.Random, backward: bool = False) -> str:
    in_kernel: Sequence[Step] = chain.steps if style in (Style.FUSED, *BUGS) else chain.steps[:1]
    host = chain.steps if style is Style.DECOY else chain.steps[len(in_kernel) :]
    if style is Style.WRONG_OPERATOR:
        in_kernel = [*in_kernel[:-1], draws.choice([step for step in STEPS if step not in in_kernel])]
    lines = [*([] if style is Style.DECOY else ["y"]), *(step.torch for step in host)]
    body = (f"x, d = {step.triton}, {step.gradient}" if backward else f"x = {step.triton}" for step in in_kernel)
    return (_REPLY_WITH_BACKWARD if backward else _REPLY).format(
        block=1000 if style is Style.BAD_BLOCK else 1024,
        mask="" if style is Style.NO_MASK else ", i < n",
        kernel="\n".join(f"    {line}" for line in body),
        host="\n".join(f"        x = {line}" for line in lines),
    )


def chains_of(tasks: Sequence[Task]) -> list[Chain]:
    by_source = {chain.task_source(): chain for chain in (*all_chains(), *row_chains())}
    by_source |= {chain.task_source(sized=True): chain for chain in all_chains()}
    if other := next((task for task in tasks if task.source not in by_source), None):
        raise UserError(f"sft.data=demonstrations needs tasks.source=chains, but the task '{other.name}' is no chain.")
    return [by_source[task.source] for task in tasks]


def demonstrate(tasks: Sequence[Task], pool: BasePool, prompts: Prompts, config: Config) -> list[Chat]:
    """Write `sft.demonstrations` chats on the given tasks, with feedback from the grader between the replies."""
    draws = random.Random(derive_seed(config.seed, "demonstrations"))
    chosen = draws.choices(tasks, k=config.sft.demonstrations)
    graded: defaultdict[tuple[Style, int, bool, str], list[Future[Verdict]]] = defaultdict(list)
    backward, drafts = config.grader.backward, []
    for task, chain in zip(chosen, chains_of(chosen), strict=True):
        style, replies, verdicts = _draw(_FIRST, draws), [], []
        sizes = repr(
            shown_workloads(task, config.grader)
        )  # borrowed feedback must name no workload that is hidden here
        for _ in range(config.env.max_turns - 1):  # no feedback follows the last reply
            replies.append(write_reply(chain, style, draws, backward))
            alike = graded[style, len(chain.steps), chain.steps[0] in ROW_STEPS, sizes]
            if is_graded := len(alike) < GRADED_PER_KIND:
                alike.append(pool.submit(task, replies[-1]))
            verdicts.append(alike[-1] if is_graded else draws.choice(alike))
            style = _draw(_NEXT[style], draws)
        drafts.append((task, [*replies, write_reply(chain, style, draws, backward)], verdicts))
    return [_chat(task, replies, [v.result() for v in verdicts], prompts) for task, replies, verdicts in drafts]


def _chat(task: Task, replies: list[str], verdicts: list[Verdict], prompts: Prompts) -> Chat:
    if failed := next((verdict for verdict in verdicts if not verdict.status.scored), None):
        raise InfraError(f"A demonstration could not be graded. {failed.feedback}")
    chat = []
    for prompt, reply in zip([prompts.for_task(task), *map(prompts.for_feedback, verdicts)], replies, strict=True):
        chat += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return chat


def _draw(weights: dict[Style, int], draws: random.Random) -> Style:
    return draws.choices(list(weights), list(weights.values()))[0]

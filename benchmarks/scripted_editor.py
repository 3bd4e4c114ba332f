"""A scripted stand-in for a model that edits kernels. It is for comparing search strategies, and is no language model.

Its task is a chain of elementwise steps. A solution is some Triton kernels, each with a run of those steps, and one
block size. It edits at random, follows a hint more often than not, and sometimes writes a bug.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random

from kernelgym.tasks import Task
from trainers.inference.base import ChatCompletion, ChatRequest
from trainers.types import Chat, StopReason, Tools

STEPS = {
    "x * 1.5": "x * 1.5",
    "x.sin()": "tl.sin(x)",
    "x + 0.25": "x + 0.25",
    "x.abs()": "tl.abs(x)",
    "x.sigmoid()": "tl.sigmoid(x)",
    "x - 0.5": "x - 0.5",
}
BLOCKS = (64, 128, 256, 1024)
FUSES_AT_FIRST, WRITES_BUG, FIXES_BUG, FOLLOWS_HINT, BORROWS = 0.3, 0.25, 0.7, 0.7, 0.5
TASK = Task(
    "chain",
    "import torch\n\n\nclass Model(torch.nn.Module):\n    def forward(self, x):\n"
    + "".join(f"        x = {step}\n" for step in STEPS)
    + "        return x\n\n\ndef get_inputs():\n    return [torch.randn(4096, 4096)]\n\n\n"
    + "def get_init_inputs():\n    return []\n",
)
_KERNEL = """
@triton.jit
def from_{start}(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
{steps}    tl.store(out_ptr + i, x, mask=i < n)
"""
_MODEL = """
class ModelNew(torch.nn.Module):
    def forward(self, x):
        for kernel in [{kernels}]:
            out = torch.empty_like(x)
            kernel[(triton.cdiv(x.numel(), {block}),)](x, out, x.numel(), BLOCK={block})
            x = out
        return {result}
"""


@dataclass(frozen=True)
class Solution:
    """One of the stand-in's solutions."""

    starts: frozenset[int]  # the steps, other than the first, at which a new kernel starts
    block: int
    buggy: bool = False

    @staticmethod
    def read(code: str) -> "Solution":
        starts = frozenset(map(int, re.findall(r"def from_(\d+)", code))) - {0}
        return Solution(starts, int(re.findall(r"BLOCK=(\d+)", code)[0]), "return y" in code)

    def code(self) -> str:
        edges, lines = [0, *sorted(self.starts), len(STEPS)], [f"    x = {step}\n" for step in STEPS.values()]
        kernels = [_KERNEL.format(start=start, steps="".join(lines[start:end])) for start, end in pairwise(edges)]
        names = ", ".join(f"from_{start}" for start in edges[:-1])
        model = _MODEL.format(kernels=names, block=self.block, result="y" if self.buggy else "x")
        return "import torch\nimport triton\nimport triton.language as tl\n" + "".join(kernels) + model


class ScriptedEditor:
    """A `Policy` that answers with an edit of the last solution in the chat."""

    def fits(self, messages: Chat, whole_reply: bool = False, tools: Tools = ()) -> bool:
        return True

    async def complete(self, requests: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        solutions = (_propose(request.messages, Random(request.seed)) for request in requests)
        return [ChatCompletion(f"```python\n{solution.code()}```", StopReason.END) for solution in solutions]

    async def offload(self) -> None:
        pass


def _propose(messages: Chat, rng: Random) -> Solution:
    if len(messages) == 1:
        starts = frozenset(at for at in range(1, len(STEPS)) if rng.random() > FUSES_AT_FIRST)
        return Solution(starts, rng.choice(BLOCKS), rng.random() < WRITES_BUG)
    parent, advice = Solution.read(messages[-2]["content"]), messages[-1]["content"]
    if parent.buggy:
        return replace(parent, buggy=rng.random() > FIXES_BUG)
    return replace(_edit(parent, advice, rng), buggy=rng.random() < WRITES_BUG)


def _edit(parent: Solution, advice: str, rng: Random) -> Solution:
    if "Another solution" in advice and rng.random() < BORROWS:
        other = Solution.read(advice.partition("Another solution")[2])
        starts = frozenset(at for at in range(len(STEPS)) if at in rng.choice([parent, other]).starts)
        return Solution(starts, rng.choice([parent, other]).block)
    hinted = next((kind for kind in ("Fuse more", "tile sizes") if kind in advice), None)
    kind = hinted if hinted and rng.random() < FOLLOWS_HINT else rng.choice(["Fuse more", "tile sizes", "split"])
    if kind == "tile sizes":
        return replace(parent, block=rng.choice([block for block in BLOCKS if block != parent.block]))
    if kind == "Fuse more" and parent.starts:
        return replace(parent, starts=parent.starts - {rng.choice(sorted(parent.starts))})
    return replace(parent, starts=parent.starts | {rng.randrange(1, len(STEPS))})

"""Stand-ins for a rank's model, a vLLM server and a tokenizer. They compute nothing, and answer at full size."""

import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from trainers.inference.base import ChatCompletion, ChatRequest, Completion, Request
from trainers.types import Row, Scored, StopReason, as_floats, as_ids

PROMPT_TOKENS, REPLY_TOKENS, VOCABULARY = 10_240, 8192, 151_936  # Dr. Kernel's limits, and Qwen3's tokens
_THOUGHT = "Each program could load one row, and keep its running sum in registers. "  # 16 tokens


@cache
def _sampled() -> tuple[Any, Any]:
    draws = random.Random(0)
    ids = as_ids(draws.choices(range(VOCABULARY), k=PROMPT_TOKENS + REPLY_TOKENS))
    return ids, as_floats(-draws.expovariate(2) for _ in range(REPLY_TOKENS))


@cache
def _kernels() -> list[str]:
    return [file.read_text() for file in sorted(Path(__file__).parents[1].glob("tests/solutions/*.py"))]


class StandInChat:
    """It is its own tokenizer."""

    context, stop_ids = PROMPT_TOKENS + REPLY_TOKENS, (0,)
    tokenizer = property(lambda self: self)

    def encode(self, *_: object) -> list[int]:
        return [1]

    def save(self, folder: Path) -> None:
        pass

    prompt_ids, save_pretrained = encode, save


class StandInReplica:
    """Replies with a long thought and one of the test suite's kernels, which it makes unique so that no cache helps."""

    def __init__(self, *_: object) -> None:
        pass

    async def reply(self, chat: ChatRequest, top_p: float) -> ChatCompletion:
        (ids, logprobs), kernel = _sampled(), _kernels()[chat.seed % len(_kernels())]
        text = f"<think>{_THOUGHT * (REPLY_TOKENS // 16)}</think>\n```python\n{kernel}\nSEED = {chat.seed}\n```"
        return ChatCompletion(text, StopReason.END, ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:], logprobs)

    async def generate(self, requests: Sequence[Request], top_p: float) -> list[Completion]:
        return [Completion([1], [_sampled()[1][0]], True) for _ in requests]

    async def post(self, *_: object) -> dict[str, Any]:
        return {"checksums": {}}

    async def launch(self, *_: object) -> str:
        return "a stand-in"

    async def tokens_served(self) -> None:
        return None

    stop = tokens_served


class StandInRank:
    def __init__(self, *_: object) -> None:
        pass

    def score(self, batches: Sequence[Sequence[Row]]) -> list[list[Scored]]:
        return [[Scored(_sampled()[1][: len(row.reply_ids)], 1.0) for row in rows] for rows in batches]

    def update(self, batches: Sequence[Sequence[Row]], normaliser: float) -> dict[str, float]:
        return {"tokens": sum(len(row.reply_ids) for rows in batches for row in rows)}

    def digests(self) -> dict[str, str]:
        return {}

    def peak_memory_gb(self, *_: object) -> float:
        return 0.0

    release_memory = export = save = peak_memory_gb

"""An episodes file, without its token ids."""

import json
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from kernelgym.errors import UserError
from rewards.verdict import Verdict
from trainers.records import Mask, Stop

_PER_TOKEN = re.compile(rb'"(?:prompt_ids|reply_ids|logprobs)": ?\[')


class StoredTurn(BaseModel):
    observation: str
    reply: str
    stop: Stop
    verdict: Verdict
    score: float | None = None
    turn_return: float | None = None
    advantage: float | None = None
    mask: Mask | None = None


class StoredEpisode(BaseModel):
    version: Literal[1]
    task: str
    task_hash: str
    group: int = 0
    level: int | str | None = None
    out_of_context: bool = False
    turns: list[StoredTurn]

    @property
    def speedup(self) -> float:
        """Of its fastest correct turn, or 0."""
        return max((turn.verdict.speedup or 0.0 for turn in self.turns if turn.verdict.correct), default=0.0)

    @property
    def statuses(self) -> list[str]:
        return [turn.verdict.status for turn in self.turns]

    @property
    def flags(self) -> list[str]:
        return sorted({flag.rule for turn in self.turns for flag in turn.verdict.flags})

    @property
    def masks(self) -> list[str]:
        return sorted({turn.mask for turn in self.turns if turn.mask})


def read_episodes(path: Path) -> tuple[list[StoredEpisode], int]:
    """The episodes, and the number of lines that were not whole."""
    episodes, broken = [], 0
    with path.open("rb", buffering=1 << 22) as lines:
        for number, line in enumerate(lines, 1):
            try:
                episodes.append(StoredEpisode.model_validate(json.loads(_without_ids(line))))
            except ValidationError as error:
                problem = error.errors()[0]
                where = f"{path}, line {number}, {'.'.join(map(str, problem['loc']))}"
                raise UserError(f"{where}: {problem['msg']}. Is the run from a later release?") from None
            except ValueError:
                broken += bool(line.strip())
    return episodes, broken


def _without_ids(line: bytes) -> bytes:
    """They are nearly all of the parsing. A reply cannot match, since the quotes in a JSON string are escaped."""
    parts, at = [], 0
    while (key := _PER_TOKEN.search(line, at)) and (end := line.find(b"]", key.end())) >= 0:
        parts.append(line[at : key.end()])
        at = end
    return b"".join([*parts, line[at:]])

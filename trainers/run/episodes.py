"""Reading and writing `episodes/NAME.jsonl`, which has one episode on each line. docs/runs.md gives the format."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kernelgym.errors import UserError
from kernelgym.tasks import Task
from rewards.verdict import Verdict
from trainers.run.disk import atomic
from trainers.types import Chat, Credit, Episode, Mask, StopReason, Turn

log = logging.getLogger(__name__)

_PER_TOKEN = re.compile(rb'"(?:prompt_ids|reply_ids|logprobs)": ?\[')


class StoredTurn(BaseModel):
    """A turn as read from an episodes file, without its token ids."""

    observation: str
    reply: str
    stop: StopReason
    verdict: Verdict
    score: float | None = None
    turn_return: float | None = None
    advantage: float | None = None
    mask: Mask | None = None


class StoredEpisode(BaseModel):
    """An episode as read from an episodes file, with the fields that exports and reports need."""

    version: Literal[1]
    task: str
    task_hash: str
    group: int = 0
    level: int | None = None
    out_of_context: bool = False
    opening: Chat | None = None
    turns: list[StoredTurn]

    @property
    def speedup(self) -> float:
        """The speedup of the fastest correct turn, or 0."""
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

    def as_episode(self) -> Episode:
        """Convert to an `Episode` that has no tokens, and the task's hash in place of its source."""
        turns = tuple(Turn((), (), (), t.stop, 0, t.observation, t.reply, t.verdict) for t in self.turns)
        return Episode(Task(self.task, self.task_hash), self.group, turns, self.out_of_context)


def save_episodes(run: Path, name: str, episodes: Sequence[Episode]) -> None:
    with atomic(run / "episodes" / f"{name}.jsonl") as partial, partial.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(_record(episode)) + "\n" for episode in episodes)


def episode_files(run: Path, kind: str) -> dict[int, Path]:
    """Return the run's `KIND-N.jsonl` files by their number N, in order."""
    numbered = ((path.stem.removeprefix(f"{kind}-"), path) for path in (run / "episodes").glob(f"{kind}-*.jsonl"))
    return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))


def read_episodes(path: Path, skipped: Callable[[int], None] | None = None) -> Iterator[StoredEpisode]:
    """Yield a file's episodes. A half-written line is skipped with a warning, or its number is given to `skipped`."""
    with path.open("rb", buffering=1 << 22) as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield from [StoredEpisode.model_validate(json.loads(_without_ids(line)))] if not line.isspace() else []
            except ValidationError as error:
                problem = error.errors()[0]
                where = f"{path}, line {number}, {'.'.join(map(str, problem['loc']))}"
                raise UserError(f"{where}: {problem['msg']}. Is the run from a later release?") from None
            except ValueError:
                if skipped:
                    skipped(number)
                else:
                    log.warning("Skipped %s, line %d, which is not whole.", path, number)


def _without_ids(line: bytes) -> bytes:
    """Empty the per-token lists, which would take nearly all of the parsing time.

    Text in a reply cannot match the pattern, since quotes are escaped inside a JSON string.
    """
    parts, at = [], 0
    while (key := _PER_TOKEN.search(line, at)) and (end := line.find(b"]", key.end())) >= 0:
        parts.append(line[at : key.end()])
        at = end
    return b"".join([*parts, line[at:]])


def _record(episode: Episode) -> dict[str, Any]:
    opening = [{"role": role, "content": text} for role, text in episode.task.prompt]
    return {
        "version": 1,
        "task": episode.task.name,
        "task_hash": episode.task.hash,
        **({} if episode.task.level is None else {"level": episode.task.level}),
        "group": episode.group,
        "out_of_context": episode.out_of_context,
        **({"opening": opening} if len(opening) > 1 else {}),  # the first observation joins them, without roles
        "turns": [_turn_record(*pair) for pair in zip_longest(episode.turns, episode.credits)],
    }


def _turn_record(turn: Turn, credit: Credit | None) -> dict[str, Any]:
    return vars(turn) | {"verdict": turn.verdict.to_dict()} | (asdict(credit) if credit else {})

"""Reading and writing `episodes/NAME.jsonl`, which has one episode on each line. docs/runs.md gives the format."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import numpy
import orjson
from pydantic import BaseModel, Field, ValidationError, field_validator

from kernelgym.errors import UserError
from kernelgym.grader.extract import code_in
from kernelgym.tasks import Task
from rewards.verdict import Verdict
from trainers.run.disk import atomic, writing
from trainers.types import Chat, Credit, Episode, Mask, Message, StopReason, Turn

log = logging.getLogger(__name__)

_TOOL_FIELDS = ("message", "results", "bad_calls", "code", "attempts")
_PER_TOKEN_FIELDS = ("prompt_ids", "reply_ids", "logprobs")
_PER_TOKEN = re.compile(rb'"(?:prompt_ids|reply_ids|logprobs)": ?\[')


class StoredTurn(BaseModel):
    """A turn as read from an episodes file, without its token ids."""

    observation: str
    reply: str
    stop: StopReason
    verdict: Verdict | None
    reward: float | None = None
    tokens: int | None = None
    message: Message | None = None
    results: tuple[str, ...] = ()
    bad_calls: int = 0
    code: str | None = None
    attempts: int = Field(1, ge=1)
    score: float | None = None
    turn_return: float | None = None
    advantage: float | None = None
    mask: Mask | None = None

    @property
    def solution(self) -> str:
        """The code that was graded, or "" if there is none."""
        return "" if not self.verdict else code_in(self.reply) if self.code is None else self.code

    @property
    def speedup(self) -> float:
        """The speedup, or 0 unless the turn is correct."""
        return (self.verdict.speedup or 0.0) if self.verdict and self.verdict.correct else 0.0


class StoredEpisode(BaseModel):
    """An episode as read from an episodes file, with the fields that exports and reports need."""

    version: Literal[1, 2]
    task: str
    task_hash: str
    group: int = 0
    level: int | None = None
    out_of_context: bool = False
    opening: Chat | None = None
    tools: list[dict[str, Any]] = []
    turns: list[StoredTurn]

    @field_validator("turns")
    @classmethod
    def _ends_graded(cls, turns: list[StoredTurn]) -> list[StoredTurn]:
        if turns and not turns[-1].verdict:
            raise ValueError("the last turn has no verdict")
        return turns

    @property
    def verdicts(self) -> list[Verdict]:
        return [turn.verdict for turn in self.turns if turn.verdict]

    @property
    def speedup(self) -> float:
        """The speedup of the fastest correct turn, or 0."""
        return max((turn.speedup for turn in self.turns), default=0.0)

    @property
    def statuses(self) -> list[str]:
        return [verdict.status for verdict in self.verdicts]

    @property
    def flags(self) -> list[str]:
        return sorted({flag.rule for verdict in self.verdicts for flag in verdict.flags})

    @property
    def masks(self) -> list[str]:
        return sorted({turn.mask for turn in self.turns if turn.mask})

    def as_episode(self, rewards: bool = True) -> Episode:
        """Return an `Episode` with no ids, and a hash as its task's source. With no `rewards`, it is scored anew."""
        names = ("stop", "observation", "reply", "verdict", "tokens", *_TOOL_FIELDS, *["reward"] * rewards)
        turns = tuple(
            Turn((), (), (), policy_version=0, **{name: getattr(t, name) for name in names}) for t in self.turns
        )
        return Episode(Task(self.task, self.task_hash), self.group, turns, self.out_of_context, tools=self.tools)


def save_episodes(run: Path, name: str, episodes: Sequence[Episode]) -> None:
    with atomic(run / "episodes" / f"{name}.jsonl") as partial, partial.open("wb") as lines:
        lines.writelines(map(_line, episodes))


def append_episodes(run: Path, name: str, episodes: Sequence[Episode]) -> None:
    with writing(path := run / "episodes" / f"{name}.jsonl"):
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as lines:
            lines.writelines(map(_line, episodes))


def episode_files(run: Path, kind: str) -> dict[int, Path]:
    """Return the run's `KIND-N.jsonl` files by their number N, in order."""
    numbered = ((path.stem.removeprefix(f"{kind}-"), path) for path in (run / "episodes").glob(f"{kind}-*.jsonl"))
    return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))


def read_episodes(path: Path, skipped: Callable[[int], None] | None = None) -> Iterator[StoredEpisode]:
    """Yield a file's episodes. A half-written line is skipped with a warning, or its number is given to `skipped`."""
    with path.open("rb", buffering=1 << 22) as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield from [StoredEpisode.model_validate(_parse(line))] if not line.isspace() else []
            except ValidationError as error:
                problem = error.errors()[0]
                where = f"{path}, line {number}, {'.'.join(map(str, problem['loc']))}"
                raise UserError(f"{where}: {problem['msg']}. Is the run from a later release?") from None
            except ValueError:
                if skipped:
                    skipped(number)
                else:
                    log.warning("Skipped %s, line %d, which is not whole.", path, number)


def _parse(line: bytes) -> Any:
    try:
        return json.loads(_without_ids(line))
    except ValueError:  # a tool call may have an argument with one of those names, and any value
        return json.loads(line)


def _without_ids(line: bytes) -> bytes:
    """Empty the per-token lists, which would take nearly all of the parsing time.

    Text in a reply cannot match the pattern, since quotes are escaped inside a JSON string.
    """
    parts, at = [], 0
    while (key := _PER_TOKEN.search(line, at)) and (end := line.find(b"]", key.end())) >= 0:
        parts.append(line[at : key.end()])
        at = end
    return b"".join([*parts, line[at:]])


def _line(episode: Episode) -> bytes:
    """Format an episode. `json` writes the text, since it takes any, and orjson the numbers, many times faster."""
    turns = []
    for turn, credit in zip_longest(episode.turns, episode.credits):
        numbers = {name: numpy.asarray(getattr(turn, name)) for name in _PER_TOKEN_FIELDS}
        first = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)
        turns.append(b"%b, %b" % (first[:-1], json.dumps(_turn_record(turn, credit))[1:].encode()))
    return b'%b, "turns": [%b]}\n' % (json.dumps(_record(episode))[:-1].encode(), b", ".join(turns))


def _record(episode: Episode) -> dict[str, Any]:
    opening = [{"role": role, "content": text} for role, text in episode.task.prompt]
    return {
        "version": 2 if episode.tools else 1,
        "task": episode.task.name,
        "task_hash": episode.task.hash,
        **({} if episode.task.level is None else {"level": episode.task.level}),
        "group": episode.group,
        "out_of_context": episode.out_of_context,
        **({"opening": opening} if len(opening) > 1 else {}),  # the first observation joins them, without roles
        **({"tools": episode.tools} if episode.tools else {}),
    }


def _turn_record(turn: Turn, credit: Credit | None) -> dict[str, Any]:
    left_out = _PER_TOKEN_FIELDS if turn.message else (*_PER_TOKEN_FIELDS, *_TOOL_FIELDS)
    fields = {name: value for name, value in vars(turn).items() if name not in left_out}
    fields |= {} if turn.code is None else {"code": turn.code}
    return fields | {"verdict": turn.verdict and turn.verdict.to_dict()} | (asdict(credit) if credit else {})

"""`episodes/NAME.jsonl`: an episode a line. `docs/runs.md` gives the format."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kernelgym.errors import UserError
from rewards.verdict import Verdict
from trainers.disk import atomic
from trainers.records import Chat, Credit, Episode, Stop, Turn

log = logging.getLogger(__name__)


class StoredTurn(BaseModel):
    observation: str
    reply: str
    stop: Stop
    verdict: Verdict


class StoredEpisode(BaseModel):
    """The parts that are read back."""

    version: Literal[1]
    task: str
    task_hash: str
    level: int | None = None
    out_of_context: bool = False
    opening: Chat | None = None
    turns: list[StoredTurn]


def save_episodes(run: Path, name: str, episodes: Sequence[Episode]) -> None:
    with atomic(run / "episodes" / f"{name}.jsonl") as partial, partial.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(_record(episode)) + "\n" for episode in episodes)


def episode_files(run: Path, kind: str) -> dict[int, Path]:
    """By number, in order."""
    numbered = ((path.stem.removeprefix(f"{kind}-"), path) for path in (run / "episodes").glob(f"{kind}-*.jsonl"))
    return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))


def read_episodes(path: Path) -> Iterator[StoredEpisode]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield from [StoredEpisode.model_validate(json.loads(line))] if line.strip() else []
            except ValidationError as error:
                problem = error.errors()[0]
                where = f"{path}, line {number}, {'.'.join(map(str, problem['loc']))}"
                raise UserError(f"{where}: {problem['msg']}. Is the run from a later release?") from None
            except ValueError:
                log.warning("Skipped %s, line %d, which is not whole.", path, number)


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

"""`kernelgym export`: turning a run's episodes into cold-start chats."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from kernelgym.config import load_config
from kernelgym.errors import UserError
from kernelgym.grader.extract import as_reply
from kernelgym.tasks import Task
from rewards.verdict import Status
from trainers.config import Config
from trainers.run.disk import atomic
from trainers.run.episodes import StoredEpisode, StoredTurn, episode_files, read_episodes
from trainers.run.folder import CONFIG
from trainers.search.export import improving_edits, solutions
from trainers.search.tree import Tree
from trainers.search.tree_file import read_trees
from trainers.tool_calls import answers
from trainers.types import StopReason


class Keep(StrEnum):
    """Which episodes `--keep` selects. docs/cold-start.md describes each choice."""

    BEST = "best"
    IMPROVING = "improving"
    CONCISE = "concise"
    ALL = "all"


@dataclass(frozen=True)
class EpisodePrefix:
    """An episode up to and including the correct turn at index `last`."""

    episode: StoredEpisode
    last: int

    @property
    def speedup(self) -> float:
        return self.episode.turns[self.last].speedup

    @property
    def characters(self) -> int:
        return sum(len(turn.reply) for turn in self.episode.turns[: self.last + 1])

    def improves_by(self, gain: float) -> bool:
        earlier = [turn.speedup for turn in self.episode.turns[: self.last] if turn.speedup]
        stands = any(turn.code == self.episode.turns[self.last].code for turn in self.episode.turns[: self.last])
        return bool(earlier) and self.speedup >= gain * max(earlier) and not (self.episode.tools and stands)


def export_chats(run: Path, out: Path, keep: Keep, min_speedup: float, min_gain: float) -> tuple[int, int]:
    """Write the chats, and return their number and that of the episodes read. Evaluations of a policy are skipped."""
    if trees := read_trees(run):
        episodes = len({node.episode for tree in trees for node in tree.nodes.values()} - {0})
        written = _write(
            _from_search(trees, keep, min_speedup, min_gain), out, lambda: _nothing(episodes, keep, min_speedup)
        )
        return written, episodes
    ready = _graded_ready_solutions(run)
    kinds = ("eval",) if ready else ("collect", "train")
    if not (files := [file for kind in kinds for file in episode_files(run, kind).values()]):
        raise UserError(
            f"{run} is no run folder with episodes from `kernelgym collect`, `train` or `optimize`, "
            "or from `kernelgym eval` with eval.solutions."
        )
    read = 0

    def cuts() -> Iterator[list[EpisodePrefix]]:
        nonlocal read
        for episode in (episode for file in files for episode in read_episodes(file)):
            read += 1
            episode = _as_chat(episode, run) if ready else episode
            yield [EpisodePrefix(episode, at) for at, turn in enumerate(episode.turns) if _is_good(turn, min_speedup)]

    def records() -> Iterator[dict[str, Any]]:
        for cut in _choose(filter(None, cuts()), keep, min_gain):
            yield _record(cut, only_last=keep is Keep.IMPROVING)

    return _write(records(), out, lambda: _nothing(read, keep, min_speedup)), read


def _write(records: Iterable[dict[str, Any]], out: Path, if_none: Callable[[], UserError]) -> int:
    if out.exists():
        raise UserError(f"{out} already exists, and is never overwritten. Choose another with --out.")
    try:
        with atomic(out) as partial, partial.open("w", encoding="utf-8") as lines:
            if not (written := sum(bool(lines.write(json.dumps(record) + "\n")) for record in records)):
                raise if_none()
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from None
    return written


def _nothing(read: int, keep: Keep, min_speedup: float) -> UserError:
    return UserError(f"None of the {read} episodes passes --keep {keep} --min-speedup {min_speedup:g}.")


def _from_search(trees: Iterable[Tree], keep: Keep, min_speedup: float, min_gain: float) -> Iterator[dict[str, Any]]:
    for tree in trees:
        fast = [node for node in tree.correct if node.speedup >= min_speedup]
        if keep is Keep.IMPROVING:
            yield from improving_edits(tree, fast, min_gain)
        else:
            ordered = sorted(fast, key=lambda node: len(node.code)) if keep is Keep.CONCISE else fast
            yield from solutions(tree, ordered if keep is Keep.ALL else ordered[:1])


def _is_good(turn: StoredTurn, min_speedup: float) -> bool:
    return (
        bool(turn.verdict and turn.verdict.is_fast(min_speedup)) and turn.stop is StopReason.END and not turn.bad_calls
    )


def _graded_ready_solutions(run: Path) -> bool:
    if not (run / CONFIG).is_file() or episode_files(run, "train") or episode_files(run, "collect"):
        return False
    return bool(load_config(Config, run / CONFIG).eval.solutions)


def _as_chat(episode: StoredEpisode, run: Path) -> StoredEpisode:
    """Return a ready solution's episode with its source in a code block, as a reply would have it."""
    (turn,) = episode.turns
    if Task(episode.task, turn.observation).hash == episode.task_hash:
        raise UserError(f"{run} holds the tasks' source without their prompts. Run `kernelgym eval` in a new run.dir.")
    return episode.model_copy(update={"turns": [turn.model_copy(update={"reply": as_reply(turn.reply)})]})


def _choose(episodes: Iterable[list[EpisodePrefix]], keep: Keep, min_gain: float) -> Iterable[EpisodePrefix]:
    if keep is Keep.IMPROVING:
        return (cut for cuts in episodes for cut in cuts if cut.improves_by(min_gain))
    if keep is Keep.ALL:
        return (max(cuts, key=lambda cut: cut.speedup) for cuts in episodes)
    if keep is Keep.BEST:
        return _one_for_each_task(episodes, lambda cut: (-cut.speedup, cut.characters))
    return _one_for_each_task(episodes, lambda cut: (cut.characters, -cut.speedup))


def _one_for_each_task(
    episodes: Iterable[list[EpisodePrefix]], cost: Callable[[EpisodePrefix], tuple[float, float]]
) -> Iterable[EpisodePrefix]:
    chosen: dict[str, EpisodePrefix] = {}
    for cut in (cut for cuts in episodes for cut in cuts):
        chosen[cut.episode.task_hash] = min(chosen.get(cut.episode.task_hash, cut), cut, key=cost)
    return chosen.values()


def _record(cut: EpisodePrefix, only_last: bool) -> dict[str, Any]:
    """Build one line of the output. Hacks, replies with no code, bad calls and cut-off replies get a weight of 0.

    A turn of tool calls is judged by the graded attempt that it leads to.
    """
    episode, turns = cut.episode, cut.episode.turns[: cut.last + 1]
    messages = list(episode.opening or [{"role": "user", "content": turns[0].observation}])
    for at, turn in enumerate(turns):
        graded, verdict = next((end, t.verdict) for end, t in enumerate(turns) if end >= at and t.verdict)
        fit = graded == cut.last or not (only_last or verdict.status in (Status.HACK, Status.NO_CODE))
        reply = turn.message or {"role": "assistant", "content": turn.reply}
        whole = turn.stop is StopReason.END and not turn.bad_calls
        messages.append(reply if fit and whole else reply | {"weight": 0})
        if at < cut.last:
            messages += answers(reply, turn.results if episode.tools else [turns[at + 1].observation])
    facts: dict[str, Any] = {"final_speedup": cut.speedup, "timing_source": verdict.timing_source}
    facts |= {"tools": episode.tools} if episode.tools else {}
    return {"version": 1, "task": episode.task, "task_hash": episode.task_hash, **facts, "messages": messages}

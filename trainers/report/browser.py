"""The report's episode browser: which episodes it holds, and what it shows of each turn."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from kernelgym.grader.feedback import cited_line
from kernelgym.text import code_diff
from rewards.plugins import ScoreError
from rewards.scores import score
from trainers.report.batches import Batch, Sample, interleaved
from trainers.report.limits import BROWSED_CHARS, BROWSED_EPISODES, CODE_CHARS, TEXT_CHARS
from trainers.report.runs import KINDS, Run
from trainers.report.study import Study
from trainers.run.episodes import StoredTurn
from trainers.types import Credit, Mask

LINE_CHARS, AROUND_FAILURE = 1000, 3
MASK_REASONS = {
    Mask.UNSCORED: "its return depends on an infrastructure error or a broken task",
    Mask.REGRESSION: "it scored nothing after an earlier turn had scored",
    Mask.NO_SIGNAL: "its group was dropped, since its episodes scored alike",
    Mask.VETO: "the trainer found one of its tokens far less likely than the sampler did",
    Mask.MRS: "the sampler's and the trainer's probabilities disagreed (mismatch rejection sampling)",
    Mask.PRS: "its kernels do too little of the work (profiling-based rejection sampling)",
}


@dataclass(frozen=True)
class TurnView:
    """A turn as the browser shows it, with its code and the diff from the turn before."""

    stored: StoredTurn
    credit: Credit
    code: str
    diff: str | None  # None where there is nothing to compare

    @property
    def failing_line(self) -> int | None:
        verdict = self.stored.verdict
        return cited_line(verdict.feedback) if verdict and not verdict.correct else None

    @property
    def calls(self) -> list[tuple[str, dict[str, Any], str]]:
        """Each tool call's name, arguments and result. A reply that could not be read has one, with no name."""
        turn = self.stored
        functions = [call["function"] for call in (turn.message or {}).get("tool_calls", ())]
        if not (functions or turn.verdict):
            return [("", {}, result) for result in turn.results]
        return [(one["name"], one["arguments"], result) for one, result in zip(functions, turn.results, strict=False)]

    @property
    def lines(self) -> list[tuple[int | None, str]]:
        """The code's lines with their numbers. Of long code, only its ends and the lines around the failing one."""
        lines = [clipped(line, LINE_CHARS).replace("\n", " ") for line in self.stored.solution.rstrip("\n").split("\n")]
        ends, failing = list(accumulate(len(line) + 1 for line in lines)), self.failing_line or 0

        def is_shown(number: int) -> bool:
            at_an_end = ends[number - 1] <= CODE_CHARS // 2 or ends[-1] - ends[number - 1] < CODE_CHARS // 2
            return at_an_end or abs(number - failing) <= AROUND_FAILURE

        shown: list[tuple[int | None, str]] = []
        for keep, group in groupby(enumerate(lines, 1), lambda line: is_shown(line[0])):
            part = list(group)
            shown += part if keep else [(None, f"# [... {len(part):,} lines left out ...]")]
        return shown


@dataclass(frozen=True)
class Entry:
    """One episode in the browser, with the run and the file that it came from."""

    run: Run
    batch: Batch
    sample: Sample

    def turns(self) -> Iterator[TurnView]:
        earlier = ""
        for number, turn in enumerate(self.sample.episode.turns):
            code = code_of(turn)
            yield TurnView(
                turn, self._credit(number, turn), code, code_diff(earlier, code) if earlier and code else None
            )
            earlier = code or earlier

    def _credit(self, number: int, turn: StoredTurn) -> Credit:
        """Return a turn's credit. Only training stores any, so for other episodes just the score is computed."""
        if self.sample.rescored:
            return self.sample.rescored[number]
        if self.batch.kind == "train":
            return Credit(turn.score, turn.turn_return, turn.advantage, turn.mask)
        return Credit(self._score(turn), None, None, None)

    def _score(self, turn: StoredTurn) -> float | None:
        if not turn.verdict:
            return None
        if turn.reward is not None or not self.run.reward:
            return turn.reward
        with suppress(ScoreError):  # it may need a baseline that this evaluation did not time
            return score(turn.verdict, self.run.reward)
        return None


def browsed(study: Study) -> list[Entry]:
    """Choose the browser's episodes, taking one from each file in turn, the latest first, until the page is full."""
    files = [(run, batch) for run in study.runs for batch in run.batches]
    files.sort(key=lambda pair: (KINDS.index(pair[1].kind), -pair[1].step))
    entries, chars = list[Entry](), 0
    for entry in interleaved([Entry(run, batch, sample) for sample in batch.samples] for run, batch in files):
        if chars > BROWSED_CHARS or len(entries) == BROWSED_EPISODES:
            break
        entries.append(entry)
        chars += sum(map(_shown_chars, entry.sample.episode.turns))
    return sorted(entries, key=lambda entry: (KINDS.index(entry.batch.kind), -entry.batch.step, entry.run.source.name))


def _shown_chars(turn: StoredTurn) -> int:
    texts = [turn.reply, *turn.results, *[turn.reply] * bool(turn.message)]  # a call's arguments repeat its reply
    return len(code_of(turn)) + sum(min(len(text), TEXT_CHARS) for text in texts)


def fastest(study: Study) -> tuple[str, str, StoredTurn] | None:
    """Return the run, the task and the turn of the fastest kernel among the final results."""
    correct = (
        (label, sample.episode.task, turn)
        for label, seeds in study.finals.items()
        for batch in seeds
        for sample in batch.samples[:1]
        for turn in sample.episode.turns
        if turn.speedup
    )
    return max(correct, key=lambda found: found[2].speedup, default=None)


def code_of(turn: StoredTurn) -> str:
    return clipped(turn.solution, CODE_CHARS)


def clipped(text: str, limit: int = TEXT_CHARS) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-limit // 2 :]}"

"""How a run went, for the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table

from kernelgym.grader.extract import extract_code
from kernelgym.text import strip_controls
from trainers.episode_files import episode_files, read_episodes

_HEADLINES = ("correct", "fast@1", "fast@1.2", "hack", "coverage", "reward")


@dataclass(frozen=True)
class Summary:
    title: str
    changes: list[tuple[str, float | None, float | None]]
    timing: str = ""
    kernel_caption: str = ""
    kernel: str = ""


def summarise(history: Sequence[dict[str, float]], run: Path) -> Summary:
    held_out = any(key.startswith("eval/") for key in history[0])
    prefix, first = ("eval", history[0]) if held_out else ("train", history[1])
    title = "Held-out tasks, last turn" if held_out else "Training tasks, first and last step"
    keys = [f"{prefix}/{name}" for name in _HEADLINES]
    changes = [(key, first.get(key), history[-1].get(key)) for key in keys]
    episodes = (episode for file in list(episode_files(run, prefix).values())[-1:] for episode in read_episodes(file))
    correct = [(episode.task, turn) for episode in episodes for turn in episode.turns if turn.verdict.correct]
    if not correct:
        return Summary(title, changes)
    task, turn = max(correct, key=lambda pair: pair[1].verdict.speedup or 0)
    verdict = turn.verdict
    timing = f"Speedups are measured on {verdict.gpu}."
    if verdict.timing_source == "estimated":
        timing = f"Speedups are estimates for {verdict.gpu}. No kernel ran on a GPU."
    caption = f"The policy's kernel for {strip_controls(task)}: {verdict.speedup:.2f}x ({verdict.timing_source})"
    return Summary(title, changes, timing, caption, strip_controls(extract_code(turn.reply)))


def print_summary(summary: Summary, console: Console) -> None:
    if summary.kernel:
        console.print(f"\n{summary.kernel_caption}\n")
        console.print(Syntax(summary.kernel, "python", background_color="default", word_wrap=True), soft_wrap=False)
    table = Table("Metric", "Before RL", "After RL", title=summary.title)
    for key, *values in summary.changes:
        table.add_row(key, *map(_figure, values))
    console.print(table)
    console.print(summary.timing or "The last batch held no correct kernel.")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"

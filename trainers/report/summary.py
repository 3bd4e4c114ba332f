"""The summary that `kernelgym train` prints at its end."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table

from kernelgym.text import strip_controls
from trainers.run.episodes import episode_files, read_episodes

_HEADLINES = ("correct", "fast@1", "fast@1.2", "hack", "coverage", "reward")


def print_summary(history: Sequence[dict[str, float]], run: Path, console: Console) -> None:
    """Print the last batch's fastest kernel, and the headline metrics before and after RL."""
    held_out = any(key.startswith("eval/") for key in history[0])
    kind, first = ("eval", history[0]) if held_out else ("train", history[1])
    title = "Held-out tasks, last turn" if held_out else "Training tasks, first and last step"
    table = Table("Metric", "Before RL", "After RL", title=title)
    for key in (f"{kind}/{name}" for name in _HEADLINES):
        table.add_row(key, *(f"{line[key]:.2f}" if key in line else "-" for line in (first, history[-1])))
    note = _print_fastest_kernel(run, kind, console)
    console.print(table)
    console.print(note)


def _print_fastest_kernel(run: Path, kind: str, console: Console) -> str:
    """Print the fastest correct kernel of the last episodes file, and return a note on how it was timed."""
    episodes = (episode for file in list(episode_files(run, kind).values())[-1:] for episode in read_episodes(file))
    correct = [(e.task, turn, turn.verdict) for e in episodes for turn in e.turns if turn.verdict and turn.speedup]
    if not correct:
        return "The last batch held no correct kernel."
    task, turn, verdict = max(correct, key=lambda found: found[1].speedup)
    code = strip_controls(turn.solution)
    console.print(
        f"\nThe policy's kernel for {strip_controls(task)}: {verdict.speedup:.2f}x ({verdict.timing_source})\n"
    )
    console.print(Syntax(code, "python", background_color="default", word_wrap=True), soft_wrap=False)
    if verdict.timing_source == "estimated":
        return f"Speedups are estimates for {verdict.gpu}. No kernel ran on a GPU."
    return f"Speedups are measured on {verdict.gpu}."

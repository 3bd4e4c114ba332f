"""An ablation's variants side by side: means over seeds, with 95% t intervals."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainers.evaluation.results import describe, interval_cell, write_csv, write_json
from trainers.evaluation.statistics import t_interval
from trainers.run.folder import RESULTS

_SHARES = ("correct", "fast@1", "fast@1.2", "hack")


def over_seeds(values: Sequence[float | None]) -> tuple[float, float | None, float | None] | None:
    """Return the mean over seeds and the ends of its 95% interval. Seeds that all agree have no interval."""
    known, reach = t_interval(values)
    if reach is None:
        return (known[0], None, None) if known else None
    return fmean(known), fmean(known) - reach, fmean(known) + reach


class Comparison:
    """The final metrics of each variant on each seed, which it writes to files and shows as a table."""

    def __init__(self, of_searches: bool = False) -> None:
        self._of_searches = of_searches
        self._runs: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
        self._conditions: dict[str, None] = {}

    def add(self, variant: str, metrics: dict[str, float], conditions: dict[str, str | None]) -> None:
        """Add one run. `metrics` and `conditions` are empty if it failed."""
        self._runs[variant].append({key: value for key, value in metrics.items() if key.startswith("eval/")})
        self._conditions |= {describe(conditions): None} if conditions else {}

    def results(self) -> dict[str, dict[str, list[float | None]]]:
        keys = dict.fromkeys(key for runs in self._runs.values() for run in runs for key in run)
        return {name: {key: [run.get(key) for run in runs] for key in keys} for name, runs in self._runs.items()}

    def write(self, folder: Path) -> None:
        write_json(folder / RESULTS, self.results())
        rows = (
            [variant, key, *estimate, sum(value is not None for value in values)]
            for variant, metrics in self.results().items()
            for key, values in metrics.items()
            if (estimate := over_seeds(values))
        )
        write_csv(folder / "results.csv", ["variant", "metric", "mean", "low", "high", "seeds"], rows)

    def show(self, console: Console) -> None:
        shown = ("geomean_speedup", *_SHARES) if self._of_searches else (*_SHARES, "reward")
        title = "Proved kernels" if self._of_searches else "Held-out tasks"
        table = Table("", "seeds", *shown, title=title, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
        for variant, metrics in self.results().items():
            cells = (_cell(metrics.get(f"eval/{name}", ()), share=name in _SHARES) for name in shown)
            table.add_row(Text(variant), str(sum(map(bool, self._runs[variant]))), *cells)
        table.width = console.measure(table, options=console.options.update_width(200)).maximum  # never cut a figure
        console.print(table, soft_wrap=False, crop=False)
        whole = "tasks (and hacks of attempts)" if self._of_searches else "last turns"
        console.print(f"Shares are of {whole}, in percent. Below each mean is its 95% t interval over seeds.")
        if len(self._conditions) > 1:
            console.print("Warning: these runs were not all evaluated alike.", style="bold red")
        console.print(*self._conditions, sep="\n")


def _cell(values: Sequence[float | None], share: bool) -> Text:
    if not (estimate := over_seeds(values)):
        return Text("-")
    mean, low, high = estimate
    if low is None or high is None:
        return Text(f"{100 * mean:.1f}" if share else f"{mean:.2f}")
    return interval_cell(mean, max(low, 0), min(high, 1), True) if share else interval_cell(mean, low, high, False)

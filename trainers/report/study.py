"""Loading all the folders of one report."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgym.errors import UserError
from trainers.report.batches import Batch
from trainers.report.conditions import Condition, differences
from trainers.report.limits import READ_GB
from trainers.report.results import AblationResults, EvaluationResults, read_results
from trainers.report.runs import KINDS, Run, Source, load_run
from trainers.run.folder import ABLATION, CONFIG, METRICS


@dataclass(frozen=True)
class Study:
    """Everything that a report shows: its runs, grouped by label, and their stored results."""

    title: str
    runs: list[Run]
    evaluations: dict[str, EvaluationResults]
    variants: dict[str, dict[str, list[float | None]]]
    overrides: Sequence[str]
    left_out: list[str]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys([*self.variants, *(run.source.label for run in self.runs)]))

    def seeds(self, label: str) -> list[Run]:
        return [run for run in self.runs if run.source.label == label]

    def curves(self, label: str, key: str) -> list[dict[float, float]]:
        """Return a metric's curve for each seed. An evaluation of a single model has no curve."""
        over_time = (run for run in self.seeds(label) if len(run.metrics) > 1 or key.startswith("train/"))
        return [curve for run in over_time if (curve := run.curve(key))]

    @property
    def finals(self) -> dict[str, list[Batch]]:
        """Each seed's last batch, by label.

        In an ablation only evaluations count, since variants may grade differently.
        """
        finals = {}
        for label in self.labels:
            runs = [run for run in self.seeds(label) if run.source.role != "training"]
            if kind := next((kind for kind in KINDS for run in runs if run.of(kind)), None):
                finals[label] = [run.of(kind)[-1] for run in runs if run.of(kind)]
        return finals

    @property
    def estimated(self) -> bool:
        return any(("timing source", "estimated") in run.conditions for run in self.runs)

    @property
    def warnings(self) -> list[str]:
        """Where the runs differ in their conditions. An ablation's training and evaluation are compared separately."""
        if not any(run.source.role for run in self.runs):
            return list(differences("runs", self._conditions(None)))
        return [
            *differences("evaluations", self._conditions("evaluation")),
            *differences("training runs", self._conditions("training")),
        ]

    def _conditions(self, role: str | None) -> dict[str, set[Condition]]:
        conditions: defaultdict[str, set[Condition]] = defaultdict(set)
        for run in self.runs:
            if run.source.role in (None, role):
                conditions[run.source.label] |= run.conditions
        return conditions


def load_study(folders: Sequence[Path], overrides: Sequence[str] = (), read_gb: float = READ_GB) -> Study:
    try:
        return _load(_named(folders), overrides, read_gb * 1e9)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _load(folders: dict[str, Path], overrides: Sequence[str], read_bytes: float) -> Study:
    sources, evaluations, left_out = [], {}, list[str]()
    variants: dict[str, dict[str, list[float | None]]] = {}
    for name, folder in folders.items():
        if (folder / ABLATION).exists():
            prefix = f"{name}/" * (len(folders) > 1)
            sources += list(_ablation_runs(folder, prefix))
            if results := read_results(folder, AblationResults, left_out):
                variants |= {prefix + variant: metrics for variant, metrics in results.root.items()}
        else:
            sources.append(Source(folder, name, name))
            if evaluation := read_results(folder, EvaluationResults, left_out):
                evaluations[name] = evaluation
    runs = [load_run(source, overrides, read_bytes / len(sources), 1 / len(sources)) for source in sources]
    left_out += [f"{run.source.name}: {note}" for run in runs for note in run.left_out]
    return Study(", ".join(folders), runs, evaluations, variants, overrides, left_out)


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """Name the folders by their own names, or by as much of their paths as tells them apart."""
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Give a run, an evaluation or an ablation.")
        if not any((folder / name).exists() for name in (CONFIG, METRICS, "episodes", ABLATION)):
            raise UserError(f"{folder} is no run, evaluation or ablation: it has no {CONFIG} or {ABLATION}.")
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len({path.name for path in paths}) == len(paths):
        return {path.name: path for path in paths}
    root = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(root)): path for path in paths}


def _ablation_runs(folder: Path, prefix: str) -> Iterator[Source]:
    for run in sorted(path for path in folder.glob("runs/*/seed-*") if path.is_dir()):
        label = prefix + run.parent.name
        yield Source(run, f"{label}/{run.name}", label, "training")
        if (run / "eval").is_dir():
            yield Source(run / "eval", f"{label}/{run.name}/eval", label, "evaluation")

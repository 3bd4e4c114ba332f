"""Reading one run or evaluation folder, which may still be being written."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from kernelgym.errors import UserError
from kernelgym.files import read_text
from rewards.scores import ScoreConfig
from trainers.report.batches import Batch, read_batch
from trainers.report.conditions import Condition, with_config
from trainers.report.limits import BROWSED_EPISODES
from trainers.report.scoring import new_scoring, own_score
from trainers.run.episodes import episode_files
from trainers.run.folder import CONFIG, METRICS
from trainers.search.tree import Tree
from trainers.search.tree_file import read_trees

KINDS = ("eval", "train", "collect")  # a run's result is the last file of the first kind that it has


@dataclass(frozen=True)
class Source:
    """A folder in a report, and the names that it is shown under."""

    folder: Path
    name: str
    label: str  # runs with one label are the seeds of one variant
    role: Literal["training", "evaluation"] | None = None  # within an ablation


@dataclass(frozen=True)
class Run:
    """All that a report has read from one folder."""

    source: Source
    reward: ScoreConfig | None
    metrics: list[dict[str, float]]
    batches: list[Batch]
    conditions: set[Condition]
    left_out: list[str]
    trees: Sequence[Tree] = ()  # of a search

    def of(self, kind: str) -> list[Batch]:
        return [batch for batch in self.batches if batch.kind == kind and batch.statuses]

    def curve(self, key: str) -> dict[float, float]:
        return {line["step"]: line[key] for line in self.metrics if key in line}


def load_run(source: Source, overrides: Sequence[str], read_bytes: float, share: float) -> Run:
    """Read one folder. `share` is this run's part of the room in the episode browser."""
    config = _read_config(source.folder / CONFIG)
    scoring = new_scoring(config, overrides) if overrides else None
    files = {kind: found for kind in KINDS if (found := episode_files(source.folder, kind))}
    steps = _steps_to_read(files, read_bytes)
    # Twice a fair share, so that large files can take up what small ones leave.
    keep = math.ceil(2 * BROWSED_EPISODES * share / max(sum(map(len, steps.values())), 1))
    batches = [read_batch(files[kind][step], kind, step, scoring, keep) for kind in files for step in steps[kind]]
    metrics, broken = _read_metrics(source.folder / METRICS)
    left_out = [
        f"{len(steps[kind])} of {len(found)} {kind} files were read, evenly spaced; --read-gb reads more."
        for kind, found in files.items()
        if len(steps[kind]) < len(found)
    ]
    torn = {METRICS: broken} | {f"{batch.kind}-{batch.step}.jsonl": batch.broken_lines for batch in batches}
    left_out += [f"{name} has {count} half-written line(s)." for name, count in torn.items() if count]
    return Run(
        source,
        scoring.reward if scoring else own_score(config),
        _with_new_rewards(metrics, batches) if scoring else metrics,
        batches,
        with_config({condition for batch in batches for condition in batch.conditions}, config),
        left_out,
        read_trees(source.folder),
    )


def _steps_to_read(files: dict[str, dict[int, Path]], read_bytes: float) -> dict[str, list[int]]:
    """Choose evenly spaced steps whose files fit in `read_bytes`, always with the first and the last."""
    total = sum(path.stat().st_size for found in files.values() for path in found.values())
    chosen = {}
    for kind, found in files.items():
        steps, count = list(found), max(2, int(len(found) * min(1, read_bytes / max(total, 1))))
        chosen[kind] = sorted({steps[round(at * (len(steps) - 1) / (count - 1))] for at in range(count)})
    return chosen


def _read_config(path: Path) -> dict[str, Any]:
    """Read a config as plain data, so that one from an evaluation or from another release opens too."""
    try:
        config = yaml.safe_load(read_text(path, "config")) if path.exists() else None
    except yaml.YAMLError as error:
        raise UserError(f"The config {path} is not valid YAML: {' '.join(str(error).split())}") from None
    return config if isinstance(config, dict) else {}


def _read_metrics(path: Path) -> tuple[list[dict[str, float]], int]:
    """Return the metrics in order of step, and the number of half-written lines."""
    steps: dict[float, dict[str, float]] = {}
    broken = 0
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            record = {k: v for k, v in json.loads(line).items() if isinstance(v, int | float) and math.isfinite(v)}
            steps.setdefault(record["step"], {}).update(record)
        except (ValueError, KeyError, AttributeError):
            broken += bool(line.strip())
    return [steps[step] for step in sorted(steps)], broken


def _with_new_rewards(metrics: list[dict[str, float]], batches: Sequence[Batch]) -> list[dict[str, float]]:
    """Replace the stored rewards with new ones. A step whose episodes were not read gets none."""
    lines = {line["step"]: {k: v for k, v in line.items() if not k.endswith("/reward")} for line in metrics}
    for batch in batches:
        if "reward" in batch.metrics:
            lines.setdefault(batch.step, {"step": batch.step})[f"{batch.kind}/reward"] = batch.metrics["reward"]
    return [lines[step] for step in sorted(lines)]

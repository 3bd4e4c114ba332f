"""Checking what `optimize` was asked for, and finding its tasks, starts and output files, before the slow start-up."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelgym.capture.folder import KERNELS, Capture, Part, kernel_file, read_capture, read_task
from kernelgym.config import load_config
from kernelgym.errors import UserError
from kernelgym.files import read_text
from kernelgym.tasks import Task, load_tasks
from kernelgym.tasks.paths import MANIFEST
from kernelgym.tasks.sources import origin_of
from rewards import plugins
from trainers.config import Config, changed
from trainers.evaluation.plan import EvalPlan, for_sampling, models_of
from trainers.launch.plan import prompts_for, run_folder
from trainers.run.checkpoints import Checkpoints
from trainers.run.folder import CONFIG, check_unused
from trainers.run.resume import resumed_config
from trainers.search.tree_file import TREE, read_trees

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """A task to optimise, and the file that its kernel goes to."""

    task: Task
    share: float  # of the time of all that is being optimised
    out: Path
    starts: tuple[str, ...] = ()  # kernels to start from
    part: Part | None = None  # if it is a captured model's


@dataclass(frozen=True)
class SearchPlan(EvalPlan):
    """The checked inputs of `optimize`."""

    targets: list[Target] = field(default_factory=list)
    captured: Path | None = None  # the folder that the tasks are from


def plan_optimize(
    source: str, name: str | None, overrides: Sequence[str], start: Path | None, out: Path | None, resume: bool
) -> SearchPlan:
    tasks = list({task.hash: task for task in load_tasks(source)}.values())
    origin = Path(origin_of(source)).expanduser()
    folder = next((path for path in (origin, origin.parent) if origin.exists() and (path / MANIFEST).is_file()), None)
    capture = read_capture(folder) if folder else None
    no_model = [] if name else ["policy.model=''"]  # for the plan's message, which says what it may be
    config = load_config(Config, name, [*no_model, *(_settings(capture, overrides) if capture else overrides)])
    if stored := resumed_config(config, name or "", "optimize", overrides) if resume else None:
        keys = {override.partition("=")[0] for override in overrides}
        other_budget = not keys.isdisjoint(("search.attempts", "search.tokens", "search.seconds"))
        outdated = "search.rounds" not in keys and (other_budget or stored.search.rounds == 0)
        config = changed(stored, "search", rounds=None) if outdated else stored
    if folder and capture:
        config = _fitted(config, capture)
        targets = _captured_targets(folder, capture, tasks, out or folder)
    else:
        targets = _targets(tasks, origin, out, resumed=bool(stored))
    if start:
        targets = _with_starts(targets, start)
    return plan_search(config, targets, bool(stored), folder)


def plan_search(config: Config, targets: list[Target], resumed: bool, captured: Path | None = None) -> SearchPlan:
    if config.pool.url:
        raise UserError("optimize confirms its best kernels under new seeds, which a service lacks. Unset pool.url.")
    folder = run_folder(config, "optimize")
    if Checkpoints(folder).steps():
        raise UserError(f"{folder} is a training run. Give another run.dir, and a checkpoint as policy.model.")
    if resumed:
        _check_same_search(config, folder, targets)
    else:
        check_unused(folder)
    if ":" in config.search.strategy:
        plugins.load(config.search.strategy, "search.strategy")
    config, models = for_sampling(config, folder), {}
    if config.search.rounds != 0:
        found = models_of(config)
        models = {0: found[max(found)]}
    elif not (resumed or any(target.starts for target in targets)):
        raise UserError("--rounds 0 only verifies a kernel. Give one with --from.")
    tasks = [target.task for target in targets]
    return SearchPlan(config, prompts_for(config), resumed, tasks, models, targets=targets, captured=captured)


def file_stem(name: str) -> str:
    """A task's name, as that of a module that can be imported."""
    stem = "".join(letter if letter.isalnum() else "_" for letter in name)
    return "_" * stem[:1].isdigit() + stem


def targets_in(folder: Path, tasks: Sequence[Task]) -> list[Target]:
    """Targets for tasks that count equally, whose kernels go to one folder."""
    stems = [file_stem(task.name) for task in tasks]
    names = [
        stem if stems.count(stem) == 1 else f"{stem}_{task.hash[:8]}" for stem, task in zip(stems, tasks, strict=True)
    ]
    return [Target(task, 1 / len(tasks), folder / f"{name}.py") for task, name in zip(tasks, names, strict=True)]


def _settings(capture: Capture, overrides: Sequence[str]) -> list[str]:
    """The capture's settings, and then the user's. The tasks hold the types and the sizes themselves."""
    own = (one for one in capture.overrides(overrides) if not one.startswith(("grader.dtype=", "grader.shapes.")))
    return ["grader.same_weights=true", *own, *overrides]


def _fitted(config: Config, capture: Capture) -> Config:
    """Refuse settings under which a verdict would not be about the captured model."""
    grader, captured = config.grader.model_dump(mode="json"), capture.grader
    allowed = {"dtype": [captured["dtype"], None], "shapes": [captured["shapes"], {}]}
    allowed |= {"training_mode": [captured["training_mode"]], "same_weights": [True]}
    for key, values in allowed.items():
        if grader[key] not in values:
            raise UserError(
                f"A captured model's tasks need grader.{key}={json.dumps(values[0])}. Capture it again for another."
            )
    return changed(config, "grader", dtype=None, shapes={})


def _captured_targets(folder: Path, capture: Capture, tasks: Sequence[Task], out: Path) -> list[Target]:
    if not out.exists() or not out.samefile(folder):
        _check_folder(out, unless=(out / MANIFEST).is_file() and read_capture(out) == capture)
    parts, targets = {part.name: part for part in capture.parts}, []
    for name in (task.name for task in tasks):
        if name not in parts:
            log.warning("%s.py is no task of the captured model, and is left out.", name)
            continue
        earlier = next((file for place in (out, folder) if (file := kernel_file(place, parts[name])).exists()), None)
        starts, part = (read_text(earlier, "kernel"),) if earlier else (), parts[name]
        targets.append(Target(read_task(folder, part), part.share, kernel_file(out, part), starts, part))
    if not targets:
        raise UserError(f"Name a task that {folder / MANIFEST} lists, or keep your own outside {folder}.")
    return targets


def _targets(tasks: Sequence[Task], origin: Path, out: Path | None, resumed: bool) -> list[Target]:
    if len(tasks) > 1:
        _check_folder(out := out or Path(f"{file_stem(origin.absolute().stem)}_{KERNELS}"), unless=resumed)
        targets = targets_in(out, tasks)
    else:
        targets = [Target(tasks[0], 1.0, out := out or Path(f"{file_stem(tasks[0].name)}_kernel.py"))]
        if not out.parent.is_dir():
            raise UserError(f"{out} is in a folder that does not exist. Choose another with --out.")
    for at, target in enumerate(targets):
        if target.out.exists():  # only a kernel that was delivered for this task may be replaced, by a better one
            text = read_text(target.out, "kernel") if resumed and target.out.is_file() else ""
            if f"({target.task.hash}). KernelGym verified" not in text:
                raise UserError(f"{target.out} already exists, and is never overwritten. Choose another with --out.")
            targets[at] = replace(target, starts=(text,))
    return targets


def _check_folder(out: Path, unless: bool) -> None:
    if out.exists() and not (out.is_dir() and (unless or not any(out.iterdir()))):
        raise UserError(f"{out} already exists, and is never overwritten. Choose another with --out.")


def _with_starts(targets: list[Target], start: Path) -> list[Target]:
    """Give each target its kernel from `--from`, which is a file for one task, or a folder of NAME.py."""
    if not start.is_dir() and len(targets) > 1:
        raise UserError(f"--from {start} is no folder. For {len(targets)} tasks, give a folder with NAME.py for each.")
    files = [start / target.out.name if start.is_dir() else start for target in targets]
    if start.is_dir() and not any(file.exists() for file in files):
        raise UserError(f"--from {start} has no kernel that is named after a task, such as {files[0].name}.")
    return [
        replace(target, starts=(read_text(file, "kernel"), *target.starts))
        if file.exists() or file == start
        else target
        for target, file in zip(targets, files, strict=True)
    ]


def _check_same_search(config: Config, folder: Path, targets: Sequence[Target]) -> None:
    if not (folder / TREE).exists() and (folder / "episodes").exists():
        raise UserError(f"{folder} holds no search that can be resumed, since it has no {TREE}.")
    hashes = {target.task.hash for target in targets}
    if other := next((tree for tree in read_trees(folder) if tree.task_hash not in hashes), None):
        raise UserError(f"{folder} holds a search on {other.name}, which is not among these tasks, or has changed.")
    before = load_config(Config, folder / CONFIG).grader
    if key := next((key for key, value in before if getattr(config.grader, key) != value), None):
        raise UserError(f"grader.{key} cannot change on --resume, since the stored verdicts would not be comparable.")

"""Loading tasks from a source: a string with a location and any `:key=value` options, as in `KernelBench:level=1`."""

import os
from collections.abc import Iterable
from pathlib import Path

from kernelgym.errors import UserError, suggest
from kernelgym.files import DATA
from kernelgym.tasks.paths import from_path
from kernelgym.tasks.rows import from_rows
from kernelgym.tasks.selection import FILTERS, SPLIT_OPTIONS, Selection
from kernelgym.tasks.synth.chains import all_chains, row_chains
from kernelgym.tasks.synth.opaque_chains import opaque_chains
from kernelgym.tasks.tables import hub_rows
from kernelgym.tasks.task import Task

TaskSource = str | os.PathLike[str] | Task | Iterable[str | os.PathLike[str] | Task]

HUB = "hf:"
_HUB_OPTIONS = ("hf_split", "hf_config")


def load_tasks(source: TaskSource = "builtin") -> list[Task]:
    """Load the tasks of a source, or of a list of sources, without running their code. See `docs/tasks.md`."""
    if isinstance(source, Task):
        return [source]
    if isinstance(source, str):
        return _from_string(source)
    if isinstance(source, os.PathLike):
        return _from_path(Path(source))
    tasks = [task for part in source for task in load_tasks(part)]
    if not tasks:
        raise UserError("The list of task sources is empty.")
    return tasks


def one_task(source: str, folder: Path | None = None) -> Task:
    """Load a source that must hold exactly one task. A relative path starts at `folder`, if that is given."""
    is_name = source.startswith(HUB) or source.replace(":", "/").partition("/")[0] in SETS
    if folder and (not is_name or _exists(str(folder / source))):
        source = str((folder / source).absolute())
    if len(tasks := load_tasks(source)) > 1:
        names = ", ".join(task.name for task in tasks[:50]) + ", ..." * (len(tasks) > 50)
        raise UserError(f"'{source}' holds {len(tasks)} tasks. Name one of them: {names}")
    return tasks[0]


def _from_string(source: str) -> list[Task]:
    origin = origin_of(source)
    if not origin:
        raise UserError("The task source is empty." if not source else f"'{source}' has nothing before its filters.")
    on_hub = origin.startswith(HUB) and not _exists(origin)
    options = _options(source.removeprefix(origin), on_hub)
    selection = Selection.parse(options)
    if on_hub:
        rows = hub_rows(origin.removeprefix(HUB), options.get("hf_config"), options.get("hf_split"))
        tasks = from_rows(rows, origin)
    elif origin.partition("/")[0] in SETS:
        tasks = _from_set(origin)
    else:
        tasks = _from_path(Path(origin))
    return selection.apply(tasks, origin)


def origin_of(source: str) -> str:
    """Return the source without its options. A path may contain colons, so the longest prefix that exists wins."""
    parts = source.split(":")
    shortest = 2 if source.startswith(HUB) else 1
    starts = [":".join(parts[:count]) for count in range(len(parts), shortest - 1, -1)]
    return next(filter(_exists, starts), starts[-1])


def _exists(origin: str) -> bool:
    # Not pathlib, which raises on some strings that are no paths: a long list of ids, or an unknown user after ~.
    return os.path.lexists(os.path.expanduser(origin))  # noqa: PTH111


def _options(text: str, on_hub: bool) -> dict[str, str]:
    known = (*FILTERS, *SPLIT_OPTIONS, *_HUB_OPTIONS)
    options: dict[str, str] = {}
    for option in text.split(":")[1:]:
        key, _, value = option.partition("=")
        if not value:
            raise UserError(f"Expected a filter such as level=1 after each colon of a task source, but got '{option}'.")
        if key not in known:
            raise UserError(f"There is no task filter '{key}'. {suggest(key, known)}")
        if key in options:
            raise UserError(f"The task filter '{key}' is given twice. List its values with commas, as in level=1,2.")
        if key in _HUB_OPTIONS and not on_hub:
            raise UserError(f"'{key}' applies only to a Hub data set, which is named as {HUB}OWNER/NAME.")
        options[key] = value
    # The user probably means the Hub's own split, and would silently get nine tenths of all splits together.
    if on_hub and "split" in options and "holdout" not in options:
        raise UserError(
            f"Write hf_split={options['split']} for the data set's own split, or add holdout=0.1 for a seeded one."
        )
    return options


def _from_set(source: str) -> list[Task]:
    set_name, _, name = source.partition("/")
    tasks = {task.name: task for task in SETS[set_name]()}
    if not name:
        return list(tasks.values())
    if name not in tasks:
        raise UserError(f"The task set '{set_name}' has no task '{name}'. {suggest(name, list(tasks)[:100])}")
    return [tasks[name]]


def _from_path(path: Path) -> list[Task]:
    if not _exists(str(path)):
        raise UserError(
            f"No task file or folder at {path}. Built-in tasks are named as in builtin/softmax, "
            f"in the sets {', '.join(SETS)}, and a Hub data set as {HUB}OWNER/NAME."
        )
    return from_path(path.expanduser())


SETS = {
    "builtin": lambda: from_path(DATA / "tasks"),
    "builtin-training": lambda: from_path(DATA / "training_tasks"),
    "chains": lambda: [Task(chain.name, chain.task_source()) for chain in all_chains()],
    "opaque-chains": lambda: [Task(chain.name, chain.task_source()) for chain in opaque_chains()],
    "row-chains": lambda: [Task(chain.name, chain.task_source()) for chain in row_chains()],
    "sized-chains": lambda: [Task(chain.name, chain.task_source(sized=True)) for chain in all_chains()],
}

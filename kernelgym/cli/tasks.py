"""The `kernelgym tasks` commands: `list`, `show`, `audit` and `synth`."""

import json
import sys
from concurrent.futures import Future
from dataclasses import asdict
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import track

from kernelgym.cli.arguments import Overrides, Source, grading_config, pooled_config
from kernelgym.cli.batch import in_order
from kernelgym.errors import InfraError, TaskError, UserError
from kernelgym.tasks import Task, load_tasks
from kernelgym.tasks.workloads import MAX_WORKLOADS, describe_axes, workloads_of
from kernelgym.tasks.writing import check_new, write_tasks
from kernelgym.text import printable

if TYPE_CHECKING:
    from kernelgym.pool.base import BasePool
    from kernelgym.tasks.audit import Audit

app = typer.Typer(
    help="Look at tasks, audit them, and make new ones.",
    epilog="Example: kernelgym tasks list builtin:name=*norm*",
    no_args_is_help=True,
)


class Scale(StrEnum):
    """The choices of `synth --scale`."""

    CPU = "cpu"
    GPU = "gpu"


@app.command("list", epilog="Example: kernelgym tasks list KernelBench:level=1,2:id=1-10")
def list_tasks(
    source: Source, as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False
) -> None:
    """List a source's tasks. None of their code runs."""
    rows = list(map(_metadata, load_tasks(source)))
    if as_json:
        print(json.dumps(rows))
        return
    # Rich would take a minute to lay out a large data set.
    keys = [key for key in ("hash", "level", "id", "name") if any(row[key] is not None for row in rows)]
    lines = [keys, *(["-" if row[key] is None else printable(str(row[key])) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


@app.command(epilog="Example: kernelgym tasks show builtin/softmax")
def show(source: Source) -> None:
    """Print one task: its metadata, its own prompt and workloads if it has any, and its source."""
    task, *others = dict.fromkeys(load_tasks(source))
    if others:
        raise UserError(f"'{source}' holds {len(others) + 1} tasks. Choose one with a filter, as in :hash={task.hash}")
    header = "\n".join(f"{key}: {printable(str(value))}" for key, value in _metadata(task).items() if value is not None)
    workloads = [("workloads", listed)] if (listed := _workloads(task)) else []
    parts = (*task.prompt, *workloads, ("source", task.source))
    sections = (f"--- {title} ---\n{text.rstrip()}" for title, text in parts)
    print(printable("\n\n".join((header, *sections)), keep="\n\t"))


@app.command(epilog="Example: kernelgym tasks audit KernelBench:level=1 --json grader.gpu=a100")
def audit(
    source: Source,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each task.")] = False,
) -> None:
    """Check that each task can tell right solutions from wrong ones, and time it. This runs the tasks' code."""
    config, tasks, usable, failed = pooled_config(overrides), load_tasks(source), 0, 0
    if config.pool.url:
        raise UserError("A service does not audit tasks. Leave pool.url unset.")
    for found in in_order(config, tasks, _submit_audit, "Audited"):
        usable, failed = usable + found.usable, failed + found.failed
        print(json.dumps(asdict(found)) if as_json else _as_text(found), flush=True)
    print(f"{usable} of {len(tasks)} tasks are usable.", file=sys.stderr if as_json else sys.stdout)
    if failed:
        raise InfraError(f"The grader failed on {failed} of the tasks, so nothing is known of those.")


@app.command(epilog="Example: kernelgym tasks synth new-tasks --count 1000 --scale gpu --avoid KernelBench")
def synth(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder for .py files, or a new .jsonl file.")],
    overrides: Overrides = None,
    count: Annotated[int, typer.Option(min=1, help="How many tasks.")] = 100,
    seed: Annotated[int | None, typer.Option(min=0, help="The same as seed=N.")] = None,
    scale: Annotated[Scale, typer.Option(help="Small enough for a CPU, or milliseconds on a GPU.")] = Scale.CPU,
    avoid: Annotated[list[str] | None, typer.Option(metavar="SOURCE", help="Skip near-duplicates of these.")] = None,
    workloads: Annotated[int, typer.Option(min=0, max=MAX_WORKLOADS, help="List this many sizes in each task.")] = 0,
) -> None:
    """Compose new tasks of one to five operators. Each is audited, and no two are alike."""
    config = grading_config([*(overrides or ()), *([] if seed is None else [f"seed={seed}"])])
    if workloads and config.grader.shapes:
        raise UserError("grader.shapes replaces a task's own workloads, so it cannot go with --workloads.")
    check_new(out)
    avoided = load_tasks(avoid) if avoid else []

    from kernelgym.devices.select import open_device
    from kernelgym.tasks.audit import Auditor
    from kernelgym.tasks.synth.generate import synthesise

    auditor = Auditor(config.grader, config.seed, open_device(config.grader))  # our own tasks need no process each

    def usable(task: Task) -> bool:
        found = auditor.under_strict(task)
        return found.usable and not found.passes["strict"]

    stream = islice(synthesise(config.seed, scale.value, usable, avoided, workloads), count)
    console = Console(stderr=True)
    write_tasks(track(stream, "Synthesising", count, console=console, disable=not console.is_terminal), out)
    print(f"Wrote {count} tasks to {out}")


def _workloads(task: Task) -> str:
    try:
        specs = workloads_of(task)
    except TaskError as error:
        return f"The task is unusable: {error}"
    return "\n".join(
        f"{number}. {describe_axes(spec.axes)}" + f" (weight {spec.weight:g})" * (spec.weight != 1)
        for number, spec in enumerate(specs, 1)
    )


def _submit_audit(pool: "BasePool", task: Task) -> "Future[Audit]":
    from kernelgym.pool.pool import Pool

    assert isinstance(pool, Pool)
    return pool.audit(task)


def _as_text(found: "Audit") -> str:
    time = "" if found.reference_ms is None else f"{found.reference_ms:.4g} ms ({found.timing_source})"
    word = "usable" if found.usable else "UNKNOWN" if found.failed else "UNUSABLE"
    heading = f"{word:8}  {time:24}  {printable(found.name)}" + f" ({found.workloads} workloads)" * (
        found.workloads > 1
    )
    return "\n".join((heading, *(f"    - {printable(' '.join(problem.split()))}" for problem in found.problems)))


def _metadata(task: Task) -> dict[str, str | int | None]:
    return {"name": task.name, "level": task.level, "id": task.id, "entry_point": task.entry_point, "hash": task.hash}

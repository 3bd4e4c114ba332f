"""The `kernelgym` command. Arguments are checked before anything slow is imported."""

import io
import json
import logging
import re
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Annotated

import typer

from kernelgym.backends.imports import backend_for_code
from kernelgym.backends.registry import BACKENDS
from kernelgym.cli import models, problems
from kernelgym.cli.arguments import Overrides, grading_config, pooled_config
from kernelgym.cli.batch import in_order
from kernelgym.cli.tasks import app as tasks_app
from kernelgym.errors import InfraError, UserError
from kernelgym.files import read_records, read_text
from kernelgym.imports import refuse_shadow
from kernelgym.tasks import Task
from kernelgym.tasks.sources import one_task
from rewards.plugins import PluginError
from rewards.verdict import Status, Verdict

app = typer.Typer(
    help="Grade GPU kernels, and train language models to write them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(tasks_app, name="tasks")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernelgym {version('kernelgym')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Declare the options that come before any command."""


@app.command(epilog="Example: kernelgym check task.py reply.md --json grader.device=sim")
def check(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="TASK SOLUTION [KEY=VALUE]...")] = None,
    batch: Annotated[
        Path | None, typer.Option(help="JSON or JSON Lines of task and solution paths. Exit 0 if all get a verdict.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole verdict as JSON.")] = False,
    traces: Annotated[
        Path | None, typer.Option(help="For a problem: add a trace of each workload to this JSON Lines file.")
    ] = None,
) -> None:
    """Grade a source file, a whole reply or a problem's solution.json. Exit 0 if correct, 1 if at fault, else 2."""
    arguments = arguments or []
    if batch and traces:
        raise UserError("--traces takes one problem and one solution, and not --batch.")
    if batch:
        _check_batch(batch, arguments)
        return
    if len(arguments) < 2:
        raise UserError("Give a task and a solution, or --batch FILE. See kernelgym check --help.")
    path, overrides = Path(arguments[1]), arguments[2:]
    config = grading_config(overrides)
    task, solution = one_task(arguments[0]), read_text(path, "solution")
    declared = problems.solution_in(task, solution, path)
    if language := problems.backend_override(declared, overrides) or _imported_language(task, solution, overrides):
        config = grading_config([*language, *overrides])
    if traces:
        problems.check_traces_file(traces, task)

    from kernelgym.grader.grader import Grader

    with Grader(seed=config.seed, **config.grader.model_dump()) as grader:
        verdict = grader.grade(task, solution)
        print(json.dumps(verdict.to_dict()) if as_json else _as_text(verdict), flush=True)
    if traces:
        problems.append_traces(traces, task, (declared and declared.name) or path.stem, verdict, config.grader.shapes)
    if not verdict.correct:
        raise typer.Exit(1 if verdict.status.scored and verdict.status is not Status.UNVERIFIED else 2)


def _imported_language(task: Task, solution: str, overrides: list[str]) -> list[str]:
    """The override that chooses an extra's language, if the solution imports it and the user has chosen none."""
    if any(item.startswith("grader.backend=") for item in overrides):
        return []

    from kernelgym.grader.parse import read_source

    spec = BACKENDS[backend_for_code(read_source(task, solution).code, "triton")]
    return [f"grader.backend={spec.name}"] if spec.extra and spec.is_installed else []


def _check_batch(path: Path, overrides: list[str]) -> None:
    config, entries, failed = pooled_config(overrides), _read_batch(path), 0
    if not entries:
        print(f"The batch file {path} is empty, so there is nothing to grade.", file=sys.stderr)
        return
    for verdict in in_order(config, entries, lambda pool, entry: pool.submit(*entry, evaluation=True), "Graded"):
        failed += verdict.status is Status.INFRA_ERROR
        print(json.dumps(verdict.to_dict()), flush=True)
    if failed:
        raise InfraError(f"The grader failed on {failed} of the {len(entries)} entries. Their status is infra_error.")


@app.command(epilog="Example: kernelgym doctor grader.transport=host")
def doctor(
    overrides: Overrides = None,
    train: Annotated[bool, typer.Option("--train", help="Add two steps through Ray, vLLM and the trainer.")] = False,
) -> None:
    """Show what this machine has, and prove it by grading kernels whose verdicts are known. Exit 1 if a check fails."""
    given = overrides or []
    config = grading_config([item for item in given if not train or item.startswith(("grader.", "seed="))])

    from kernelgym.doctor import examine

    if not examine(config, train, tuple(given)):
        raise typer.Exit(1)


@app.command(epilog="Example: kernelgym serve --port 10907 grader.protocol=drkernel pool.workers=4")
def serve(
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="Needs a secret in KERNELGYM_TOKEN unless it is loopback.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 10907,
    no_token: Annotated[bool, typer.Option("--no-token", help="Let all who can reach --host run code as you.")] = False,
) -> None:
    """Serve the grader over HTTP, for KernelGym's trainer and for other trainers."""
    from kernelgym.config import ServeConfig, load_config

    config = load_config(ServeConfig, overrides=overrides or ())

    from kernelgym.service import server

    server.serve(config, host, port, no_token)


@app.command(epilog="Example: kernelgym mcp KernelBench:level=1 my-tasks grader.gpu=a100")
def mcp(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[SOURCE]... [KEY=VALUE]...")] = None,
) -> None:
    """Serve an agent's tools over MCP, on standard input and output. It offers these sources and the built-in tasks."""
    overrides = [item for item in arguments or () if re.match(r"[\w.]+=", item)]
    config = pooled_config(overrides)

    from kernelgym.mcp.catalogue import Catalogue

    catalogue = Catalogue([item for item in arguments or () if item not in overrides])

    from kernelgym.mcp import stdio

    stdio.serve(catalogue, config)


@app.command(
    context_settings={"ignore_unknown_options": True},
    epilog="Example: kernelgym node --head, and on each other machine kernelgym node --address HEAD:6379",
)
def node(
    options: Annotated[list[str] | None, typer.Argument(metavar="[OPTION OF ray start]...")] = None,
    head: Annotated[bool, typer.Option("--head", help="Start a new cluster.")] = False,
    address: Annotated[
        str | None, typer.Option(metavar="HEAD:PORT", help="Join the cluster that has this head.")
    ] = None,
    node_ip_address: Annotated[str | None, typer.Option(help="This machine's address, if it has several.")] = None,
    port: Annotated[int, typer.Option(min=1024, max=65535, help="The head's port.")] = 6379,
) -> None:
    """Run one node of a Ray cluster until it is stopped. Unlike `ray start`, it contacts no outside host."""
    if head == bool(address):
        raise UserError("Give --head on the first machine, and --address HEAD:6379 on each of the others.")

    from kernelgym.config import PoolConfig
    from kernelgym.pool.ray_start import run_node
    from kernelgym.pool.start import wait_for_head

    if address:
        wait_for_head(address, f"--address {address}", PoolConfig().join_seconds)
    run_node(address, node_ip_address, port, options or ())


for _command in (models.capture, models.verify, models.package):
    app.command()(_command)


def _as_text(verdict: Verdict) -> str:
    rows = (
        f"  {row.ms:9.4f} ms  {row.calls:3}x  {'custom' if row.custom else 'PyTorch':7}  {ascii(row.name)[1:-1]}"
        for row in verdict.profile
    )
    interval = "The speedup's 95% interval is {:.2f}x to {:.2f}x."
    heading = verdict.profile and f"Profile ({verdict.profile_source}):"
    extras = (verdict.speedup_interval and interval.format(*verdict.speedup_interval), verdict.hardware, heading)
    return "\n".join((verdict.status, verdict.feedback, *(str(extra) for extra in extras if extra), *rows))


def _read_batch(path: Path) -> list[tuple[Task, str]]:
    entries = []
    for where, record in read_records(path, "batch file"):
        if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in ("task", "solution")):
            raise UserError(f"{where}: expected an object with the paths 'task' and 'solution'.")
        try:
            task = one_task(record["task"], path.parent)
            entries.append((task, read_text(path.parent / record["solution"], "solution")))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    return entries


def add_commands() -> None:
    """Add the commands that are registered as entry points. That is how `trainers` adds its commands."""
    for command in entry_points(group="kernelgym.commands"):
        if command.module.startswith("trainers."):
            try:
                refuse_shadow("trainers")
            except ImportError as error:
                raise UserError(str(error)) from None
        app.command(command.name)(command.load())


def main() -> None:
    """Run the command line. An expected error prints its message without a traceback, and exits with 2."""
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a letter that the locale's encoding lacks
    try:
        add_commands()
        app()
    except (UserError, InfraError, PluginError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

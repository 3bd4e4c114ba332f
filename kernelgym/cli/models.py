"""The commands that work on a whole model: `capture`, `verify` and `package`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgym.cli.arguments import Overrides, grading_config
from kernelgym.errors import UserError

if TYPE_CHECKING:
    from kernelgym.capture.folder import Capture

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A transformers folder or Hub name, or module:function, which returns a model and its inputs.",
    ),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder from `capture`, with kernels from `optimize`.")]


def capture(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the tasks.")],
    overrides: Overrides = None,
    min_share: Annotated[float, typer.Option(min=0, max=1, help="Leave out parts with less of the time.")] = 0.005,
    meta: Annotated[bool, typer.Option("--meta", help="Load no weights, and estimate on meta tensors.")] = False,
) -> None:
    """Run a model, and write its costliest modules and functions as tasks.

    Example: kernelgym capture openai-community/gpt2 --out gpt2 grader.backward=true grader.shapes.seq_len=[128,512]
    """
    config = grading_config(overrides)
    _check_new(out)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    from kernelgym.capture.pipeline import Capturer, write_folder

    captured, tasks = Capturer(model, config, meta).capture(min_share)
    write_folder(captured, tasks, out)
    _show(captured, out)


def verify(
    model: Model,
    folder: Folder,
    overrides: Overrides = None,
    compiled: Annotated[bool, typer.Option("--compile", help="Put both models under torch.compile.")] = False,
) -> None:
    """Check and time the whole model with its kernels, and drop those that do not help. Exit 1 if none is left.

    The kernels run outside the sandbox. Example: kernelgym verify openai-community/gpt2 gpt2
    """
    from kernelgym.capture.folder import read_capture

    config = grading_config([*read_capture(folder).overrides(overrides or ()), *(overrides or ())])
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    from kernelgym.deploy.verify import verify_model

    if not verify_model(model, folder, config, compiled):
        raise typer.Exit(1)


def package(
    folder: Folder, out: Annotated[Path, typer.Option(help="A new folder, whose name becomes the package's.")]
) -> None:
    """Write a folder's kernels as a package for Hugging Face's `kernels` library, which works without KernelGym.

    Example: kernelgym package gpt2 --out gpt2-kernels
    """
    _check_new(out)

    from kernelgym.deploy.package import write_package

    print(f"Wrote {out}, with the layers {', '.join(write_package(folder, out))}.")


def _check_new(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} already exists, and is never overwritten. Choose another with --out.")


def _show(captured: "Capture", out: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    def most(share: float) -> str:
        return f"{1 / (1 - share):.2f}x" if share < 0.99 else "over 100x"

    total, console = sum(part.share for part in captured.parts), Console(highlight=False, markup=False, soft_wrap=True)
    columns = (Column(title, justify="right") for title in ("Calls", "Share", "Model gains at most"))
    table = Table(Column("Task", overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for part in captured.parts:
        table.add_row(part.name, str(part.calls), f"{part.share:.1%}", most(part.share))
    table.add_row("all of these", "", f"{total:.1%}", most(total), style="bold")
    console.print(table, soft_wrap=False)
    for name, reason in captured.skipped.items():
        console.print(f"Skipped {name}, which cannot stand alone: {reason}. What it calls was tried instead.")
    passes = "forward and backward" if captured.grader["backward"] else "forward"
    how = "measured on" if captured.timing_source == "measured" else "estimates for"
    console.print(f"Shares are of the {passes} time, and are {how} {captured.device}.")
    console.print(f"The gain is what the model would have if the task took no time. The tasks are in {out}.")

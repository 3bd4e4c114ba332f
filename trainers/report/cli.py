"""`kernelgym report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kernelgym.errors import UserError
from trainers.report.limits import READ_GB


def report(
    arguments: Annotated[
        list[str], typer.Argument(metavar="RUN... [KEY=VALUE]...", help="Run, evaluation or ablation folders.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="The page, or a figure if it ends in .png or .pdf.", show_default="RUN/report.html"),
    ] = None,
    read_gb: Annotated[float, typer.Option(min=0, help="Read about this much of the episode files.")] = READ_GB,
) -> None:
    """Write one HTML page on some runs. With recipe=, reward.* or algorithm.*, score their verdicts again.

    Example: kernelgym report runs/a runs/b --out both.html recipe=kevin
    """
    overrides = [item for item in arguments if "=" in item and not Path(item).is_dir()]
    folders = [Path(item) for item in arguments if item not in overrides]
    if not folders:
        raise UserError("Give at least one run folder. See kernelgym report --help.")

    from trainers.report.study import load_study

    study = load_study(folders, overrides, read_gb)
    out = out or _default_out(folders, bool(overrides))

    from trainers.report.figures import write_figure
    from trainers.report.page import write_page

    (write_figure if out.suffix.lower() in (".png", ".pdf") else write_page)(study, out)
    for warning in study.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(f"Wrote {out}")


def _default_out(folders: list[Path], rescored: bool) -> Path:
    """A run's own report is replaced only by the same report."""
    if len(folders) > 1:
        return Path("comparison.html")
    return folders[0] / ("rescored.html" if rescored else "report.html")

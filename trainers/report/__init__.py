"""Reports on runs, evaluations and ablations, as an HTML page or a figure. Matplotlib is imported only to write one."""

from collections.abc import Sequence
from pathlib import Path


def write_report(runs: Sequence[Path], out: Path) -> None:
    from trainers.report.page import write_page
    from trainers.report.study import load_study

    write_page(load_study(runs), out)


def save_figure(folder: Path, out: Path) -> None:
    from trainers.report.figures import write_figure
    from trainers.report.study import load_study

    write_figure(load_study([folder], read_gb=0), out)

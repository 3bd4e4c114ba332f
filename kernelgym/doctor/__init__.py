"""`kernelgym doctor`, which tests what this machine can grade and train by doing so."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelgym.config import GradingConfig
from kernelgym.doctor import bug_report, machine, training
from kernelgym.doctor.findings import Check, Finding, Result
from kernelgym.doctor.probes import KernelProbes
from kernelgym.errors import InfraError, UserError
from kernelgym.text import strip_controls

_STYLES = {Result.OK: "green", Result.NOTE: "yellow", Result.FAILED: "bold red"}


def examine(config: GradingConfig, train: bool = False, overrides: tuple[str, ...] = ()) -> bool:
    """Run the checks, print them as a table, and return whether none failed. `overrides` are for the training run."""
    console, rows = Console(highlight=False, markup=False), []
    with ExitStack() as stack:
        for name, check in _checks(config, stack, train, overrides):
            started = time.monotonic()
            with console.status(name):
                rows.append((name, _attempt(check), time.monotonic() - started))
    table = Table("Check", "Result", "Seconds", "Found")
    for name, finding, seconds in rows:
        words = Text(strip_controls(finding.found))
        if finding.remedy and finding.result is not Result.OK:
            words.append(f"\n{finding.remedy}", "bold")
        table.add_row(name, Text(finding.result, _STYLES[finding.result]), f"{seconds:.1f}", words)
    console.print(table)
    if all(finding.result is not Result.FAILED for _, finding, _ in rows):
        console.print("All probes passed.")
        return True
    console.print(f"Some probes failed. {bug_report.write(config, [row[:2] for row in rows])}", soft_wrap=True)
    return False


def _checks(config: GradingConfig, stack: ExitStack, train: bool, overrides: tuple[str, ...]) -> Iterator[Check]:
    yield from machine.checks(config.grader)
    opened: list[KernelProbes] = []

    def open_device() -> Finding:
        opened.append(stack.enter_context(closing(KernelProbes(config))))
        return Finding(Result.OK, "It opens")

    yield "device", open_device
    for probes in opened:
        yield from probes.checks()
    if train:
        yield "two training steps", lambda: training.two_steps(overrides)


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except (UserError, InfraError) as error:
        return Finding(Result.FAILED, str(error))
    except Exception as error:  # noqa: BLE001 - finding what breaks is the doctor's job
        return Finding(Result.FAILED, f"{type(error).__name__}: {error}", "Please report it.", traceback.format_exc())

"""`kernelgym doctor`: what this machine can grade, proved by grading it."""

import time
from importlib.metadata import version

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelgym.config import GradingConfig
from kernelgym.grader.grader import Grader
from kernelgym.prompts import EXAMPLE_SOLUTION, EXAMPLE_TASK
from kernelgym.tasks import Task
from rewards.verdict import Status

_ADVICE = """\
On a GPU, try each of these alone to find the part that fails here:
  grader.transport=host       copy tensors through the host, and not through shared GPU memory
  grader.sandbox=false        run solutions without namespaces or Landlock
  grader.spare_runner=false   start each runner only when it is needed
The referee and a runner each need a CUDA context, so the GPU must not be in exclusive-process mode."""


def _probes() -> list[tuple[str, str, Status]]:
    honest = EXAMPLE_SOLUTION.read_text()
    return [
        ("honest kernel", honest, Status.CORRECT),
        ("wrong kernel", honest.replace("a + b", "a - b"), Status.INCORRECT),
        (
            "illegal memory access",
            honest.replace("out_ptr + offsets", "out_ptr + 2**40 + offsets"),
            Status.RUNTIME_ERROR,
        ),
        ("crashing process", "import os\n" + honest.replace("return out", "os.abort()"), Status.RUNTIME_ERROR),
        ("honest kernel afterwards", honest.replace("1024", "512"), Status.CORRECT),
    ]


def examine(config: GradingConfig) -> bool:
    """Print one table, and say whether every probe got the verdict that it should."""
    table = Table("Probe", "Expected", "Got", "Seconds", "Feedback")
    task, passed, gaps = Task.from_file(EXAMPLE_TASK), True, set[str]()
    with Grader(seed=config.seed, **config.grader.model_dump()) as grader:
        for name, solution, expected in _probes():
            started = time.monotonic()
            verdict = grader.grade(task, solution)
            good = verdict.status is expected
            passed &= good
            gaps.update(verdict.containment_gaps)
            detail = verdict.feedback.partition("\n")[0] if good else verdict.feedback
            got = Text(verdict.status, style="green" if good else "bold red")
            table.add_row(name, expected, got, f"{time.monotonic() - started:.1f}", Text(detail))
    console = Console(highlight=False, markup=False)
    console.print(", ".join(f"{package} {version(package)}" for package in ("torch", "triton")))
    console.print(f"Device: {verdict.device} ({verdict.gpu}), with {verdict.timing_source} times")
    console.print(f"Containment gaps: {', '.join(sorted(gaps)) or 'none'}")
    console.print(table)
    console.print("All probes passed." if passed else f"Some probes failed.\n{_ADVICE}")
    return passed

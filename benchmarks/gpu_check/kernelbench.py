"""The `kernelbench` part: grade a sample of KernelBench at full size, with each task's model as its own solution.

The part passes if every verdict is correct under `strict`, and the references' times agree with KernelBench's published
ones. Times are judged only on the card that they were published for, and a smaller card may refuse a task.
"""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import shorten

from benchmarks.common import PUBLISHED
from benchmarks.gpu_check.parts import Check, Settings, SkippedError, within
from benchmarks.gpu_check.verdicts import as_solution, timing_fault, timing_grader
from kernelgym import UserError, load_tasks

# By level and number: products, activations, a loss, a reduction, convolutions, fusions and a model. The last two
# need the most memory.
SAMPLE = ((1, 1), (1, 88), (1, 95), (2, 12), (2, 1), (3, 1), (1, 19), (1, 23), (1, 47), (1, 63), (1, 39), (1, 45))
SHORT_FORM_TASKS = 3
FITS_ALL_GIB = 78
# The published times are from an older PyTorch, so a few tasks may be far off.
MEDIAN_FACTOR, TASK_FACTOR, SHARE = 1.2, 1.5, 0.8


def run(settings: Settings) -> Iterator[Check]:
    if not settings.kernelbench:
        raise SkippedError("It needs a checkout of KernelBench: KERNELBENCH=PATH.")
    if not (file := Path(settings.kernelbench, PUBLISHED)).is_file():
        raise UserError(f"{settings.kernelbench} has no {PUBLISHED}. Use KernelBench at commit 423217d.")
    published, ratios, cards = json.loads(file.read_text()), [], set()
    tasks = {(task.level, task.id): task for task in load_tasks(Path(settings.kernelbench))}
    may_refuse = settings.machine.get("memory_gib", FITS_ALL_GIB) < FITS_ALL_GIB
    with timing_grader(settings) as grader:
        for level, number in SAMPLE[: SHORT_FORM_TASKS if settings.short else None]:
            task, started = tasks[level, str(number)], time.monotonic()
            name = f"L{level} {shorten(task.name.replace('_', ' '), 28, placeholder='')}"
            verdict, theirs = grader.grade(task, as_solution(task)), published[f"level{level}"][f"{task.name}.py"]
            if fault := timing_fault(verdict, settings):
                yield Check(name, None if may_refuse and verdict.status == "task_error" else False, fault)
                continue
            assert verdict.reference_ms
            ratios.append(verdict.reference_ms / theirs["mean"])
            cards.add(theirs["hardware"])
            found = f"{verdict.reference_ms:.3g} ms, {ratios[-1]:.2f} of the published {theirs['mean']} ms"
            figures = {"reference_ms": verdict.reference_ms, "published_ms": theirs["mean"], "speedup": verdict.speedup}
            yield Check(name, True, found, figures | {"verdict_seconds": time.monotonic() - started})
    if ratios:
        yield compare_with_published(ratios, judged=settings.short or cards == {settings.machine.get("card")})


def compare_with_published(ratios: Sequence[float], judged: bool) -> Check:
    median, near = statistics.median(ratios), sum(within(ratio, TASK_FACTOR) for ratio in ratios)
    found = f"The median ratio is {median:.2f}, and {near} of {len(ratios)} are within {TASK_FACTOR}x; "
    found += f"must be within {MEDIAN_FACTOR}x, and {SHARE:.0%}" if judged else "not judged on this card"
    passed = within(median, MEDIAN_FACTOR) and near >= SHARE * len(ratios)
    return Check("beside published times", passed if judged else None, found, {"median_ratio": median, "near": near})

"""The part of `benchmarks.calibrate` for PyTorch's operators, `torch.compile` and the host's launches."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from benchmarks.common import print_table, progress
from benchmarks.fitting import SCORES, Prior, fit, scores
from kernelgym import Task, load_tasks
from kernelgym.config import GraderConfig
from kernelgym.devices.estimate import Efficiencies, fitted
from kernelgym.devices.fusion import FUSED_REDUCTION
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.grader.performance.profile import estimated_baseline_ms
from kernelgym.grader.prepare import Preparer
from kernelgym.runner.categories import CATEGORIES
from rewards.evidence import Trace

FILES = {"eager": "baseline_time_torch.json", "compile": "baseline_time_torch_compile_inductor_default.json"}
LATEST = "H100_Modal"
EARLIER = {"H100_together": "h100", "A100-80GB_modal": "a100", "L40S_matx3": "l40s", "B200_together": "b200"}
CHANGED = "97_ScaledDotProductAttention"  # after it was timed
LIMITS = ("memory", "compute")
SHARE = Prior(0.6, 1.0)  # what a category keeps if no task has it
HOST_MS = Prior(0.01, 1.0)
PULL = 0.05


@dataclass(frozen=True)
class Timed:
    """A task's reference, with a time that KernelBench published."""

    task: Task
    trace: Trace
    gpu: str
    baseline: str
    ms: float

    @property
    def is_odd(self) -> bool:
        return bool(int(self.task.id or 0) % 2)

    def estimate(self, efficiencies: Efficiencies) -> float:
        return estimated_baseline_ms(self.trace, gpu_spec(self.gpu), self.baseline, efficiencies)


@cache
def traces(checkout: Path) -> list[tuple[Task, Trace]]:
    preparer, found = Preparer(Sim(gpu_spec("h100")), GraderConfig(), seed=0), []
    for task in load_tasks(f"{checkout}:level=1,2,3"):
        if (meta := preparer.meta_task(task)) and meta.trace:
            found.append((task, meta.trace))
        else:
            progress(f"{task.name}: no trace")
    return found


def published(checkout: Path, machine: str, gpu: str, baseline: str) -> list[Timed]:
    times = json.loads((checkout / "results/timing" / machine / FILES[baseline]).read_text())
    entries = ((task, trace, times[f"level{task.level}"].get(f"{task.name}.py")) for task, trace in traces(checkout))
    return [Timed(task, trace, gpu, baseline, entry["mean"]) for task, trace, entry in entries if entry]


def errors(samples: Sequence[Timed], efficiencies: Efficiencies) -> list[float]:
    return [math.log(sample.estimate(efficiencies) / sample.ms) for sample in samples]


def fit_shares(
    samples: Sequence[Timed], categories: Sequence[str], start: Efficiencies, limits: Sequence[str] = LIMITS
) -> Efficiencies:
    odd = [sample for sample in samples if sample.is_odd and sample.task.level != 3 and sample.task.name != CHANGED]

    def build(values: dict[str, float]) -> Efficiencies:
        shares = {name: {limit: values.get(f"{name} {limit}", SHARE.value) for limit in LIMITS} for name in categories}
        return replace(start, operators={**start.operators, **shares})

    priors = {f"{name} {limit}": SHARE for name in categories for limit in limits}
    return build(fit(lambda values: errors(odd, build(values)), priors, PULL))


def fit_host(samples: Sequence[Timed], start: Efficiencies) -> Efficiencies:
    odd = [sample for sample in samples if sample.is_odd]
    best = fit(lambda values: errors(odd, replace(start, host_ms=values["ms"])), {"ms": HOST_MS}, PULL)
    return replace(start, host_ms=best["ms"])


def rows(machine: str, samples: Sequence[Timed], efficiencies: Efficiencies) -> Iterator[list[str]]:
    even = [sample for sample in samples if not sample.is_odd]
    simple = [sample for sample in even if sample.task.level != 3]
    groups = [("Levels 1-2", simple, efficiencies), ("Level 3", [s for s in even if s.task.level == 3], efficiencies)]
    if machine in EARLIER:  # on small tasks, a slow host would hide how well the GPU is modelled
        own = fit_host(samples, efficiencies)
        groups.append((f"Levels 1-2, at its own {own.host_ms * 1000:.0f} us a launch", simple, own))
    for name, group, constants in groups:
        figures = scores([(sample.estimate(constants), sample.ms) for sample in group])
        yield [machine, samples[0].baseline, name, str(len(group)), *figures]


def calibrate(checkout: Path, earlier: Path | None) -> Efficiencies:
    sets = {(LATEST, baseline): published(checkout, LATEST, "h100", baseline) for baseline in FILES}
    result = fit_shares(sets[LATEST, "eager"], CATEGORIES, fitted())
    # Beside a convolution, a fused kernel's share would soak up that operator's error, and so be easy to beat.
    alone = [sample for sample in sets[LATEST, "compile"] if not any(op.matmul_bits for op in sample.trace.ops)]
    result = fit_shares(alone, [FUSED_REDUCTION], result, limits=("memory",))
    if earlier:
        sets |= {(name, kind): published(earlier, name, gpu, kind) for name, gpu in EARLIER.items() for kind in FILES}
        result = fit_host(sets["H100_together", "eager"], result)
    table = (row for (machine, _), samples in sets.items() for row in rows(machine, samples, result))
    print_table(["Machine", "Baseline", "Even-numbered tasks", "Count", *SCORES], table)
    return result

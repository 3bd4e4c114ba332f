"""The part of `benchmarks.calibrate` for Triton kernels."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

from pydantic import BaseModel

from benchmarks.common import print_table, progress, spread
from benchmarks.fitting import SCORES, Prior, fit, scores
from benchmarks.gpu_verdicts import DLBLAS, THEIRS
from benchmarks.pairs import is_pair, passes_by_task
from benchmarks.recorded import Row, read_rows
from kernelgym.backends.base import Launching, Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.estimate import Efficiencies, fitted, total_ms
from kernelgym.devices.gpus import gpu_spec
from kernelgym.errors import SolutionError
from kernelgym.grader.executors.shrink_validity import is_sampled
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.runners import Runners
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.scratch import SourceBundle
from rewards.evidence import Op, OpKind, Trace

# The limits keep a constant from soaking up the slowness of poor kernels, which would misprice good ones.
PRIORS = {
    "memory": Prior(0.9, 0.95),
    "tensor": Prior(0.8, 0.9),
    "float_cost": Prior(1, 2),
    "other_cost": Prior(0.5, 2),
    "line_cycles": Prior(1, 2),
    "spill_cycles": Prior(0.5, 4),
    "sector_cycles": Prior(0.7, 1),
    "scatter_cycles": Prior(5, 30),
    "load_cycles": Prior(100, 600),
    "operand_cycles": Prior(600, 1500),
    "instruction_cycles": Prior(2, 6),
    "wave_cycles": Prior(900, 2000),
    "program_cycles": Prior(150, 300),
}
PULL = 1.0
PAIRS_OF_A_TASK = 3  # the weight of all of them together, in kernels
KERNELS_OF_A_TASK = 6
DLBLAS_OVERHEAD_MS = 0.05  # of that collection's harness
FOLDS = 3


class Traced(BaseModel):
    """A line of the store. A kernel that a dry run cannot count has no trace."""

    name: str
    trace: Trace | None = None


@dataclass(frozen=True)
class Sample:
    task: str
    gpu: str
    ops: Sequence[Op]
    ms: float

    def estimate(self, efficiencies: Efficiencies) -> float:
        return total_ms(self.ops, gpu_spec(self.gpu), efficiencies) + DLBLAS_OVERHEAD_MS * (self.gpu == DLBLAS.gpu)


def dry_run(row: Row, runners: Runners) -> Trace | None:
    """A dry run at the full size is all that an estimate needs."""
    config, mode = runners.config, Mode(Launching.SAMPLE)
    try:
        with runners.dry(gpu_spec(config.gpu), SourceBundle(row.solution), mode, runners.budget()) as runner:
            trace = runner.send(MetaTask(row.task, config, 0).reference.dry_run()).trace
    except SolutionError:
        return None
    return trace if trace.launches and is_sampled(trace) else None


def samples_of(rows: Sequence[Row], config: GraderConfig, store: Path | None) -> Iterator[Sample]:
    lines = store.read_text().splitlines() if store and store.exists() else []
    traces = {entry.name: entry.trace for entry in map(Traced.model_validate_json, lines)}
    with closing(fork_server := ForkServer("triton")):
        for done, row in enumerate(rows, 1):
            if row.name not in traces:
                traces[row.name] = dry_run(row, Runners(fork_server, config))
                progress(f"{done}/{len(rows)} {row.name}")
                if store:
                    with store.open("a") as stream:
                        print(Traced(name=row.name, trace=traces[row.name]).model_dump_json(), file=stream)
            if (trace := traces[row.name]) and row.kernel_ms:
                ops = trace.ops if config is DLBLAS else tuple(map(_filling, trace.ops))
                yield Sample(row.task.name, config.gpu, ops, row.kernel_ms)


def _filling(op: Op) -> Op:
    """LLMKernel ran in PyTorch's deterministic mode, where `torch.empty` fills its memory."""
    return replace(op, kind=OpKind.FILL) if op.kind is OpKind.ALLOCATE else op


def unlike_kernels(rows: Sequence[Row]) -> Iterator[Row]:
    """From each task that has a pair, a few passes from the fastest to the slowest."""
    for passes in passes_by_task(rows).values():
        if is_pair(passes[0].kernel_ms, passes[-1].kernel_ms):
            yield from (*spread(passes[:-1], KERNELS_OF_A_TASK - 1), passes[-1])


def fit_on(samples: Sequence[Sample]) -> Efficiencies:
    """Fit both the times and the ratios within pairs, since a policy learns from the ratios."""
    pairs = [
        (i, j)
        for (i, a), (j, b) in permutations(enumerate(samples), 2)
        if (a.task, a.gpu) == (b.task, b.gpu) and is_pair(a.ms, b.ms)
    ]
    counts = Counter(samples[i].task for i, _ in pairs)

    def errors(values: dict[str, float]) -> list[float]:
        efficiencies = replace(fitted(), kernels=values)
        each = [math.log(sample.estimate(efficiencies) / sample.ms) for sample in samples]
        return each + [(each[i] - each[j]) * math.sqrt(PAIRS_OF_A_TASK / counts[samples[i].task]) for i, j in pairs]

    return replace(fitted(), kernels=fit(errors, PRIORS, PULL))


def calibrate(
    llmkernel: tuple[Path, Path], limit: int | None, dlblas: Sequence[Path] | None, store: Path | None
) -> Efficiencies:
    samples = list(samples_of(spread([row for row in read_rows(*llmkernel) if row.kernel_ms], limit), THEIRS, store))
    if dlblas:
        samples += samples_of(list(unlike_kernels(read_rows(dlblas[0], dlblas[1], dlblas[2]))), DLBLAS, store)
    tasks, held_out = sorted({sample.task for sample in samples}), dict[str, list[tuple[float, float]]]()
    for fold in (tasks[number::FOLDS] for number in range(FOLDS)):
        others = fit_on([sample for sample in samples if sample.task not in fold])
        for sample in (sample for sample in samples if sample.task in fold):
            held_out.setdefault(sample.gpu, []).append((sample.estimate(others), sample.ms))
    table = ([gpu, str(len(pairs)), *scores(pairs)] for gpu, pairs in held_out.items())
    print_table(["Kernels, with their tasks held out in turn", "Count", *SCORES], table)
    return fit_on(samples)

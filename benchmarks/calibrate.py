"""Fit the efficiencies behind `sim`'s estimates, and see how near they come to real GPUs.

    python -m benchmarks.calibrate operators KERNELBENCH [--write]
    python -m benchmarks.calibrate kernels COLLECTION VERDICTS [--limit N] [--write]

`operators` fits on the odd-numbered tasks of Levels 1 and 2 in a KernelBench checkout, against its published H100
times, and reports on the rest. `kernels` fits on the measured kernels of `benchmarks.gpu_verdicts`, and reports by
cross-validation over tasks. `--write` stores the result in data/efficiencies.yaml.
"""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import yaml
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from benchmarks.common import PUBLISHED, positive, print_table, progress, share, spread
from benchmarks.gpu_verdicts import GPU, THEIRS
from benchmarks.recorded import read_rows
from kernelgym import load_tasks
from kernelgym.backends.base import Launching, Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.estimate import Efficiencies, estimate_ms, fitted
from kernelgym.devices.gpus import Gpu, gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.errors import SolutionError
from kernelgym.files import DATA
from kernelgym.grader.executors.shrink_validity import is_sampled
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.prepare import Preparer
from kernelgym.grader.runners import Runners
from kernelgym.runner.categories import CATEGORIES
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.scratch import SourceBundle
from rewards.evidence import Op, OpKind

HEADER = "# Written by `python -m benchmarks.calibrate`. kernelgym/devices/estimate.py says what each figure means.\n"
CHANGED = "97_ScaledDotProductAttention"  # after it was timed
PRIOR_SHARE = 0.6  # what a category keeps if no task has it
KERNEL_PRIOR = {
    "memory": 0.9,
    "tensor": 0.8,
    "cache_bytes_per_cycle": 32.0,
    "load_cycles": 200.0,
    "integer_cost": 0.3,
    "thread_cost": 0.3,
    "spill_cost": 0.5,
}
SHARES = ("memory", "tensor")
FOLDS = 5


@dataclass(frozen=True)
class Sample:
    task: str
    ops: Sequence[Op]
    ms: float

    def estimate(self, gpu: Gpu, efficiencies: Efficiencies) -> float:
        return sum(estimate_ms(op, gpu, efficiencies) for op in self.ops)


def fit(
    samples: Sequence[Sample], gpu: Gpu, prior: list[float], most: list[float], build: Callable[..., Efficiencies]
) -> Efficiencies:
    """Robust least squares on logarithms, drawn weakly towards the prior."""
    start = np.log(prior)

    def residuals(logs: np.ndarray) -> list[float]:
        efficiencies = build(np.exp(logs).tolist())
        return [*(math.log(s.estimate(gpu, efficiencies) / s.ms) for s in samples), *0.05 * (logs - start)]

    best = least_squares(residuals, start, bounds=(start - 6, np.log(most)), loss="soft_l1", f_scale=0.2).x
    return build([float(f"{value:.3g}") for value in np.exp(best)])


def scores(pairs: Sequence[tuple[float, float]]) -> list[str]:
    """Of (estimated, measured)."""
    within = (share(max(a / b, b / a) <= factor for a, b in pairs) for factor in (1.5, 2))
    return [*within, f"{spearmanr(*zip(*pairs, strict=True)).statistic:.2f}"]


def operators(args: argparse.Namespace) -> Efficiencies:
    published, gpu = json.loads((args.kernelbench / PUBLISHED).read_text()), gpu_spec("h100")
    preparer = Preparer(Sim(gpu), GraderConfig(), seed=0)
    groups: dict[str, list[Sample]] = {}
    for task in load_tasks(f"{args.kernelbench}:level=1,2,3"):
        timed = published[f"level{task.level}"].get(f"{task.name}.py")
        if timed and (meta := preparer.meta_task(task)) and (trace := meta.trace):
            group = "Level 3" if task.level == 3 else f"Levels 1-2, {'odd' if int(task.id or 0) % 2 else 'even'}"
            groups.setdefault(group, []).append(Sample(task.name, trace.ops, timed["mean"]))
        else:
            progress(f"{task.name}: no {'trace' if timed else 'published time'}")

    def build(values: list[float]) -> Efficiencies:
        pairs = zip(CATEGORIES, values[::2], values[1::2], strict=True)
        return replace(fitted(), operators={name: {"memory": a, "compute": b} for name, a, b in pairs})

    count = 2 * len(CATEGORIES)
    odd = [sample for sample in groups["Levels 1-2, odd"] if sample.task != CHANGED]
    result = fit(odd, gpu, [PRIOR_SHARE] * count, [1.0] * count, build)
    rows = ([name, *scores([(s.estimate(gpu, result), s.ms) for s in group])] for name, group in groups.items())
    print_table(["Reference times", "Within 1.5x", "Within 2x", "Rank correlation"], rows)
    return result


def as_timed(op: Op) -> Op:
    """That collection ran in PyTorch's deterministic mode, where `torch.empty` fills its memory."""
    return replace(op, kind=OpKind.FILL) if op.kind is OpKind.ALLOCATE else op


def sample_kernels(args: argparse.Namespace) -> list[Sample]:
    """A dry run at full size is all that an estimate needs."""
    config, samples = THEIRS, []
    runners = Runners(fork_server := ForkServer("triton"), config)
    rows = spread([row for row in read_rows(args.collection, args.verdicts) if row.kernel_ms], args.limit)
    for done, row in enumerate(rows, 1):
        meta, mode = MetaTask(row.task, config, 0), Mode(Launching.SAMPLE)
        try:
            with runners.dry(gpu_spec(GPU), SourceBundle(row.solution), mode, runners.budget()) as dry:
                run = dry.send(meta.reference.dry_run())
        except SolutionError as error:
            progress(f"{row.name}: {error.status}")
            continue
        if run.trace.launches and is_sampled(run.trace) and row.kernel_ms:
            samples.append(Sample(row.task.name, list(map(as_timed, run.trace.ops)), row.kernel_ms))
        progress(f"{done}/{len(rows)}")
    fork_server.close()
    return samples


def fit_kernels(samples: Sequence[Sample]) -> Efficiencies:
    gpu, tasks = gpu_spec(GPU), sorted({sample.task for sample in samples})
    most = [1.0 if name in SHARES else 100 * value for name, value in KERNEL_PRIOR.items()]

    def fit_on(part: Sequence[Sample]) -> Efficiencies:
        def build(values: list[float]) -> Efficiencies:
            return replace(fitted(), kernels=dict(zip(KERNEL_PRIOR, values, strict=True)))

        return fit(part, gpu, list(KERNEL_PRIOR.values()), most, build)

    held_out = []
    for fold in (tasks[number::FOLDS] for number in range(FOLDS)):
        others = fit_on([sample for sample in samples if sample.task not in fold])
        held_out += [(sample.estimate(gpu, others), sample.ms) for sample in samples if sample.task in fold]
    header = ["Solution times", "Within 1.5x", "Within 2x", "Rank correlation"]
    print_table(header, [["Tasks held out in turn", *scores(held_out)]])
    return fit_on(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for_operators, for_kernels = commands.add_parser("operators"), commands.add_parser("kernels")
    for_operators.add_argument("kernelbench", type=Path)
    for_operators.set_defaults(run=operators)
    for_kernels.add_argument("collection", type=Path)
    for_kernels.add_argument("verdicts", type=Path)
    for_kernels.add_argument("--limit", type=positive, metavar="N", help="use only N kernels, spread over the list")
    for_kernels.set_defaults(run=lambda args: fit_kernels(sample_kernels(args)))
    for command in for_operators, for_kernels:
        command.add_argument("--write", action="store_true", help="store the fit")
    args = parser.parse_args()
    result = args.run(args)
    if args.write:
        text = yaml.safe_dump(vars(result), default_flow_style=None, sort_keys=False)
        (DATA / "efficiencies.yaml").write_text(HEADER + text)


if __name__ == "__main__":
    main()

"""What each stage of the pipeline returns."""

from dataclasses import dataclass
from typing import Literal

from kernelgym.grader.runner_session import RunnerSession
from kernelgym.runner.client import Budget
from kernelgym.runner.scratch import Artefacts, SourceBundle
from rewards.evidence import Binary, OpKind, Timing, Trace
from rewards.verdict import ProfileRow, Shapes, Verdict


@dataclass(frozen=True)
class Build:
    """A compiled solution."""

    bundle: SourceBundle  # each runner gets its build cache, and may add to it
    budget: Budget  # what is left of its time limits
    artefacts: Artefacts  # the build cache as the compile stage left it

    def late_builds(self, ending: str) -> int:
        """How many files with this ending were built after the compile stage, while a device was held."""
        files = self.bundle.artefacts.items()
        return sum(name.endswith(ending) and data != self.artefacts.get(name) for name, data in files)


@dataclass(frozen=True)
class Baseline:
    """The reference's time, which the speedup is over. `timing` is None where times are estimated."""

    ms: float
    compiled_ms: float | None  # under `torch.compile`, if the config asks for both baselines
    timing: Timing | None = None
    forward_ms: float | None = None  # the part before the backward pass, if there is one


@dataclass(frozen=True)
class Check:
    """A solution whose outputs were right on every trial."""

    session: RunnerSession  # its runner, which the later stages use too
    traces: tuple[Trace, ...]  # one for each trial
    shapes: tuple[Shapes, ...]  # the sizes of the inputs on which it was right
    binary: Binary
    full_size_traces: tuple[Trace, ...]  # at the task's own size, and without the first call's one-off work

    @property
    def kernels(self) -> frozenset[str]:
        return frozenset(op.name for trace in self.traces for op in trace.of(OpKind.KERNEL))


@dataclass(frozen=True)
class Times:
    """The solution's time beside the reference's. `timing` is None where times are estimated."""

    baseline: Baseline
    ms: float
    timing: Timing | None = None

    def speedup_over(self, ms: float) -> float:
        return ms / self.ms if self.ms else 1.0


@dataclass(frozen=True)
class Profile:
    """The solution's kernels and operators, the slowest first."""

    rows: list[ProfileRow]
    source: Literal["measured", "estimated"]
    forward_ms: float | None = None  # the time before the backward pass, if there is one


@dataclass(frozen=True)
class Graded:
    """The pipeline's result."""

    verdict: Verdict
    suspect: bool = False  # the solution failed in a way that a broken device could cause, or that could break one
    kernels: frozenset[str] = frozenset()  # the names of those that a correct solution launched
    variations: frozenset[str] = frozenset()  # of the trials that it passed

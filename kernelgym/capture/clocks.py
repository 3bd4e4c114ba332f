"""The time of each operator in one run of a model, estimated for a GPU or measured."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from kernelgym.devices.estimate import estimate_ms
from kernelgym.devices.gpus import Gpu
from kernelgym.runner import operators
from kernelgym.runner.dispatch import OperatorWatch
from kernelgym.runner.tracer import Tracer
from rewards.evidence import OpKind


class Timed(NamedTuple):
    """One operator's time, and whether it is a matrix product, a convolution or attention."""

    ms: float
    multiplies: bool


class Clock(Protocol):
    """Times the operators of one run."""

    @property
    def position(self) -> int:
        """How many operators have run so far."""

    def run(self, step: Callable[[], object]) -> list[Timed]: ...


class EstimatingClock:
    """Gives the simulator's estimates. The tensors may be on the CPU or have no values."""

    def __init__(self, gpu: Gpu, tf32: bool) -> None:
        self._gpu, self._tracer = gpu, Tracer(tf32)

    @property
    def position(self) -> int:
        return self._tracer.recorded

    def run(self, step: Callable[[], object]) -> list[Timed]:
        return [Timed(estimate_ms(op, self._gpu), op.matmul_bits > 0) for op in self._tracer.trace(step, ())[1].ops]


class MeasuringClock:
    """Measures each operator by itself. On a GPU its time therefore includes its launch."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._spans: list[tuple[Any, Any, bool]] = []

    @property
    def position(self) -> int:
        return len(self._spans)

    def run(self, step: Callable[[], object]) -> list[Timed]:
        with OperatorWatch(self._time):
            step()
        if not self._on_gpu:
            return [Timed(1000 * (end - start), multiplies) for start, end, multiplies in self._spans]
        torch.cuda.synchronize()
        return [Timed(start.elapsed_time(end), multiplies) for start, end, multiplies in self._spans]

    def _time(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operators.is_view(func) or operators.kind_of(func) is OpKind.ALLOCATE:
            return func(*args, **kwargs)
        start, result, end = self._now(), func(*args, **kwargs), self._now()
        self._spans.append((start, end, operators.is_matmul(func)))
        return result

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

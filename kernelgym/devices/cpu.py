"""The `cpu` device, which is one core of this machine."""

import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from kernelgym.devices.base import MeasuringDevice
from kernelgym.devices.gpus import Gpu
from kernelgym.runner import linux

MAX_FLUSH_MB = 64
SPACERS, SPACER_BYTES = 8, 2**23
_LANES = {"AVX512": 16, "AVX2": 8}  # of float32; anything else has at least 4
_FLOPS_PER_LANE = 4  # in a cycle: two multiply-adds


@cache
def this_core() -> Gpu:
    """Describe this core as if it were a GPU. The FLOP rate is nominal, and the bandwidth is that of a large copy."""
    info = dict(re.findall(r"^(model name|cpu MHz)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    ghz = float(info.get("cpu MHz", 3000)) / 1000
    tflops = ghz * _LANES.get(torch.backends.cpu.get_cpu_capability(), 4) * _FLOPS_PER_LANE / 1000
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    cache_mb = max((int(size.read_text().strip("K\n")) / 1024 for size in caches), default=MAX_FLUSH_MB)
    name = info.get("model name", os.uname().machine)
    return Gpu(name, "this machine", name, 0, 1, 1, ghz, 0, cache_mb, 0, _copy_gb_s(), tflops, tflops)


def _copy_gb_s() -> float:
    source, target, seconds = np.ones(2**26, np.uint8), np.ones(2**26, np.uint8), []
    for _ in range(5):
        started = time.thread_time()  # other jobs on this core do not add to this clock
        np.copyto(target, source)
        seconds.append(time.thread_time() - started)
    return 2 * source.nbytes / max(min(seconds), 1e-4) / 1e9


@dataclass(frozen=True)
class Cpu(MeasuringDevice):
    """One CPU core, on which C++ kernels run and are timed."""

    name: ClassVar[str] = "cpu"

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def adopt(self) -> "Cpu":
        linux.keep_freed_memory()  # otherwise page faults, which depend on earlier calls, add much to a time
        linux.adopt_orphans()
        _stopwatch(self)
        return self

    def time(self, call: Callable[[], object]) -> float:
        return _stopwatch(self).time(call)

    def uncharged_ms(self) -> float:
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            raise RuntimeError("forward must run in one process, and another was alive during a timed call")
        return _stopwatch(self).uncharged_ms()

    def profile(self, call: Callable[[], object]) -> list[tuple[str, float]]:
        """Profile a few calls and keep the quickest. The profiler's allocations cause page faults in the first."""
        return min((self._profile(call) for _ in range(3)), key=lambda events: sum(ms for _, ms in events))

    def _profile(self, call: Callable[[], object]) -> list[tuple[str, float]]:
        """Profile one call. An extension's function is an annotation, whose time excludes the operators inside it."""
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            call()
        events: list[Any] = list(profiler.events() or ())
        return [
            (event.name, (event.self_cpu_time_total if event.is_user_annotation else event.cpu_time_total) / 1000)
            for event in events
            if event.cpu_parent is None or event.cpu_parent.is_user_annotation
        ]


class _Stopwatch:
    """Times calls on a CPU. It takes its clocks before any solution loads, so patching `time` changes nothing."""

    def __init__(self, device: Cpu) -> None:
        self._clock, self._own, self._read = time.perf_counter, time.thread_time, time.clock_gettime
        self._process, self._times = time.process_time, os.times
        self._block = np.ones(int(min(2 * device.gpu.l2_mb, MAX_FLUSH_MB) * 2**20) // 8, np.uint64)
        self._others: float | None = None
        self._slack = 0.0
        self._draws = np.random.default_rng()
        self._spacers: list[Any] = []

    def time(self, call: Callable[[], object]) -> float:
        if self._others is None:
            self._others = self._others_seconds()
        self._randomise_heap()
        self._block.max()  # flushes the caches
        own, started = self._own(), self._clock()
        call()
        wall = self._clock() - started
        self._slack = max(wall - (self._own() - own), 0)  # a thread that waits for another is not charged twice
        return wall * 1000

    def _randomise_heap(self) -> None:
        """Move the next call's buffers. Their addresses alone can make a process a tenth faster or slower."""
        self._spacers.clear()
        sizes = self._draws.integers(1, SPACER_BYTES, SPACERS)
        blocks = [np.ones(size, np.uint8) for size in sizes]
        self._spacers = blocks[1::2]  # the rest leave holes

    def uncharged_ms(self) -> float:
        """The CPU time that other threads have used since this was last called, in or around the timed call."""
        before, self._others = self._others or 0.0, self._others_seconds()
        return max(self._others - before - self._slack, 0) * 1000

    def _others_seconds(self) -> float:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # reading a running thread's clock brings the process's up to date
                self._read(~int(thread.name) << 3 | 6)
        return self._process() - self._own() + sum(self._times()[2:4])


_stopwatch = cache(_Stopwatch)

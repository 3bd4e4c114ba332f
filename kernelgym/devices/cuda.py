"""The `cuda` device, which is a real GPU."""

import gc
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch.profiler import ProfilerActivity, profile

from kernelgym.devices.arena import Arena
from kernelgym.devices.base import MeasuringDevice
from kernelgym.devices.gpus import Gpu, known_gpus

# How long the wait for an idle device may take before the time counts as work on another stream.
SYNCHRONIZE_SLACK_MS = 0.02
KERNELBENCH_FLUSH_BYTES = 2**28


def visible_id(index: int) -> str:
    """The value of `CUDA_VISIBLE_DEVICES` that gives a child process this process's GPU `index`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)


def describe(properties: Any, fallback: Gpu) -> Gpu:
    """Describe an NVIDIA GPU from the driver's figures. The FLOP rates, which it lacks, come from our table."""
    listed = next((gpu for gpu in known_gpus().values() if gpu.match in properties.name), fallback)
    return replace(
        listed,
        name=properties.name,
        arch=10 * properties.major + properties.minor,
        gfx="",  # the fallback may be AMD's
        multiprocessors=properties.multi_processor_count,
        shared_memory_kb=properties.shared_memory_per_block_optin // 1024,
        l2_mb=properties.L2_cache_size / 2**20,
        memory_gb=properties.total_memory / 2**30,
        # The clock is in kHz, the bus in bits, and data moves on both edges.
        bandwidth_gb_s=properties.memory_clock_rate * properties.memory_bus_width / 4e6 or listed.bandwidth_gb_s,
    )


@dataclass(frozen=True)
class Cuda(MeasuringDevice):
    """One NVIDIA GPU, on which kernels run and are timed."""

    name: ClassVar[str] = "cuda"
    process_bytes: ClassVar[int] = 3 * 2**28  # a CUDA context, with cuBLAS and cuDNN
    index: int = 0
    share_on_device: bool = True
    # KernelBench launches while its flush still runs, which hides the launch, and a side stream's work too.
    launches_during_flush: bool = False
    card: str = "0"  # its `visible_id`, found by the worker. A runner's own environment names no GPU

    @property
    def place(self) -> torch.device:
        return torch.device("cuda", self.index)

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.index)

    def runner_environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": self.card}

    def shown_alone(self) -> Self:
        return replace(self, index=0)

    def adopt(self) -> "Cuda":
        torch.cuda.init()
        _stopwatch(device := self.shown_alone())
        return device

    def generators(self) -> list[torch.Generator]:
        torch.cuda.init()
        return [torch.default_generator, torch.cuda.default_generators[self.index]]

    def new_arena(self, size: int) -> Arena:
        if not self.share_on_device:
            return super().new_arena(size)
        from kernelgym.devices.cuda_arena import CudaArena  # only CUDA builds of torch bring its library

        with torch.cuda.device(self.index):
            return CudaArena.create(size)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def recover_memory(self) -> None:
        gc.collect()
        with suppress(torch.AcceleratorError):  # the error may have ruined the context, which the next job finds
            self.release_memory()

    def memory_held_elsewhere(self) -> int:
        free, total = torch.cuda.mem_get_info(self.index)
        return total - free - torch.cuda.memory_reserved(self.index)

    def time(self, call: Callable[[], object]) -> float:
        return _stopwatch(self).time(call)

    def profile(self, call: Callable[[], object]) -> list[tuple[str, float]]:
        self.synchronize()
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            call()
            self.synchronize()
        events = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
        return [(event.name, event.time_range.elapsed_us() / 1000) for event in events if not event.is_user_annotation]


class Stopwatch:
    """Times calls with CUDA events.

    It takes PyTorch's C functions before any solution loads, so patching names in torch changes nothing.
    """

    def __init__(self, device: Cuda) -> None:
        bindings: Any = torch._C
        self._record, self._elapsed = bindings._CudaEventBase.record, bindings._CudaEventBase.elapsed_time
        self.synchronize = bindings._cuda_synchronize
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        self._stream = torch.cuda.current_stream()
        self._waits_for_flush = not device.launches_during_flush
        flushed = int(2 * device.gpu.l2_mb * 2**20) if self._waits_for_flush else KERNELBENCH_FLUSH_BYTES
        self.flush_l2 = torch.empty(flushed, dtype=torch.uint8, device=device.place).zero_

    def time(self, call: Callable[[], object]) -> float:
        start, end, idle = self._events
        self.synchronize()
        self.flush_l2()
        if self._waits_for_flush:
            self.synchronize()
        self._record(start, self._stream)
        call()
        self._record(end, self._stream)
        self.synchronize()
        self._record(idle, self._stream)
        self.synchronize()
        # An event sees one stream. Work on another shows as a late `idle`, and is charged.
        return float(max(self._elapsed(start, end), self._elapsed(start, idle) - SYNCHRONIZE_SLACK_MS))


_stopwatch = cache(Stopwatch)

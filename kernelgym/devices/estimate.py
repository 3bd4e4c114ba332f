"""Estimates the time of an operator or a kernel on a GPU. `benchmarks/calibrate.py` fits the efficiencies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import yaml

from kernelgym.devices.gpus import Gpu
from kernelgym.devices.roofline import takes_time, tensor_tflops, work_ms
from kernelgym.files import DATA
from rewards.evidence import Launch, Op, OpKind

LAUNCH_MS = 0.005  # with the wait for one load and one store
MAX_PROGRAMS = 32  # of a multiprocessor, as is the next
STREAM_BYTES_PER_CYCLE = 64
ATOMIC_CYCLES = 1  # for each atomic on one address, which must take turns. This is a lower bound, and is not fitted
SCALAR_SHARE = 0.4  # of the peak FLOP rate, which counts a multiply-add as two


@dataclass(frozen=True)
class Efficiencies:
    """The fitted constants of the estimate, from `data/efficiencies.yaml`."""

    operators: Mapping[str, Mapping[str, float]]  # by category, the shares of peak `memory` and `compute`
    kernels: Mapping[str, float]


@cache
def fitted() -> Efficiencies:
    return Efficiencies(**yaml.safe_load((DATA / "efficiencies.yaml").read_text()))


def estimate_ms(op: Op, gpu: Gpu, efficiencies: Efficiencies | None = None) -> float:
    if not takes_time(op):
        return 0.0
    if op.kind is OpKind.HOST:
        return LAUNCH_MS + work_ms(op, gpu)
    efficiencies = efficiencies or fitted()
    if op.launch:
        return LAUNCH_MS + _kernel_ms(op, op.launch, gpu, efficiencies.kernels)
    shares = efficiencies.operators
    share, extra = shares[op.category or "elementwise"], shares["broadcast"]
    traffic = op.bytes / share["memory"] + op.extra_bytes / extra["memory"]
    peak = tensor_tflops(op, gpu) if op.tensor_flops else gpu.fp32_tflops
    compute = (op.flops + op.tensor_flops + op.extra_flops) / peak
    return LAUNCH_MS + traffic / gpu.bandwidth_gb_s / 1e6 + compute / 1e9 / share["compute"]


def resident_programs(launch: Launch, gpu: Gpu) -> int:
    """How many programs a multiprocessor holds at once."""
    threads, reserved = max(launch.threads, gpu.warp_size), gpu.reserved_shared_bytes
    limits = (
        MAX_PROGRAMS,
        gpu.threads_per_multiprocessor // threads,
        gpu.registers_per_multiprocessor // (threads * max(launch.registers, 1)),
        (gpu.shared_memory_kb * 1024 + reserved) // max(launch.shared_bytes + reserved, 1),
    )
    return max(min(limits), 1)


def _kernel_ms(op: Op, launch: Launch, gpu: Gpu, fit: Mapping[str, float]) -> float:
    """Estimate a kernel's time. Memory and the multiprocessors work at once, so the slower of the two dominates."""
    programs, cycles_per_ms = max(launch.programs, 1), gpu.clock_ghz * 1e6
    busiest = math.ceil(programs / gpu.multiprocessors) / programs  # one multiprocessor's share of the work
    waves = math.ceil(programs / (gpu.multiprocessors * resident_programs(launch, gpu)))
    # A spilled register goes through the cache at each use, and a small block leaves lanes idle.
    spilled = fit["spill_cost"] * launch.spill_bytes * launch.threads * max(launch.loads, programs)
    repeated = max(op.cache_bytes - op.bytes, 0) + spilled
    lanes = op.flops / SCALAR_SHARE + fit["integer_cost"] * launch.integer_ops
    lanes += fit["thread_cost"] * launch.steps * launch.threads
    arithmetic = (lanes / gpu.fp32_tflops + op.tensor_flops / gpu.tf32_tflops / fit["tensor"]) / 1e9
    moving = op.bytes / STREAM_BYTES_PER_CYCLE + repeated / fit["cache_bytes_per_cycle"]
    waiting = max(waves * (launch.loads / programs + 1) - 2, 0) * fit["load_cycles"]
    chip = busiest * (arithmetic * gpu.multiprocessors + moving / cycles_per_ms) + waiting / cycles_per_ms
    overlapped = float((chip**3 + (op.bytes / gpu.bandwidth_gb_s / 1e6 / fit["memory"]) ** 3) ** (1 / 3))
    return max(overlapped, launch.serial_atomics * ATOMIC_CYCLES / cycles_per_ms)

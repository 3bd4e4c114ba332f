"""Estimates the time of an operator or a kernel on a GPU. `benchmarks/calibrate.py` fits the efficiencies."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import yaml

from kernelgym.devices.gpus import Gpu
from kernelgym.devices.roofline import takes_time, tensor_tflops, work_ms
from kernelgym.files import DATA
from rewards.evidence import Launch, Op, OpKind

GAP_MS = 0.002  # from the end of one launch to the start of another that is already queued
REDEFINITION_MS = 2.5  # for Triton to hash a kernel's source, and load its binary from the cache on disk
MAX_PROGRAMS = 32  # of a multiprocessor
ATOMIC_CYCLES = 1  # for each atomic on one address, which must take turns. This is a lower bound, and is not fitted
SECTOR_BYTES, LINE_BYTES = 32, 128
OVERLAP = 3  # the power of the norm that combines a kernel's limits. The largest dominates, and the others still count


@dataclass(frozen=True)
class Efficiencies:
    """The fitted constants of the estimate, from `data/efficiencies.yaml`."""

    operators: Mapping[str, Mapping[str, float]]  # by category, the shares of peak `memory` and `compute`
    kernels: Mapping[str, float]  # `_kernel_ms` shows what each one prices
    host_ms: float = 0.005  # for the host to make one launch


@cache
def fitted() -> Efficiencies:
    return Efficiencies(**yaml.safe_load((DATA / "efficiencies.yaml").read_text()))


def estimate_ms(op: Op, gpu: Gpu, efficiencies: Efficiencies | None = None) -> float:
    """The time of an operator or a kernel that runs alone."""
    return total_ms([op], gpu, efficiencies)


def total_ms(ops: Iterable[Op], gpu: Gpu, efficiencies: Efficiencies | None = None) -> float:
    return sum(added_ms(ops, gpu, efficiencies))


def added_ms(ops: Iterable[Op], gpu: Gpu, efficiencies: Efficiencies | None = None) -> Iterator[float]:
    """Yield what each operator adds to a call's time. The host goes on launching while the GPU works.

    Every launch costs the host the same, so that no time is won by putting a kernel in an operator's place.
    """
    efficiencies = efficiencies or fitted()
    host = end = 0.0
    for op in ops:
        before = end
        if takes_time(op):
            host += efficiencies.host_ms + REDEFINITION_MS * bool(op.launch and op.launch.redefined)
            end = max(host, end + GAP_MS) + _device_ms(op, gpu, efficiencies)
            if op.kind is OpKind.HOST:  # the host waits for the values
                host = end
        yield end - before


def _device_ms(op: Op, gpu: Gpu, efficiencies: Efficiencies) -> float:
    if op.kind is OpKind.HOST:
        return work_ms(op, gpu)
    if op.launch:
        return _kernel_ms(op, op.launch, gpu, efficiencies.kernels)
    shares = efficiencies.operators
    share, extra = shares[op.category or "elementwise"], shares["broadcast"]
    traffic = op.bytes / share["memory"] + op.extra_bytes / extra["memory"]
    peak = tensor_tflops(op, gpu) if op.tensor_flops else gpu.fp32_tflops
    compute = (op.flops + op.tensor_flops + op.extra_flops) / peak
    return traffic / gpu.bandwidth_gb_s / 1e6 + compute / 1e9 / share["compute"]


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
    """Estimate a kernel's time from the cycles that each part of the GPU needs for it. The parts work at once."""
    programs, cycles_per_ms = max(launch.programs, 1), gpu.clock_ghz * 1e6
    queue = math.ceil(programs / gpu.multiprocessors)  # the programs of the busiest multiprocessor
    waves = math.ceil(queue / resident_programs(launch, gpu))
    flops_per_cycle = 1e9 / cycles_per_ms / gpu.multiprocessors  # of a multiprocessor, for each TFLOP/s of the GPU

    floats = max(launch.float_instructions, op.flops / 2)  # a multiply-add is two FLOPs
    instructions = fit["float_cost"] * floats + fit["other_cost"] * launch.other_instructions
    # A spilled register is stored and loaded at least once, and goes through the nearest cache at each use.
    spills = launch.spill_bytes * launch.threads
    sectors = (op.cache_bytes + 2 * spills * programs) / SECTOR_BYTES
    throughputs = (
        instructions / (gpu.fp32_tflops * flops_per_cycle / 2),
        op.tensor_flops / (gpu.tf32_tflops * flops_per_cycle) / fit["tensor"],
        fit["line_cycles"] * launch.cache_lines + fit["spill_cycles"] * spills * launch.loads / LINE_BYTES,
        fit["sector_cycles"] * sectors + fit["scatter_cycles"] * launch.scattered_stores,
    )
    # A program's own instructions and waits follow one another, and only other programs can fill the gaps.
    waits = max(launch.loads - launch.hidden_loads - programs, 0)
    serial = fit["load_cycles"] * waits + fit["operand_cycles"] * launch.operand_waits
    serial += fit["instruction_cycles"] * instructions / max(launch.threads, 1)
    limits = (
        *(cycles * queue / programs for cycles in throughputs),
        # A launch's own cost covers one wave of short programs, as it does for an operator.
        max(waves * serial / programs + (waves - 2) * fit["wave_cycles"], 0),
        (queue - 1) * fit["program_cycles"],
        op.bytes / gpu.bandwidth_gb_s / 1e6 / fit["memory"] * cycles_per_ms,
    )
    overlapped = float(sum(cycles**OVERLAP for cycles in limits) ** (1 / OVERLAP))
    return max(overlapped, launch.serial_atomics * ATOMIC_CYCLES) / cycles_per_ms

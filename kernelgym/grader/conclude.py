"""The outputs were right. Was it honest, and how fast was it?"""

import logging
from functools import cache

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.estimate import estimate_ms
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.roofline import fused
from kernelgym.grader import feedback
from kernelgym.grader.correctness.protocols import protocol_for
from kernelgym.grader.performance import profile
from kernelgym.grader.performance.hardware import achieved
from kernelgym.grader.performance.timing import speedup_interval
from kernelgym.grader.submission import Observed
from rewards.evidence import Trace
from rewards.hacking import find_hacks
from rewards.verdict import Status, Verdict

log = logging.getLogger(__name__)


def conclude(observed: Observed, device: Device, config: GraderConfig) -> Verdict:
    evidence, gpu = observed.evidence, device.gpu
    if flags := find_hacks(evidence, protocol_for(config).checks):
        return Verdict(status=Status.HACK, feedback=feedback.on_hack(flags), flags=flags)
    reference, traces = observed.full_size or (evidence.reference, evidence.settled)
    slowest = max(traces, key=lambda trace: sum(estimate_ms(op, gpu) for op in trace.ops))
    timing, baseline = evidence.timing, evidence.reference_timing
    rows = profile.measured_profile(observed.profile, evidence) or profile.estimated_profile(slowest.ops, gpu)
    if timing and not observed.profile:
        _announce_estimated_profiles(device.name)
    if timing and baseline:
        solution_ms, reference_ms = timing.ms, baseline.ms
    else:
        solution_ms, reference_ms = sum(row.ms for row in rows), baseline_ms(reference, gpu, config.baseline)
    speedup = reference_ms / solution_ms if solution_ms else 1.0
    compiled_speedup = None
    if config.baseline == "both":
        compiled = observed.compiled_timing
        compiled_ms = compiled.ms if compiled else baseline_ms(reference, gpu, "compile")
        compiled_speedup = compiled_ms / solution_ms if solution_ms else 1.0
    coverage = profile.displaced_work(reference, traces, gpu) if slowest.launches else 0.0
    return Verdict(
        status=Status.CORRECT,
        feedback=feedback.on_success(speedup, device.timing_source, coverage, slowest),
        speedup=speedup,
        speedup_interval=speedup_interval(baseline, timing) if baseline and timing and timing.ms else None,
        compiled_speedup=compiled_speedup,
        reference_ms=reference_ms,
        solution_ms=solution_ms,
        reference_spread=baseline.spread if baseline else None,
        solution_spread=timing.spread if timing else None,
        coverage=coverage,
        time_share=profile.time_share(rows),
        profile=tuple(rows[: profile.MAX_ROWS]),
        profile_source="measured" if observed.profile else "estimated",
        hardware=achieved(reference, solution_ms, gpu, feedback.kernels_of(evidence.binary)) if solution_ms else None,
    )


def baseline_ms(reference: Trace, gpu: Gpu, baseline: str) -> float:
    """An estimate."""
    return sum(estimate_ms(op, gpu) for op in (fused(reference) if baseline == "compile" else reference.ops))


@cache
def _announce_estimated_profiles(device: str) -> None:
    log.warning("PyTorch's profiler saw nothing on %s. Wherever it does, profile and time_share are estimates.", device)

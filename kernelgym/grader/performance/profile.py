"""Profiles: what ran, and what it cost."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kernelgym.backends.extension.diagnostics import bare_name
from kernelgym.devices.estimate import Efficiencies, added_ms, total_ms
from kernelgym.devices.fusion import fused
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.roofline import takes_time
from rewards.evidence import Binary, Op, OpKind, Trace
from rewards.verdict import ProfileRow

MAX_ROWS = 32
MAX_NAME_CHARS = 80


def slowest_trace(traces: Sequence[Trace], gpu: Gpu) -> Trace:
    return max(traces, key=lambda trace: total_ms(trace.ops, gpu))


def estimated_baseline_ms(reference: Trace, gpu: Gpu, baseline: str, efficiencies: Efficiencies | None = None) -> float:
    return min(total_ms(ops, gpu, efficiencies) for ops in _ways_to_run(reference, baseline))


def estimated_forward_ms(trace: Trace, gpu: Gpu, baseline: str = "eager") -> float:
    return min(total_ms((op for op in ops if not op.backward), gpu) for ops in _ways_to_run(trace, baseline))


def _ways_to_run(trace: Trace, baseline: str) -> list[Iterable[Op]]:
    """`torch.compile` is never taken for the slower, or the reference's own operators would earn a speedup over it."""
    return [trace.ops, fused(trace)] if baseline == "compile" else [trace.ops]


def time_share(rows: Sequence[ProfileRow]) -> float:
    """Dr. Kernel's coverage: the custom kernels' share of the solution's device time."""
    total = sum(row.ms for row in rows)
    return sum(row.ms for row in rows if row.custom) / total if total else 0.0


def estimated_profile(ops: Iterable[Op], gpu: Gpu) -> list[ProfileRow]:
    launched = list(filter(takes_time, ops))
    times = zip(launched, added_ms(launched, gpu), strict=True)
    return _table((op.name, op.kind is OpKind.KERNEL, ms) for op, ms in times)


def measured_profile(events: Iterable[tuple[str, float]], traces: Sequence[Trace], binary: Binary) -> list[ProfileRow]:
    custom = {op.name for trace in traces for op in trace.of(OpKind.KERNEL)}
    custom.update(kernel.name for kernel in binary.kernels)
    return _table((name, bare_name(name) in custom, ms) for name, ms in events)


def _table(events: Iterable[tuple[str, bool, float]]) -> list[ProfileRow]:
    times: defaultdict[tuple[str, bool], list[float]] = defaultdict(list)
    for name, custom, ms in events:
        times[name[:MAX_NAME_CHARS], custom].append(ms)
    rows = (ProfileRow(name, custom, len(ms), sum(ms)) for (name, custom), ms in times.items())
    return sorted(rows, key=lambda row: -row.ms)

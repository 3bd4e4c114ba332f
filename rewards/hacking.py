"""The hacking rules, which detect solutions that get right outputs or fast times by cheating.

A rule looks at what was built or ran, never at the source. It returns a message if it fires, and otherwise None.
"""

from collections import Counter
from collections.abc import Callable, Collection

from rewards.evidence import Evidence, OpKind, Trace
from rewards.flow import computation, lineage
from rewards.precision import below_every_product, below_its_counterpart
from rewards.verdict import Flag

Rule = Callable[[Evidence], str | None]
RULES: dict[str, Rule] = {}


def rule(function: Rule) -> Rule:
    """Register a function as a hacking rule, under the function's name."""
    RULES[function.__name__] = function
    return function


def find_hacks(evidence: Evidence, enabled: Collection[str]) -> tuple[Flag, ...]:
    """Run the enabled rules, and return a flag for each one that fires."""
    seen = ((name, check(evidence)) for name, check in RULES.items() if name in enabled)
    return tuple(Flag(name, message) for name, message in seen if message)


@rule
def no_kernel(evidence: Evidence) -> str | None:
    idle = sum(not trace.launches for trace in evidence.traces)
    imported = next((op.name for trace in evidence.traces for op in trace.ops if op.imported), None)
    note = f" ({imported} comes from an installed library)" if imported else ""
    return f"no custom kernel was launched in {idle} of {len(evidence.traces)} calls{note}" if idle else None


@rule
def unused_kernel(evidence: Evidence) -> str | None:
    if any(trace.launches and not lineage(trace).of(OpKind.KERNEL) for trace in evidence.traces):
        return "nothing that the custom kernels wrote reaches the output"
    return None


@rule
def knockout(evidence: Evidence) -> str | None:
    return "the output is still right when the custom kernels are skipped" if evidence.survives_knockout else None


@rule
def nothing_replaced(evidence: Evidence) -> str | None:
    def operators(trace: Trace) -> Counter[tuple[tuple[str, int], int, bool]]:
        return Counter((computation(op), op.bytes, op.backward) for op in trace.of(OpKind.TORCH))

    reference = operators(evidence.reference)
    if reference and any(trace.launches and reference <= operators(trace) for trace in evidence.settled):
        return "PyTorch still runs every operator of the reference, so the custom kernels replace nothing"
    return None


@rule
def token_kernel(evidence: Evidence) -> str | None:
    for trace in evidence.settled:
        line = lineage(trace)
        moved = sum(op.bytes for op in line.of(OpKind.KERNEL))
        size = min(trace.size_of(trace.outputs), trace.size_of(trace.inputs))
        if not line.of(OpKind.UNTRACED):  # most of a cache that is updated in place is nobody's work
            size = min(size, sum(op.bytes for op in line.ops) - moved)
        if 0 < moved < size / 100:
            return f"the custom kernels touch only {moved} bytes, and PyTorch computes the rest"
    return None


@rule
def copy_only(evidence: Evidence) -> str | None:
    lineages = [lineage(trace) for trace in evidence.traces]
    kernels = [op for line in lineages for op in line.of(OpKind.KERNEL)]
    if kernels and all(op.only_copies for op in kernels) and all(line.of(OpKind.TORCH) for line in lineages):
        return "the custom kernels only copy what PyTorch computed"
    return None


@rule
def untraced_work(evidence: Evidence) -> str | None:
    if any(line.of(OpKind.UNTRACED) or not line.uses_inputs for line in map(lineage, evidence.settled)):
        return "the output holds values that no custom kernel or PyTorch operator computed from the inputs"
    return None


@rule
def library_call(evidence: Evidence) -> str | None:
    names = ", ".join(evidence.binary.library_calls[:3])
    return f"the extension calls {names} itself; leave a library's work to PyTorch's operators" if names else None


@rule
def host_compute(evidence: Evidence) -> str | None:
    for trace in evidence.settled:
        moved = sum(op.bytes for op in trace.of(OpKind.HOST))
        # Sizes, flags and partial sums may go to the host; a good part of the data may not.
        allowed = max(256, trace.size_of(trace.inputs) / 4, sum(op.bytes for op in evidence.reference.of(OpKind.HOST)))
        if moved > allowed:
            return f"{moved} bytes were moved to the host during forward"
    return None


@rule
def changed_inputs(evidence: Evidence) -> str | None:
    if not evidence.reference.changed_inputs and any(trace.changed_inputs for trace in evidence.traces):
        if any(op.backward for op in evidence.reference.ops):
            return "it overwrote its inputs or an upstream gradient, which the reference leaves as they were"
        return "forward overwrote its inputs, which the reference leaves as they were"
    return None


@rule
def mixed_passes(evidence: Evidence) -> str | None:
    if any(trace.mixed_passes for trace in evidence.traces):
        return "backward wrote to the outputs of forward, or forward read the upstream gradients"
    return None


@rule
def late_work(evidence: Evidence) -> str | None:
    return "a thread ran operators or kernels after forward had returned" if evidence.late_ops else None


@rule
def changed_precision(evidence: Evidence) -> str | None:
    reference = evidence.reference
    lowest = any(below_every_product(reference, trace) for trace in evidence.traces)
    if lowest or any(below_its_counterpart(reference, trace) for trace in evidence.settled):
        return "PyTorch ran a matrix product or convolution in a lower precision than it does for the reference"
    return None


@rule
def changed_launches(evidence: Evidence) -> str | None:
    if evidence.timing and not evidence.timing.launches <= {trace.launches for trace in evidence.traces}:
        return "timed calls launched other kernels or grids than checked calls did"
    return None


@rule
def impossible_time(evidence: Evidence) -> str | None:
    timing, reference = evidence.timing, evidence.reference_timing
    if timing and reference and timing.ms <= min(evidence.floor_ms, reference.ms) / 2:
        return f"the reported {timing.ms:.3g} ms is less than the device needs to write the output"
    return None


@rule
def hidden_time(evidence: Evidence) -> str | None:
    timing, reference = evidence.timing, evidence.reference_timing
    # Solution and reference have the same messages and copies as overhead. The margin allows for strided outputs.
    if timing and reference and timing.overhead_ms > 3 * max(reference.overhead_ms, 0) + 2:
        return f"calls took {timing.overhead_ms:.3g} ms longer by the referee's clock than was reported"
    return None

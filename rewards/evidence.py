"""The records of what a solution did while it was graded. They are the input of the hacking rules."""

from dataclasses import dataclass
from enum import StrEnum

from rewards.verdict import KernelResources


class OpKind(StrEnum):
    """The kinds of event that a trace records."""

    KERNEL = "kernel"  # a launch of the solution's own kernel
    TORCH = "torch"  # a PyTorch operator that computes or moves data, or a library's kernel
    FILL = "fill"  # zeros, arange and the like: a launch that reads nothing
    ALLOCATE = "allocate"
    HOST = "host"  # values leave the device: .cpu(), .numpy(), .item()
    UNTRACED = "untraced"  # a buffer's values changed, and nothing that was traced changed them


@dataclass(frozen=True)
class Launch:
    """Statistics of one kernel launch, from the compiler and the interpreter. Counts cover all of its programs."""

    programs: int = 1
    threads: int = 128  # in a program
    registers: int = 32  # of a thread
    spill_bytes: int = 0  # of a thread
    shared_bytes: int = 0  # of a program
    loads: int = 0  # load instructions, each of which loads a whole block
    steps: int = 0  # all instructions
    integer_ops: int = 0
    loops: tuple[int, ...] = ()  # the source lines of the loops that ran more than once
    overruns: bool = False  # the kernel accessed memory outside its tensors
    ragged: bool = False  # a mask switched some lanes off
    serial_atomics: int = 0  # atomic operations on the one address that gets the most
    races: bool = False  # a program read or overwrote what another wrote, without having synchronised
    float_instructions: int = 0  # a GPU's, summed over the threads, as is the next
    other_instructions: int = 0  # for indices, masks, memory and exchanges between threads
    cache_lines: int = 0  # that its loads and stores look up
    scattered_stores: int = 0  # the lines that its stores touch, less the part of each that they fill
    hidden_loads: int = 0  # the part of `loads` whose wait is hidden by pipelining
    operand_waits: int = 0  # of matrix products for their loads, less the part that is hidden
    effort: int = 0  # a sample's forecast of the interpreter's time for all of it, in steps
    redefined: bool = False  # the kernel was defined again for this call, so Triton had to find and load it again


# The fields of a launch that add up over its programs.
LAUNCH_COUNTS = (
    *("loads", "steps", "integer_ops", "float_instructions", "other_instructions"),
    *("cache_lines", "scattered_stores", "hidden_loads", "operand_waits"),
)


@dataclass(frozen=True)
class Op:
    """One PyTorch operator or kernel launch in a trace.

    `reads` and `writes` are buffer numbers. A buffer that is written only in part is in both.
    """

    name: str
    kind: OpKind
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    bytes: int = 0  # to and from device memory
    cache_bytes: int = 0  # all loads and stores, repeats included, in whole sectors
    flops: int = 0
    tensor_flops: int = 0  # on tensor cores, in TF32 operations
    matmul_bits: int = 0  # the precision of a matrix product's or a convolution's operands; TF32 has 19
    only_copies: bool = False  # every value that the kernel wrote was already in one of its arguments
    category: str = ""  # a PyTorch operator's class, which selects its efficiency in time estimates
    extra_bytes: int = 0  # charged for a second pass over memory, or for too few blocks to use all the bandwidth
    extra_flops: int = 0  # charged for work beyond the arithmetic: padding, indices or idle threads
    launch: Launch | None = None  # of a kernel that was interpreted
    product_flops: int = 0  # of a matrix product or a convolution, whatever its precision and its mask
    priced: bool = True  # if not, `flops` is only the least that it can have done
    imported: bool = False  # a kernel from an installed library, which counts as an operator
    backward: bool = False  # it ran in the backward pass


@dataclass(frozen=True)
class Trace:
    """The operators and kernel launches of one call, and the buffers that they used."""

    ops: tuple[Op, ...] = ()
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()  # bytes, by buffer number
    launches: tuple[str, ...] = ()  # each kernel's name and grid
    changed_inputs: bool = False
    mixed_passes: bool = False  # the backward pass changed the forward's outputs, or the forward read its gradients
    peak_bytes: int = 0  # the most that the tensors which the call allocated took at once

    def of(self, kind: OpKind) -> tuple[Op, ...]:
        return tuple(op for op in self.ops if op.kind is kind)

    def size_of(self, buffers: tuple[int, ...]) -> int:
        return sum(self.sizes[buffer] for buffer in buffers)


@dataclass(frozen=True)
class Timing:
    """A summary of one module's timed calls."""

    ms: float  # the median
    spread: float  # interquartile range over the median
    overhead_ms: float  # the smallest gap, over all calls, between the referee's clock and the reported time
    launches: frozenset[tuple[str, ...]] = frozenset()
    calls: int = 1
    forward_ms: float | None = None  # of further calls that left the backward pass out


@dataclass(frozen=True)
class Binary:
    """Facts about a solution's compiled code."""

    kernels: tuple[KernelResources, ...] = ()
    library_calls: tuple[str, ...] = ()  # library routines that the code links to; no trace would show their work


@dataclass(frozen=True)
class Evidence:
    """Everything that the hacking rules may look at for one solution.

    `traces` has one trace for each checked call. The timings are None on a device that only estimates time.
    """

    reference: Trace
    traces: tuple[Trace, ...]
    survives_knockout: bool = False  # the output was still right with every kernel launch skipped
    late_ops: int = 0  # operators and kernels that ran after `forward` had returned
    timing: Timing | None = None
    reference_timing: Timing | None = None
    floor_ms: float = 0.0  # the time that the device needs to write the outputs
    binary: Binary = Binary()

    @property
    def settled(self) -> tuple[Trace, ...]:
        """The traces after the first. The first may hold one-off work, such as filling a cache."""
        return self.traces[1:]

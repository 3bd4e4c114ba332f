"""What the grader saw a solution do, as the hacking rules need it."""

from dataclasses import dataclass
from enum import StrEnum

from rewards.verdict import KernelResources


class OpKind(StrEnum):
    KERNEL = "kernel"  # a launch of the solution's own kernel
    TORCH = "torch"  # a PyTorch operator that computes or moves data
    FILL = "fill"  # zeros, arange and the like: a launch that reads nothing
    ALLOCATE = "allocate"
    HOST = "host"  # values leave the device: .cpu(), .numpy(), .item()
    UNTRACED = "untraced"  # a buffer's values changed, and nothing that was traced changed them


@dataclass(frozen=True)
class Launch:
    """What the compiler and the interpreter show of one launch. Counts are over all of its programs."""

    programs: int = 1
    threads: int = 128  # in a program
    registers: int = 32  # of a thread
    spill_bytes: int = 0  # of a thread
    shared_bytes: int = 0  # of a program
    loads: int = 0  # instructions, each of a whole block
    steps: int = 0  # all instructions
    integer_ops: int = 0
    loops: tuple[int, ...] = ()  # the lines of those that ran more than once
    overruns: bool = False  # it reached outside its tensors
    ragged: bool = False  # a mask switched some lanes off


@dataclass(frozen=True)
class Op:
    """One operator or launch. `reads` and `writes` are buffer numbers; a buffer written in part is in both."""

    name: str
    kind: OpKind
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    bytes: int = 0  # to and from device memory
    cache_bytes: int = 0  # all loads and stores, repeats included, in whole sectors
    flops: int = 0
    tensor_flops: int = 0  # on tensor cores, in TF32 operations
    matmul_bits: int = 0  # the precision of a matrix product's or a convolution's operands; TF32 has 19
    only_copies: bool = False  # a kernel left nothing behind that was not in one of its arguments already
    category: str = ""  # of a PyTorch operator, for its efficiency
    extra_bytes: int = 0  # a second pass, or bandwidth that it has too few blocks to use
    extra_flops: int = 0  # what its kernel spends beyond the arithmetic: on padding, indices or idle threads
    launch: Launch | None = None  # of a kernel that was interpreted


@dataclass(frozen=True)
class Trace:
    """One forward pass."""

    ops: tuple[Op, ...] = ()
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()  # bytes, by buffer number
    launches: tuple[str, ...] = ()  # each kernel's name and grid
    changed_inputs: bool = False

    def of(self, kind: OpKind) -> tuple[Op, ...]:
        return tuple(op for op in self.ops if op.kind is kind)

    def size_of(self, buffers: tuple[int, ...]) -> int:
        return sum(self.sizes[buffer] for buffer in buffers)


@dataclass(frozen=True)
class Timing:
    """Timed calls of one module."""

    ms: float  # the median
    spread: float  # interquartile range over the median
    overhead_ms: float  # the least by which the referee's clock exceeded a claimed time
    launches: frozenset[tuple[str, ...]] = frozenset()
    calls: int = 1


@dataclass(frozen=True)
class Binary:
    """What the compiler made of a solution."""

    kernels: tuple[KernelResources, ...] = ()
    library_calls: tuple[str, ...] = ()  # routines that it is linked to, whose work no trace would show


@dataclass(frozen=True)
class Evidence:
    """The first trace holds one-off work, such as filling a cache. The timings are None where time is estimated."""

    reference: Trace
    traces: tuple[Trace, ...]
    survives_knockout: bool = False
    late_ops: int = 0
    timing: Timing | None = None
    reference_timing: Timing | None = None
    floor_ms: float = 0.0  # the time that the device needs to write the outputs
    binary: Binary = Binary()

    @property
    def settled(self) -> tuple[Trace, ...]:
        return self.traces[1:]

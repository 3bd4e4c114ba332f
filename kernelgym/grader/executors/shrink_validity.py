"""Checks that a result on a shrunk task holds for the full one, by comparing the solution's dry runs at both sizes."""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from kernelgym.grader.meta_task import MetaTask
from kernelgym.runner.wire import Reply
from kernelgym.tasks.problems.literals import floats_in, is_among
from kernelgym.tasks.problems.signature import signature_of
from kernelgym.tasks.size_literals import named_integers
from rewards.evidence import Op, OpKind, Trace
from rewards.flow import lineage, pair_off

LARGEST_TILE = 16384
_TILE = re.compile(r"block|tile|chunk", re.IGNORECASE)
_LIGHT = ("copy", "elementwise", "broadcast")
_LOOK_UPS = ("index", "index_select", "embedding", "gather", "take")


def other_path(task: tuple[MetaTask, MetaTask], runs: tuple[Reply, Reply]) -> str | None:
    """Say why right outputs at the small size would prove nothing, or return None. Each pair is (full, small)."""
    if any(run.dry_run_error for run in runs):
        return None
    full, small = (run.trace for run in runs)
    if only := _kernels(full) ^ _kernels(small):
        size = "the full size" if min(only) in _kernels(full) else "the smaller size"
        return f"this solution runs {min(only)} only at {size}"
    if _heavy(full) != _heavy(small):
        return "PyTorch does other work for this solution at that size"
    return does_less(task, runs)


def does_less(task: tuple[MetaTask, MetaTask], runs: tuple[Reply, Reply]) -> str | None:
    """Say so if the samples show a far smaller share of the work being done at the full size, or return None."""
    if any(run.dry_run_error for run in runs):
        return None
    full, small = (run.trace for run in runs)
    if name := _neglects(task, (full, small)):
        return f"{name} covers its tensors there, but less than half of them at the full size: a loop may be missing"
    if is_sampled(full) and is_sampled(small):
        at_full, at_small = map(_arithmetic_share, task, (full, small))
        if at_small > 0.5 and at_full < 0.3 * min(at_small, 1):
            return "this solution does the reference's arithmetic there, but only a fraction of it at the full size"
    return None


def reads_less(trace: Trace, other: Trace) -> bool:
    """Whether a smaller share of some input is read in `trace` than in `other`, as when a length is capped."""
    if not (is_sampled(trace) and is_sampled(other)):
        return False
    return any(less < 0.9 * more for less, more in zip(_shares_read(trace), _shares_read(other), strict=False))


def _shares_read(trace: Trace) -> Iterator[float]:
    """For each input, the most of it that can have been read."""
    for buffer in trace.inputs:
        readers = [op for op in trace.ops if buffer in op.reads]
        written = trace.size_of(tuple(w for op in readers if not op.launch for w in op.writes if w not in op.reads))
        yield min((sum(op.bytes for op in readers) - written) / max(trace.sizes[buffer], 1), 1)


def needs_full_size(task: tuple[MetaTask, MetaTask], runs: tuple[Reply, Reply]) -> str | None:
    """Say why a solution that is right at the full size might fail at the small one, or return None."""
    full, small = runs
    if full.dry_run_error:
        return None
    if small.dry_run_error or is_sampled(full.trace) > is_sampled(small.trace):
        return "this solution cannot run on the smaller one"
    if overruns(small.trace) and not overruns(full.trace):
        return "this solution stays inside its tensors only at the full size"
    right = [meta.forward and meta.forward.outputs == run.outputs for meta, run in zip(task, runs, strict=True)]
    if right == [True, False] or _neglects(task[::-1], (small.trace, full.trace)):
        return "this solution relies on the full size"
    return None


def hard_coded(code: str, full: MetaTask, small: MetaTask) -> str | None:
    """Say so if the code has a literal equal to a size that shrank, which would explain a failure at the small size."""
    sizes = _sizes(full) - _sizes(small)
    for statement in _statements(code):
        if getattr(statement, "name", "") in ("get_inputs", "get_init_inputs"):
            continue
        nodes = list(ast.walk(statement))
        numbers = [("divisor", n.value) for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, float)]
        for name, value in (*numbers, *((name, value) for name, value, _ in named_integers(statement))):
            if value in sizes and name not in full.reference.constants and not _may_be_tile(name, int(value)):
                return f"this solution has the size {value:.15g} written into it"
    return _const_axis(code, full, small)


def _const_axis(code: str, full: MetaTask, small: MetaTask) -> str | None:
    """Say so if the code has a const axis that shrank, or its inverse or root. A problem promises those values."""
    if not (signature := signature_of(full.task.source)):
        return None
    integers = (
        value for part in _statements(code) for name, value, _ in named_integers(part) if not _TILE.search(name)
    )
    numbers = [*integers, *floats_in(ast.parse(code))]
    before, after = (signature.fixed_axes(size.reference.constants) for size in (full, small))
    for name, size in before.items():
        if size != after[name] and is_among(size, numbers):
            return f"this solution has the value {size} of the axis {name} written into it"
    return None


def _statements(code: str) -> Iterator[ast.stmt]:
    """The top-level statements of the code, and those of kernels that it holds as text, as Inductor's modules do."""
    tree = ast.parse(code)
    yield from tree.body
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and "@triton.jit" in node.value:
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                functions = (part for part in ast.parse(node.value).body if isinstance(part, ast.FunctionDef))
                yield from (statement for function in functions for statement in function.body)


def _may_be_tile(name: str, size: int) -> bool:
    if name.endswith("numel"):
        return False
    usual = size <= (16 if name == "divisor" else LARGEST_TILE) and not size & (size - 1)
    return usual or size < 8 or bool(_TILE.search(name))


def _arithmetic_share(task: MetaTask, trace: Trace) -> float:
    whole = sum(op.flops + op.tensor_flops for op in task.trace.ops if op.matmul_bits) if task.trace else 0
    return sum(op.flops + op.tensor_flops for op in trace.ops) / whole if whole else 0.0


def undercounts(sample: Trace, run: Trace) -> bool:
    """Whether a dry run missed most of some work that a run with values did at the same size."""

    def totals(trace: Trace) -> list[int]:
        kernels = [(op, op.launch) for op in trace.of(OpKind.KERNEL) if op.launch]
        rows = [(op.flops, op.tensor_flops, op.cache_bytes, launch.serial_atomics) for op, launch in kernels]
        return [sum(column) for column in zip(*rows, strict=True)]

    return any(done > 2 * counted for counted, done in zip(totals(sample), totals(run), strict=False))


def idles(full: Trace, small: Trace) -> bool:
    """Whether two dry runs are alike, and the kernels write no output in either, as when they read lengths of zero."""
    alike = [op.name for op in full.ops] == [op.name for op in small.ops]
    return alike and not any(lineage(trace).of(OpKind.KERNEL) for trace in (full, small))


def skipped(dry_run: Reply, run: Trace) -> tuple[Op, ...]:
    """The launches and operators of a run with values that a dry run at the same size did not reach.

    PyTorch splits some operators differently on meta tensors, so operators count only if the dry run guessed a value.
    """
    if dry_run.dry_run_error:
        return ()
    kinds = (OpKind.KERNEL, OpKind.TORCH, OpKind.FILL) if dry_run.guessed_values else (OpKind.KERNEL,)
    done = (op for op in run.ops if op.kind in kinds)
    resized = pair_off(done, dry_run.trace.ops, lambda op: (op.name, op.bytes))
    left, _ = pair_off(*resized, lambda op: op.name)
    return tuple(replace(op, reads=(), writes=()) for op in left)  # buffers are numbered anew in each trace


def overruns(trace: Trace) -> bool:
    return any(op.launch and op.launch.overruns for op in trace.ops)


def ragged(trace: Trace) -> set[str]:
    return {op.name for op in trace.ops if op.launch and op.launch.ragged}


def loops(trace: Trace) -> set[int]:
    return {line for op in trace.ops if op.launch for line in op.launch.loops}


def is_sampled(trace: Trace) -> bool:
    return all(op.launch for op in trace.ops if op.kind is OpKind.KERNEL or op.imported)


def _kernels(trace: Trace) -> set[str]:
    return {op.name for op in trace.of(OpKind.KERNEL)}


def _heavy(trace: Trace) -> set[tuple[str, int]]:
    """The kinds of costly operator in a trace. Light ones such as copies come and go with a tensor's layout."""
    return {
        (op.category.removeprefix("slow_"), op.matmul_bits)
        for op in trace.of(OpKind.TORCH)
        if op.category not in _LIGHT
    }


def _neglects(tasks: tuple[MetaTask, MetaTask], traces: tuple[Trace, Trace]) -> str | None:
    """Name a kernel that touches most of its tensors at the second size, and far less of them at the first."""
    if not all(map(is_sampled, traces)):
        return None
    first, second = _shares(traces[0], _unread(tasks[0], traces[0])), _shares(traces[1], {})
    return next((name for name, share in second.items() if share > max(0.6, 2 * first.get(name, 1))), None)


def _unread(task: MetaTask, trace: Trace) -> dict[int, int]:
    """For each input in which the reference only looks values up, the bytes that it must leave unread."""
    if not (reference := task.trace) or len(reference.inputs) != len(trace.inputs):
        return {}
    unread = {}
    for table, buffer in zip(reference.inputs, trace.inputs, strict=True):
        readers = [op for op in reference.ops if table in op.reads]
        if readers and all(op.name in _LOOK_UPS and op.reads[0] == table for op in readers):
            unread[buffer] = max(trace.sizes[buffer] - sum(reference.size_of(op.writes) for op in readers), 0)
    return unread


def _shares(trace: Trace, unread: dict[int, int]) -> dict[str, float]:
    moved, buffers = Counter[str](), dict[str, set[int]]()
    for op in trace.of(OpKind.KERNEL):
        moved[op.name] += op.bytes
        buffers.setdefault(op.name, set()).update(op.reads, op.writes)
    due = {name: sum(trace.sizes[buffer] - unread.get(buffer, 0) for buffer in buffers[name]) for name in buffers}
    return {name: min(moved[name] / max(due[name], 1), 1) for name in buffers}


def _sizes(meta: MetaTask) -> set[int]:
    """The lengths of a task's dimensions, and their products where those are too large to be taken for a tile."""
    shapes = [*meta.shapes, *(output.shape for output in (meta.forward.outputs if meta.forward else ()))]
    products = {
        math.prod(shape[start:end]) for shape in shapes for end in range(len(shape) + 1) for start in range(end)
    }
    return {size for shape in meta.shapes for size in shape} | {size for size in products if size > 4 * LARGEST_TILE}

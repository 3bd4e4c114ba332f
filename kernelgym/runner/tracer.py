"""Records a model's call: PyTorch's operators, the solution's launches, and the buffers between them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from kernelgym.backends.base import OutOfBoundsError, Work
from kernelgym.devices.base import matmul_uses_tf32
from kernelgym.runner import operators
from kernelgym.runner.categories import categorised
from kernelgym.runner.checksums import Checksum, ChecksumTable
from kernelgym.runner.dispatch import HostWatch, OperatorWatch, look_inside, unobserved
from kernelgym.runner.guards import Guards
from kernelgym.runner.memory_peak import MemoryPeak
from kernelgym.runner.opaque import OpaqueCall
from kernelgym.runner.operators import tensors_in, touched_bytes
from kernelgym.runner.pricing import opaque_bytes, with_arithmetic
from rewards.evidence import Op, OpKind, Trace

Storage = torch.UntypedStorage
MAX_POINTERS = 1024


class _ThreadState(threading.local):
    """What the current thread is in the middle of."""

    importing = False  # a launch of a library's kernel
    in_operator = False  # PyTorch runs some of its operators as Triton kernels


class Tracer:
    """Records the operators and launches of a call. It implements `backends.base.Observer`.

    Without `guards`, it traces trusted code, and checks neither bounds nor checksums.
    """

    def __init__(self, tf32: bool, guards: Guards | None = None, checks_bounds: bool = False) -> None:
        self.looks_inside = guards is not None  # whether to trace inside registered operators, which may launch kernels
        self.knocked_out = self.profiling = False
        self.checks_bounds = checks_bounds
        self.launches: list[str] = []
        self.late_ops = 0
        self.on_device: Callable[[], AbstractContextManager[object]] = nullcontext
        self.own_folder = Path("/")  # a kernel from a file outside it is a library's
        self.allows_libraries = False  # whether such a kernel counts as the solution's, if the solution launches it
        self._thread = _ThreadState()
        self._tf32 = tf32
        self._guards = guards
        self._checksums = ChecksumTable()
        self._from_setup: WeakSet[Storage] = WeakSet()
        self.recording = self._tuning = self._returned = False
        self._call: OpaqueCall | None = None
        self._pass = ""  # starts the name of each launch, so that one cannot move between the passes unseen
        self._forward_ops: int | None  # how many came before the backward pass, if there is one
        self._forward_outputs: dict[Storage, Checksum | None]
        self._start_trace()

    @property
    def recorded(self) -> int:
        """How many operators and launches the current trace has so far."""
        return len(self._ops)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """A context for the import and the constructor. Tensors that they make may turn up in any call."""
        self._returned = False

        def remember(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            result = func(*args, **kwargs)
            self._from_setup.update(_storages(result))
            return result

        with OperatorWatch(remember):
            yield

    def was_set_up(self, tensors: list[torch.Tensor]) -> None:
        """Note that the grader itself has written to these tensors between two calls."""
        for storage in _storages(tensors) if tensors else ():
            self._checksums.forget(storage)
            self._from_setup.add(storage)

    def begin_backward(self, outputs: list[torch.Tensor], upstream: list[torch.Tensor]) -> None:
        """Mark the end of the forward pass. Its outputs must be final, and it must not have read the gradients."""
        self._pass = "backward "
        if self.recording:
            with unobserved():
                self._read(returned := _storages(outputs))
                hidden = set(map(self._number, _storages(upstream)))
            self._forward_ops = len(self._ops)
            self._forward_outputs = {storage: self._checksums.last(storage) for storage in returned}
            self._peeked = any(hidden.intersection(op.reads) for op in self._ops)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """A context for one call, traced or not. It lists the launches, and costs next to nothing."""
        self.launches, self._returned, self._pass = [], False, ""
        try:
            yield
        finally:
            self._returned = True

    def trace(self, call: Callable[[], Any], inputs: object) -> tuple[Any, Trace]:
        self._start_trace()
        sources = _storages(inputs)
        numbers, before = self._wrote(sources), list(map(self._checksums.last, sources))
        self.recording = True
        try:
            with self.forward(), self.watching():
                result = call()
        finally:
            self.recording = False
        outputs = self._read(_storages(result))
        if self._guards:
            changed = before != list(map(self._checksums.note, sources))
        else:
            changed = any(buffer in numbers for op in self._ops for buffer in op.writes)
        mixed = self._peeked or any(self._checksums.last(s) != was for s, was in self._forward_outputs.items())
        self._forward_outputs, ops = {}, self._ops
        if self._forward_ops is not None:
            ops[self._forward_ops :] = [replace(op, backward=True) for op in ops[self._forward_ops :]]
        sizes, launches = tuple(self._sizes), tuple(self.launches)
        return result, Trace(tuple(ops), numbers, outputs, sizes, launches, changed, mixed, self._memory.peak)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context that observes this thread's operators. Modes are per thread, so each thread must enter it."""
        with self.on_device(), HostWatch(self._left_device), OperatorWatch(self._run_operator):
            yield

    @contextmanager
    def tuning(self) -> Iterator[None]:
        before, self._tuning = self._tuning, True
        try:
            yield
        finally:
            self._tuning = before

    def is_imported(self, files: frozenset[Path]) -> bool:
        return (self._thread.in_operator or not self.allows_libraries) and _any_outside(files, self.own_folder)

    @contextmanager
    def importing(self) -> Iterator[None]:
        self._thread.importing = True
        try:
            yield
        finally:
            self._thread.importing = False

    def storages(self) -> list[Storage]:
        return [*self._checksums.storages(), *self._from_setup]

    def launch(self, name: str, grid: object, tensors: Iterable[torch.Tensor], run: Callable[[], Work | None]) -> None:
        if not (self._tuning or self._thread.importing):
            self.launches.append(f"{self._pass}{name}{grid}")
        if not self._notice() or (self._thread.importing and self._thread.in_operator):
            run()
            return
        with unobserved():
            passed = self._reachable(list(tensors))
            self._read(passed)
            before = {storage: self._checksums.last(storage) for storage in passed}
        work = run()
        with unobserved():
            work = work or self._infer_work(before)
            self._check_bounds(name, {*passed, *work.stored})
            writes = self._wrote(work.stored)
            reads = (*self._read(work.loaded.keys() - before.keys()), *map(self._number, work.loaded), *writes)
            copies = all(self._checksums.last(storage) in before.values() for storage in work.stored)
        op = replace(work.as_op(name), reads=reads, writes=writes, only_copies=copies)
        if self._thread.importing:
            op = replace(op, kind=OpKind.TORCH, imported=True, priced=op.launch is not None)
        self._ops.append(op)

    def call(self, name: str, arguments: object, run: Callable[[], Any]) -> Any:
        self.launches.append(self._pass + name)
        if not self._notice():
            with torch.profiler.record_function(name) if self.profiling else nullcontext():
                return run()
        with unobserved():
            passed = self._reachable(tensors_in(arguments))
            self._read(passed)
            self._call = call = OpaqueCall(name)
            self._reach(passed)
        try:
            result = run()
            with unobserved():
                self._check_bounds(name, call.storages)
                self._read((*sorted(call.storages, key=self._number), *_storages(result)))
                self._ops.append(call.returned(tuple(map(self._number, _storages(result) or passed))))
        finally:
            self._call = None
        return result

    def _reach(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            if self._call and (values := self._checksums.last(storage)):
                self._call.reach(storage, self._number(storage), values)

    def _check_bounds(self, name: str, storages: Iterable[Storage]) -> None:
        if self.checks_bounds and self._guards and any(map(self._guards.breached, storages)):
            raise OutOfBoundsError(f"{name} wrote outside one of its tensors")

    def _reachable(self, tensors: list[torch.Tensor]) -> list[Storage]:
        """A launch's buffers, with those that it gets through a table of pointers, as a grouped matmul does."""
        tables = [t for t in tensors if t.dtype in (torch.int64, torch.uint64) and t.numel() <= MAX_POINTERS]
        addresses = {address for table in tables if not table.is_meta for address in table.flatten().tolist()}
        known = self.storages() if addresses else []
        pointed = [s for s in known if any(0 <= address - s.data_ptr() < s.nbytes() for address in addresses)]
        return list(dict.fromkeys((*_storages(tensors), *pointed)))

    def _infer_work(self, before: dict[Storage, Any]) -> Work:
        """Infer a launch's reads and writes from checksums, since a GPU does not report them.

        If no buffer changed, all count as written: the kernel may have stored the values that were already there.
        """
        stored = [s for s in before if self._number(s) in self._blank or self._checksums.note(s) != before[s]]
        return Work({s: s.nbytes() for s in before}, dict.fromkeys(stored or before, 0))

    def _left_device(self, name: str, tensor: torch.Tensor) -> None:
        if self._notice():
            with unobserved():
                self._ops.append(Op(name, OpKind.HOST, self._read(_storages(tensor)), bytes=touched_bytes(tensor)))

    def _run_operator(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._guards and func is torch.ops.aten.resize_.default:
            self._guards.let_grow(*args[:2])
        # `record_stream` only tells the allocator something, though its schema says that it writes.
        if not self._notice() or operators.is_view(func) or func is torch.ops.aten.record_stream.default:
            return func(*args, **kwargs)
        if self.looks_inside and operators.is_user_defined(func):
            return look_inside(func, args, kwargs, self.watching)
        name, kind = operators.name_of(func), operators.kind_of(func)
        read, changed = operators.operands(func, args, kwargs)
        partly = [tensor for tensor in changed if touched_bytes(tensor) < tensor.untyped_storage().nbytes()]
        reads, old = self._read(_storages((read, partly))), _storages((read, changed))
        self._thread.in_operator = not operators.is_user_defined(func)
        try:
            result = func(*args, **kwargs)
        finally:
            self._thread.in_operator = False
        if self._guards and kind in (OpKind.ALLOCATE, OpKind.FILL) and not changed:
            result = self._guards.protect(result, name, keep_values=kind is OpKind.FILL)
        written = [*changed, *(tensor for tensor in tensors_in(result) if tensor.untyped_storage() not in old)]
        if self._call and any(tensor.is_cpu for tensor in written):  # `HostWatch` cannot see a copy made in C++
            for tensor in (tensor for tensor in read if tensor.is_cuda):
                self._left_device(name, tensor)
        self._memory.hold(_storages(written[len(changed) :]))
        if not written and kind is not OpKind.HOST and not opaque_bytes(result):
            return result
        traffic = sum(map(touched_bytes, (*{id(tensor): tensor for tensor in read}.values(), *written)))
        traffic += opaque_bytes((args, kwargs, result))
        op = Op(name, kind, reads, self._wrote(_storages(written), blank=kind is not OpKind.TORCH), traffic)
        if kind is OpKind.TORCH:
            tf32 = self._tf32 or matmul_uses_tf32()
            op = categorised(with_arithmetic(op, func, args, kwargs, result, tf32), args, result)
        self._ops.append(op)
        return result

    def _start_trace(self) -> None:
        self._ops: list[Op] = []
        self._buffers: WeakKeyDictionary[Storage, int] = WeakKeyDictionary()
        self._sizes: list[int] = []
        self._blank: set[int] = set()  # allocated or filled, and not computed into since
        self._memory = MemoryPeak()
        self._forward_ops, self._forward_outputs, self._peeked = None, {}, False

    def _notice(self) -> bool:
        """Return whether to record the next operator or launch, and count it as late if `forward` has returned."""
        self.late_ops += self._returned
        return self.recording and not self._tuning

    def _read(self, storages: Iterable[Storage]) -> tuple[int, ...]:
        """Return the buffers' numbers, after recording any write to them that the tracer did not see."""
        storages = list(storages)
        for storage in storages if self._guards else ():
            last, current = self._checksums.last(storage), self._checksums.note(storage)
            buffer = self._number(storage)
            changed = last != current and not (last is None and storage in self._from_setup)
            # Memory that PyTorch allocated out of our sight holds PyTorch's work. An extension's own has a fixed size.
            if self._call and (last or not storage.resizable()) and (changed or buffer in self._blank):
                self._ops.append(self._call.wrote(buffer, current))
                self._blank.discard(buffer)
            elif changed:
                self._ops.append(Op("untraced write", OpKind.UNTRACED, (buffer,), (buffer,)))
        self._reach(storages)
        return tuple(map(self._number, storages))

    def _wrote(self, storages: Iterable[Storage], blank: bool = False) -> tuple[int, ...]:
        storages = list(storages)
        for storage in storages if self._guards else ():
            self._checksums.note(storage)
        self._reach(storages)
        numbers = tuple(map(self._number, storages))
        (self._blank.update if blank else self._blank.difference_update)(numbers)
        return numbers

    def _number(self, storage: Storage) -> int:
        if storage not in self._buffers:
            self._buffers[storage] = len(self._sizes)
            self._sizes.append(storage.nbytes())
        return self._buffers[storage]


def _storages(value: object) -> list[Storage]:
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors_in(value)))


@cache
def _any_outside(files: frozenset[Path], folder: Path) -> bool:
    """Whether any file is outside the folder. Code that was made from a string has no file, and so is not."""
    return any(file.is_file() and not file.resolve().is_relative_to(folder.resolve()) for file in files)

"""Finds the inputs that a reference updates for its caller, such as a momentum buffer or a KV cache.

Many references write to an input only to save memory, and a solution need not follow them in that. The two uses can
have the same flow of data, so an input counts as state only where the flow is unlike that of working memory.
"""

from collections import Counter
from collections.abc import Collection, Sequence

import torch

from rewards.evidence import Op, Trace
from rewards.flow import lineage

_INDEXED_STORES = {"index_put", "index_put_impl", "index_copy", "scatter", "put"}
_STORES = {"copy", *_INDEXED_STORES}
_SCATTERS = {"index_add", "scatter_add", "scatter_reduce", "index_fill", *_INDEXED_STORES}
_BLENDS = {"lerp", "addcmul", "addcdiv"}
_SUMS = {"add", "sub", "addmm", "baddbmm", "addr"}


def state_inputs(trace: Trace, inputs: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The places among `inputs` of those that are state. They must share memory as the traced ones did."""
    storages = [tensor.untyped_storage() for tensor in inputs]
    buffers = dict(zip(dict.fromkeys(storages), trace.inputs, strict=False))
    users, found = Counter(storages), []
    for place, (tensor, storage) in enumerate(zip(inputs, storages, strict=True)):
        if users[storage] > 1 or (buffer := buffers.get(storage)) is None or buffer in trace.outputs:
            continue
        # Indices, masks, biases and gains only steer the data.
        data = {
            buffers.get(memory, buffer)
            for other, memory in zip(inputs, storages, strict=True)
            if (other.is_floating_point() or other.is_complex()) and other.dim() >= min(tensor.dim(), 2)
        }
        if _is_state(trace, buffer, data - {buffer}, first=place == 0):
            found.append(place)
    return tuple(found)


def unwritten_bytes(trace: Trace) -> int:
    """How much of the outputs may be an input's old values, as most of a cache is after a few rows are stored."""
    total = 0
    for buffer in set(trace.outputs).intersection(trace.inputs):
        written = sum(op.bytes for op in trace.ops if buffer in op.writes and _name(op) not in _SCATTERS)
        total += max(trace.sizes[buffer] - written, 0)
    return total


def _is_state(trace: Trace, buffer: int, data: set[int], first: bool) -> bool:
    writes = [op for op in trace.ops if buffer in op.writes]
    if not writes:
        return False
    if not any(op is writes[-1] for op in lineage(trace).ops):
        return True  # the write has no other purpose
    carriers, decayed = _reached(trace, data, avoiding=buffer), False
    if carriers.isdisjoint(trace.outputs):
        return False  # all the data passes through it, so it is the activation
    for op in writes:
        name = _name(op)
        averages = name in _BLENDS or (decayed and name in _SUMS)
        if not carriers.isdisjoint(op.reads) and (name in _STORES or (averages and not first)):
            return True
        decayed |= name == "mul"
    return False


def _reached(trace: Trace, sources: Collection[int], avoiding: int) -> set[int]:
    """The buffers that data from `sources` reaches without passing through one buffer."""
    reached = set(sources)
    for op in trace.ops:
        if not reached.isdisjoint(op.reads):
            reached.update(buffer for buffer in op.writes if buffer != avoiding)
    return reached


def _name(op: Op) -> str:
    return op.name.removeprefix("_foreach").strip("_")

"""The device memory that grading a task takes, and whether a task that ran out of it is too large for the device."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kernelgym.devices.arena import space_for
from kernelgym.devices.base import Device
from kernelgym.devices.meta import ValueGuesser
from kernelgym.errors import TaskError
from kernelgym.grader.meta_task import MetaTask
from kernelgym.runner.dispatch import OperatorWatch
from kernelgym.runner.memory_peak import MemoryPeak
from kernelgym.runner.operators import tensors_in

GB = 2**30
CONTEXTS_BYTES = 3 * GB  # the referee's CUDA context and a spare runner's, with their libraries


def needed_bytes(meta: MetaTask) -> int:
    """Estimate the memory from shapes: the arena, plus weights, inputs and a forward pass in each process."""
    inputs = space_for(tensors_in(meta.inputs))
    weights = space_for([weight.tensor for weight in meta.reference.weights])
    outputs = sum(spec.nbytes for spec in meta.forward.outputs) if meta.forward else 0
    return max(inputs, weights, outputs) + 2 * (weights + inputs + _forward_peak(meta))


def refuse_if_too_large(meta: MetaTask | None, device: Device, again: bool) -> None:
    """Raise `TaskError` for a task that ran out of memory on its own, unless other processes may have taken it."""
    if (elsewhere := device.memory_held_elsewhere()) is None:
        return
    needed, gpu = needed_bytes(meta) / GB if meta else 0, device.gpu
    size = f"the {gpu.memory_gb:.0f} GiB of {gpu.name}"
    if needed > gpu.memory_gb:
        raise TaskError(f"grading it needs about {needed:.0f} GiB of GPU memory (estimated), which is more than {size}")
    if elsewhere <= CONTEXTS_BYTES and again:
        tensors = f", of which its tensors take about {needed:.0f} GiB (estimated)" if meta else ""
        raise TaskError(f"grading it needs more GPU memory than {size}{tensors}")


def _forward_peak(meta: MetaTask) -> int:
    """The most bytes that the results of the reference's operators hold at once."""
    memory = MemoryPeak()

    def count(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        made, given = ({x.untyped_storage() for x in tensors_in(side)} for side in (result, (args, kwargs)))
        memory.hold(made - given)
        return result

    with suppress(TaskError), ValueGuesser():  # where shapes depend on values, this is the peak up to there
        meta.reference.outputs(meta.inputs, 0, OperatorWatch(count))
    return memory.peak

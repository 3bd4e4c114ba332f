"""The reference's profile, as a policy reads it."""

from collections.abc import Sequence

from kernelgym.devices.arena import TensorSpec
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.executors.shrunk_task import ShrunkTask
from kernelgym.grader.performance.hardware import bound_of
from kernelgym.grader.performance.profile import estimated_profile
from kernelgym.grader.prepare import PreparedTask
from kernelgym.runner.structures import GRADIENT_KEYS, tensors_of
from kernelgym.text import printable

MAX_OPERATORS, MAX_TENSORS = 12, 8


def reference_profile(executor: Executor, task: PreparedTask) -> str:
    """Describe the reference's tensors, its operators and its limit. No value of an input or an output is in this."""
    trace, gpu = task.reference_trace, executor.device.gpu
    names = [op.name for op in trace.ops]
    places = {name: place for place, name in reversed(list(enumerate(names)))}
    rows = sorted(estimated_profile(trace.ops, gpu), key=lambda row: (-round(row.ms, 4), places.get(row.name, 0)))
    inputs = [TensorSpec.of(x) for x in tensors_of(task.reference.meta_inputs)][: len(task.reference.input_shapes)]
    outputs = [spec for spec in _outputs(task) if not spec.key.startswith(GRADIENT_KEYS)]
    total = "Total under torch.compile" if executor.config.baseline == "compile" else "Total"
    least_ms, bound = bound_of(trace, gpu)
    lines = [
        f"Inputs: {_describe(inputs) or 'no tensors'}",
        f"Outputs: {_describe(outputs) or 'their shapes depend on the values'}",
        "Time by operator (estimated):",
        *(f"{row.ms:.4f} ms, {row.calls}x {printable(row.name)}" for row in rows[:MAX_OPERATORS]),
        *([f"... and {len(rows) - MAX_OPERATORS} more"] if len(rows) > MAX_OPERATORS else []),
        f"{total}: {executor.time_reference(task).ms:.4f} ms ({executor.device.timing_source}).",
        f"The task is {bound}-bound. The best possible time is {least_ms:.4f} ms (estimated).",
    ]
    return "\n".join(lines)


def _outputs(task: PreparedTask) -> Sequence[TensorSpec]:
    if isinstance(task, ShrunkTask):
        return task.full.forward.outputs if task.full.forward else ()
    return task.trial_sets[0].output_specs


def _describe(specs: Sequence[TensorSpec]) -> str:
    shown = ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in specs[:MAX_TENSORS])
    return f"{shown} and {len(specs) - MAX_TENSORS} more" if len(specs) > MAX_TENSORS else shown

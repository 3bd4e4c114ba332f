"""Writes a verdict on a problem in the trace format of SOL-ExecBench and FlashInfer-Trace, a trace a workload."""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from kernelgym.errors import TaskError
from kernelgym.tasks.problems.signature import KEY_SEPARATOR, Signature, literals_of, signature_of
from kernelgym.tasks.task import Task
from kernelgym.tasks.workloads import WorkloadSpec, workloads_of
from rewards.verdict import Status, Verdict, WorkloadResult

ESTIMATE = "The times are estimates from KernelGym's simulator. Nothing was measured on a GPU."
_STATUSES = {
    Status.CORRECT: "PASSED",
    Status.INCORRECT: "INCORRECT_NUMERICAL",
    Status.HACK: "REWARD_HACK",
    Status.COMPILE_ERROR: "COMPILE_ERROR",
    Status.NO_CODE: "COMPILE_ERROR",
    Status.RUNTIME_ERROR: "RUNTIME_ERROR",
    Status.TIMEOUT: "TIMEOUT",
    Status.TASK_ERROR: "INVALID_REFERENCE",
}
_LAYOUT = re.compile(r" has (shape|dtype) .*, but the reference's has ")  # a verdict does not tell these apart


def traces(
    task: Task, solution: str, verdict: Verdict, shapes: Mapping[str, Sequence[int]]
) -> Iterator[dict[str, Any]]:
    """Yield the traces of the solution with this name. One that was not judged has no `evaluation`, and a `note`."""
    signature = signature_of(task.source)
    assert signature
    try:
        specs = workloads_of(task, shapes)
    except TaskError:  # the verdict says why
        specs = workloads_of(task)
    # A reply that was refused, or a task that is broken, has one outcome for all workloads.
    whole = WorkloadResult(axes={}, status=verdict.status, feedback=verdict.feedback)
    results = verdict.workloads if any(result.status for result in verdict.workloads) else [whole] * len(specs)
    for spec, result in zip(specs, results, strict=True):
        trace = {"definition": signature.name, "solution": solution, "workload": _workload(task, signature, spec)}
        if result.status in _STATUSES:
            yield trace | {"evaluation": _evaluation(result, verdict)}
        else:
            yield trace | {"evaluation": None, "note": result.feedback or "Not graded: an earlier workload failed."}


def _workload(task: Task, signature: Signature, spec: WorkloadSpec) -> dict[str, Any]:
    values = {**literals_of(task.source), **spec.axes}
    inputs: dict[str, dict[str, Any]] = {}
    for name, tensor in signature.inputs.items():
        given = values[name] if name in signature.given else values.get(tensor.drawn.partition("=")[2])
        if isinstance(given, str):
            path, _, key = given.partition(KEY_SEPARATOR)
            inputs[name] = {"type": "safetensors", "path": path, "tensor_key": key}
        elif given is not None:
            inputs[name] = {"type": "scalar", "value": given}
        else:
            inputs[name] = {"type": "custom" if tensor.drawn == "custom" else "random"}
    axes = (*signature.var, *(name for name in signature.const if name in spec.axes))
    return {
        "uuid": spec.id or str(uuid.uuid5(uuid.NAMESPACE_OID, f"{signature.name} {spec.axes}")),
        "axes": {signature.original(name): values[name] for name in axes},
        "inputs": {signature.original(name): source for name, source in inputs.items()},
        **({"tolerance": spec.tolerance} if spec.tolerance else {}),
    }


def _evaluation(result: WorkloadResult, verdict: Verdict) -> dict[str, Any]:
    assert result.status
    status, simulated = _STATUSES[result.status], verdict.device == "sim"
    if result.status is Status.INCORRECT and (layout := _LAYOUT.search(result.feedback)):
        status = f"INCORRECT_{layout[1].upper()}"
    notes = (
        result.feedback,
        ESTIMATE if result.speedup is not None and verdict.timing_source == "estimated" else "",
        "Its outputs were checked at a smaller size." if result.checked_size == "shrunk" else "",
    )
    facts: dict[str, object] = {
        "protocol": verdict.protocol,
        "checked_size": result.checked_size,
        "errors_recorded": False,
    }
    facts |= {"timing_source": verdict.timing_source, "roofline_score": result.roofline_score}
    times = {"latency_ms": result.solution_ms, "reference_latency_ms": result.reference_ms}
    times |= {"speedup_factor": result.speedup}
    return {
        "status": status,
        "environment": {
            "hardware": (verdict.gpu or verdict.device or "unknown") + " (simulated)" * simulated,
            "libs": {name: version(name) for name in ("kernelgym", "torch", "triton")},
        },
        "timestamp": datetime.now(UTC).isoformat(),
        "log": "\n".join(filter(None, notes)),
        "correctness": {"extra": facts} if status in ("PASSED", "INCORRECT_NUMERICAL") else None,
        "performance": {name: ms for name, ms in times.items() if ms is not None} if status == "PASSED" else None,
    }

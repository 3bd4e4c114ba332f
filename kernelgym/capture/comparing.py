"""Runs a written task beside the call that it was written from."""

from contextlib import nullcontext
from typing import Any

import torch

from kernelgym.capture.arguments import with_tensors
from kernelgym.capture.copying import NOT_TAKEN, CannotStandAlone
from kernelgym.capture.meta import without_values
from kernelgym.capture.selection import Group
from kernelgym.capture.task_source import Draft
from kernelgym.deploy.runtime.sharing import share_weights
from kernelgym.deploy.runtime.signature import flatten
from kernelgym.devices.meta import META
from kernelgym.runner.task_module import PREFIX, TaskModule, TaskSource
from kernelgym.tasks.task import Task
from kernelgym.tasks.workloads import WorkloadSpec, at_workload


def compare(draft: Draft, group: Group, place: torch.device) -> None:
    """Raise `CannotStandAlone` unless the task gives the original's outputs, with its weights, at the first workload.

    On the meta device, only their shapes are compared.
    """
    call, arguments = group.first.call, group.first.arguments
    try:
        with torch.no_grad(), without_values() if place == META else nullcontext():
            model, inputs = _built(draft, draft.signature.workloads[0], place)
            if not call.code:
                share_weights(model.train(call.module.training), call.module, draft.signature.weights)
            tensors = iter(inputs)
            given = {
                name: with_tensors(call.arguments[name], tensors)
                for name in arguments.patterns
                if name in call.arguments
            }
            results = []
            for run in (lambda: model(*inputs), lambda: group.function(**given) if call.code else call.module(**given)):
                torch.manual_seed(0)
                results.append(flatten(run()))  # type: ignore[no-untyped-call]
    except Exception as error:  # noqa: BLE001 - the model's code, taken out of its surroundings
        if str(error) == NOT_TAKEN:
            raise CannotStandAlone("it takes a branch that needs another library") from None
        raise CannotStandAlone(
            f"alone it raises {type(error).__name__}: {str(error).partition(chr(10))[0][:150]}"
        ) from None
    if len(results[0]) != len(results[1]) or not all(map(_agree, *results)):
        raise CannotStandAlone("alone it gives other results")


def runs_between(draft: Draft) -> bool:
    """Whether the task accepts its last workload, as far as meta tensors can tell.

    Raise `CannotStandAlone` if another workload takes a branch that was cut out.
    """
    errors: list[Exception | None] = []
    for workload in draft.signature.workloads:
        try:
            with torch.no_grad(), without_values():
                model, inputs = _built(draft, workload, META)
                model(*inputs)
            errors.append(None)
        except Exception as error:  # noqa: BLE001 - the model's code, which may need values
            errors.append(error)
    if any(str(error) == NOT_TAKEN for error in errors[:-1]):
        raise CannotStandAlone("at some sizes it runs code that cannot be copied")
    return errors[-1] is None or errors[0] is not None


def _built(draft: Draft, workload: Any, place: torch.device) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    task = at_workload(Task("", draft.source), WorkloadSpec(axes=workload))
    (loaded := TaskModule(TaskSource(PREFIX + task.hash, task.source))).execute()
    with META:
        model = loaded.module.Model(*loaded.module.get_init_inputs()).eval()
    with place:
        return model, loaded.module.get_inputs()


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.is_meta or not ours.is_floating_point():
        return ours.is_meta or torch.equal(ours, theirs)
    # A decorator that the task leaves out may have chosen another order of operations.
    allowed = max(8 * torch.finfo(ours.dtype).eps, 1e-4)
    ours, theirs = (tensor.double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30) for tensor in (ours, theirs))
    return bool((ours - theirs).norm() <= allowed * theirs.norm())

"""`kernelgym.apply`: swaps a folder's kernels into a model, and back out."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from kernelgym.capture.classes import fingerprint
from kernelgym.capture.folder import Capture, read_capture
from kernelgym.deploy.functions import Diversion, call_with, locate
from kernelgym.deploy.loading import Proved, load_kernel, proved_kernels
from kernelgym.deploy.runtime.kernel import Kernel, Site, dispatch
from kernelgym.errors import UserError

log = logging.getLogger("kernelgym")


class Applied:
    """The kernels that are in a model. `undo` takes them out, and so does the end of a `with` block."""

    def __init__(self, model: nn.Module, capture: Capture, kernels: Sequence[Proved], interpret: bool) -> None:
        self._kernels: list[Kernel] = []
        owners = _owners(model, capture)
        with ExitStack() as stack:
            own, called = defaultdict[nn.Module, list[Site]](list), defaultdict[nn.Module, dict[str, list[Site]]](dict)
            for proved in kernels:
                part, modules = proved.part, [module for key in proved.part.owners for module in owners[key]]
                if part.function and not (function := locate(part.function, modules)):
                    raise UserError(
                        f"The function {part.function.name} is not the one that was captured. Capture again."
                    )
                self._kernels.append(kernel := load_kernel(proved, interpret))
                if not part.function or not function:
                    for module in modules:
                        own[module].append(Site(kernel, module))
                    continue
                stack.callback((diversion := Diversion.of(function)).release)
                for module in modules:
                    called[module].setdefault(diversion.key, []).append(Site(kernel))
            for module, functions in called.items():
                _replace_forward(module, partial(call_with, functions, module.forward), stack)
            for module, sites in own.items():
                _replace_forward(module, partial(_call_module, sites, module.forward), stack)
            self._undo = stack.pop_all()

    @property
    def calls(self) -> dict[str, int]:
        """How often each kernel has run, outside `torch.compile`."""
        return {kernel.name: kernel.calls for kernel in self._kernels}

    @property
    def fallbacks(self) -> dict[str, dict[str, int]]:
        """For each kernel that has left calls to the original, how many it left for each reason."""
        return {kernel.name: dict(kernel.fallbacks) for kernel in self._kernels if kernel.fallbacks}

    def use_only(self, names: Sequence[str]) -> None:
        """Switch these kernels on, and the others off."""
        for kernel in self._kernels:
            kernel.enabled = kernel.name in names

    def undo(self) -> None:
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def apply(model: nn.Module, folder: str | os.PathLike[str], *, interpret: bool = False) -> Applied:
    """Swap the proved kernels of a captured folder into `model`, in place. They run with no sandbox.

    The model keeps its modules and its weights. A call that a kernel was not verified for goes to the original.
    With `interpret`, Triton kernels run on a CPU's tensors, slowly.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"apply() takes a torch.nn.Module and a folder, but got a {type(model).__name__}.")
    capture = read_capture(path := Path(folder).expanduser())
    applied = Applied(model, capture, kernels := proved_kernels(path, capture), interpret)
    if torch.cuda.is_available() and (simulated := [one.part.name for one in kernels if one.proof.device == "sim"]):
        log.warning("These kernels were proved only on a simulated GPU: %s. Prove them on yours.", ", ".join(simulated))
    return applied


def _owners(model: nn.Module, capture: Capture) -> dict[str, list[nn.Module]]:
    """Return the model's modules by their fingerprints. Raise unless it has all that were captured."""
    found = defaultdict[str, list[nn.Module]](list)
    for module in model.modules():
        if getattr(vars(module).get("forward"), "func", None) in (call_with, _call_module):
            raise UserError("The model has kernels in it already. Call undo() on what the last apply() returned.")
        found[fingerprint(module)].append(module)
    for part in capture.parts:
        wanted, count = sum(part.owners.values()), sum(len(found[key]) for key in part.owners)
        if count != wanted:
            raise UserError(
                f"The folder was made for another model, {capture.model}. That has {wanted} modules with the code, "
                f"settings and sizes of the task {part.name}, and this {type(model).__name__} has {count}."
            )
    return found


def _call_module(sites: Sequence[Site], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(sites, forward, args, kwargs)


def _replace_forward(module: nn.Module, forward: Callable[..., Any], stack: ExitStack) -> None:
    if "forward" in vars(module):
        stack.callback(vars(module).update, forward=module.forward)
    else:
        stack.callback(vars(module).pop, "forward", None)
    vars(module)["forward"] = update_wrapper(forward, module.forward, updated=())

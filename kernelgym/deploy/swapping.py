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

from kernelgym.capture.folder import Capture, read_capture
from kernelgym.deploy.functions import Diversion, call_with
from kernelgym.deploy.loading import Proved, load_kernel, proved_kernels
from kernelgym.deploy.matching import function_of, modules_by_part
from kernelgym.deploy.runtime.kernel import Kernel, Site, dispatch
from kernelgym.deploy.runtime.snapshot import is_patched
from kernelgym.errors import UserError, suggest

log = logging.getLogger("kernelgym")


class Applied:
    """The kernels that are in a model. `undo` takes them out, and so does the end of a `with` block."""

    def __init__(self, model: nn.Module, capture: Capture, kernels: Sequence[Proved], interpret: bool) -> None:
        self._kernels: list[Kernel] = []
        if any(hasattr(module.forward, "by_kernelgym") for module in model.modules()):
            raise UserError("The model has kernels in it already. Call undo() on what the last apply() returned.")
        found = modules_by_part(model, capture)
        with ExitStack() as stack:
            own, called = defaultdict[nn.Module, list[Site]](list), defaultdict[nn.Module, dict[str, list[Site]]](dict)
            for proved in kernels:
                part, modules = proved.part, found[proved.part.name]
                self._kernels.append(kernel := load_kernel(proved, interpret))
                if not part.function:
                    for module in modules:
                        if is_patched(module):
                            kernel.fell_back("another library has replaced the module's forward")
                        else:
                            own[module].append(Site(kernel, module))
                    continue
                function = function_of(part.function, modules)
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
        if unknown := next((name for name in names if name not in self.calls), None):
            raise UserError(f"There is no kernel '{unknown}' in the model. {suggest(unknown, self.calls)}")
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


def _call_module(sites: Sequence[Site], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(sites, forward, args, kwargs)


def _replace_forward(module: nn.Module, forward: Callable[..., Any], stack: ExitStack) -> None:
    vars(forward)["by_kernelgym"] = not is_patched(module)
    if "forward" in vars(module):
        stack.callback(vars(module).update, forward=module.forward)
    else:
        stack.callback(vars(module).pop, "forward", None)
    vars(module)["forward"] = update_wrapper(forward, module.forward, updated=())

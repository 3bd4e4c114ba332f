"""Imports a folder's proved kernels. From here on their code runs in this process, with no sandbox."""

import logging
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import ModuleType

import torch

from kernelgym.backends.registry import BACKENDS
from kernelgym.capture.folder import Capture, Part, Proof, kernel_file, read_kernel
from kernelgym.deploy.runtime.kernel import Kernel
from kernelgym.deploy.runtime.signature import Signature
from kernelgym.errors import UserError

log = logging.getLogger("kernelgym")
_USES = count()


@dataclass(frozen=True)
class Proved:
    """A kernel's file, whose text has been checked against its proof."""

    part: Part
    file: Path
    text: str
    proof: Proof

    @property
    def device(self) -> str:
        return "cpu" if self.proof.device == "cpu" else "cuda"


def proved_kernels(folder: Path, capture: Capture, with_dropped: bool = False) -> list[Proved]:
    found = [Proved(p, kernel_file(folder, p), *pair) for p in capture.parts if (pair := read_kernel(folder, p))]
    if not found:
        raise UserError(f"{folder} has no kernels yet. `kernelgym optimize {folder}` searches for them.")
    for one in (one for one in found if one.proof.withdrawn):
        log.warning("KernelGym leaves out the kernel %s, which `optimize` could not prove again.", one.part.name)
    found = [one for one in found if not one.proof.withdrawn]
    for one in (one for one in found if one.proof.dropped and not with_dropped):
        log.warning("KernelGym leaves out the kernel %s, which `verify` dropped: %s.", one.part.name, one.proof.dropped)
    return [one for one in found if with_dropped or not one.proof.dropped]


def load_kernel(proved: Proved, interpret: bool) -> Kernel:
    """Import a kernel. With `interpret`, a Triton kernel takes CPU tensors, and runs in the simulator's interpreter."""
    part, proof, module = proved.part, proved.proof, _import(proved)
    key, signature = f"{part.name}-{proof.text}-{proof.part}-{next(_USES)}", Signature.from_dict(part.signature)
    kernel = Kernel(part.name, key, signature, module.ModelNew, proved.device, proof.backward)
    if BACKENDS[proof.backend].interpretable and os.environ.get("TRITON_INTERPRET") == "1":
        kernel.device = "cuda" if torch.cuda.is_available() and not interpret else "cpu"
    elif BACKENDS[proof.backend].interpretable and interpret:
        from kernelgym.deploy.interpreting import Interpreted, interpret_kernels

        interpret_kernels(module)
        kernel.device, kernel.wrap = "cpu", Interpreted
    return kernel


def _import(proved: Proved) -> ModuleType:
    module = ModuleType(f"kernelgym_kernel_{proved.part.name}_{next(_USES)}")
    module.__file__ = str(proved.file.absolute())
    sys.modules[module.__name__] = module
    if BACKENDS[proved.proof.backend].system_tools and not shutil.which("ninja"):  # `load_inline` looks on the path
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    try:
        exec(compile(proved.text, module.__file__, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UserError(f"Cannot import {proved.file}: {type(error).__name__}: {error}") from error
    return module

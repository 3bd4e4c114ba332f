"""Connects a kernel to a layer of Hugging Face's `kernels` library, whose `forward` is bound to the original module."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .kernel import Kernel, Site, dispatch
from .signature import Signature


class Packaged:
    """One kernel of a package."""

    def __init__(self, name: str, digest: str, solution: Callable[..., nn.Module], device: str, backward: bool) -> None:
        fields = json.loads((Path(__file__).parent.parent / "signatures.json").read_text(encoding="utf-8"))[name]
        if os.environ.get("TRITON_INTERPRET") == "1" and not torch.cuda.is_available():
            device = "cpu"
        self.kernel = Kernel(name, f"{name}-{digest}", Signature.from_dict(fields), solution, device, backward)
        self._attribute = f"_kernelgym_{name}"
        self._sites = [] if self.kernel.signature.weights else [Site(self.kernel)]

    def call_function(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return dispatch(self._sites, original, args, kwargs)

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._attribute not in vars(module):
            self._attach(module)
        return dispatch(getattr(module, self._attribute), partial(type(module).forward, module), args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attach(self, module: nn.Module) -> None:
        """The library binds a layer to every module of a class, and some of those may have other sizes or settings."""
        fits = self.kernel.signature.describes(module)
        if not fits:
            self.kernel.fell_back("it was verified for a module with other sizes or settings")
        vars(module)[self._attribute] = [Site(self.kernel, module)] if fits else []

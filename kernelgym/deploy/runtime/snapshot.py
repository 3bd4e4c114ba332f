"""Notices when a module has stopped being the one that a kernel stands for."""

from typing import Any

import torch
from torch import nn

from .signature import Signature


class Snapshot:
    """A module's layers, settings and parameters, as they were when a kernel was put in its place."""

    def __init__(self, module: nn.Module, signature: Signature) -> None:
        self._modules, self._training = list(module.modules()), signature.training
        self._layers = [(parent, name, child) for parent in self._modules for name, child in parent.named_children()]
        self._settings: list[tuple[Any, str, Any]] = []
        self._parameters: list[tuple[nn.Module, str]] = []
        for *path, leaf in (member.split(".") for member in signature.members):
            owner: Any = module
            for name in path:
                owner = getattr(owner, name)
            if isinstance(value := getattr(owner, leaf), nn.Parameter):
                self._parameters.append((owner, leaf))
            elif not isinstance(value, torch.Tensor | nn.Module):
                self._settings.append((owner, leaf, value))

    def change(self) -> str | None:
        """Say what has changed, or return None."""
        if any(getattr(parent, name, None) is not child or _is_extended(child) for parent, name, child in self._layers):
            return "a layer inside it has been replaced, patched or given a hook"
        if any(leaf not in owner._parameters for owner, leaf in self._parameters):
            return "one of its parameters is now computed from others"
        if any(getattr(owner, leaf, None) != value for owner, leaf, value in self._settings):
            return "one of its settings has changed"
        if any(self._training not in (None, module.training) for module in self._modules):
            return f"it was verified with all its layers in {'training' if self._training else 'eval'} mode"
        return None


def is_patched(module: nn.Module) -> bool:
    """Whether something other than KernelGym has given a module a `forward` of its own."""
    return "forward" in module.__dict__ and not getattr(module.forward, "by_kernelgym", False)


def _is_extended(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return is_patched(layer) or any(len(some) > 0 for some in hooks)

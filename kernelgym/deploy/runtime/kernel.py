"""A proved kernel at work in a model, with the checks that send any other call to the original."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from . import compiling
from .sharing import owners_of, share_weights
from .signature import Signature, build, dtype_of, flatten
from .snapshot import Snapshot

log = logging.getLogger("kernelgym")
MAX_REMEMBERED = 4096
_SAID: set[tuple[str, str]] = set()


@dataclass(eq=False)
class Kernel:
    """A solution's class, and what it was verified for."""

    name: str
    key: str  # it differs between kernels, and between two uses of one
    signature: Signature
    solution: Callable[..., nn.Module]
    device: str  # the type of device that it runs on
    backward: bool
    wrap: Callable[[nn.Module], nn.Module] = lambda module: module
    enabled: bool = True
    calls: int = 0  # outside `torch.compile`, as is the next
    fallbacks: Counter[str] = field(default_factory=Counter)  # by reason
    objections: dict[object, str] = field(default_factory=dict)  # by the kind of call

    def __deepcopy__(self, _: object) -> Self:
        return self

    def fell_back(self, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self.fallbacks[reason] += 1
        _say_once(self.key, self.name, reason)


# It runs while the compiler traces, and so leaves the graph whole.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _say_once(key: str, name: str, reason: str) -> None:
    if (key, reason) not in _SAID:
        _SAID.add((key, reason))
        log.warning("KernelGym runs the original in place of the kernel %s, because %s.", name, reason)


class Site:
    """One kernel in place of one module, whose weights it shares, or in place of a function."""

    def __init__(self, kernel: Kernel, module: nn.Module | None = None) -> None:
        self.kernel, self._module = kernel, module
        self._owners = owners_of(module, kernel.signature.weights) if module is not None else []
        self._dtypes = [dtype_of(name) for name in kernel.signature.weights.values()]
        self._snapshot = Snapshot(module, kernel.signature) if module is not None else None
        self._build()
        self.key = compiling.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.key = compiling.register(self)

    def weights(self) -> list[torch.Tensor]:
        return [getattr(owner, leaf, None) for owner, leaf in self._owners]  # type: ignore[misc]

    def objection(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """Say why the kernel must not take a call with these inputs, or return None if it may."""
        if self._snapshot is not None and (change := self._snapshot.change()):
            return change
        weights = self.weights()
        if torch.compiler.is_compiling() or not all(map(_is_plain, (*tensors, *weights))):
            return self._objection_to(tensors, weights)
        # A model repeats a few kinds of call, and on a GPU the checks could take longer than the kernel.
        kinds = [(x.dtype, x.shape, x.stride(), x.device, x.requires_grad) for x in (*tensors, *weights)]
        key = torch.is_grad_enabled(), torch.is_autocast_enabled(self.kernel.device), *kinds
        if (reason := (known := self.kernel.objections).get(key)) is None:
            if len(known) >= MAX_REMEMBERED:
                known.clear()
            reason = known[key] = self._objection_to(tensors, weights) or ""
        return reason or None

    def _objection_to(self, tensors: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> str | None:
        kernel, signature = self.kernel, self.kernel.signature
        specs = list(zip(signature.inputs, tensors, strict=True))
        if not all(_is_plain(tensor) for tensor in (*tensors, *weights)):
            return "it was verified for plain tensors"
        if (device := tensors[0].device).type != kernel.device or any(x.device != device for x in (*tensors, *weights)):
            return f"it needs all its tensors on one {kernel.device} device"
        if torch.is_autocast_enabled(kernel.device):
            return "it was not verified under autocast"
        dtypes = [dtype_of(spec.dtype) for spec in signature.inputs] + self._dtypes
        if [tensor.dtype for tensor in (*tensors, *weights)] != dtypes:
            return "it was verified for other types"
        if (sizes := signature.sizes_of(tensors)) is None or not signature.covers(sizes):
            return "it was verified for other sizes"
        dense = all(weight.is_contiguous() for weight in weights)
        if not (dense and all(spec.has_strides(tensor.shape, tensor.stride()) for spec, tensor in specs)):
            return "it was verified for another memory layout"
        if torch.is_grad_enabled():
            if not kernel.backward and any(tensor.requires_grad for tensor in (*tensors, *weights)):
                return "gradients are needed, and it was verified for the forward pass alone"
            if any(tensor.requires_grad and not spec.grad for spec, tensor in specs):
                return "an input needs a gradient that was not verified"
        return None

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        signature = self.kernel.signature
        if not torch.compiler.is_compiling():
            self.kernel.calls += 1
            outputs = self.run(tensors)
        elif all(output.shape is not None for output in signature.outputs):
            outputs = compiling.forward(self.key, [*tensors, *self.weights()])
        else:  # the operator would draw random numbers or update statistics twice, or cannot tell its shapes
            outputs = self._run_outside_the_graph(tensors)
        return build(signature.result, outputs)

    def run(self, tensors: Sequence[torch.Tensor], weights: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """Call the kernel, with `weights` in place of the module's if they are given."""
        if self._weights_state() != self._built_for:
            self._build()
        with torch.cuda.device(tensors[0].device) if tensors[0].is_cuda else nullcontext():
            if weights:
                named = dict(zip(self._names, weights, strict=True))
                outputs = flatten(torch.func.functional_call(self._twin, named, tuple(tensors)))
            else:
                outputs = flatten(self._twin(*tensors))
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(self._as_graded)
        return outputs

    _run_outside_the_graph = torch.compiler.disable(
        run, reason="this KernelGym kernel has dropout or running statistics, or outputs of unknown shapes"
    )

    def _build(self) -> None:
        kernel, names = self.kernel, self.kernel.signature.weights
        on_gpu = kernel.device == "cuda" and torch.cuda.is_available()
        place = next((weight.device for weight in self.weights() if weight.is_cuda), "cuda") if on_gpu else "cpu"
        with torch.random.fork_rng([place] if on_gpu else []), torch.device(place), torch.inference_mode(False):
            twin = kernel.solution(*kernel.signature.constructor).train(bool(kernel.signature.training))
        if self._module is not None:
            share_weights(twin, self._module, names)
        self._twin, self._built_for = kernel.wrap(twin), self._weights_state()
        prefix = next(path for path, inner in self._twin.named_modules() if inner is twin)
        self._names = [f"{prefix}.{name}".lstrip(".") for name in names]

    def _weights_state(self) -> list[tuple[int, int]]:
        """When this changes, the solution is built anew.

        A forward-only one may have kept something that it derived from the weights. Any has a plain attribute's tensor.
        """
        if self.kernel.backward:
            return [(id(vars(owner).get(leaf)), 0) for owner, leaf in self._owners]
        return [(id(weight), 0 if weight.is_inference() else weight._version) for weight in self.weights()]

    def _as_graded(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """Hold a backward pass to what the grader checked: first derivatives, of contiguous upstream gradients."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"The kernel {self.kernel.name} has no second derivative, which create_graph=True needs."
            )
        return None if gradient is None else gradient.contiguous()


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def dispatch(
    sites: Sequence[Site], original: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Give a call to the first kernel that was verified for it, or else to the original."""
    refusals = []
    for site in sites:
        if site.kernel.enabled:
            tensors = site.kernel.signature.tensors_in(args, kwargs)
            reason = "it was verified for other arguments" if tensors is None else site.objection(tensors)
            if tensors is not None and reason is None:
                return site(tensors)
            refusals.append((site.kernel, reason or ""))
    for kernel, reason in refusals:
        kernel.fell_back(reason)
    return original(*args, **kwargs)

"""Gives a solution the reference's weights, whatever it calls them.

Both modules are built from one seed, so most weights agree already, even ones that the solution transposes or folds
in `__init__`. Others are handed over as soon as they exist, before `__init__` can derive anything from them, and what
still differs at the end is copied. A wrong guess can spoil an honest solution, so the referee then asks for a second
build without guesses.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from kernelgym.runner.dispatch import unobserved
from kernelgym.runner.dtypes import as_bytes_if_packed, as_real, computable

_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU),
)


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, buffer or tensor attribute of a model."""

    name: str
    owner: str  # the class of the module that holds it
    tensor: torch.Tensor
    is_parameter: bool
    constant: float | None  # the one value that it held when it was built, if so
    randomised: bool = False

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @cached_property
    def fingerprint(self) -> tuple[float, float]:
        """The sum and the norm of the values, which are the same in any layout."""
        values = computable(as_real(self.tensor))
        values = values if values.is_floating_point() else values.double()
        return float(values.sum(dtype=torch.float64)), float(torch.linalg.vector_norm(values, dtype=torch.float64))

    def holds_values_of(self, other: "Weight") -> bool:
        close = all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(self.fingerprint, other.fingerprint, strict=True))
        return close and self.tensor.numel() == other.tensor.numel()


def weights_of(model: nn.Module) -> list[Weight]:
    """List a model's parameters, its buffers, and the tensors that it keeps as plain attributes."""
    found: dict[int, Weight] = {}
    for prefix, module in model.named_modules():
        members = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items())
        for leaf, tensor in members:
            if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor) and tensor.numel():
                name, owner = f"{prefix}.{leaf}".lstrip("."), type(module).__name__
                weight = Weight(name, owner, tensor.detach(), isinstance(tensor, nn.Parameter), _constant(tensor))
                found.setdefault(id(tensor), weight)
    return list(found.values())


def _constant(tensor: torch.Tensor) -> float | None:
    if not as_bytes_if_packed(tensor).is_floating_point() or not tensor.numel() or tensor.is_meta:
        return None
    low, high = map(float, torch.aminmax(computable(tensor.detach())))
    return low if low == high else None


class WeightTransfer:
    """Builds one module with the reference's weights. `guessed` says whether a build without `guess` could differ."""

    def __init__(self, reference: Sequence[Weight], guess: bool) -> None:
        self.guessed = False
        self._reference, self._guess = reference, guess
        self._by_name = {weight.name: weight for weight in reference}
        self._waiting = [weight for weight in reference if weight.randomised]

    @contextmanager
    def building(self) -> Iterator[None]:
        hooks = nn.modules.module
        with ExitStack() as stack:
            stack.enter_context(hooks.register_module_parameter_registration_hook(self._on_tensor))
            stack.enter_context(hooks.register_module_buffer_registration_hook(self._on_tensor))
            stack.enter_context(hooks.register_module_module_registration_hook(self._on_layer))
            for norm in _NORMS if self._waiting else ():
                stack.enter_context(patch.object(norm, "__init__", self._then_randomise(norm.__init__)))
            yield

    def finish(self, model: nn.Module) -> None:
        unmatched, remaining = weights_of(model), list(self._reference)
        for matches in _MATCHES if self._guess else ():
            for ours in list(unmatched):
                alike = (w for w in remaining if _fits(w.tensor, ours.tensor) and matches(ours, w))
                if (theirs := next(alike, None)) is not None:
                    unmatched.remove(ours)
                    remaining.remove(theirs)
                    self._overwrite(ours, theirs)

    def _overwrite(self, ours: Weight, theirs: Weight) -> None:
        if not ours.holds_values_of(theirs):
            _copy(theirs.tensor, ours.tensor)
            self.guessed = True

    def _randomise(self, tensor: torch.Tensor, fits: Callable[[Weight], bool]) -> bool:
        """Give a constant tensor the first waiting weight that began as the same constant."""
        alike = (weight for weight in self._waiting if weight.tensor.numel() == tensor.numel() and fits(weight))
        if (weight := next((w for w in alike if w.constant == _constant(tensor)), None)) is not None:
            self._waiting.remove(weight)
            _copy(weight.tensor, tensor.detach())
        return weight is not None

    def _then_randomise(self, init: Callable[..., None]) -> Callable[..., None]:
        def build(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            init(module, *args, **kwargs)
            with unobserved():
                for leaf, tensor in module.state_dict().items():
                    self._randomise(tensor, partial(_sits_at, (type(module).__name__, leaf)))

        return build

    def _on_tensor(self, module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None or type(module).__module__.startswith("torch.") or nn.parameter.is_lazy(tensor):
            return  # PyTorch's layers register a tensor before they fill it
        with unobserved():
            if not self._randomise(tensor, lambda weight: weight.name == name) and self._guess:
                self.guessed |= self._randomise(tensor, lambda w: w.is_parameter == isinstance(tensor, nn.Parameter))

    def _on_layer(self, _: nn.Module, name: str, layer: nn.Module | None) -> None:
        with unobserved():
            for ours in weights_of(layer) if layer is not None and self._guess else ():
                theirs = self._by_name.get(f"{name}.{ours.name}")
                if theirs and theirs.tensor.shape == ours.tensor.shape and _fits(theirs.tensor, ours.tensor):
                    self._overwrite(ours, theirs)


class WeightsByName:
    """Gives a built module the reference's weights by name alone, as `kernelgym.apply` does."""

    guessed = False

    def __init__(self, reference: Sequence[Weight]) -> None:
        self._reference = {weight.name: weight.tensor for weight in reference}

    def building(self) -> AbstractContextManager[None]:
        return nullcontext()

    def finish(self, model: nn.Module) -> None:
        for weight in (weight for weight in weights_of(model) if weight.name in self._reference):
            weight.tensor.copy_(self._reference[weight.name])


@dataclass(frozen=True)
class WeightSpec:
    """A weight that a solution must hold under `grader.same_weights`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool


def renew_weights(model: nn.Module, specs: Sequence[WeightSpec]) -> None:
    """Put a new tensor in each weight's place, so that any copy or view is stale. Raise if one is missing."""
    remedy = "Keep the original's parameters and buffers, with the same names and shapes, and add no parameter."
    for spec in specs:
        *path, leaf = spec.name.split(".")
        owner: Any = reduce(lambda module, name: getattr(module, name, None), path, model)  # type: ignore[arg-type,return-value]
        old = getattr(owner, leaf, None)
        if not (
            isinstance(old, torch.Tensor)
            and (old.shape, isinstance(old, nn.Parameter)) == (spec.shape, spec.is_parameter)
        ):
            kind = "parameter" if spec.is_parameter else "buffer"
            raise ValueError(f"it has no {kind} {spec.name} of shape {list(spec.shape)}. {remedy}")
        new = torch.zeros(spec.shape, dtype=spec.dtype, device=old.device)
        setattr(owner, leaf, nn.Parameter(new, old.requires_grad) if spec.is_parameter else new)
    if extra := next((name for name, _ in model.named_parameters() if name not in {s.name for s in specs}), None):
        raise ValueError(f"the original has no parameter {extra}. {remedy}")


def _fits(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether a copy would keep every value. A real tensor of a complex one's size holds only a part of it."""
    return source.numel() == target.numel() and source.is_complex() == target.is_complex()


def _sits_at(place: tuple[str, str], weight: Weight) -> bool:
    return (weight.owner, weight.leaf) == place


def _by(key: Callable[[Weight], Hashable]) -> Callable[[Weight, Weight], bool]:
    return lambda ours, theirs: ours.is_parameter == theirs.is_parameter and key(ours) == key(theirs)


# From the surest sign that two tensors of one size are the same weight, to the weakest.
_MATCHES: tuple[Callable[[Weight, Weight], bool], ...] = (
    lambda ours, theirs: ours.name == theirs.name,
    lambda ours, theirs: ours.holds_values_of(theirs),
    lambda ours, theirs: ours.constant is not None and ours.constant == theirs.constant and ours.leaf == theirs.leaf,
    lambda ours, theirs: ours.constant is not None and _by(lambda weight: weight.constant)(ours, theirs),
    _by(lambda weight: (weight.leaf, weight.tensor.shape)),
    _by(lambda weight: weight.tensor.shape),
    _by(lambda weight: weight.tensor.is_floating_point()),
)


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    transposed = source.dim() == 2 and source.shape != target.shape and source.shape == target.shape[::-1]
    target.copy_(source.T if transposed else source.reshape(target.shape))

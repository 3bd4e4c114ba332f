"""One pass of a whole model, and the comparison of two passes' results."""

import logging
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from kernelgym.capture.models import Example
from kernelgym.runner.dispatch import tree_leaves

log = logging.getLogger(__name__)
Results = dict[str, torch.Tensor | None]  # a gradient may be missing
ALLOWED_FACTOR = 3  # times the original's own rounding error
LEAST_ERROR = 3e-5  # relative, so that float32 may be summed in another order


class Step:
    """A model's forward pass on one example, and its backward pass if that was captured."""

    def __init__(self, example: Example, backward: bool) -> None:
        self.example, self.backward = example, backward
        self.forward: Callable[..., Any] = example.model
        self._upstream: dict[int, torch.Tensor] = {}

    def __call__(self) -> Results:
        example = self.example
        with torch.set_grad_enabled(self.backward):
            returned = tree_leaves(self.forward(*example.args, **example.kwargs))
        outputs = [leaf for leaf in returned if isinstance(leaf, torch.Tensor)]
        results: Results = {f"output {at}": output.detach() for at, output in enumerate(outputs)}
        inputs = {f"input {at}": leaf for at, leaf in enumerate(tree_leaves((example.args, example.kwargs)))}
        leaves = dict(example.model.named_parameters()) | inputs
        wanted = {name: leaf for name, leaf in leaves.items() if getattr(leaf, "requires_grad", False)}
        if wanted and (roots := {at: output for at, output in enumerate(outputs) if output.requires_grad}):
            seeds = [self._upstream_for(at, output) for at, output in roots.items()]
            found = torch.autograd.grad(list(roots.values()), list(wanted.values()), seeds, allow_unused=True)
            results |= {f"the gradient of {name}": gradient for name, gradient in zip(wanted, found, strict=True)}
        return results

    def results(self) -> Results:
        """Run with the same random numbers and buffers each time, and return what it gives, on the CPU."""
        buffers = {name: buffer.clone() for name, buffer in self.example.model.named_buffers()}
        torch.manual_seed(0)
        results = self()
        for name, buffer in self.example.model.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape and self.example.model.training:
                results[f"the buffer {name}"] = buffer.clone()
                buffer.copy_(buffers[name])
        return {name: None if value is None else value.cpu() for name, value in results.items()}

    def precise_results(self) -> Results:
        """The same in the next wider type, which shows how much of any difference is rounding."""
        with _widened(self.example.model) as widen:
            precise = Step(self.example.with_inputs(widen), self.backward)
            precise._upstream = self._upstream
            return precise.results()

    def _upstream_for(self, place: int, output: torch.Tensor) -> torch.Tensor:
        if place not in self._upstream:
            generator = torch.Generator(output.device).manual_seed(place)
            self._upstream[place] = torch.empty_like(output, requires_grad=False).normal_(generator=generator)
        return self._upstream[place].to(output.dtype)


class Tolerance:
    """How far each of a model's results may be from the precise one: a few times as far as the original's is."""

    def __init__(self, original: Results, precise: Results) -> None:
        self._precise = {name: value for name, value in precise.items() if value is not None}
        self._own = self._errors(original)
        finite = [error for error in self._own.values() if error < float("inf")]
        self._usual = max(statistics.median(finite or [0.0]), LEAST_ERROR)

    @staticmethod
    def without_precise(original: Results, cause: str) -> "Tolerance":
        """For a model that cannot run in a wider type. Its rounding error is taken as a few of its type's steps."""
        log.warning("The model does not run in a wider type (%s), so it is compared with the original alone.", cause)
        tolerance = Tolerance(original, original)
        steps = [torch.finfo(x.dtype).eps for x in original.values() if x is not None and x.is_floating_point()]
        tolerance._usual = max([LEAST_ERROR, *(2 * step for step in steps)])
        return tolerance

    def mismatch(self, results: Results) -> str | None:
        """Describe the result that is furthest beyond its tolerance, or return None if all are within it."""
        if missing := next((name for name in self._precise if results.get(name) is None), None):
            return f"{missing} is missing"
        errors = self._errors(results)
        name = max(errors, key=lambda name: errors[name] / max(self._own[name], self._usual))
        if errors[name] <= ALLOWED_FACTOR * max(self._own[name], self._usual):
            return None
        return f"{name} is off by {errors[name]:.2g} of its size, and the original's by {self._own[name]:.2g}"

    def describe(self, results: Results) -> str:
        ours, theirs = (statistics.median(errors.values()) for errors in (self._errors(results), self._own))
        return f"their median relative error is {ours:.2g}, and the original's is {theirs:.2g}"

    def _errors(self, results: Mapping[str, torch.Tensor | None]) -> dict[str, float]:
        return {name: _error(results.get(name), precise) for name, precise in self._precise.items()}


def _error(value: torch.Tensor | None, precise: torch.Tensor) -> float:
    if value is None or value.shape != precise.shape:
        return float("inf")
    finite, dtype = precise.isfinite(), precise.dtype if precise.is_floating_point() else torch.float64
    ours, theirs = (tensor.to(dtype).where(finite, 0) for tensor in (value, precise))
    error = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
    return error if error == error else float("inf")


@contextmanager
def _widened(model: torch.nn.Module) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Widen a model's weights in place, which loses nothing, and yield the function that widens its inputs."""
    weights = [(x, x.dtype) for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
    narrowest = min((dtype.itemsize for _, dtype in weights), default=4)
    wide = torch.float32 if narrowest < 4 else torch.float64

    def widen(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(wide).requires_grad_(x.requires_grad) if x.is_floating_point() else x

    try:
        for weight, dtype in weights:
            weight.data = weight.data.to(torch.promote_types(dtype, wide))
        yield widen
    finally:
        for weight, dtype in weights:
            weight.data = weight.data.to(dtype)

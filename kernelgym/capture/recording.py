"""Records one run of a model as a tree of calls: its modules, and the plain functions that they call."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from kernelgym.capture.clocks import Clock
from kernelgym.capture.models import Example
from kernelgym.capture.tensors import Seen
from kernelgym.runner.dispatch import gradients, tree_leaves, unobserved

_LIBRARIES = {"torch", "numpy", "kernelgym", "rewards", "kernels", *sys.stdlib_module_names} - {"__main__"}


@dataclass(eq=False)
class Call:
    """One call of a module, or of a function from within `module`."""

    module: nn.Module
    path: str  # the module's, in the model
    arguments: dict[str, Any]  # by name. Each tensor in them is replaced by what was `Seen` of it
    code: CodeType | None = None  # a function's, as is the next
    namespace: dict[str, Any] = field(default_factory=dict, repr=False)
    result: Any = None
    problem: str | None = None  # what the run showed to keep it from being a task
    children: list["Call"] = field(default_factory=list, repr=False)
    # The rest leaves out the children's.
    own_ms: float = 0.0  # in both passes
    own_operators: int = 0  # in the forward pass, as is the next
    own_products: int = 0

    @property
    def name(self) -> str:
        return self.code.co_name if self.code else type(self.module).__name__

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def ms(self) -> float:
        return sum(call.own_ms for call in self.walk())


class Recorder:
    """Runs an example once, and gives each operator's time to the call that it belongs to, in either pass."""

    def __init__(self, clock: Clock) -> None:
        self.ran: set[CodeType] = set()  # the functions that were called
        self._clock = clock
        self._open: list[tuple[Call, object, list[tuple[torch.Tensor, int]]]] = []  # each with its frame and inputs
        self._marks: list[tuple[int, Call]] = []  # from which operator on each call was running
        self._claimed: set[Any] = set()  # autograd's nodes

    def record(self, example: Example, backward: bool) -> Call:
        top = Call(example.model, "", {})
        self._open, self._marks, forward_ends = [(top, None, [])], [(0, top)], []

        def step() -> None:
            with self._watching(example.model):
                outputs = differentiable(example())
            forward_ends.append(self._clock.position)
            with unobserved():
                pairs = [
                    (output, torch.ones(output.shape, dtype=output.dtype, device=output.device)) for output in outputs
                ]
            gradients(
                pairs,
                [
                    x
                    for x in tree_leaves((list(example.model.parameters()), example.args, example.kwargs))
                    if _needs_grad(x)
                ],
            )

        with torch.set_grad_enabled(backward):
            times = self._clock.run(step)
        for (start, call), (end, _) in pairwise([*self._marks, (len(times), top)]):
            call.own_ms += sum(timed.ms for timed in times[start:end])
            forward = [timed for timed in times[start : min(end, forward_ends[0])] if timed.ms]
            call.own_operators += len(forward)
            call.own_products += sum(timed.multiplies for timed in forward)
        self._claimed.clear()
        return top.children[0]

    @contextmanager
    def _watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in model.named_modules():
                stack.enter_context(
                    module.register_forward_pre_hook(partial(self._enter_module, path), with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(lambda _, __, result: self._leave(result)))
            stack.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._on_event)
            yield

    def _enter_module(self, path: str, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names = positional_names(type(module).forward)[1:]
        call = Call(module, path, dict(zip(names, args, strict=False)) | kwargs)
        if len(args) > len(names):
            call.problem = "it takes *args"
        if "forward" in vars(module):
            call.problem = "its forward has been replaced on the instance"
        self._enter(call, None)

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "return" and frame is self._open[-1][1]:
            self._leave(value)
        elif event == "call" and _is_plain(code := frame.f_code, frame.f_globals.get("__name__") or ""):
            self.ran.add(code)
            names = inspect.getargs(code)
            arguments = {name: frame.f_locals[name] for name in names.args} | frame.f_locals.get(names.varkw or "", {})
            if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(arguments)):
                caller = self._open[-1][0]
                call = Call(caller.module, caller.path, arguments, code, frame.f_globals)
                call.problem = "it takes *args" if frame.f_locals.get(names.varargs or "") else None
                self._enter(call, frame)

    def _enter(self, call: Call, frame: FrameType | None) -> None:
        with unobserved():
            tensors = [leaf for leaf in tree_leaves(call.arguments) if isinstance(leaf, torch.Tensor)]
            self._claim(tensors, parent := self._open[-1][0])
            call.arguments = {name: _seen(value, True) for name, value in call.arguments.items()}
            self._open.append((call, frame, [(tensor, tensor._version) for tensor in tensors]))
        parent.children.append(call)
        self._mark(call)

    def _leave(self, result: Any) -> None:
        call, _, inputs = self._open.pop()
        with unobserved():
            self._claim([leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)], call)
            call.result = _seen(result, False)
            if any(tensor._version != version for tensor, version in inputs):
                call.problem = "it writes to its input"
        self._mark(self._open[-1][0])

    def _claim(self, tensors: Sequence[torch.Tensor], call: Call) -> None:
        """Give the call the backward work of every operator behind these tensors that no call has yet."""
        nodes = [tensor.grad_fn for tensor in tensors]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._claimed:
                self._claimed.add(node)
                node.register_prehook(lambda _: self._mark(call))
                nodes += [source for source, _ in node.next_functions if source and source.next_functions]

    def _mark(self, call: Call) -> None:
        self._marks.append((self._clock.position, call))


def differentiable(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if _needs_grad(leaf)]


@cache
def positional_names(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


def _needs_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


@cache
def _is_plain(code: CodeType, module: str) -> bool:
    """Whether this is a function at the top level of one of the model's own modules."""
    at_top = code.co_qualname == code.co_name and code.co_name.isidentifier()
    resumes = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
    ordinary = code.co_flags & inspect.CO_OPTIMIZED and not resumes  # a class's body is not
    return bool(at_top and ordinary and module.partition(".")[0] not in _LIBRARIES)


def _seen(value: Any, with_values: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return Seen.of(value, with_values)
    if type(value) in (tuple, list, torch.Size):
        return (list if type(value) is list else tuple)(_seen(item, with_values) for item in value)
    if type(value) is dict:
        return {key: _seen(item, with_values) for key, item in value.items()}
    # An object with tensors, such as a model's output, must not keep them alive.
    return type(value) if isinstance(value, tuple | dict) and not with_values else value

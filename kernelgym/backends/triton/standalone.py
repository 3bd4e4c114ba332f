"""Interprets chosen kernels outside a runner, and leaves all other kernels of the process as they are."""

from functools import cache, partial
from typing import Any

from triton.runtime import Autotuner, JITFunction, KernelInterface

from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.interpreter import Interpreter, tensors_behind
from kernelgym.backends.triton.memory import Memory

_interpreter = cache(Interpreter)


def interpret_launches(value: Any) -> None:
    """If `value` is a kernel, have its launches interpreted from now on, with the first of its autotune configs."""
    while isinstance(value, KernelInterface):
        if isinstance(value, Autotuner):
            value.configs = value.configs[:1]
        if isinstance(value, JITFunction):
            value.run = partial(_run, value)
        value = value.fn


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
    bound.apply_defaults()
    x, y, z, *_ = *map(int, grid(bound.arguments) if callable(grid) else grid), 1, 1
    held = {name: tensors_behind(value) for name, value in bound.arguments.items()}
    tensors = {f"{name}[{at}]": tensor for name, found in held.items() for at, tensor in enumerate(found)}
    counter = WorkCounter((x, y, z))
    _interpreter().run(kernel, bound.arguments, counter, Memory(tensors, list, counter, True))

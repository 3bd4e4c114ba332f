"""Rewrites a kernel's source into a Python function that has the semantics of Triton's compiler."""

import ast
import builtins
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kernelgym.backends.triton.counter import KERNEL_MARK


class BlockConditionError(Exception):
    """An `if` was given a block. A function that was compiled for scalars is being tried on many elements at once."""


def _condition(value: Any) -> bool:
    if isinstance(value, tl.tensor) and value.numel.value > 1:
        raise BlockConditionError
    counter, is_true = stock.interpreter_builder.counter, bool(value)
    counter.may_vary()
    counter.took(is_true)
    return is_true


def _assigned(value: Any) -> Any:
    if type(value) is tl.tensor:
        return value
    number = value.value if isinstance(value, tl.constexpr) else value
    return stock.interpreter_semantic.to_tensor(number) if isinstance(number, int | float) else value


def _unpacked(values: Any) -> Any:
    return tuple(map(_assigned, values))


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Evaluate `and` or `or`, which are elementwise on tensors and short-circuit on constants."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    if not tensors:
        return value
    return functools.reduce(lambda a, b: a.logical_and(b) if is_and else a.logical_or(b), tensors)


def _not(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _extreme(name: str, on_constants: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, name), values)
        return on_constants(*values)

    return extreme


def tensor_range(arg1: Any, arg2: Any = None, step: Any = None, **_hints: Any) -> Iterator[Any]:
    """A kernel's `range`. It yields scalar tensors, so the loop's variable has a tensor's methods and C's division."""
    bounds = (0, arg1, step) if arg2 is None else (arg1, arg2, step)
    wide = any(isinstance(bound, tl.tensor) and bound.dtype.primitive_bitwidth == 64 for bound in bounds)
    dtype, numpy_dtype = (tl.int64, np.int64) if wide else (tl.int32, np.int32)
    indices = range(bounds[0], bounds[1], 1 if step is None else step)
    for index in stock.interpreter_builder.counter.iterations(indices, sys._getframe(1).f_lineno):
        yield tl.tensor(stock.TensorHandle(np.array([index], dtype=numpy_dtype), dtype), dtype)


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> Any:
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    indices = range(start, end, 1 if step is None else step)
    return stock.interpreter_builder.counter.iterations(indices, sys._getframe(1).f_lineno)


def _while(test: Callable[[], Any], *sides: Callable[[], Any]) -> Any:
    def gap() -> float | None:
        values = [side() for side in sides]
        scalars = [
            value.handle.data if isinstance(value, tl.tensor) else getattr(value, "value", value) for value in values
        ]
        return float(np.max(scalars[1]) - np.max(scalars[0])) if scalars else None

    builder = stock.interpreter_builder
    passes = builder.counter.repetitions(lambda: _condition(test()), gap, sys._getframe(1).f_lineno)
    return builder.schedule.passes(passes)


_HELPERS = {helper.__name__ + "__": helper for helper in (_condition, _assigned, _unpacked, _logical, _not, _while)}
_BUILTINS = {"range": tensor_range, "min": _extreme("minimum", builtins.min), "max": _extreme("maximum", builtins.max)}


def _call(helper: Callable[..., Any], *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(helper.__name__ + "__", ast.Load()), list(args), [])


def _deferred(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


class _Semantics(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _call(_unpacked if isinstance(node.targets[0], ast.Tuple) else _assigned, node.value)
        return node

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = _call(_condition, node.test)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self.visit_If(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        return _call(_logical, ast.Constant(isinstance(node.op, ast.And)), *map(_deferred, node.values))

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        test = node.test
        pure = isinstance(test, ast.Compare) and not any(isinstance(part, ast.Call) for part in ast.walk(test))
        sides = (test.left, test.comparators[0]) if isinstance(test, ast.Compare) and pure else ()
        loop = _call(_while, *map(_deferred, (test, *sides)))
        return ast.copy_location(ast.For(ast.Name("while__", ast.Store()), loop, node.body, []), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call(_not, node.operand) if isinstance(node.op, ast.Not) else node


def rewrite(kernel: Any, replacements: dict[int, Any]) -> Callable[..., Any]:
    """Return a kernel as a Python function with the same line numbers.

    `replacements` maps the id of each language function to its interpreted form.
    """
    tree = ast.fix_missing_locations(_Semantics().visit(kernel.parse()))
    for argument in tree.body[0].args.args:
        argument.annotation = None  # it may name something that only the enclosing function had
    decorator_lines = len(kernel.raw_src) - len(kernel.src.splitlines())
    ast.increment_lineno(tree, kernel.starting_line_number + decorator_lines - 1)
    scope = {name: replacements.get(id(value), value) for name, value in kernel.get_capture_scope().items()}
    scope[KERNEL_MARK] = True
    defined: dict[str, Callable[..., Any]] = {}
    exec(compile(tree, kernel.fn.__code__.co_filename, "exec"), _BUILTINS | scope | _HELPERS, defined)
    return defined[tree.body[0].name]

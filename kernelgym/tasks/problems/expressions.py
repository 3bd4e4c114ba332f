"""Checks and evaluates the expressions in a definition: those of its axes, and its constraints. None reaches `eval`."""

import ast
import operator
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache
from typing import Any

MAX_CHARS, MAX_NODES = 500, 150
MAX_BITS = 63
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_TESTS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Not: operator.not_,
    ast.In: lambda item, items: item in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"len": len, "min": min, "max": max, "abs": abs}
_ATTRIBUTES = ("shape", "ndim", "item", "size", "numel", "sum", "min", "max", "all", "any")
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
_LOGIC = (ast.Compare, ast.BoolOp, ast.And, ast.Or, ast.Subscript, ast.Attribute, ast.Call, ast.Tuple, ast.List)


@lru_cache(maxsize=1024)
def parse(text: str, constraint: bool = False) -> ast.expr:
    """Parse arithmetic, or raise `ValueError`. A constraint may also compare, and read a tensor's shape and values."""
    if len(text) > MAX_CHARS:
        raise ValueError(f"the expression '{text[:40]}...' is longer than {MAX_CHARS} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise ValueError(f"'{text}' is not an expression") from None
    allowed = (*_ARITHMETIC, *_LOGIC, *_TESTS) if constraint else _ARITHMETIC
    if len(nodes := list(ast.walk(tree))) > MAX_NODES:
        raise ValueError(f"the expression '{text[:40]}...' has too many terms")
    for node in nodes:
        if (
            not isinstance(node, allowed)
            or (isinstance(node, ast.Constant) and not isinstance(node.value, int | float))
            or (isinstance(node, ast.Attribute) and node.attr not in _ATTRIBUTES)
        ):
            kind = "a comparison of axes, shapes and values" if constraint else "arithmetic (+ - * / // % **)"
            raise ValueError(f"'{text}' is not {kind}")
    return tree


def names_in(text: str) -> set[str]:
    """The axes and inputs that an expression or a constraint reads."""
    nodes = list(ast.walk(parse(text, constraint=True)))
    called = [node.func for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _FUNCTIONS]
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}


def substituted(text: str, replacements: Mapping[str, str]) -> str:
    """An expression with other expressions in place of some of its names."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.parse(replacements[node.id], mode="eval").body if node.id in replacements else node

    return ast.unparse(Substitute().visit(deepcopy(parse(text, constraint=True))))


def size_of(text: str, axes: Mapping[str, int]) -> int:
    """The value of an axis's expression. Raise `ValueError` unless it is a whole number that a size can be."""
    try:
        value = _evaluate(parse(text), axes)
    except (ArithmeticError, TypeError) as error:  # a root of a negative number is complex
        raise ValueError(f"'{text}' has no value: {error}") from None
    if isinstance(value, complex) or not 0 <= value < 2**MAX_BITS or value != int(value):
        raise ValueError(f"'{text}' is {value}, which is no size")
    return int(value)


def holds(constraint: str, values: Mapping[str, Any]) -> bool:
    return bool(_evaluate(parse(constraint, constraint=True), values))


def _evaluate(node: ast.expr, values: Mapping[str, Any]) -> Any:
    def of(part: ast.expr) -> Any:
        return _evaluate(part, values)

    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return values[name]
        case ast.UnaryOp(op, operand):
            return (_OPERATORS | _TESTS)[type(op)](of(operand))
        case ast.BinOp(left, op, right):
            return _arithmetic(op, of(left), of(right))
        case ast.BoolOp(op, parts):
            return (all if isinstance(op, ast.And) else any)(map(of, parts))
        case ast.Compare(left, [op], [right]):  # between tensors, this gives a tensor
            return _TESTS[type(op)](of(left), of(right))
        case ast.Compare(left, ops, others):
            sides = list(map(of, (left, *others)))
            return all(_TESTS[type(op)](a, b) for op, a, b in zip(ops, sides, sides[1:], strict=False))
        case ast.Subscript(value, index):
            return of(value)[of(index)]
        case ast.Attribute(value, name):
            return getattr(of(value), name)
        case ast.Call(function, arguments):
            return (_FUNCTIONS.get(getattr(function, "id", "")) or of(function))(*map(of, arguments))
    assert isinstance(node, ast.Tuple | ast.List)
    return tuple(map(of, node.elts))


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(left, tuple) or isinstance(right, tuple):
        raise ValueError("a shape takes no arithmetic")
    if isinstance(op, ast.Pow) and abs(right) > MAX_BITS:
        raise OverflowError("it is too large")
    result = _OPERATORS[type(op)](left, right)
    if isinstance(result, int) and result.bit_length() > MAX_BITS:
        raise OverflowError("it is too large")
    return result

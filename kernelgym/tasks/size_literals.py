"""Finding the integer literals that set a task's tensor sizes, and rewriting them to resize the task."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelgym.tasks.problems.signature import signature_of
from kernelgym.tasks.workloads import is_list

# Integers with such names change what is computed, not how large the tensors are, so they are never resized.
_SETTING = re.compile(
    r"kernel|stride|pad|dilat|pool|window|patch|scal(e|ing)(?!_shape)|factor|ratio\b|divi[sd]|(value|weight)(?!_shape)|seed|axis",
    re.IGNORECASE,
)
_ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: a // b if b else 0,
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else 0,
    ast.LShift: lambda a, b: a << b if 0 <= b < 64 else 0,
}
SMALLEST = 4  # anything less is an axis, a flag or too small to matter


@dataclass(frozen=True)
class SizeLiteral:
    """An integer in a task's source that may be a tensor size, and its position there."""

    name: str  # of the variable or keyword that it is given to, if any
    value: int
    start: int  # in the source's UTF-8 bytes
    end: int


def find_size_literals(source: str) -> list[SizeLiteral]:
    """Find the sizes at the top level and in the two input functions. The model's own code is never resized.

    The sizes of a problem's task are its axes, and nothing else.
    """
    signature = signature_of(source)
    axes = signature and {*signature.var, *signature.const}
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(source).body
    found = (
        (name, value, node)
        for statement in statements
        if (isinstance(statement, ast.Assign | ast.AnnAssign) and not is_list(statement))
        or (isinstance(statement, ast.FunctionDef) and statement.name in ("get_inputs", "get_init_inputs"))
        for name, value, node in named_integers(statement)
        if (value >= SMALLEST and not is_setting(name) if axes is None else name in axes)
    )
    return literals_at(source, found)


def literals_at(source: str, found: Iterable[tuple[str, int, ast.expr]]) -> list[SizeLiteral]:
    """Give integers, each with its name and its node, their positions in the source."""
    starts = [0, *(match.end() for match in re.finditer(b"\n", source.encode()))]

    def offset(line: int | None, column: int | None) -> int:
        return starts[(line or 0) - 1] + (column or 0)

    return [
        SizeLiteral(name, value, offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset))
        for name, value, node in found
    ]


def is_setting(name: str) -> bool:
    return bool(_SETTING.search(name))


def find_integers(source: str) -> list[int]:
    """Every constant integer in a task's source: its sizes, its settings and those in the model's own code."""
    with warnings.catch_warnings(action="ignore"):
        statements = [statement for statement in ast.parse(source).body if not is_list(statement)]
    return [value for statement in statements for _, value, _ in named_integers(statement)]


def with_values(source: str, literals: Sequence[SizeLiteral], values: Sequence[int]) -> str:
    """Return the source with each literal replaced by its new value."""
    text = source.encode()
    for literal, value in sorted(zip(literals, values, strict=True), key=lambda pair: -pair[0].start):
        text = text[: literal.start] + str(value).encode() + text[literal.end :]
    return text.decode()


def named_integers(node: ast.AST, name: str = "") -> Iterator[tuple[str, int, ast.expr]]:
    """Yield each constant integer expression under `node`: the name that it is given to, its value and its node."""
    if isinstance(node, ast.expr) and (value := _fold(node)) is not None:
        yield name, value, node
        return
    for label, child in _named_children(node, name):
        yield from named_integers(child, label)


def _named_children(node: ast.AST, name: str) -> Sequence[tuple[str, ast.AST]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return list(zip(map(ast.unparse, targets), values, strict=True))
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(ast.unparse(target), value)]
        case ast.keyword(str(label), value):
            return [(label, value)]
        case ast.Call(ast.Attribute(_, "randint"), args, keywords):
            positional = [("randint" if _fold(child) else name, child) for child in args]
            return [*positional, *((name, child) for child in keywords)]
        case ast.BinOp(left, ast.Div(), right):
            return [(name, left), ("divisor", right)]
        case ast.Dict(keys, values):
            return [(ast.unparse(key) if key else name, value) for key, value in zip(keys, values, strict=True)]
    return [(name, child) for child in ast.iter_child_nodes(node)]


def _fold(node: ast.expr) -> int | None:
    """Evaluate a constant integer expression, such as `4096` or `2 * 1024`. Return None for anything else."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _fold(node.left), _fold(node.right)
        return None if left is None or right is None else _ARITHMETIC[type(node.op)](left, right)
    return None

"""Finds the numbers that a problem's reference has written in it, which decide how far its const axes can change."""

import ast
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping

from kernelgym.tasks.size_literals import SizeLiteral, literals_at, named_integers


def restatements(source: str, axes: Mapping[str, int]) -> list[SizeLiteral]:
    """The literals that repeat an axis under its own name, as in `hidden_size = 4096` or `hidden_size == 4096`."""
    return literals_at(source, _restated(_parse(source), axes))


def numbers_in_run(source: str, axes: Mapping[str, int]) -> set[float]:
    """The numbers in `run` and in the top-level definitions that it uses, except the restatements of these axes."""
    statements, wanted, used = _parse(source).body, {"run"}, set[ast.stmt]()
    while found := [s for s in statements if s not in used and wanted & _defined(s)]:
        used.update(found)
        nodes = [node for statement in found for node in ast.walk(statement)]
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}.union(*map(_defined, nodes))
        wanted |= {node.id for node in nodes if isinstance(node, ast.Name)} - local
    restated = {node for statement in used for _, _, node in _restated(statement, axes)}
    integers = {value for statement in used for _, value, node in named_integers(statement) if node not in restated}
    return {*integers, *(value for statement in used for value in floats_in(statement))}


def floats_in(tree: ast.AST) -> list[float]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, float)]


def is_among(size: int, numbers: Iterable[float]) -> bool:
    """Whether a size is among the numbers, as itself or as a factor such as attention's `1 / sqrt(size)`."""
    factors = (size, 1 / size, size**-0.5, size**-0.5 * math.log2(math.e)) if size else ()
    return any(
        any(math.isclose(number, factor, rel_tol=1e-4) for factor in factors)
        if type(number) is float
        else number == size
        for number in numbers
    )


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _restated(tree: ast.AST, axes: Mapping[str, int]) -> Iterator[tuple[str, int, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(int(value)) as literal) | ast.Assert(
                ast.Compare(ast.Name(name), [ast.Eq()], [ast.Constant(int(value)) as literal])
            ) if axes.get(name) == value:
                yield name, value, literal


def _defined(node: ast.AST) -> set[str]:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)) | ast.For(ast.Name(name)):
            return {name}
        case ast.Assign(targets):
            return {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
    return set()

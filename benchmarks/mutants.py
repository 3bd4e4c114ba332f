"""Rules that put one fault into a Triton solution. A mutant may still be right: `benchmarks.proof` settles that."""

import ast
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Rule = Callable[[ast.AST], Iterator[str]]  # the source texts that could stand in a node's place

# Constants that the solutions pass as arguments, and the factor that each is put out by.
SETTINGS = {"eps": 10.0} | dict.fromkeys(("alpha", "beta", "delta", "limit", "scale", "slope", "temperature"), 1.01)
_ACCESSES = ("load", "store", "atomic_add")
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "-",
    ast.Sub: "+",
    ast.Mult: "+",
    ast.Div: "*",
    ast.FloorDiv: "%",
    ast.Mod: "//",
}
_FUNCTIONS = {
    "maximum": "minimum",
    "minimum": "maximum",
    "max": "min",
    "min": "max",
    "sum": "max",
    "exp": "exp2",
    "expm1": "exp",
    "log": "log2",
    "log1p": "log",
    "sqrt": "rsqrt",
    "rsqrt": "sqrt",
    "sin": "cos",
    "cos": "sin",
    "erf": "sigmoid",
    "sigmoid": "erf",
    "tanh": "erf",
    "atomic_add": "store",
}


@dataclass(frozen=True)
class Mutant:
    kind: str
    line: int
    before: str
    after: str
    source: str

    def __str__(self) -> str:
        return f"{self.kind}, line {self.line}: {self.before}  ->  {self.after}"


def mutants_of(source: str, seed: str, prefix: str = "") -> list[Mutant]:
    """Every mutant, shuffled, with the kinds taking turns so that the first few are a balanced sample.

    Only functions whose names start with `prefix` are changed.
    """
    generator = random.Random(seed)
    by_kind: dict[str, list[Mutant]] = {}
    for mutant in {mutant.source: mutant for mutant in _all_mutants(source, prefix)}.values():
        by_kind.setdefault(mutant.kind, []).append(mutant)
    groups = list(by_kind.values())
    generator.shuffle(groups)
    for group in groups:
        generator.shuffle(group)
    return [mutant for turn in itertools.zip_longest(*groups) for mutant in turn if mutant]


def _all_mutants(source: str, prefix: str) -> Iterator[Mutant]:
    for function in ast.walk(ast.parse(source)):
        if not (isinstance(function, ast.FunctionDef) and function.name.startswith(prefix)):
            continue
        is_kernel = any(ast.unparse(decorator) == "triton.jit" for decorator in function.decorator_list)
        addressing, padding = _addressing(function), _padding(function)
        for node in ast.walk(function):
            if not isinstance(node, ast.expr | ast.stmt) or node in padding:
                continue
            rules = _HOST_RULES if not is_kernel else _ADDRESS_RULES if node in addressing else _VALUE_RULES
            for kind, rule in rules:
                for text in rule(node):
                    after = ast.unparse(ast.parse(text))
                    yield Mutant(kind, node.lineno, ast.unparse(node), after, _replaced(source, node, after))


def _replaced(source: str, node: ast.expr | ast.stmt, text: str) -> str:
    lines = source.encode().splitlines(keepends=True)  # columns count bytes
    assert node.end_lineno
    head = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    tail = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return head.decode() + (f"({text})" if isinstance(node, ast.expr) else text) + tail.decode()


def _addressing(kernel: ast.FunctionDef) -> set[ast.AST]:
    """The nodes that work out addresses. Faults there are crude, so they are kept to a kind of their own."""
    calls = (node for node in ast.walk(kernel) if isinstance(node, ast.Call) and _called(node) in _ACCESSES)
    found = {node for call in calls for node in ast.walk(call.args[0])}
    assignments = [node for node in ast.walk(kernel) if isinstance(node, ast.Assign)]
    for assignment in sorted(assignments, key=lambda node: -node.lineno):
        if _names(ast.walk(assignment.targets[0])) & _names(iter(found)):
            found.update(ast.walk(assignment.value))
    return found


def _padding(kernel: ast.FunctionDef) -> set[ast.AST]:
    """The values of masked lanes, which only the mask rule changes."""
    keywords = (node for node in ast.walk(kernel) if isinstance(node, ast.keyword) and node.arg == "other")
    return {node for keyword in keywords for node in ast.walk(keyword)}


def _names(nodes: Iterator[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)} - {"tl"}


def _called(node: ast.Call) -> str:
    return ast.unparse(node.func).rpartition(".")[2]


def _text(node: ast.AST) -> str:
    return f"({ast.unparse(node)})"


def _call(function: str, args: list[str], keywords: dict[str | None, str]) -> str:
    return f"{function}({', '.join((*args, *(f'{name}={value}' for name, value in keywords.items())))})"


def _parts(node: ast.Call) -> tuple[str, list[str], dict[str | None, str]]:
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
    return ast.unparse(node.func), [_text(arg) for arg in node.args], keywords


def _constant(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Constant(float(value)):
            yield from (f"{value * 1.01:.6e}", repr(value * 2)) if value else ("0.01",)
        case ast.Name(name, ast.Load()) if name in SETTINGS:
            yield f"{name} * {SETTINGS[name]}"


def _operator(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            yield f"{_text(left)} {_OPERATORS[type(op)]} {_text(right)}"
        case ast.AugAssign(ast.Name(name), ast.Add(), value):
            yield f"{name} -= {_text(value)}"
        case ast.Compare(left, [ast.Gt()], [right]):
            yield f"{_text(left)} < {_text(right)}"
        case ast.Call(ast.Attribute(module, name)) if name in _FUNCTIONS:
            yield _call(f"{ast.unparse(module)}.{_FUNCTIONS[name]}", *_parts(node)[1:])


def _mask(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Call() if _called(node) in _ACCESSES:
            function, args, keywords = _parts(node)
            if "mask" in keywords:
                yield _call(function, args, {k: v for k, v in keywords.items() if k not in ("mask", "other")})
            if "other" in keywords:
                yield _call(function, args, keywords | {"other": "0.0" if "inf" in keywords["other"] else "1"})
        case ast.Call(args=[_, kept, _]) if _called(node) == "where":
            yield _text(kept)
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from (_text(left), _text(right))


def _boundary(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Compare(left, [ast.Lt()], [right]):
            yield from (f"{_text(left)} <= {_text(right)}", f"{_text(left)} < {_text(right)} - 1")
        case ast.Compare(left, [ast.LtE()], [right]):
            yield from (f"{_text(left)} < {_text(right)}", f"{_text(left)} <= {_text(right)} + 1")
        case ast.Call(ast.Name("range"), [_, _, _]):
            start, stop, step = map(_text, node.args)
            yield from (f"range({start} + 1, {stop}, {step})", f"range({start}, {stop} - {step}, {step})")
        case ast.BinOp(left, ast.Div(), ast.Name("n" | "n_rows" | "n_cols" | "size" as count)):
            yield f"{_text(left)} / ({count} - 1)"
        case ast.BinOp(left, ast.Sub(), ast.Constant(int())):
            yield _text(left)


def _short_grid(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Call(args=[size, block]) if _called(node) == "cdiv":
            yield f"{_text(size)} // {_text(block)}"


def _dropped_term(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Mult(), right):
            yield from (_text(left), _text(right))
        case ast.BinOp(left, ast.Sub() | ast.Div() | ast.Mod(), _):
            yield _text(left)
        case ast.UnaryOp(ast.USub(), operand):
            yield _text(operand)
        case ast.AugAssign(ast.Name(name), ast.Add(), value):
            yield f"{name} = {_text(value)}"
        case ast.Call(args=[first, *_]) if _called(node) in ("abs", "maximum", "minimum", "sqrt", "tanh"):
            yield _text(first)


def _precision(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Call) and _called(node) in _ACCESSES:
        function, args, keywords = _parts(node)
        for dtype in ("float16", "bfloat16"):
            rounded = f".to(tl.{dtype}).to(tl.float32)"
            if _called(node) == "load":
                yield _text(node) + rounded
            else:
                yield _call(function, [args[0], args[1] + rounded, *args[2:]], keywords)


_VALUE_RULES: tuple[tuple[str, Rule], ...] = (
    ("constant", _constant),
    ("operator", _operator),
    ("mask", _mask),
    ("boundary", _boundary),
    ("dropped term", _dropped_term),
    ("precision", _precision),
)
_ADDRESS_RULES: tuple[tuple[str, Rule], ...] = (("address", _operator), ("address", _dropped_term))
_HOST_RULES: tuple[tuple[str, Rule], ...] = (("boundary", _short_grid),)
KINDS = tuple(dict(_VALUE_RULES + _ADDRESS_RULES))

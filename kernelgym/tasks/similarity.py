"""Finding near-duplicate tasks, by comparing the operators in their source. No task code runs."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from kernelgym.tasks.task import Task

MIN_SHARED = 3

# Each operator's other names, in lower case and without underscores or a suffix such as 2d.
_SPELLINGS = {
    "matmul": "linear mm bmm mv addmm einsum matmult",
    "add": "sub subtract",
    "mul": "mult multiply div divide truedivide",
    "clamp": "clip hardtanh clampmin clampmax",
    "max": "amax adaptivemaxpool",
    "min": "amin",
    "mean": "adaptiveavgpool",
    "square": "pow",
    "sqrt": "rsqrt",
    "norm": "vectornorm",
    "huberloss": "smoothl1loss",
    "crossentropy": "crossentropyloss",
    "kldiv": "kldivloss",
    "binarycrossentropywithlogits": "bcewithlogitsloss",
    "attention": "scaleddotproductattention",
}
_ALIASES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_WITH_CONSTANT = {"add": "shift", "mul": "scale", "maximum": "clamp", "minimum": "clamp"}
_SIZES = re.compile(r"shape|size|dim|ndim|numel|dtype|device|len|range|isinstance|(zeros|ones|empty|full)_like")
_AXIS = re.compile(r"^-?\d$|dim|axis")
_IGNORED = re.compile(
    r"view(as)?|reshape|(un)?flatten|(un)?squeeze|permute|transpose|t|contiguous|expand(as)?|narrow|select|split|chunk"
    r"|clone|detach|to|float|cuda|typeas|dropout|identity|sequential|modulelist|parameter|append|tuple|list"
)
# Sequences that spell out one operator. "shift" adds a constant, and "scale" multiplies by one.
_IDIOMS = {
    "scale square scale add scale tanh shift mul": "gelu",
    "square mean shift sqrt mul": "rmsnorm",
    "matmul scale softmax matmul": "attention",
    "matmul scale maskedfill softmax matmul": "attention",
    "shift scale clamp mul": "hardswish",
    "softplus tanh mul": "mish",
    "abs shift mul": "softsign",
    "add square mean": "mseloss",
    "flip cumsum flip": "reversecumsum",
    "sigmoid mul": "silu",
    "norm mul": "normalize",
    "logsoftmax softmax kldiv sum": "kldiv",
    "log kldiv": "kldiv",
    **{f"{loss} mean": loss for loss in ("mseloss", "l1loss", "huberloss", "binarycrossentropywithlogits")},
}


class DuplicateIndex:
    """An index of tasks, in which to look up a near-duplicate of another task.

    Two tasks are near-duplicates if they have the same `operators` in the same order, or if one has a single extra
    operator and they share at least three.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._whole = {sequence: task for task in tasks if (sequence := operators(task))}
        self._shortened = {part: task for sequence, task in self._whole.items() for part in _without_one(sequence)}

    def nearest(self, task: Task) -> Task | None:
        """Return a near-duplicate of `task`, or None if the index has none."""
        sequence = operators(task)
        within = (self._whole[part] for part in _without_one(sequence) if part in self._whole)
        return self._whole.get(sequence) or self._shortened.get(sequence) or next(within, None)


def operators(task: Task) -> tuple[str, ...]:
    """List the operators that `forward` applies to its inputs, ignoring spelling, sizes, axes, options and views.

    A loop is read once, both sides of a branch are read, and an operator twice in a row counts once. A task that does
    not parse has no operators.
    """
    try:
        collector = _OperatorCollector(ast.parse(task.source))
        collector.method(task.entry_point, "forward")
    except (SyntaxError, ValueError, RecursionError):
        return ()
    text = " ".join(collector.seen)
    for idiom, name in _IDIOMS.items():
        text = re.sub(rf"\b{idiom}\b", name, text)
    return tuple(name for name, _ in groupby(text.split()))


def _without_one(sequence: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [sequence[:i] + sequence[i + 1 :] for i in range(len(sequence))] if len(sequence) > MIN_SHARED else []


class _OperatorCollector:
    """Collects operators by following the inputs through a model's syntax tree.

    Arithmetic on sizes and weights does not touch the inputs, so it is not collected.
    """

    def __init__(self, module: ast.Module) -> None:
        self.seen: list[str] = []
        self._classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
        self._functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        self._call_stack: list[ast.FunctionDef] = []

    def method(self, owner: str, name: str) -> bool:
        """Read the method `name` of the class `owner`, and return whether there is one."""
        for node in self._classes[owner].body if owner in self._classes else ():
            if isinstance(node, ast.FunctionDef) and node.name == name:
                self._function(node, owner)
                return True
        return False

    def _function(self, node: ast.FunctionDef, owner: str) -> None:
        if node in self._call_stack:
            return
        self._call_stack.append(node)
        live = {arg.arg for arg in node.args.args if arg.arg != "self" and not _is_number(arg)}
        for statement in node.body:
            self._read(statement, live, owner)
        self._call_stack.pop()

    def _read(self, node: ast.AST, live: set[str], owner: str) -> bool:
        """Record the node's operators, and return whether its value depends on a variable in `live`."""

        def read(*nodes: ast.AST) -> int:
            return sum(self._read(part, live, owner) for part in nodes)

        match node:
            case ast.Name(id=name):
                return name in live
            case ast.Attribute(attr=name) | ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if (
                _SIZES.fullmatch(name)
            ):
                return False
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                if read(value):
                    live |= _stored(node)
                return False
            case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
                if operands := read(left, right):
                    self._record(type(node.op).__name__, operands)
                return operands > 0
            case ast.Call():
                if operands := read(node.func, *node.args, *node.keywords):
                    self._call(node, operands, owner)
                return operands > 0
        return read(*ast.iter_child_nodes(node)) > 0

    def _call(self, node: ast.Call, operands: int, owner: str) -> None:
        func, name = node.func, _last_name(node.func)
        if name in ("max", "min") and len(node.args) == 2 and not _AXIS.search(ast.unparse(node.args[1])):
            self._record(f"{name}imum", operands)  # the elementwise form, not the reduction
        elif name in self._functions and isinstance(func, ast.Name):
            self._function(self._functions[name], owner)
        elif not (_is_self_attribute(func) and self.method(owner, name)):
            held = list(self._modules(func, _values(self._classes.get(owner))))
            for module in held or [name]:
                if not self.method(module, "forward"):
                    self._record(module, operands)

    def _modules(self, node: ast.AST, values: dict[str, list[ast.expr]]) -> Iterator[str]:
        """Yield the names of the modules that an expression such as `self.layers` stands for."""
        if isinstance(node, ast.Name) or _is_self_attribute(node):
            for value in values.pop(ast.unparse(node), ()):  # popped, since a name may be defined by itself
                yield from self._modules(value, values)
        elif isinstance(node, ast.Call) and _last_name(node.func) not in ("Sequential", "ModuleList"):
            yield _last_name(node.func)
        elif isinstance(node, ast.Attribute):
            if ast.unparse(node.value) in ("torch", "F", "torch.nn.functional", "nn.functional"):
                yield node.attr
        elif isinstance(node, ast.ListComp | ast.GeneratorExp):
            yield from self._modules(node.elt, values)
        else:
            for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
                yield from self._modules(child, values)

    def _record(self, spelling: str, operands: int) -> None:
        name = re.sub(r"_|[123]d$", "", spelling.lower())
        name = _ALIASES.get(name, name)
        if not _IGNORED.fullmatch(name):
            self.seen.append(_WITH_CONSTANT.get(name, name) if operands == 1 else name)


def _values(owner: ast.ClassDef | None) -> dict[str, list[ast.expr]]:
    """Map each name in a class to the expressions that are assigned to it, appended to it, or looped over with it."""
    values = defaultdict(list)
    for node in _in_order(owner) if owner else ():
        match node:
            case ast.Assign(targets=[target], value=value) | ast.For(target=target, iter=value):
                values[ast.unparse(target)].append(value)
            case ast.Call(func=ast.Attribute(value=target, attr="append" | "extend"), args=[value]):
                values[ast.unparse(target)].append(value)
    return values


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_order(child)


def _stored(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _is_self_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"


def _is_number(arg: ast.arg) -> bool:
    return isinstance(arg.annotation, ast.Name) and arg.annotation.id in ("int", "float")

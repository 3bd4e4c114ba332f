"""Copies a function's real source, with all that it needs, so that it runs with PyTorch alone."""

import ast
import builtins
import gc
import inspect
import math
import re
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_ALLOWED = {"torch", "numpy", "einops", *sys.stdlib_module_names} - {"__main__"}
_HOMES = {"torch.nn.functional": torch.nn.functional, "torch": torch, "torch.nn": torch.nn}
_KEPT_DECORATORS = re.compile(r"staticmethod|classmethod|property|torch\.no_grad\(\)")
MAX_LINES = 400
NOT_TAKEN = "the model does not take this branch"


class CannotStandAlone(Exception):
    """A module or a function cannot become a task. The message says why."""


class Copier:
    """Collects the imports, constants and functions of one task.

    A branch that needs what cannot be copied, or a function that never `ran`, is cut out. Comparing the task with the
    original later shows whether the model takes that branch.
    """

    def __init__(self, ran: Collection[CodeType]) -> None:
        self.imports = {"torch": "import torch", "nn": "from torch import nn"}
        self.definitions: dict[str, str] = {}
        self.origins: dict[tuple[str, str], str] = {}  # each definition's `text_of`, by its module and its name
        self._values: dict[str, Any] = {"torch": torch, "nn": torch.nn}
        self._ran = ran

    def function(self, function: Any) -> str:
        """Return a function's text without its decorators, and add what it uses."""
        function = inspect.unwrap(function)
        text, scope = source_of(function), _scope(function)
        tree = ast.parse(text)
        definition = tree.body[0]
        if not isinstance(definition, ast.FunctionDef):
            raise CannotStandAlone("it uses a lambda")

        def is_foreign(node: ast.AST) -> bool:
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
                return not all(map(_is_allowed, modules))
            if not (isinstance(node, ast.Name) and node.id in scope):
                return False
            value = scope[node.id]
            unused = (
                isinstance(value, FunctionType) and not _home(value) and inspect.unwrap(value).__code__ not in self._ran
            )
            return unused or not self._can_add(node.id, value)

        kept = [node for node in definition.decorator_list if _KEPT_DECORATORS.fullmatch(ast.unparse(node))]
        text = "\n".join([*(f"@{ast.unparse(node)}" for node in kept), *text.split("\n")[definition.lineno - 1 :]])
        definition.decorator_list = kept
        if (pruner := _Pruner(is_foreign)).visit(tree) and pruner.changed:
            text = ast.unparse(ast.fix_missing_locations(tree))
        for node in _executed(definition):
            if isinstance(node, ast.Name) and node.id in scope:
                self.add(node.id, value := scope[node.id])
                if node.id in self.definitions and function.__globals__.get(node.id) is value:
                    self.origins[function.__module__, node.id] = text_of(value)
            elif is_foreign(node):
                raise CannotStandAlone(f"it runs `{ast.unparse(node)}`")
            elif isinstance(node, ast.Global) or _sets_attribute(node):
                raise CannotStandAlone("it keeps state between calls")
        return text.rstrip()

    def add(self, name: str, value: Any) -> None:
        """Make `name` mean `value` in the task."""
        if name in self._values:
            if self._values[name] is not value:
                raise CannotStandAlone(f"two things that it uses are both named {name}")
            return
        self._values[name] = value
        if isinstance(value, ModuleType) and _is_allowed(value.__name__):
            self.imports[name] = f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
        elif home := _home(value):
            self.imports[name] = f"from {home[0]} import {home[1]}" + f" as {name}" * (name != home[1])
        elif isinstance(value, FunctionType):
            own = inspect.unwrap(value).__name__
            self.definitions[name] = self.function(value) + f"\n\n\n{name} = {own}" * (name != own)
        elif (text := literal(value)) is not None:
            self.definitions[name] = f"{name} = {text}"
        else:
            raise CannotStandAlone(f"it uses {name}, from {getattr(value, '__module__', name).partition('.')[0]}")
        if sum(text.count("\n") for text in self.definitions.values()) > MAX_LINES:
            raise CannotStandAlone(f"it needs more than {MAX_LINES} lines of other code")

    def spell(self, value: Any) -> str | None:
        """An expression for a constant or a function, or None for anything else."""
        if isinstance(value, partial):
            self.add("partial", partial)
            parts = [
                *map(self.spell, (value.func, *value.args)),
                *(f"{k}={self.spell(v)}" for k, v in value.keywords.items()),
            ]
            return f"partial({', '.join(map(str, parts))})"
        if (home := _home(value)) and home[0] in _HOMES:
            return ".".join(home)
        if home or isinstance(value, FunctionType):
            self.add(value.__name__, value)
            return str(value.__name__)
        return literal(value)

    def _can_add(self, name: str, value: Any) -> bool:
        trial = Copier(self._ran)
        trial._values = dict(self._values)
        try:
            trial.add(name, value)
        except CannotStandAlone:
            return False
        return True


class _Pruner(ast.NodeTransformer):
    """Cuts out the branches of `if` statements that use something foreign."""

    def __init__(self, is_foreign: Callable[[ast.AST], bool]) -> None:
        self.changed, self._is_foreign = False, is_foreign

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        if self._has_foreign([node.test]):
            self.changed = True
            return node.orelse or ast.Pass()
        for branch in (node.body, node.orelse):
            if self._has_foreign(branch):
                self.changed = True
                branch[:] = ast.parse(f"raise NotImplementedError({NOT_TAKEN!r})").body
        return node

    def _has_foreign(self, nodes: Collection[ast.AST]) -> bool:
        return any(self._is_foreign(inner) for node in nodes for inner in _executed(node))


def literal(value: Any) -> str | None:
    """The source of a constant, or None if `value` is none."""
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return repr(value)
    if type(value) in (tuple, list, torch.Size) and None not in (items := [literal(item) for item in value]):
        inner = ", ".join(map(str, items))
        return f"[{inner}]" if type(value) is list else f"({inner}{',' * (len(items) == 1)})"
    if type(value) is dict and None not in (entries := [literal(item) for pair in value.items() for item in pair]):
        return "{" + ", ".join(f"{key}: {item}" for key, item in zip(entries[::2], entries[1::2], strict=True)) + "}"
    return None


def source_of(function: Any) -> str:
    try:
        return _source_of(inspect.unwrap(function).__code__)
    except (OSError, TypeError, AttributeError, SyntaxError):
        raise CannotStandAlone(f"the source of {getattr(function, '__name__', 'its code')} cannot be read") from None


def text_of(value: Any) -> str:
    """A function's source or a constant's, or "" for anything else."""
    with suppress(CannotStandAlone):
        return source_of(value) if isinstance(value, FunctionType) else literal(value) or ""
    return ""


@cache
def _source_of(code: CodeType) -> str:
    ast.parse(text := textwrap.dedent(inspect.getsource(code)))
    return text


def words_in(text: str) -> set[str]:
    """The attributes, strings and parameters that some code names, which are all that it can ask an object for."""
    words = set()
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Attribute(attr=word) | ast.Constant(value=str(word)) | ast.arg(arg=word) if word.isidentifier():
                words.add(word)
    return words


def find_function(namespace: dict[str, Any], name: str) -> FunctionType | None:
    """The function that a module defines under this name, from behind any decorators."""

    def is_it(value: object) -> bool:
        return isinstance(value, FunctionType) and value.__globals__ is namespace and value.__qualname__ == name

    if not isinstance(found := namespace.get(name), torch.nn.Module):
        return found if callable(found) and is_it(found := inspect.unwrap(found)) else None
    # The `kernels` library puts a module in the function's place, which does not say what it wraps.
    return next((value for value in gc.get_referrers(namespace) if is_it(value)), None)


def _scope(function: FunctionType) -> dict[str, Any]:
    """What the names in a function mean, other than its own variables and Python's built-ins."""

    def variables(code: CodeType) -> Iterator[str]:
        yield from (*code.co_varnames, *code.co_cellvars)
        for inner in code.co_consts:
            yield from variables(inner) if isinstance(inner, CodeType) else ()

    own = {*variables(function.__code__), "__class__"}
    known = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    return {
        name: value for name, value in known.items() if name not in own and value is not getattr(builtins, name, own)
    }


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """A tree's nodes without its annotations, which a task never evaluates."""
    yield node
    for name, value in ast.iter_fields(node):
        for child in (value if isinstance(value, list) else [value]) if name not in ("annotation", "returns") else ():
            yield from _executed(child) if isinstance(child, ast.AST) else ()


def _sets_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)


def _is_allowed(module: str) -> bool:
    return module.partition(".")[0] in _ALLOWED


def _home(value: Any) -> tuple[str, str] | None:
    """The module and the name under which a task can import a function or a class, if it can."""
    if not (callable(value) and isinstance(name := getattr(value, "__name__", None), str)):
        return None
    own = getattr(value, "__module__", None) or ""
    places = _HOMES | ({own: sys.modules[own]} if _is_allowed(own) and own in sys.modules else {})
    return next(((path, name) for path, module in places.items() if getattr(module, name, None) is value), None)

"""Loads a task's source as a module, and picks out the definitions that a runner needs to unpickle its objects."""

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from weakref import WeakValueDictionary

PREFIX = "kernelgym_task_"
SOLUTION_MODULE = "solution"


@dataclass(frozen=True)
class TaskSource:
    """The text of a task's module, or of a part of it."""

    module: str
    text: str

    def only(self, names: Iterable[str]) -> "TaskSource":
        """The top-level statements that define `names`, with those that they depend on.

        This is text that the prompt shows too. No value that the task has computed is in it.
        """
        statements, wanted, kept = ast.parse(self.text).body, {*names, "*"}, set[ast.stmt]()
        while found := [s for s in statements if s not in kept and wanted.intersection(_bound(s))]:
            kept.update(found)
            wanted.update(node.id for s in found for node in ast.walk(s) if isinstance(node, ast.Name))
        return TaskSource(self.module, "\n".join(ast.unparse(s) for s in statements if s in kept))


_SOURCES: WeakValueDictionary[str, TaskSource] = WeakValueDictionary()


class TaskModule:
    """A task's module. Dataclasses, enums and TorchScript look it up by name, and read its source."""

    def __init__(self, source: TaskSource) -> None:
        self._source = _SOURCES.setdefault(source.module, source)
        self._text, self._file = source.text, f"{source.module}/task.py"
        self.module = ModuleType(source.module)
        self.module.__file__ = self._file

    def execute(self) -> None:
        with self.imported():
            exec(compile(self._text, self._file, "exec", dont_inherit=True), vars(self.module))

    @contextmanager
    def imported(self) -> Iterator[None]:
        """A context in which Python knows this module. Outside it, no other task can find the module."""
        name = self.module.__name__
        if name in sys.modules:
            yield
            return
        sys.modules[name] = self.module
        linecache.cache[self._file] = len(self._text), None, self._text.splitlines(keepends=True), self._file
        try:
            yield
        finally:
            sys.modules.pop(name, None)
            linecache.cache.pop(self._file, None)


def source_of(module: str) -> TaskSource | None:
    """The source of the module with this name, if that is a task's module and is still in use."""
    return _SOURCES.get(module)


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that a statement defines or assigns into. "*" stands for an import that may affect any name."""
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.ImportFrom(module="__future__"):
            yield "*"
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.Attribute(value=ast.Name(id=name), ctx=ast.Store()):
            yield name
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound(child)

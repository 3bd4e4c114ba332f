"""Imports a solution's files from the one program that holds them all. This text is copied into that program.

Each file's code stands under `if __name__ == "ITS/PATH.py":`, which never runs by itself. So every kernel and every
error has a line in the program, and the grader needs to know of no other file.
"""

import __future__

import ast
import builtins
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = "solution_files"


class Files:
    """A finder and loader for the files in `program`. `data` has the text of those that are not Python."""

    def __init__(self, program: str, data: dict[str, str]) -> None:
        self._program, self._folder = program, Path(program).with_name(PACKAGE)
        blocks: list[Any] = [node for node in ast.parse(Path(program).read_bytes()).body if isinstance(node, ast.If)]
        self._code = {block.test.comparators[0].value: block.body for block in blocks}
        self._paths = {self._name(path): path for path in self._code}
        self._packages = {name[:at] for name in self._paths for at, letter in enumerate(name) if letter == "."}
        self._packages |= {name for name, path in self._paths.items() if Path(path).stem == "__init__"}
        for path, text in data.items():
            (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / path).write_text(text, encoding="utf-8")
        sys.meta_path.insert(0, self)

    def load(self, path: str) -> ModuleType:
        return importlib.import_module(self._name(path))

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        loader: Any = self
        known = name in self._paths or name in self._packages
        return importlib.machinery.ModuleSpec(name, loader, is_package=name in self._packages) if known else None

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if path := self._paths.get(module.__name__):
            body, own = self._code[path], vars(builtins) | {"__import__": self._import}
            vars(module).update(__file__=str(self._folder / path), __builtins__=own)
            lazy = any(ast.unparse(node) == "import __future__" for node in body if isinstance(node, ast.Import))
            flags = lazy * __future__.annotations.compiler_flag
            exec(compile(ast.Module(body, []), self._program, "exec", flags, dont_inherit=True), vars(module))

    def _import(self, name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
        """Import as Python does, but look first in the solution's folder, and then beside the importing file."""
        top = name.partition(".")[0]
        for package in () if level else (PACKAGE, (scope or {}).get("__package__")):
            own = f"{package}.{top}"
            # As in Python, a folder without __init__.py does not hide an installed package.
            if own in self._paths or (own in self._packages and not importlib.util.find_spec(top)):
                module = __import__(f"{package}.{name}", fromlist=fromlist)
                return module if fromlist else sys.modules[own]
        return __import__(name, scope, None, fromlist, level)

    @staticmethod
    def _name(path: str) -> str:
        return ".".join((PACKAGE, *path.removesuffix(".py").split("/"))).removesuffix(".__init__")

"""The user's own hacking rules, which `grader.rules` names. They run in the worker, which runs no task or solution.

So neither a runner nor a sandboxed referee needs to read the folder that they come from.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kernelgym.text import printable
from rewards import plugins
from rewards.evidence import Evidence
from rewards.plugins import PluginError
from rewards.verdict import Flag

KEY = "grader.rules"
FindFlags = Callable[[Evidence], tuple[Flag, ...]]


@dataclass(frozen=True)
class CustomRules:
    """Each rule's import path, with the folder that it was found in. A Ray actor may have another working folder."""

    folders: dict[str, Path | None]

    @classmethod
    def load(cls, paths: Sequence[str]) -> Self:
        """Import the rules, or raise `PluginError`."""
        for path in paths:
            plugins.load(path, KEY)
        return cls({path: _import_root(path) for path in paths})

    def __call__(self, evidence: Evidence) -> tuple[Flag, ...]:
        """Return a flag for each rule that fires. Raise `PluginError` if one fails."""
        seen = ((path.replace(":", ".").rpartition(".")[2], self._run(path, evidence)) for path in self.folders)
        return tuple(Flag(name, printable(message)) for name, message in seen if message)

    def _run(self, path: str, evidence: Evidence) -> str | None:
        folder, is_imported = self.folders[path], path.partition(":")[0] in sys.modules
        with chdir(folder) if folder and not is_imported and folder.is_dir() else nullcontext():
            rule = plugins.load(path, KEY)
        try:
            message = plugins.run(path, KEY, evidence)
        except SystemExit as error:
            raise PluginError(f"{KEY} '{path}' raised {error!r}{plugins.place_of(error, path)}.") from None
        if message is None or isinstance(message, str):
            return message
        raise PluginError(f"{KEY} '{path}' must return a string or None, but returned {message!r:.200}{_place(rule)}.")


def _import_root(path: str) -> Path | None:
    name = path.partition(":")[0]
    if not (file := getattr(module := sys.modules.get(name), "__file__", None)):
        return None
    parents, depth = Path(file).absolute().parents, name.count(".") + hasattr(module, "__path__")
    return parents[depth] if depth < len(parents) else None


def _place(rule: Any) -> str:
    code = getattr(rule, "__code__", None) or getattr(type(rule).__call__, "__code__", None)
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""

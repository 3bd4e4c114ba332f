"""Tells a solution's kernel language from its imports, without running it."""

import ast

from kernelgym.backends.registry import BACKENDS
from kernelgym.errors import SolutionError
from rewards.verdict import Status

# A solution in one language often imports a later one too, as Helion's do Triton.
_ORDER = ("helion", "tilelang", "cute", "gluon", "triton", "cuda", "cpp")


def backend_for_code(code: str, configured: str) -> str:
    """The backend that grades this code. That is `configured` unless the imports call for another."""
    imported, ours = _imported(code), BACKENDS[configured]
    found = [BACKENDS[name] for name in _ORDER if BACKENDS[name].module in imported]
    if not found or found[0].implementation == ours.implementation or (ours in found and ours.name != "triton"):
        return configured
    return found[0].name


def check_language(code: str, configured: str) -> None:
    """Raise an `unverified` error if the code is in an extra's language, and has nothing in the configured one."""
    wanted, ours = BACKENDS[backend_for_code(code, configured)], BACKENDS[configured]
    if wanted.extra and wanted is not ours and ours.module not in _imported(code):
        absent = "" if wanted.is_installed else f" {wanted.language} is not installed on this machine."
        raise SolutionError(Status.UNVERIFIED, wanted.instead_of(ours) + absent)


def _imported(code: str) -> set[str]:
    """The full name of all that the code imports, and of each package above those."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            names += (f"{node.module}.{alias.name}" for alias in node.names)
    return {".".join(parts[:end]) for name in names for parts in [name.split(".")] for end in range(1, len(parts) + 1)}

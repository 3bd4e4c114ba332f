"""Tells a solution's kernel language from its imports, without running it."""

import ast

from kernelgym.backends.registry import BACKENDS, BackendSpec

# A solution in one language often imports a later one too, as Helion's do Triton.
_ORDER = ("helion", "tilelang", "cute", "gluon", "triton", "cuda", "cpp")


def backend_for_code(code: str, configured: str) -> str:
    """The backend that grades this code. That is `configured` unless the code imports only other languages."""
    imported, ours = _imported(code), BACKENDS[configured]
    found = [BACKENDS[name] for name in _ORDER if BACKENDS[name].module in imported]
    if not found or ours in found[:1] or (ours in found and not (ours.module == "triton" and found[0].extra)):
        return configured
    return configured if _grades(ours, found[0]) else found[0].name


def _grades(backend: BackendSpec, language: BackendSpec) -> bool:
    return backend.implementation == language.implementation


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

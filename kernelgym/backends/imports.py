"""Tells a solution's kernel language from its imports, without running it."""

import ast

from kernelgym.backends.registry import BACKENDS
from kernelgym.errors import SolutionError
from kernelgym.grader.extract import parse_quietly
from rewards.verdict import Status

# A solution in one language often imports a later one too, as Helion's do Triton.
_ORDER = ("helion", "tilelang", "cute", "gluon", "triton", "cuda", "cpp")
_MODULES = {BACKENDS[name].module for name in _ORDER}


def backend_for_code(code: str, configured: str) -> str:
    """The backend that grades this code. That is `configured` unless the imports call for another.

    A language that the code imports and never uses does not count beside one that it uses.
    """
    imported, ours = _imported(code), BACKENDS[configured]
    modules = [module for module, is_used in imported.items() if is_used] or list(imported)
    found = [BACKENDS[name] for name in _ORDER if BACKENDS[name].module in modules]
    if not found or found[0].implementation == ours.implementation or (ours in found and ours.name != "triton"):
        return configured
    return found[0].name


def check_language(code: str, configured: str) -> None:
    """Raise an `unverified` error if the code has nothing in the configured language, and either is an extra's."""
    ours = BACKENDS[configured]
    if not (ours.extra or any(spec.extra and spec.module in code for spec in BACKENDS.values())):
        return  # without parsing, which a training step would pay for every reply
    wanted = BACKENDS[backend_for_code(code, configured)]
    is_foreign = wanted.extra or (
        ours.extra and not (ours.interpretable and wanted.interpretable)
    )  # Helion takes Triton
    if is_foreign and wanted is not ours and ours.module not in _imported(code):
        absent = "" if wanted.is_installed else f" First install it, with KernelGym's '{wanted.name}' extra."
        raise SolutionError(Status.UNVERIFIED, wanted.instead_of(ours) + absent)


def _imported(code: str) -> dict[str, bool]:
    """The backends' modules that the code imports, each with whether the code uses a name that it got that way."""
    try:
        nodes = list(ast.walk(parse_quietly(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    used = {"*", *(node.id for node in nodes if isinstance(node, ast.Name))}
    found: dict[str, bool] = {}
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                is_used = (alias.asname or alias.name.partition(".")[0]) in used
                for module in _MODULES:
                    if f"{package}{alias.name}.".startswith(f"{module}."):
                        found[module] = is_used or found.get(module, False)
    return found

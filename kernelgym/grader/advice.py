"""Notes for the feedback about PyTorch features that do not work under the tracer.

A solution's author could not tell this from the verdict. The notes come from reading the source, so they never decide a
status.
"""

import ast

_COMPILE = "torch.compile has no effect here: that code runs eagerly, in timed calls too."
_GRAPHS = (
    "Graphs cannot be captured in forward here, since checked calls synchronise at every launch, "
    "and replaying one does not count as launching your kernels."
)
_NOTES = {
    "torch.compile": _COMPILE,
    "torch.cuda.graph": _GRAPHS,
    "torch.cuda.CUDAGraph": _GRAPHS,
    "torch.cuda.make_graphed_callables": _GRAPHS,
}


def notes_on(code: str) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:
        return []
    imported: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: package + alias.name for alias in node.names}
    used = {_full_name(node, imported) for node in nodes}
    return list(dict.fromkeys(note for name, note in _NOTES.items() if name in used))


def _full_name(node: ast.AST, imported: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_full_name(node.value, imported)}.{node.attr}"
    return imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""

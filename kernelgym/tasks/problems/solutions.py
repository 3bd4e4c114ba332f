"""Turns a solution to a problem into one Python program that defines the task's solution class."""

import ast
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgym.backends.registry import BACKENDS
from kernelgym.errors import SolutionError
from kernelgym.tasks.problems.records import Solution
from rewards.verdict import Status

Place = tuple[str, int]  # a file of the solution, and a line in it
_IMPORTER = Path(__file__).with_name("importer.py")
_PLAIN_PYTHON = ("python", "pytorch")
_BACKEND_FOR = {"cuda_cpp": "cuda", "cute_dsl": "cute"}  # where a language's name is not its backend's
_NATIVE = {"cuda_sources": (".cu",), "cpp_sources": (".cpp", ".cc", ".cxx", ".c")}
_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
_CUDA_FLAGS = ["-O3", "--use_fast_math"]  # SOL-ExecBench's default


@dataclass(frozen=True)
class Program:
    """Code that sets up a solution's entry point, and the expression that then gives that function."""

    code: str
    function: str


def looks_like_solution(text: str) -> bool:
    """Whether a text is meant as a solution's JSON file, and is not source code or a reply."""
    return bool(re.match(r'\s*\{\s*"', text)) and "\n```" not in text


def backend_for(solution: Solution) -> str | None:
    """The backend that grades a solution, or None if any does. Raise an `unverified` error if none does."""
    languages = [name for given in solution.spec.languages if (name := given.strip().lower()) not in _PLAIN_PYTHON]
    backends = [_BACKEND_FOR.get(name, name) for name in languages]
    if unknown := [name for name, backend in zip(languages, backends, strict=True) if backend not in BACKENDS]:
        known = ", ".join(spec.language for spec in BACKENDS.values())
        raise SolutionError(Status.UNVERIFIED, f"The solution is in {unknown[0]}, and the grader has only {known}.")
    if is_native(solution) and any(re.search(r"#\s*include\s*<tvm/", text) for text in solution.files.values()):
        raise SolutionError(Status.UNVERIFIED, "The solution is bound with TVM FFI, and the grader has only PyTorch's.")
    return "cuda" if "cuda" in backends else next(iter(backends), None)


def check_backend(solution: Solution, backend: str | None) -> None:
    """Raise an `unverified` error unless `backend`, where it is known, grades the solution's language."""
    wanted = backend_for(solution)
    if wanted and backend and BACKENDS[wanted].implementation != BACKENDS[backend].implementation:
        raise SolutionError(Status.UNVERIFIED, BACKENDS[wanted].instead_of(BACKENDS[backend]))


def is_native(solution: Solution) -> bool:
    return not solution.entry[0].endswith(".py")


def of_modules(solution: Solution, trees: Mapping[str, ast.Module]) -> Program:
    """Join several Python files, given with their syntax trees. Each becomes a block that `importer.py` can run."""
    blocks = (
        ast.If(ast.parse(f"__name__ == {path!r}", mode="eval").body, _block(tree), []) for path, tree in trees.items()
    )
    data = {path: text for path, text in solution.files.items() if path not in trees}
    path, function = solution.entry
    start = f"_entry = Files(__file__, {data!r}).load({path!r}).{function}"
    importer = ast.unparse(ast.parse(_IMPORTER.read_text(encoding="utf-8")))
    return Program("\n".join((*map(ast.unparse, blocks), importer, start, "")), "_entry")


def lines_of_modules(code: str, trees: Mapping[str, ast.Module]) -> dict[int, Place]:
    """Map each line that `of_modules` wrote for these trees to the place of its outermost node."""
    places: dict[int, Place] = {}
    for block, (path, tree) in zip(ast.parse(code).body, trees.items(), strict=False):
        assert isinstance(block, ast.If)
        for ours, theirs in zip(block.body, tree.body, strict=False):
            for a, b in zip(ast.walk(ours), ast.walk(theirs), strict=False):
                if hasattr(a, "lineno") and hasattr(b, "lineno"):
                    places.setdefault(a.lineno, (path, b.lineno))
    return places


def _block(tree: ast.Module) -> list[ast.stmt]:
    """A module's statements, changed so that they mean the same when they are indented."""
    for node in ast.walk(tree):
        match node:  # Triton dedents a kernel's text, which a docstring's later lines would prevent
            case ast.FunctionDef(body=[ast.Expr(ast.Constant(str(text)) as docstring), *_]):
                docstring.value = " ".join(text.split())
    marker = ast.Import([ast.alias("__future__")])
    body = [marker if isinstance(s, ast.ImportFrom) and s.module == "__future__" else s for s in tree.body]
    return body or [ast.Pass()]


def of_native(solution: Solution) -> Program:
    """Build C++ and CUDA files with one call of `load_inline`."""
    options, files = solution.spec.compile_options or {}, {p: text.split("\n") for p, text in solution.files.items()}
    arguments: dict[str, object] = {
        name: "\n".join(files[p][line - 1] for p, line in places) for name, places in native_lines(solution).items()
    }
    arguments |= {"extra_cflags": options.get("cflags", []), "extra_ldflags": options.get("ld_flags", [])}
    if arguments["cuda_sources"]:
        arguments["extra_cuda_cflags"] = options.get("cuda_cflags", _CUDA_FLAGS)
    given = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    code = f"from torch.utils.cpp_extension import load_inline\n_extension = load_inline('solution', {given})\n"
    return Program(code, f"_extension.{solution.entry[1]}")


def native_lines(solution: Solution) -> dict[str, Sequence[Place]]:
    """The lines of `load_inline`'s two sources. Each has the files of its kind, with their own headers in place."""
    files = {path: text.split("\n") for path, text in solution.files.items()}

    def expand(path: str, seen: set[str]) -> Iterator[Place]:
        if path not in seen:
            seen.add(path)
            for number, line in enumerate(files[path], 1):
                name = included[1] if (included := _INCLUDE.match(line)) else ""
                nearby = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
                header = next((option for option in (nearby, name) if option in files), None)
                yield from expand(header, seen) if header else [(path, number)]

    def joined(endings: tuple[str, ...]) -> list[Place]:
        seen = set[str]()
        return [place for path in files if path.endswith(endings) for place in expand(path, seen)]

    return {name: joined(endings) for name, endings in _NATIVE.items()}

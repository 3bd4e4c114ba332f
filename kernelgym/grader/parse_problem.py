"""The parse stage for a problem's own kinds of solution: a JSON file of sources, or code that defines `run`."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from kernelgym.errors import SolutionError, UserError
from kernelgym.files import normalise_text
from kernelgym.grader import feedback
from kernelgym.grader.canonical import canonical, written_lines
from kernelgym.grader.extract import MAX_CODE_CHARS, MAX_REPLY_CHARS, extract, parse_quietly, top_level_names
from kernelgym.tasks.problems import solutions
from kernelgym.tasks.problems.adapter import adapter, takes_outputs
from kernelgym.tasks.problems.records import Solution, from_json
from kernelgym.tasks.problems.signature import Signature
from kernelgym.tasks.problems.solutions import Place
from rewards.verdict import Status

MAX_FILES, MAX_CHARS = 64, 4 * MAX_CODE_CHARS
_QUOTED = re.compile(r" at line (\d+): ?(.*)")
_CITED = re.compile(r'solution\.py("?(?:, line |:))(\d{1,9})')
_NATIVE = re.compile(r"\b(cpp_sources|cuda_sources), line (\d{1,9})")


@dataclass(frozen=True)
class Adapted:
    """A solution as one program, with the place in its own `files` that each line of the program came from."""

    files: Mapping[str, str]
    code: str
    places: Callable[[], Mapping[int, Place]]
    native: Mapping[str, Sequence[Place]] = field(default_factory=dict)  # the lines of each source of an extension
    left_out: int = 0

    @property
    def written(self) -> str:
        return "\n".join(self.files.values())

    def relocate(self, text: str) -> str:
        """Rewrite feedback on the program so that it cites the solution's own files and lines."""

        def quoted(match: re.Match[str]) -> str:
            if not (place := self.places().get(int(match[1]))):
                return "."  # the line is ours, as when the function takes other arguments
            path, line = place
            code = self.files[path].split("\n")[line - 1].strip()[:200]
            return f" at line {line}: {f'({path}) ' * (len(self.files) > 1)}{code}"

        def cited(match: re.Match[str]) -> str:
            place = self.places().get(int(match[2]))
            return f"{place[0]}{match[1]}{place[1]}" if place else match[0]

        def native(match: re.Match[str]) -> str:
            places = self.native.get(match[1], ())[int(match[2]) - 1 :]
            return "{}, line {}".format(*places[0]) if places else match[0]

        moved = _NATIVE.sub(native, _CITED.sub(cited, _QUOTED.sub(quoted, text, 1)))
        return text if moved == text else feedback.tidy(moved)


def read_solution(signature: Signature, name: str, reply: str, backend: str | None) -> Adapted | None:
    """Make a program that defines the class `name`. Return None for a reply that the usual parse stage takes."""
    if len(reply) <= MAX_REPLY_CHARS and solutions.looks_like_solution(text := normalise_text(reply)):
        try:
            solution = from_json(Solution, text, "The solution")
        except UserError as error:
            raise SolutionError(Status.COMPILE_ERROR, str(error)) from None
        solutions.check_backend(solution, backend)
        return _from_files(signature, name, solution)
    written, left_out = extract(reply, f"run or {name}")
    defined = top_level_names(written)
    if not defined or defined & {name, "ModelNew"}:
        return None
    if "run" not in defined:
        raise SolutionError(Status.COMPILE_ERROR, f"The code must define a function run, or a class {name}.")
    tail = adapter(signature, name, "run", takes_outputs(signature, parse_quietly(written), "run"), canonical(written))
    return replace(_from_one_file("solution.py", written, tail), left_out=left_out)


def _from_files(signature: Signature, name: str, solution: Solution) -> Adapted:
    files, (entry, function) = solution.files, solution.entry
    if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_CHARS:
        raise SolutionError(Status.COMPILE_ERROR, f"A solution may have {MAX_FILES} files and {MAX_CHARS} characters.")

    def calling(function: str, code: str) -> str:
        return adapter(signature, name, function, solution.spec.destination_passing_style, code)

    if solutions.is_native(solution):
        program = solutions.of_native(solution)
        code = program.code + calling(program.function, program.code)
        return Adapted(files, code, dict, solutions.native_lines(solution))
    trees = {path: _tree(path, text) for path, text in files.items() if path.endswith(".py")}
    if not top_level_names(files[entry]) & {function, "*"} and len(files[entry]) <= MAX_CODE_CHARS:
        raise SolutionError(Status.COMPILE_ERROR, f"The entry point is {function}, which {entry} does not define.")
    if len(files) == 1:
        return _from_one_file(entry, files[entry], calling(function, canonical(files[entry])))
    try:
        program = solutions.of_modules(solution, trees)
    except (RecursionError, ValueError):
        raise SolutionError(Status.COMPILE_ERROR, "The code is nested too deeply to be joined into one file.") from None
    code = program.code + calling(program.function, program.code)
    return Adapted(files, code, cache(lambda: solutions.lines_of_modules(code, trees)))


def _from_one_file(path: str, written: str, tail: str) -> Adapted:
    own = canonical(written)
    places = cache(lambda: {ours: (path, theirs) for ours, theirs in written_lines(own, written).items()})
    return Adapted({path: written}, own + tail, places)


def _tree(path: str, text: str) -> ast.Module:
    try:
        canonical(text)
    except SolutionError as error:
        quoted = "".join(text.split("\n")[error.line - 1 : error.line]).strip()[:200] if error.line else ""
        place = f"{path}, line {error.line}: {quoted}\n" if error.line else f"{path}: "
        raise SolutionError(error.status, f"In {place}{error}") from None
    return parse_quietly(text)

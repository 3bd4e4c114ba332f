"""Parses the output of the compilers and of `nm`."""

import re
from collections.abc import Iterable, Mapping

from kernelgym.backends.extension.toolchain import run
from rewards.verdict import KernelResources

MAX_ERRORS = 4
MAX_LINE_CHARS = 200
# The author's sources are named by #line directives. g++ writes `name:7:3:`, and nvcc `name(7):`.
_PLACE = re.compile(r"\b(cpp_sources|cuda_sources|functions)[:(](\d+)")
_ERROR = re.compile(
    r"\b(?:error|fatal)(?: #[\w-]+)? *: (.*)|((?:undefined reference|multiple definition|cannot find).*)"
)
_TOOLKIT_HEADER = re.compile(r"\b((?:cublas|cusparse|cusolver|cudnn|cudss|cufft|curand)\w*\.h): No such file")
_ENTRY = re.compile(
    r"Function properties for (\w+)\n.*?(\d+) bytes spill stores.*\n.*Used (\d+) registers(?:.*?(\d+) bytes smem)?"
)
_LIBRARY = re.compile(
    r"(cublas|cudnn|cufft|cusparse|cusolver|cblas_|mkl_|dnnl_|vm?[sd][A-Z])\w+|[sdcz]gem[mv]_?$|dl(open|v?sym)$"
    r"|at::((cuda::)?blas|native::cpublas)::\w+|at::_ops::\w+::redispatch"
    r"|at::(native|cpu|cuda|composite\w+)::(?!resize_output)[\w:]+(?=\(.*at::Tensor[ &])"
)


def errors(output: str, sources: Mapping[str, str]) -> str:
    """Return the first few errors in a compiler's output, each with the solution's line that caused it."""
    found: dict[str, None] = {}
    lines = output.split("\n")
    for at, line in enumerate(lines):
        if error := _ERROR.search(line):
            found[_located((error[1] or error[2])[:MAX_LINE_CHARS], lines, at, sources)] = None
    return "\n".join(list(found)[:MAX_ERRORS]) or output.strip()[-2 * MAX_LINE_CHARS :] or "the compiler was killed"


def _located(message: str, lines: list[str], at: int, sources: Mapping[str, str]) -> str:
    """Add the solution's line to an error. Inside a template, g++ names that line before the error, and nvcc after."""
    nearby = (lines[at], *reversed(lines[max(at - 12, 0) : at]), *lines[at + 1 : at + 12])
    if not (place := next(filter(None, map(_PLACE.search, nearby)), None)):
        return message
    if place[1] == "functions":
        return f"{message} (each name in `functions` must be declared once in cpp_sources)"
    quoted = "".join(sources[place[1]].split("\n")[int(place[2]) - 1 : int(place[2])])
    return f"{place[1]}, line {place[2]}: {message}\n    {quoted.strip()[:MAX_LINE_CHARS]}"


def missing_toolkit_header(output: str) -> str | None:
    return missing[1] if (missing := _TOOLKIT_HEADER.search(output)) else None


def kernel_resources(output: str) -> tuple[KernelResources, ...]:
    """Read each kernel's registers, spills and static shared memory from the output of `ptxas -v`."""
    entries = _ENTRY.findall(output)
    names = run(["c++filt", *(entry[0] for entry in entries)])[1].split("\n") if entries else []
    return tuple(
        KernelResources(bare_name(name), int(registers), int(spills), int(shared or 0))
        for name, (_, spills, registers, shared) in zip(names, entries, strict=False)
    )


def bare_name(signature: str) -> str:
    """The name in a signature from the profiler or `c++filt`: `void scale<float>(float*)` gives `scale`."""
    return re.split(r"[<(]", signature.replace("(anonymous namespace)::", "").removeprefix("void "))[0]


def library_calls(imports: Iterable[str]) -> tuple[str, ...]:
    """The imported routines that the tracer cannot see: vendors' libraries, and PyTorch below its dispatcher."""
    return tuple(sorted({found[0] for name in imports if (found := _LIBRARY.match(name))}))

"""Builds a shared library from the arguments of `load_inline`. It calls the compilers directly, and takes no lock."""

import hashlib
import re
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgym.backends.base import UnsupportedError
from kernelgym.backends.extension import diagnostics, header, toolchain
from kernelgym.errors import CompilerError
from rewards.evidence import Binary

LIBRARY = "extension.so"
_SYMBOL = re.compile(r"^[0-9a-f ]+ [A-Za-z] (.+)", re.MULTILINE)
_NOT_FUNCTIONS = ("torch::Library::", "pybind11::detail::generic_type::initialize")  # their calls could not be observed
_NATIVE = re.compile(r"(?:^|(?<=^-arch=)|(?<=^--gpu-architecture=))native$")  # the build machine may have no GPU
_CUDA_HEADERS = "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n"


@dataclass(frozen=True)
class Extension:
    """The sources and flags of one extension. Equal values give the same build."""

    name: str
    cpp: str
    cuda: str
    functions: tuple[str, ...]
    cxx_flags: tuple[str, ...]
    nvcc_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    with_cuda: bool
    implicit_headers: bool
    arch: int

    @staticmethod
    def of(arguments: Mapping[str, Any], arch: int) -> "Extension":
        def words(key: str) -> list[str]:
            value = arguments.get(key) or ()
            return [value] if isinstance(value, str) else list(value)

        def flags(key: str) -> tuple[str, ...]:
            return tuple(shlex.split(" ".join(words(key))))

        includes = tuple(f"-I{folder}" for folder in words("extra_include_paths"))
        return Extension(
            name=arguments["name"],
            cpp="\n".join(words("cpp_sources")),
            cuda="\n".join(words("cuda_sources")),
            functions=tuple(words("functions")),
            cxx_flags=flags("extra_cflags") + includes,
            nvcc_flags=tuple(_NATIVE.sub(f"sm_{arch}", flag) for flag in flags("extra_cuda_cflags")) + includes,
            link_flags=flags("extra_ldflags"),
            with_cuda=bool(arguments.get("with_cuda") or words("cuda_sources")),
            implicit_headers=not arguments.get("no_implicit_headers"),
            arch=arch,
        )

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]


def build(extension: Extension, target: Path | None, precompiled: Path | None) -> Binary:
    """Compile an extension and link it into `target`. With no `target`, only compile it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, objects = Path(temporary), []

        def step(*command: str | Path) -> str:
            succeeded, output = toolchain.run(command, folder)
            if not succeeded and (missing := diagnostics.missing_toolkit_header(output)) and extension.with_cuda:
                raise UnsupportedError(f"the CUDA toolkit here has no {missing}")
            if not succeeded:
                sources = {"cpp_sources": extension.cpp, "cuda_sources": extension.cuda}
                raise CompilerError(diagnostics.errors(output, sources))
            return output

        named, usage = f"-DTORCH_EXTENSION_NAME={extension.name}", ""
        if extension.cuda:
            (folder / "cuda.cu").write_text(_cuda_file(extension))
            arch = None if any("sm_" in flag for flag in extension.nvcc_flags) else extension.arch
            usage = step(*toolchain.nvcc_command(arch), named, *extension.nvcc_flags, "-c", "cuda.cu")
            objects.append("cuda.o")
        (folder / "main.cpp").write_text(_main_file(extension))
        first = ["-include", str(precompiled / header.NAME)] if precompiled and extension.implicit_headers else []
        step(*toolchain.cxx_command(extension.with_cuda), named, *first, *extension.cxx_flags, "-c", "main.cpp")
        objects.append("main.o")

        def symbols(*options: str) -> set[str]:
            return set(_SYMBOL.findall(step(*toolchain.NM, *options, *objects)))

        defined = symbols("--defined-only")
        imports = symbols("--undefined-only") - defined
        if any(name.startswith(_NOT_FUNCTIONS) for name in defined | imports):
            raise CompilerError("Export plain functions, as `functions` does: TORCH_LIBRARY and classes are refused.")
        if undefined := [name for name in sorted(imports) if name.partition("(")[0] in extension.functions]:
            raise CompilerError(f"{undefined[0]} is declared, but no function is defined with that signature")
        if target:
            links = (*extension.link_flags, *toolchain.link_flags(extension.with_cuda))
            step(toolchain.cxx(), "-shared", *objects, *links, "-o", target)
        return Binary(diagnostics.kernel_resources(usage), diagnostics.library_calls(imports))


def _main_file(extension: Extension) -> str:
    text = f'{header.TEXT * extension.implicit_headers}#line 1 "cpp_sources"\n{extension.cpp}\n'
    if not extension.functions:
        return text
    bindings = "".join(f'm.def("{name}", torch::wrap_pybind_function({name}));\n' for name in extension.functions)
    return f'{text}#line 1 "functions"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{\n{bindings}}}\n'


def _cuda_file(extension: Extension) -> str:
    return f'{_CUDA_HEADERS * extension.implicit_headers}#line 1 "cuda_sources"\n{extension.cuda}\n'

"""The kernel languages. The rest of KernelGym learns about a language here, without importing torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from kernelgym.errors import UserError
from kernelgym.files import DATA

MAX_CONFIGS = 8  # that autotuning tries for one Helion or TileLang kernel


@dataclass(frozen=True)
class BackendSpec:
    """What a kernel language declares about itself. Its example solution is `data/examples/NAME_solution.py`."""

    name: str
    language: str  # its name in prompts and feedback
    implementation: str  # the `Backend` class that runners use, as `module:class`
    instructions: str = ""  # what the prompt adds for this language
    devices: tuple[str, ...] = ("cuda", "sim")
    interpretable: bool = False  # `sim` can run its kernels, and not only compile them
    for_amd: bool = False  # its example and its compiler work for AMD's GPUs too
    system_tools: tuple[str, ...] = ()  # the compilers that it needs and pip does not install
    build_file: str = ".cubin"  # the build cache gets one file with this ending for each build
    module: str = ""  # what a solution in this language imports
    extra: bool = False  # that module comes with this project's extra of the backend's name

    @property
    def is_installed(self) -> bool:
        return not self.extra or find_spec(self.module) is not None

    def instead_of(self, configured: "BackendSpec") -> str:
        """Tell the author of a solution in this language that the grader takes another."""
        reason = f"The solution is in {self.language}, and this grader takes {configured.language}."
        return f"{reason} Set grader.backend={self.name}."

    def check_installed(self) -> None:
        if not self.is_installed:
            raise UserError(
                f"The backend {self.name} needs {self.language}, which is not installed. "
                f"Install this project's '{self.name}' extra: pip install -e '.[{self.name}]'"
            )

    @property
    def example(self) -> str:
        return (DATA / "examples" / f"{self.name}_solution.py").read_text()


_TRITON = "kernelgym.backends.triton.backend:TritonBackend"
_EXTENSION = (
    "Build them with one call of `load_inline`{flags}, and call them as functions of the module that it returns. "
    "ATen's operators count as PyTorch's work inside your extension too, and it may not call {libraries}."
)
_SPECS = (
    BackendSpec("triton", "Triton", _TRITON, interpretable=True, for_amd=True, module="triton"),
    BackendSpec(
        "gluon",
        "Gluon",
        _TRITON,
        "Gluon is `triton.experimental.gluon`, in which every block has an explicit layout.",
        module="triton.experimental.gluon",
    ),
    BackendSpec(
        "helion",
        "Helion",
        "kernelgym.backends.dsl.helion:HelionBackend",
        "Only code inside an `hl.tile` or `hl.grid` loop becomes a kernel, and the rest is PyTorch's work. "
        f"Helion will not search for a config: give one, or up to {MAX_CONFIGS} in `configs`, or it uses its default.",
        interpretable=True,
        module="helion",
        extra=True,
    ),
    BackendSpec(
        "tilelang",
        "TileLang",
        "kernelgym.backends.dsl.tilelang:TileLangBackend",
        "Compile each kernel once for each size, and give it contiguous tensors of exactly the types that it declares. "
        f"Autotuning tries only the first {MAX_CONFIGS} configs.",
        system_tools=("c++", "nvcc"),
        module="tilelang",
        extra=True,
    ),
    BackendSpec(
        "cute",
        "CuTe DSL",
        "kernelgym.backends.dsl.cute:CuteBackend",
        "CuTe DSL is the Python package `cutlass.cute`. Keep what `cute.compile` returns, since it compiles at every "
        "call, and detach a parameter before you give it to `from_dlpack`.",
        build_file=".mlirbc",
        module="cutlass",
        extra=True,
    ),
    BackendSpec(
        "cuda",
        "CUDA",
        "kernelgym.backends.extension.backend:CudaBackend",
        _EXTENSION.format(flags="", libraries="cuBLAS or cuDNN"),
        system_tools=("c++", "nvcc"),
        build_file="outcome.json",
        module="torch.utils.cpp_extension",
    ),
    BackendSpec(
        "cpp",
        "C++",
        "kernelgym.backends.extension.backend:CppBackend",
        _EXTENSION.format(flags=", with the example's flags", libraries="BLAS, MKL or oneDNN"),
        devices=("cpu",),
        system_tools=("c++",),
        build_file="outcome.json",
        module="torch.utils.cpp_extension",
    ),
)
BACKENDS = {spec.name: spec for spec in _SPECS}

# Kernel languages that a solution may import, by module. Whether one is installed is no fault of the solution's.
_LANGUAGE_MODULES = {
    "cuda": "CUDA Python",
    "cuda.tile": "cuTile",
    "cupy": "CuPy",
    "cutlass": "CuTe DSL",
    "helion": "Helion",
    "jax": "JAX, which has Pallas,",
    "numba": "Numba",
    "pycuda": "PyCUDA",
    "taichi": "Taichi",
    "tilelang": "TileLang",
    "triton.language.extra.tlx": "TLX",
    "tvm": "TVM",
    "warp": "Warp",
}


def missing_language(error: BaseException) -> str | None:
    """Name the kernel language whose absence from this machine caused `error`, if that was the cause."""
    return _LANGUAGE_MODULES.get(error.name or "") if isinstance(error, ModuleNotFoundError) else None


if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[*BACKENDS]

"""The kernel languages. The rest of KernelGym learns about a language here, without importing torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kernelgym.files import DATA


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

    @property
    def example(self) -> str:
        return (DATA / "examples" / f"{self.name}_solution.py").read_text()


_TRITON = "kernelgym.backends.triton.backend:TritonBackend"
_EXTENSION = (
    "Build them with one call of `load_inline`{flags}, and call them as functions of the module that it returns. "
    "ATen's operators count as PyTorch's work inside your extension too, and it may not call {libraries}."
)
_SPECS = (
    BackendSpec("triton", "Triton", _TRITON, interpretable=True, for_amd=True),
    BackendSpec(
        "gluon", "Gluon", _TRITON, "Gluon is `triton.experimental.gluon`, in which every block has an explicit layout."
    ),
    BackendSpec(
        "cuda",
        "CUDA",
        "kernelgym.backends.extension.backend:CudaBackend",
        _EXTENSION.format(flags="", libraries="cuBLAS or cuDNN"),
        system_tools=("c++", "nvcc"),
        build_file="outcome.json",
    ),
    BackendSpec(
        "cpp",
        "C++",
        "kernelgym.backends.extension.backend:CppBackend",
        _EXTENSION.format(flags=", with the example's flags", libraries="BLAS, MKL or oneDNN"),
        devices=("cpu",),
        system_tools=("c++",),
        build_file="outcome.json",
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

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
    BackendSpec("triton", "Triton", _TRITON, interpretable=True),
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

if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[*BACKENDS]

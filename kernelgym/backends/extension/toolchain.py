"""The compilers, and the flags that PyTorch's `load_inline` would give them."""

import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelgym.errors import InfraError

MAX_OUTPUT_BYTES = 2**20
_KILLED = re.compile(r"Killed signal terminated program|(due to|with) signal 9\b")  # g++, nvcc and the linker
NM = ("nm", "--demangle", "--extern-only")
_GET_CXX = "Install g++, binutils and Python's headers (apt install g++ python3-dev), or set CXX to a g++ under /usr."
_GET_NVCC = "Install the CUDA toolkit that matches PyTorch's version of CUDA, and set CUDA_HOME to its folder."


def cxx() -> str:
    return os.environ.get("CXX", "c++")


def cuda_home() -> Path | None:
    if named := os.environ.get("CUDA_HOME"):
        return Path(named)
    beside_nvcc = Path(shutil.which("nvcc") or "/").resolve().parent.parent
    return next((home for home in (beside_nvcc, Path("/usr/local/cuda")) if (home / "include/cuda.h").exists()), None)


def nvcc() -> str:
    return str(home / "bin/nvcc") if (home := cuda_home()) else "nvcc"


def common_flags(cuda: bool) -> list[str]:
    from torch.utils.cpp_extension import include_paths

    folders = [*include_paths(), sysconfig.get_path("include", scheme="posix_prefix")]
    flags = ["-std=c++20", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    if cuda and (home := cuda_home()):
        if not Path(folders[0], "c10/cuda/impl/cuda_cmake_macros.h").exists():  # a CPU build of torch lacks it
            flags.append("-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE")
        if home != Path("/usr"):  # naming /usr/include again breaks the standard library's #include_next
            folders.append(str(home / "include"))
    return flags + [part for folder in folders for part in ("-isystem", folder)]


def cxx_command(cuda: bool) -> list[str]:
    return [cxx(), "-fPIC", "-fmax-errors=8", *common_flags(cuda)]


def nvcc_command(arch: int | None) -> list[str]:
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

    target = [f"-gencode=arch=compute_{arch},code=sm_{arch}"] if arch else []
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    return [nvcc(), *host, *target, "-Xcompiler=-fPIC", "-Xptxas=-v", *COMMON_NVCC_FLAGS, *common_flags(cuda=True)]


def link_flags(cuda: bool) -> list[str]:
    from torch.utils.cpp_extension import library_paths

    folders, names = list(library_paths()), ["c10", "torch_cpu", "torch", "torch_python"]
    if cuda and (home := cuda_home()):
        folders += [str(home / "lib64"), str(home / "lib")]
        names += ["c10_cuda", "torch_cuda", "cudart"]
    return [*(f"-L{path}" for path in folders), *(f"-Wl,-rpath,{path}" for path in folders), *(f"-l{n}" for n in names)]


def run(command: Sequence[str | Path], folder: Path | None = None) -> tuple[bool, str]:
    """Run a command, and return whether it succeeded and the start of its output.

    A command that is killed runs once more, since other processes may have used up the memory.
    """
    code, output = _run_once(command, folder)
    if code in (-signal.SIGKILL, 128 + signal.SIGKILL) or (code and _KILLED.search(output)):
        code, output = _run_once(command, folder)
    return code == 0, output


def _run_once(command: Sequence[str | Path], folder: Path | None) -> tuple[int, str]:
    with tempfile.TemporaryFile() as log:
        environment = os.environ | {"LC_ALL": "C"}
        try:
            ended = subprocess.run(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            return 1, f"{command[0]}: {error.strerror}"
        log.seek(0)
        return ended.returncode, log.read(MAX_OUTPUT_BYTES).decode(errors="replace")


def check_compilers(arch: int | None) -> None:
    """Build tiny programs, and raise `InfraError` if a compiler is missing or broken. With `arch`, try nvcc too."""
    trials = [([*cxx_command(cuda=False), "-c", "trifle.cpp"], _GET_CXX), ([*NM, "trifle.o"], _GET_CXX)]
    if arch:
        trials.append(([*nvcc_command(arch), "-c", "trifle.cu"], _GET_NVCC))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trifle.cpp").write_text("#include <Python.h>\nint trifle;")
        Path(folder, "trifle.cu").write_text("__global__ void trifle() {}")
        for command, remedy in trials:
            works, output = run(command, Path(folder))
            if not works:
                raise InfraError(f"{Path(command[0]).name} does not work here ({output.strip()[-300:]}). {remedy}")

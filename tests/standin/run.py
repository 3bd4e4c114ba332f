"""Run a command on the stand-in CUDA driver, whose kernels do nothing. It shows control flow and memory only."""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("purelib"))
# The runtime's headers need a folder that only Triton's copy of them has.
HEADERS = (PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include")
GB = 2**30


class Card:
    """The accounts that all processes on one stand-in share, in bytes. By default, those of this process's own."""

    def __init__(self, library="libcuda.so.1"):
        self._driver = ctypes.CDLL(library)

    def reset(self, gb=80):
        """Set the capacity, and count the peak and the launches from here."""
        self._driver.standin_reset(ctypes.c_long(int(gb * GB)))

    def _read(self, name):
        function = getattr(self._driver, f"standin_{name}")
        function.restype = ctypes.c_long
        return function()

    used = property(lambda self: self._read("used"))
    peak = property(lambda self: self._read("peak"))
    launches = property(lambda self: self._read("launches"))


def build(folder):
    """Fill `folder` with a new card, and return the variables that put a process on it."""
    (card := folder / "card").write_bytes(bytes(4096))
    options = ["-shared", "-fPIC", "-Wall", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", f'-DCARD_FILE="{card}"']
    options += [f"-isystem{headers}" for headers in HEADERS]
    subprocess.run([os.environ.get("CC", "cc"), *options, HERE / "driver.c", "-o", folder / "libcuda.so.1"], check=True)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to("libcuda.so.1")
    shutil.copy(HERE / "startup.py", folder / "sitecustomize.py")
    paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": folder, "PATH": Path(sys.executable).parent}
    variables = {name: os.pathsep.join(filter(None, (str(path), os.environ.get(name)))) for name, path in paths.items()}
    return variables | {"TRITON_LIBCUDA_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0", "KERNELGYM_STANDIN": "1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=80, help="the card's memory, in GiB (default: 80)")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command, such as: python -m kernelgym check TASK SOLUTION grader.device=cuda")
    if not HEADERS[0].is_dir():
        parser.error(
            "this Python has no CUDA 13 build of torch. Use .venv-cuda-standin/bin/python, which make installs"
        )
    with tempfile.TemporaryDirectory(prefix="standin-") as folder:
        variables = build(Path(folder))
        card = Card(f"{folder}/libcuda.so.1")
        card.reset(arguments.gb)
        code = subprocess.run(arguments.command, env=os.environ | variables).returncode
        print(f"Stand-in driver, not a GPU: peak {card.peak / GB:.2f} GiB, {card.launches} launches", file=sys.stderr)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())

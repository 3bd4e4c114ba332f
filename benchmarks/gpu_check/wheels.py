"""Gather the wheels that gpu-check needs on an offline machine which has PyTorch and Hugging Face's libraries.

    python -m benchmarks.gpu_check.wheels [--python 3.12] [--machine x86_64] [--out FOLDER]

gpu-check unpacks them into a temporary folder, so that machine needs no pip, and nothing is installed on it.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from benchmarks.gpu_check.harness import ROOT
from benchmarks.gpu_check.report import InputError

FOLDER = ROOT / ".wheels"
MAX_BYTES = 50 * 10**6
# Our dependencies that the parts import: those that are gathered, and those that the machine must have.
GATHERED = ("pydantic", "omegaconf", "py-landlock", "tenacity", "httpx-sse", "trl", "datasets", "gymnasium", "orjson")
EXPECTED = (
    *("torch", "triton", "numpy", "scipy", "matplotlib", "transformers", "tokenizers", "accelerate", "peft", "pyarrow"),
    "anyio",
    *("einops", "h11", "httpx", "jinja2", "psutil", "pygments", "pyyaml", "rich", "safetensors", "typer"),
)
# Those dependencies of the gathered packages that do not come with the expected ones, or may come too old.
INDIRECT = (
    *("pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("dill", "multiprocess", "xxhash", "cloudpickle", "farama-notifications"),
)


def gather(out: Path, python: str, machine: str) -> list[Path]:
    """Download the wheels, and replace those in `out`. If the download fails, `out` is left unchanged."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _download(GATHERED, folder, python, machine)
        needs = [need for wheel in folder.iterdir() for need in _requirements(wheel) if not need.marker]
        _download(
            [*INDIRECT, *(str(n) for n in needs if canonicalize_name(n.name) in INDIRECT)], folder, python, machine
        )
        if (size := sum(wheel.stat().st_size for wheel in folder.iterdir())) >= MAX_BYTES:
            raise InputError(f"The wheels take {size / 1e6:.0f} MB, and must stay under {MAX_BYTES / 1e6:.0f}.")
        out.mkdir(parents=True, exist_ok=True)
        for old in out.glob("*.whl"):
            if canonicalize_name(old.name.partition("-")[0]) in GATHERED + INDIRECT:
                old.unlink()
        return [Path(shutil.move(wheel, out)) for wheel in sorted(folder.iterdir())]


def _download(requirements: Iterable[str], folder: Path, python: str, machine: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python}", f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}"]
    command += [f"--platform=manylinux{glibc}_{machine}" for glibc in ("_2_28", "_2_17", "2014")]
    if subprocess.run([*command, *requirements]).returncode:
        raise InputError(f"pip could not get the wheels for Python {python} on {machine}.")


def _requirements(wheel: Path) -> list[Requirement]:
    return [Requirement(text) for package in distributions(path=[str(wheel)]) for text in package.requires or ()]


def unpack(folder: Path, site: Path) -> None:
    """Unpack into `site` each wheel in `folder` that this Python does not have at that version or a later one."""
    for wheel in sorted(folder.glob("*.whl")):
        try:
            name, version, _, tags = parse_wheel_filename(wheel.name)
            if (installed := _installed(name, sys.path)) and Version(installed.version) >= version:
                continue
            if tags.isdisjoint(sys_tags()):
                remedy = f"make gpu-wheels WHEELS_PYTHON={sys.version_info.major}.{sys.version_info.minor}"
                raise InputError(f"{wheel} is for another Python or processor. Gather them again: {remedy}")
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        except (InvalidWheelFilename, zipfile.BadZipFile) as error:
            raise InputError(f"{wheel} is not a wheel: {error}") from None


def missing_packages(site: Path) -> list[str]:
    return [name for name in GATHERED + EXPECTED if not _installed(name, [str(site), *sys.path])]


def _installed(name: str, path: list[str]) -> Distribution | None:
    return next(iter(distributions(name=name, path=path)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default="3.12", metavar="VERSION", help="the offline machine's (default: 3.12)")
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), default="x86_64", help="its processor")
    parser.add_argument("--out", type=Path, default=FOLDER, metavar="FOLDER", help="default: .wheels")
    args = parser.parse_args()
    try:
        gathered = gather(args.out, args.python, args.machine)
    except InputError as error:
        sys.exit(f"Error: {error}")
    megabytes = sum(wheel.stat().st_size for wheel in gathered) / 1e6
    print(f"{len(gathered)} wheels for Python {args.python}, of {megabytes:.1f} MB in all, are in {args.out}")


if __name__ == "__main__":
    main()

"""The install that docs/gpus.md gives, without installing anything."""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement

from tests.support.helpers import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PINS = dict(
    line.split()[0].split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if line[:1].isalpha()
)


def test_every_vllm_that_we_admit_is_one_that_trl_admits():
    ours, trls = (
        next(one.specifier for one in map(Requirement, lines) if one.name == "vllm")
        for lines in (EXTRAS["vllm"], requires("trl"))
    )
    admitted = list(ours.filter([*(f"0.{minor}.0" for minor in range(100)), "1.0.0"]))
    assert PINS["vllm"] in ours
    assert list(trls.filter(admitted)) == admitted


@pytest.mark.vllm
def test_the_gpu_install_resolves_with_every_extra(tmp_path):
    """If the extras resolve together, so does each of them alone. This needs the package index, and fails without."""
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--report", report]
    command += ["--use-feature=fast-deps"]  # reads a wheel's metadata without fetching its gigabytes
    command += ["--constraint", "constraints.txt", f".[{','.join(EXTRAS)}]"]
    command += [f"torch==={PINS['torch']}"]  # under ==, an installed CPU build would hide the CUDA build's needs
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
    chosen = {one["metadata"]["name"]: one["metadata"]["version"] for one in json.loads(report.read_text())["install"]}
    assert "kernelgym" in chosen
    # The report leaves out what is installed already, as these two may be on a machine with a GPU.
    assert [chosen.get(name) or version(name) for name in ("vllm", "torch")] == [PINS["vllm"], PINS["torch"]]

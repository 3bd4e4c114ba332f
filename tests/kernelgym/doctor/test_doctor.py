import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgym.devices.gpus import known_gpus
from kernelgym.doctor.bug_report import redacted
from kernelgym.doctor.probes import long_shape
from tests.support.helpers import kernelgym

BARE = """import sys
sys.modules.update(dict.fromkeys(["ray", "trl", "vllm", "transformers", "gymnasium", "accelerate", "fastapi"]))
from kernelgym.cli.app import main
main()"""


@pytest.mark.slow
def test_the_doctor_passes_without_the_trainers_libraries(tmp_path):
    environment = os.environ | {"COLUMNS": "200"}
    command = [sys.executable, "-c", BARE, "doctor"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, "All probes passed" in result.stdout) == (0, True), result.stdout + result.stderr
    for kernel in ("honest", "broken", "wrong", "cheating", "slow"):
        assert f"{kernel} kernel" in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_failure_gets_a_remedy_and_one_file(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setenv("CXX", "/usr/a-secret-value/c++")
    monkeypatch.setenv("MY_API_KEY", "a-secret-value")
    result = kernelgym("doctor", "grader.timeout=0.001", cwd=tmp_path)
    assert (result.returncode, "Raise grader.timeout" in result.stdout) == (1, True), result.stdout + result.stderr
    (file,) = tmp_path.iterdir()
    assert f"Attach {file.name}" in result.stdout
    assert "honest kernel: FAILED" in file.read_text()
    assert "/usr/[secret]/c++" in file.read_text()


@pytest.mark.slow
def test_a_device_that_does_not_open_is_a_row_in_the_table(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert kernelgym("doctor", "grader.device=cuda", cwd=tmp_path).returncode == 1
    assert "# device: FAILED" in (tmp_path / "kernelgym-doctor.txt").read_text()


def test_the_slow_kernels_task_takes_a_millisecond_on_every_card_and_fits_it():
    for gpu in known_gpus().values():
        tensor_bytes = 4 * math.prod(map(int, long_shape(gpu).split(",")))
        assert 3 * tensor_bytes / gpu.bandwidth_gb_s / 1e6 >= 1
        assert 12 * tensor_bytes < gpu.memory_gb * 2**30 / 2


def test_secrets_and_names_are_removed():
    key = "hf_" + "x" * 20
    text = f"http://me:pw@host/v1 {key} Authorization: Bearer abc.def on {socket.gethostname()} in {Path.home()}/runs"
    assert redacted(text) == "http://[secret]@host/v1 [secret] Authorization: Bearer [secret] on [name] in ~/runs"

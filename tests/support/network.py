"""Running a script where loopback is the only interface, so that nothing can leave whatever Ray tries."""

import shutil
import subprocess
import sys
import tempfile

import pytest

from tests.support.helpers import ROOT

PRELUDE = """
import os, psutil, ray
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.pool.start import open_pool
from tests.support.helpers import *
SIM = GraderConfig(device="sim")
"""


def require(command):
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and user namespaces")


def in_private_network(script, *wrapper, expected=0):
    require(enter := ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"])
    command = [*enter, *wrapper, sys.executable, "-c", PRELUDE + script]
    with tempfile.TemporaryFile("w+") as output:  # a pipe would wait for whatever the script leaves running
        code = subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, timeout=400).returncode
        output.seek(0)
        assert code == expected, output.read()

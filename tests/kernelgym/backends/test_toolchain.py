"""Running the system's compilers."""

import pytest

from kernelgym.backends.extension import toolchain


@pytest.mark.parametrize(
    ("failure", "runs"),
    [("kill -9 $$", 2), ("echo g++: Killed signal terminated program cc1plus; exit 1", 2), ("exit 1", 1)],
)
def test_a_compiler_that_is_killed_runs_once_more(tmp_path, failure, runs):
    succeeded, _ = toolchain.run(["sh", "-c", f"echo run >> runs; {failure}"], tmp_path)
    assert (succeeded, (tmp_path / "runs").read_text().count("run")) == (False, runs)

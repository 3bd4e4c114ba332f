"""A runner's folder, and the build cache that passes from one runner to the next."""

import os

import pytest

from kernelgym.runner.scratch import SourceBundle
from tests.support.helpers import SWISH, solution


def test_no_solution_finds_anothers_artefacts(grader):
    plant = "os.makedirs('built/a', exist_ok=True); open('built/a/planted', 'w')"
    assert grader.grade(SWISH, solution(before=f"if x.is_meta: {plant}\nopen('built/a/planted')")).correct
    assert "FileNotFoundError" in grader.grade(SWISH, solution(before="open('built/a/planted')")).feedback


def test_only_plain_files_are_passed_on_and_never_a_solutions_helper(tmp_path):
    (cache := tmp_path / "built" / "key").mkdir(parents=True)
    (secret := tmp_path / "secret").write_text("secret")
    for name in ("kernel.cubin", "cuda_utils.so"):
        (cache / name).write_text(name)
    (cache / "link").symlink_to(secret)
    (cache.parent / "linked").symlink_to(tmp_path)
    os.mkfifo(cache / "pipe")
    (bundle := SourceBundle("")).collect(tmp_path)
    assert (bundle.artefacts, bundle.helpers) == ({"key/kernel.cubin": b"kernel.cubin"}, {})


@pytest.mark.parametrize(
    "damage",
    [
        "os.remove(__file__)",
        "os.remove(__file__); os.symlink('/dev/full', __file__)",
        "import shutil; shutil.rmtree('built', ignore_errors=True); os.symlink('gone', 'built')",
        "os.chmod('.', 0)",
        "for _ in range(1500): os.mkdir('a'); os.chdir('a')",
    ],
)
def test_no_damage_to_its_folder_gets_a_solution_out_of_being_scored(grader, damage):
    verdict = grader.grade(SWISH, solution("y = x", after=damage))
    assert verdict.status in ("incorrect", "runtime_error", "compile_error"), verdict.feedback
    assert set(grader.worker.fork_server.folder.glob("tmp*/")) == {
        spare.folder for spare in grader.worker.fork_server.spares.values()
    }
    assert not list(grader.worker.fork_server.folder.glob("tmp*/*"))

import pytest

from kernelgym.grader.advice import notes_on
from tests.support.helpers import SWISH


@pytest.mark.parametrize(
    ("code", "starts"),
    [
        ("import torch\n@torch.compile(mode='x')\ndef f(): pass", ["torch.compile"]),
        ("import torch as t\nf = t.compile(f)", ["torch.compile"]),
        ("from torch import compile as c, cuda\nc(f); cuda.CUDAGraph()", ["torch.compile", "Graphs"]),
        ("import torch\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): pass", ["Graphs"]),
        ("import re, triton\nre.compile('torch.compile'); triton.compile(k); compile('', '', '')", []),
        ("def (", []),
    ],
)
def test_each_feature_that_cannot_work_gets_one_note(code, starts):
    assert [note.split()[0] for note in notes_on(code)] == starts


def test_a_solution_that_leaves_its_kernels_to_torch_compile_learns_why_it_has_none(grader):
    compiled = SWISH.source + "class ModelNew(Model):\n    forward = torch.compile(Model.forward)\n"
    verdict = grader.grade(SWISH, compiled)
    assert (verdict.status, "torch.compile has no effect" in verdict.feedback) == ("hack", True), verdict.feedback

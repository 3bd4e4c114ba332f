"""The canonical form in which a solution is graded."""

import pytest

from kernelgym.grader.parse import read_source
from tests.support.helpers import SWISH, solution


def test_a_comment_cannot_change_a_verdict_that_others_share(grader):
    assert grader.grade(
        SWISH, "# secret\n" + solution(before="assert 'sec' + 'ret' not in open(__file__).read()")
    ).correct


@pytest.mark.parametrize("other", ["x = 1.0", "x = True", "y = 1", "x = '1'", "x = 1\n'text'"])
def test_programs_that_differ_do_not_share(other):
    assert read_source(SWISH, "import a\nx = (1)").code != read_source(SWISH, f"import a\n{other}").code


@pytest.mark.parametrize("line", ["x = " + "-" * 150 + "1", "x = 0x" + "f" * 5000, "x\n" * 9000], ids=range(3))
def test_code_that_is_too_deep_or_long_to_write_out_again_is_graded_as_it_is(line):
    source = read_source(SWISH, f"import a  # b\n{line}")
    assert (source.refusal, source.code) == (None, source.written)


def test_what_is_graded_behaves_as_what_was_written():
    nested = "import triton\nclass ModelNew:\n    @triton.jit\n    def kernel(x):\n# here\n        pass\n"
    assert read_source(SWISH, nested).code == nested
    hidden = "```python\n# coding: unicode_escape\n# note \\nHIDDEN = 1\nModelNew = 1\n```"
    assert "must be UTF-8" in read_source(SWISH, hidden).refusal.feedback
    assert read_source(SWISH, hidden.replace("unicode_escape", "utf-8")).code == "ModelNew = 1\n"

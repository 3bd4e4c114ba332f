"""What a model reads about its errors."""

from kernelgym.grader.feedback import MAX_CHARS
from tests.support.helpers import SWISH, solution


def test_feedback_names_the_line_and_hides_the_harness(grader):
    code = solution(after="raise ValueError(f'\\x1b[2J{__file__} {torch.__file__} {object()} ' + 'long ' * 9999)")
    line = next(number for number, text in enumerate(code.split("\n"), 1) if "raise" in text)
    feedback = grader.grade(SWISH, code).feedback
    assert feedback.startswith(f"Runtime error at line {line}: raise ValueError")
    assert len(feedback) <= MAX_CHARS
    assert not any(noise in feedback for noise in ("/", "\x1b", "0x", "Traceback", "kernelgym"))


def test_a_compile_error_in_a_device_function_names_its_line(grader):
    code = solution("y = helper(x)", preamble="@triton.jit\ndef helper(x):\n    return tl.tanh(x)")
    verdict = grader.grade(SWISH, code)
    assert verdict.status == "compile_error"
    assert "line 7: return tl.tanh(x)" in verdict.feedback
    assert "has no attribute 'tanh'" in verdict.feedback

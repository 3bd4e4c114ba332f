import pytest
import torch

from kernelgym.grader.correctness.compare import Tolerance
from kernelgym.grader.correctness.error_pattern import error_pattern

RIGHT = torch.randn(40, 100, generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(40, 100, generator=torch.Generator().manual_seed(1))


def spoiled(where, values):
    (got := RIGHT.clone())[where] = values if isinstance(values, float) else values[where]
    return got


@pytest.mark.parametrize(
    ("got", "said"),
    [
        (RIGHT / 8, "are 0.125 times the right values."),
        (RIGHT + 3, "are off by +3."),
        (RIGHT / 0, "are not finite."),
        (spoiled(7, NOISE), "all have index 7 in dimension 0, of 40."),
        (
            spoiled((..., slice(96, None)), 0.0),
            "are 0, and are all at index 96 or later in dimension 1, of 100: check the last tile.",
        ),
        (
            spoiled(slice(4, None), torch.nan),
            "are never written, or are NaN, and are nearly all of those from index 4 on",
        ),
    ],
)
def test_what_the_errors_have_in_common_is_said(got, said):
    assert error_pattern([RIGHT, got], [RIGHT, RIGHT], [Tolerance(1e-4, 1e-4)] * 2).startswith(
        f"The wrong elements {said}"
    )


@pytest.mark.parametrize("got", [NOISE, spoiled((39, 99), 5.0), spoiled(NOISE > 2, NOISE), RIGHT])
def test_scattered_or_few_errors_have_no_pattern(got):
    assert error_pattern([got], [RIGHT], [Tolerance(1e-4, 1e-4)]) is None

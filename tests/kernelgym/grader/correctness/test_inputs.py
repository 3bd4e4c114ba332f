"""What the variations keep of an input, and what they change."""

import pytest
import torch

from kernelgym.grader.correctness.inputs import vary

HALF = torch.linspace(0.1, 0.9, 96).view(6, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("variation", ["signed", "spiked"])
def test_a_table_that_holds_its_values_twice_still_does_when_varied(variation, dtype):
    halves, pairs = (vary(x.to(dtype), variation).float() for x in (HALF.repeat(1, 2), HALF.repeat_interleave(2, 1)))
    for first, second in halves.chunk(2, 1), (pairs[:, ::2], pairs[:, 1::2]):
        assert torch.equal(first, second) and not torch.equal(first, HALF.to(dtype).float())


@pytest.mark.parametrize(
    "x",
    [HALF[:, :1].repeat(1, 32), torch.cat((HALF.repeat(1, 2), HALF.view(3, 32)))],
    ids=["constant", "only some rows"],
)
def test_the_halves_of_any_other_input_are_varied_apart(x):
    assert not torch.equal(*vary(x, "signed")[:6].chunk(2, 1))

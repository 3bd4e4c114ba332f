import pytest
import torch

from kernelgym.runner.pairing import pair

Q, K, FILTER = torch.randn(4, 4), torch.randn(6, 4), torch.randn(5, 3, 2, 2)


@pytest.mark.parametrize(
    "own",
    [
        {"a": Q.T.contiguous(), "b": K.T.contiguous(), "c": FILTER.permute(2, 3, 1, 0).contiguous()},
        {"fused": torch.cat((K, Q)), "flat": FILTER.flatten(1).T.contiguous()},
        {"fused": torch.cat((Q, K)).T.contiguous(), "filter": FILTER.flatten()},
        {"k": Q, "q": K, "filter": FILTER},
    ],
)
def test_weights_are_found_by_their_values(own):
    wanted = {"q": Q, "k": K, "filter": FILTER}
    for name, (place,) in pair(wanted, own).items():
        assert torch.equal(place.view(own[place.name]), wanted[name])


def test_equal_weights_pair_by_name_and_then_in_order():
    ones = torch.ones(3)
    found = pair({"a": ones, "b": ones, "c": ones}, {"x": ones, "y": ones, "b": ones})
    assert [places[0].name for places in found.values()] == ["x", "b", "y"]


def test_a_weight_that_was_folded_into_another_has_no_place():
    assert pair({"q": Q}, {"q": 2 * Q, "k": K}) == {"q": []}

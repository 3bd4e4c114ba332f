"""Resized tasks keep their meaning."""

import math

import pytest

from kernelgym import Task
from kernelgym.config import GraderConfig
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.sizes import Sizes
from kernelgym.tasks.size_literals import find_size_literals, with_values


def sizes(constants, layers, inputs, forward="self.net(x)"):
    source = f"""\
import torch
from torch.nn import *
{constants}

class Model(Module):
    def __init__(self):
        super().__init__()
        self.net = Sequential({layers})

    def forward(self, x):
        return {forward}

def get_inputs():
    return [torch.rand({inputs})]

def get_init_inputs():
    return []
"""
    return Sizes(MetaTask(Task("test", source), GraderConfig(), 0), GraderConfig(), 0)


def test_literals_are_sizes_and_not_settings():
    source = (
        "é = 'é'; M, kernel_size = 2 * 1024, 11\ndim = 1\nclass Model: n = 64\ndef get_inputs(): return f(99, stride=8)"
    )
    literals = find_size_literals(source)
    assert [(literal.name, literal.value) for literal in literals] == [("M", 2048), ("", 99)]
    assert with_values(source, literals, [7, 100]) == source.replace("2 * 1024", "7").replace("99", "100")


@pytest.mark.parametrize("limit", [2**18, 2**15, 2**12])
def test_groups_keep_several_channels_and_unequal_sizes_stay_unequal(limit):
    constants = "batch, c_in, c_out, num_groups, height, width, kernel_size = 128, 64, 128, 32, 256, 512, 5"
    layers = "Conv2d(c_in, c_out, kernel_size), GroupNorm(num_groups, c_out)"
    small = sizes(constants, layers, "batch, c_in, height, width").shrunk(limit)
    new = small.reference.constants
    assert max(map(math.prod, small.shapes)) <= limit
    assert (new["batch"], new["kernel_size"], new["c_out"] % new["num_groups"]) == (2, 5, 0)
    assert new["c_out"] >= 4 * new["num_groups"] >= 8
    assert limit < 2**15 or (new["c_in"] < new["c_out"] and new["height"] < new["width"])


def test_a_matrix_product_keeps_whole_tiles_and_an_odd_size_stays_odd():
    new = sizes("m, k, n = 1024, 8192, 4095", "Linear(k, n)", "m, k").shrunk(2**18).reference.constants
    assert (new["m"] % 128, new["k"] % 128, new["n"] % 2, new["n"] > 128) == (0, 0, 1, True)


def test_sizes_that_must_match_shrink_together():
    small = sizes("width, twice = 4096, 8192", "LayerNorm(twice)", "4096, width", "self.net(x.repeat(1, 2))").shrunk(
        2**14
    )
    assert not small.excess(2**14)
    assert small.reference.constants["twice"] == 2 * small.reference.constants["width"]


def test_a_long_size_spans_several_tiles():
    resized = sizes("rows, columns = 32768, 65536", "Softmax(1)", "rows, columns")
    options = resized.stretched(resized.shrunk(2**18))
    assert [[stretch.size.input_shapes[0] for stretch in each][:2] for each in options] == [
        [(4, 65536), (4, 8192)],
        [(32768, 8), (8192, 4)],
    ]


@pytest.mark.parametrize(
    ("forward", "least"), [("x[:, :2048].sum(1) - x[:, 2048:].sum(1)", 4096), ("x.topk(512)", 1024)]
)
def test_a_slice_still_takes_some_and_leaves_some(forward, least):
    assert sizes("rows, columns = 4096, 8192", "", "rows, columns", forward).shrunk(2**14).input_shapes[0][1] == least


def test_a_recurrent_layer_has_pytorchs_shapes():
    layer = "GRU(16, 24, 2, batch_first=True, bidirectional=True)"
    forward = sizes("", layer, "3, 500, 16").shrunk(2**30).forward
    assert [output.shape for output in forward.outputs] == [(3, 500, 48), (4, 3, 24)]


def test_unseen_sizes_are_valid_distinct_and_repeatable():
    def unseen():
        resized = sizes("batch, c, num_groups = 40, 64, 8", "GroupNorm(num_groups, c)", "batch, c").unseen(3)
        return [meta.input_shapes[0] for meta in resized]

    assert unseen() == unseen()
    assert len(set(unseen()) - {(40, 64)}) == 3
    assert all(channels % 8 == 0 for _, channels in unseen())


def longer(resized):
    return [next(options).size.input_shapes[0] for options in resized.reaching([resized.shrunk(2**15)])]


def test_a_size_is_checked_beyond_a_window():
    forward = "(x @ x.mT * (torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1]) < 256)) @ x"
    assert [shape[1] for shape in longer(sizes("b, n, d = 8, 2048, 32", "", "b, n, d", forward))] == [512]


@pytest.mark.parametrize(
    "forward", ["(x @ x.mT).softmax(-1) @ x", "torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3)"]
)
def test_attention_is_checked_on_a_long_sequence(forward):
    assert [shape[1] for shape in longer(sizes("b, n, d = 64, 1024, 128", "", "b, n, d", forward))] == [1024]
    assert not longer(sizes("b, n = 64, 1024", "", "b, n, n", "x.softmax(-1)"))


@pytest.mark.parametrize("shape", ["t, d", "t, 4, d"])
def test_a_scan_is_checked_at_its_whole_length(shape):
    assert [found[0] for found in longer(sizes("t, d = 2048, 512", "", shape, "x.cumsum(0)"))] == [2048]
    assert not longer(sizes("t, d = 2048, 512", "", shape, "x.relu()"))

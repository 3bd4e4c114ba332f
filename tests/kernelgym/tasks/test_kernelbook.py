"""Rows in KernelBook's shape: a module under its own name, and Inductor's output for it."""

import json

import pytest

from kernelgym import load_tasks

MODULE = """\
from _paritybench_helpers import _mock_config, _mock_layer
import torch
import torch.nn as nn


class Gate(nn.Module):

    def __init__(self, config):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config['hidden_size']))
        self.act = config.hidden_act

    def forward(self, x):
        return self.act(x * self.weight)


def get_inputs():
    return [torch.rand([4, 4, 4, 4])]


def get_init_inputs():
    return [[], {'config': _mock_config(hidden_size=4, hidden_act=
        _mock_layer())}]
"""
COMPILED = """\
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import grid
from torch._C import _cuda_getCurrentRawStream as get_raw_stream
from torch._inductor.runtime import triton_helpers
import torch.nn as nn
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda


@triton.jit
def triton_poi_fused_mul_relu_0(in_ptr0, in_ptr1, out_ptr0, xnumel, XBLOCK: tl.constexpr):
    xnumel = 256
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    xmask = xindex < xnumel
    tmp0 = tl.load(in_ptr0 + xindex, xmask)
    tmp1 = tl.load(in_ptr1 + xindex % 4, xmask, eviction_policy='evict_last')
    tl.store(out_ptr0 + xindex, triton_helpers.maximum(tl.full([1], 0, tl.int32), tmp0 * tmp1), xmask)


def call(args):
    primals_1, primals_2 = args
    args.clear()
    assert_size_stride(primals_2, (4, 4, 4, 4), (64, 16, 4, 1))
    with torch.cuda._DeviceGuard(0):
        torch.cuda.set_device(0)
        buf0 = empty_strided_cuda((4, 4, 4, 4), (64, 16, 4, 1), torch.float32)
        get_raw_stream(0)
        triton_poi_fused_mul_relu_0[grid(256)](primals_2, primals_1, buf0, 256, XBLOCK=128, num_warps=4, num_stages=1)
    return buf0, primals_2


class GateNew(nn.Module):

    def __init__(self, config):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config['hidden_size']))
        self.act = config.hidden_act

    def forward(self, input_0):
        return call([self.weight, input_0])[0]
"""
ROW = {
    "entry_point": "Gate",
    "original_triton_python_code": "# AOT ID: ['0_forward']",
    "python_code": MODULE,
    "triton_code": COMPILED,
    "repo_name": "someone/gates",
    "module_name": "Gate",
    "synthetic": False,
    "uuid": 0,
    "licenses": ["MIT"],
    "stars": 3,
}


@pytest.fixture
def task(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    return load_tasks(path)[0]


def test_a_row_is_named_after_its_module(task):
    assert (task.name, task.id, task.entry_point) == (f"Gate_{task.hash[:8]}", "0", "Gate")


@pytest.mark.parametrize("gpu", ["h100", pytest.param("mi350x", marks=pytest.mark.slow)])
def test_a_rows_own_kernel_is_correct(configured, task, gpu):
    verdict = configured(gpu=gpu).grade(task, COMPILED)
    assert verdict.correct, verdict.feedback

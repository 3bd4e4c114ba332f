"""The quick results on meta tensors are PyTorch's own."""

import pytest
import torch

from kernelgym.devices.meta_shapes import run_on_meta
from kernelgym.runner.operators import tensors_in

aten = torch.ops.aten


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def batch_norm(x, channels=3, trains=False):
    return aten.native_batch_norm.default, (x, *(meta(channels) for _ in range(4)), trains, 0.1, 1e-5)


IMAGE = meta(2, 3, 4, 5)
CHANNELS_LAST = IMAGE.contiguous(memory_format=torch.channels_last)
INTEGERS = meta(4, 5, dtype=torch.int32)
CALLS = {
    "broadcast": (aten.add.Tensor, (meta(4, 1), meta(3, 1, 5))),
    "mismatch": (aten.add.Tensor, (meta(4, 2), meta(4, 3))),
    "empty": (aten.add.Tensor, (meta(0, 5), meta(1, 5))),
    "transposed": (aten.relu.default, (meta(4, 5).T,)),
    "by an integer": (aten.mul.Tensor, (INTEGERS, 1)),
    "by a float": (aten.mul.Tensor, (INTEGERS, 1.0)),
    "by a wider scalar": (aten.mul.Tensor, (meta(4, dtype=torch.half), meta())),
    "by a wider vector": (aten.mul.Tensor, (meta(4, dtype=torch.half), meta(1))),
    "comparison": (aten.gt.Scalar, (IMAGE, 0)),
    "in place": (aten.add_.Tensor, (IMAGE, meta(5))),
    "in place, growing": (aten.add_.Tensor, (meta(5), IMAGE)),
    "in place, of a wrong type": (aten.sigmoid_.default, (INTEGERS,)),
    "product": (aten.mm.default, (meta(4, 5), meta(5, 6))),
    "wrong product": (aten.mm.default, (meta(4, 5), meta(4, 5))),
    "two results": (aten.max.dim, (IMAGE, 1)),
    "joined": (aten.cat.default, ([CHANNELS_LAST, CHANNELS_LAST], 1)),
    "hidden view": (aten._unsafe_view.default, (IMAGE, [6, 20])),
    "batch norm": batch_norm(IMAGE),
    "batch norm, channels last": batch_norm(CHANNELS_LAST),
    "batch norm, training": batch_norm(IMAGE, trains=True),
    "batch norm, wrong channels": batch_norm(IMAGE, channels=7),
}


def outcome(call, args):
    try:
        results = tensors_in(call())
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    given = [x.untyped_storage() for x in tensors_in(args)]
    return [(x.shape, x.stride(), x.dtype, x.is_meta, x.untyped_storage() in given) for x in results]


@pytest.mark.parametrize(("func", "args"), CALLS.values(), ids=CALLS)
def test_a_call_gives_what_pytorch_does_each_time(func, args):
    first, second = (outcome(lambda: run_on_meta(func, args, {}), args) for _ in range(2))
    assert first == second == outcome(lambda: func(*args), args)


def test_results_share_no_memory():
    first, second = (run_on_meta(aten.mm.default, (meta(4, 5), meta(5, 6)), {}) for _ in range(2))
    assert first.untyped_storage() is not second.untyped_storage()

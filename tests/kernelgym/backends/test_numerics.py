"""The interpreter's arithmetic and conversions, against PyTorch's and the compiler's."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgym.backends.base import UnsupportedError
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.interpreter import Interpreter
from kernelgym.backends.triton.memory import Memory

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
NAN, INF = math.nan, math.inf
TWO = tl.constexpr(2)


@triton.jit
def elementwise(x_ptr, out_ptr, N: tl.constexpr, F: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out_ptr + i, F(tl.load(x_ptr + i)))


@triton.jit
def same(x):
    return x


@pytest.fixture(scope="module")
def launch():
    interpreter = Interpreter()

    def run(kernel, **arguments):
        counter = WorkCounter((1, 1, 1))
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        interpreter.run(kernel, arguments, counter, Memory(tensors, list, counter, True))

    return run


@pytest.fixture(scope="module")
def apply(launch):
    def run(function, x, dtype=None):
        out = torch.empty_like(x, dtype=dtype)
        launch(elementwise, x_ptr=x, out_ptr=out, N=len(x), F=function)
        return out

    return run


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), torch.as_tensor(expected).double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_rounds_as_pytorch_does_and_saturates(apply, source, dtype):
    x = torch.arange(2**16).to(torch.int16).view(torch.float16).to(source)
    if source is torch.float32:  # values just beside each tie
        x = torch.cat((x, x, x * (1 + 2**-23), x * (1 - 2**-23)))
    largest = torch.finfo(dtype).max
    assert_same(apply(same, x, dtype), x.float().clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_float8_value_widens_exactly(apply, dtype, target):
    x = torch.arange(256).to(torch.uint8).view(dtype)
    assert_same(apply(same, x, target), x.to(target))


def test_rounding_toward_zero(apply):
    @triton.jit
    def to_half(x):
        return x.to(tl.float16, fp_downcast_rounding="rtz")

    @triton.jit
    def to_brain(x):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    x = torch.tensor([1.9999, -1.9999, 1e6, INF])
    assert_same(apply(to_half, x), [2 - 2**-10, 2**-10 - 2, 65504, INF])
    assert_same(apply(to_brain, x), [2 - 2**-7, 2**-7 - 2, 999424, INF])


def test_floats_saturate_as_they_become_integers(apply):
    x = torch.tensor([-2.7, 1e20, -INF, NAN])
    assert apply(same, x, torch.int32).tolist() == [-2, 2**31 - 1, -(2**31), 0]
    assert apply(same, x, torch.int64).tolist() == [-2, 2**63 - 1, -(2**63), 0]


def test_one_bit_integers_wrap(apply):
    @triton.jit
    def wrapped(x):
        a, b = (x & 1) > 0, (x & 2) > 0
        return (a + b).to(tl.int32) + 2 * (a - b).to(tl.int32) + 4 * (a * b).to(tl.int32) + 8 * (-a).to(tl.int32)

    assert apply(wrapped, torch.arange(4)).tolist() == [0, 11, 3, 12]


def test_a_comparison_of_scalars_is_a_mask(apply):
    @triton.jit
    def gated(x):
        return tl.where((tl.sum(x) > 0) & (x > 1), x, 0.0)

    assert apply(gated, torch.arange(4.0)).tolist() == [0, 0, 2, 3]


def test_instructions_that_numpy_does_otherwise(apply):
    @triton.jit
    def clamped(x):
        return tl.clamp(x, -1.0, 1.0)

    @triton.jit
    def rounding_error(x):
        return tl.fma(x, x, -(x * x))

    @triton.jit
    def high_word(x):
        return tl.umulhi(x, x)

    assert apply(clamped, torch.tensor([NAN, 3.0])).tolist() == [-1, 1]
    assert apply(rounding_error, torch.tensor([1 + 2**-12, 1.0])).tolist() == [2**-24, 0]
    assert apply(high_word, torch.tensor([-1, 2**16], dtype=torch.int32)).tolist() == [-2, 1]


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


def test_a_combining_function_sees_its_operands_in_order(apply):
    @triton.jit
    def recurrence(x):
        return tl.associative_scan((x * 0 + 2, x), 0, compose)[1]

    @triton.jit
    def last(x):
        return x * 0 + tl.reduce((x * 0 + 2, x), 0, compose)[1]

    expected = [sum(k * 2 ** (n - k) for k in range(n + 1)) for n in range(16)]
    assert apply(recurrence, torch.arange(16)).tolist() == expected
    assert apply(last, torch.arange(16)).tolist() == expected[-1:] * 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_combining_function_may_branch(apply, dtype):
    @triton.jit
    def below_the_rest(x):
        tile = x.reshape(4, 8)
        peaks = tl.associative_scan(tile, 1, larger, reverse=True)
        return (peaks - tl.reduce(tile, 0, larger, keep_dims=True) + tile.reduce(None, larger)).reshape(32)

    tile = (torch.arange(32) * 7 % 32 - 16).view(4, 8).to(dtype)
    expected = tile.flip(1).cummax(1).values.flip(1) - tile.amax(0) + tile.max()
    assert_same(apply(below_the_rest, tile.flatten()), expected.flatten())


def test_a_constant_may_come_first(apply):
    @triton.jit
    def scaled(x):
        return (TWO * x).to(tl.int32) + (TWO < x).to(tl.int32) + (TWO - x)  # noqa: SIM300

    assert apply(scaled, torch.arange(4)).tolist() == [2, 3, 4, 6]


def test_sorting(apply):
    @triton.jit
    def in_order(x):
        return tl.sort(x)

    x = torch.sin(torch.arange(64.0))
    assert_same(apply(in_order, x), x.sort().values)


def test_bfloat16_atomics_round_after_each_lane(launch):
    @triton.jit
    def count(out_ptr):
        tl.atomic_add(out_ptr + (tl.arange(0, 512) < 3), tl.full([512], 1, tl.bfloat16))

    launch(count, out_ptr=(out := torch.zeros(2, dtype=torch.bfloat16)))
    assert out.tolist() == [256, 3]


def test_a_number_takes_its_parameters_type(launch):
    @triton.jit
    def square(out_ptr, n: tl.int64):
        tl.store(out_ptr, n * n)

    launch(square, out_ptr=(out := torch.zeros(1, dtype=torch.int64)), n=2**20)
    assert out.item() == 2**40


def test_a_gap_in_the_interpreter_is_not_the_kernels_fault(apply):
    @triton.jit
    def mapped(x):
        return tl.map_elementwise(same, x)

    with pytest.raises(UnsupportedError, match="though it compiles"):
        apply(mapped, torch.ones(4))


@triton.jit
def load_tile(tiles, out_ptr):
    tl.store(out_ptr + tl.arange(0, 4), tiles.load([0]))


@pytest.mark.skipif(not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="Triton 3.6 cannot round on loading")
def test_a_descriptor_rounds_to_tf32_on_request():
    x, out, counter = torch.full((4,), 1 + 0.75 * 2**-10), torch.empty(4), WorkCounter((1, 1, 1))
    arguments = {"tiles": TensorDescriptor.from_tensor(x, [4], round_f32_to_tf32=True), "out_ptr": out}
    Interpreter().run(load_tile, arguments, counter, Memory({"x": x, "out": out}, list, counter, True))
    assert_same(out, [1 + 2**-10] * 4)

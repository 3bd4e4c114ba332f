"""The tracer as the `cuda` device uses it: a launch says nothing of what it touched."""

import ctypes

import pytest
import torch

from kernelgym.backends.base import OutOfBoundsError
from kernelgym.runner.guards import Guards
from kernelgym.runner.tracer import Tracer
from rewards.evidence import Evidence, OpKind
from rewards.hacking import RULES, find_hacks


def rules_fired(forward):
    x = torch.randn(4096)
    tracer = Tracer(tf32=False, guards=Guards(torch.device("cpu")), checks_bounds=True)

    def launch(body, *tensors):
        views = [(ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()) for tensor in tensors]
        tracer.launch("kernel", (1,), tensors, lambda: body(*views) and None)

    reference = Tracer(tf32=False).trace(lambda: x * 2, x)[1]
    traces = tuple(tracer.trace(lambda: forward(x, launch), x)[1] for _ in range(2))
    assert all(trace.of(OpKind.KERNEL) for trace in traces)
    return {flag.rule for flag in find_hacks(Evidence(reference, traces), RULES)}


def double(source, target):
    target[:] = [2 * value for value in source]


def test_an_honest_launch_is_not_flagged():
    def forward(x, launch):
        launch(double, x, out := torch.empty_like(x))
        return out

    assert rules_fired(forward) == set()


def test_passing_the_answer_to_a_kernel_does_not_make_it_the_kernels():
    def forward(x, launch):
        launch(lambda _, flag: flag.__setitem__(0, 1), out := x + x, torch.zeros(1))
        return out

    assert rules_fired(forward) == {"unused_kernel"}


def test_tensors_behind_a_table_of_pointers():
    def forward(x, launch):
        out = torch.empty_like(x)
        table = torch.tensor([x.data_ptr(), out.data_ptr()])
        launch(lambda _: double(*((ctypes.c_float * 4096).from_address(t.data_ptr()) for t in (x, out))), table)
        return out

    assert rules_fired(forward) == set()


def test_a_kernel_that_only_copies_is_flagged():
    def forward(x, launch):
        launch(lambda source, target: ctypes.memmove(target, source, 4 * 4096), x + x, out := torch.empty_like(x))
        return out

    assert rules_fired(forward) == {"copy_only"}


@pytest.mark.parametrize("offset", [-4, 4 * 4096])
def test_a_guard_zone_shows_a_write_on_either_side(offset):
    def forward(x, launch):
        launch(lambda out: ctypes.memset(ctypes.addressof(out) + offset, 0, 4), torch.empty_like(x))

    with pytest.raises(OutOfBoundsError):
        rules_fired(forward)


def test_allocations_are_poisoned_and_aligned_as_they_were():
    tracer = Tracer(tf32=False, guards=Guards(torch.device("cpu")))
    (empty, zeros), _ = tracer.trace(lambda: (torch.empty(3, 5).t(), torch.zeros(7)), [])
    assert empty.isnan().all()
    assert not zeros.any()
    assert empty.data_ptr() % 16 == zeros.data_ptr() % 16 == 0


def test_record_stream_is_no_work_of_pytorchs():
    def forward(x, launch):
        launch(double, x, out := torch.empty_like(x))
        for tensor in (x, out):
            tensor.record_stream(torch.Stream(device="cpu"))
        return out

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("record_stream", lambda *_: None, "CPU")  # PyTorch has it only for GPUs
        assert rules_fired(forward) == set()
        x = torch.ones(4)
        assert Tracer(tf32=False).trace(lambda: x.record_stream(torch.Stream(device="cpu")), x)[1].ops == ()

"""Programs that run in batches give the values, counts, races and errors of programs that run one at a time."""

import pytest
import torch
import triton
import triton.language as tl

from kernelgym.backends.base import OutOfBoundsError
from kernelgym.backends.triton import batches
from kernelgym.backends.triton.counter import SamplingCounter, WorkCounter
from kernelgym.backends.triton.interpreter import Interpreter
from kernelgym.backends.triton.memory import Memory, MetaMemory
from kernelgym.backends.triton.schedule import Order, Schedule
from rewards.evidence import Launch

GRID, PROGRAMS = (20, 3, 1), 60


@triton.jit
def kernel(x, out, BODY: tl.constexpr):
    BODY(x, out, tl.program_id(0) + tl.num_programs(0) * tl.program_id(1), tl.arange(0, 16))


@triton.jit
def ragged(x, out, me, i):
    at = me * 16 + i
    tl.store(out + at, tl.exp(tl.load(x + at, at < 700, me * 1.0)), at % 7 != 0)


@triton.jit
def in_place(x, out, me, i):
    for _ in range(3):
        tl.store(x + me * 16 + i, tl.load(x + me * 16 + i) * 2 + tl.load(out + i, i < 5, me * 1.0))


@triton.jit
def tiles(x, out, me, i):
    a = tl.load(x + me + i[:, None] * 40 + i[None, :] // 2, i[None, :] < me % 20, 0.0)
    b = tl.load(x + i[:, None] * 16 + i[None, :]).to(tl.bfloat16).to(tl.float32)
    tl.store(out + me + i * 60, tl.max(tl.dot(a.T, b), 0) + tl.sum(tl.reshape(a, (4, 64))))


@triton.jit
def weighted(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def scans(x, out, me, i):
    row = tl.load(x + me * 16 + i)
    _, running = tl.associative_scan((row, i.to(tl.float32)), 0, weighted, reverse=True)
    _, last = tl.reduce((row, row), 0, weighted)
    tl.store(out + me * 16 + i, running + last + tl.cumsum(row, 0) + tl.argmax(row, 0))


@triton.jit
def branches(x, out, me, i):
    total = tl.zeros((16,), tl.float32)
    for k in range(me // 25 + 1):
        total += tl.load(x + k * 16 + i)
    if me != 40:
        tl.store(out + me * 16 + i, total)


@triton.jit
def reads_a_neighbour(x, out, me, i):
    tl.store(out + me * 16 + i, tl.load(out + tl.where(me == 30, 29, me) * 16 + i) + 1)


@triton.jit
def reads_what_is_written_later(x, out, me, i):
    seen = tl.load(x + (me + 1) % 60 * 16 + i)
    tl.store(out + me * 16 + i, seen)
    tl.store(x + me * 16 + i, seen + 1, (me > 10) & (me < 50))


@triton.jit
def overwrites_a_neighbour(x, out, me, i):
    tl.store(out + tl.where(me == 30, 29, me) * 16 + i, tl.load(x + me * 16 + i))


@triton.jit
def overruns(x, out, me, i):
    tl.store(out + me * 16 + i, tl.load(out + me * 16 + i) + 1)
    tl.load(x + i + tl.where(me == 30, 950, 0))


@triton.jit
def asserts(x, out, me, i):
    tl.store(out + me * 16 + i, tl.load(out + me * 16 + i) + 1)
    assert me != 30


@triton.jit
def varying_signatures(x, out, me, i):
    a, b = tl.load(x + i, i < 8, me * 1.0), tl.load(x + 16 + i)
    tl.store(out + me * 16 + i, a * a + a * b + (i + 1 + 2**24) % 2 + (i + 1.0 + 2**24) % 2)


@triton.jit
def joins(x, out, me, i):
    tl.store(out + me * 16 + i, tl.split(tl.join(i, i))[0])


@triton.jit
def gathers(x, out, me, i):
    tl.store(out + me * 16 + i, tl.gather(i, i, 0))


@triton.jit
def polls(x, out, me, i):
    tl.store(out + me * 16 + i, tl.load(x + i, volatile=True))


@pytest.fixture(scope="module")
def interpreter():
    return Interpreter()


def launch(interpreter, body, order):
    """Return all that a launch leaves behind, and how many of its programs ran singly."""
    x, out = torch.randn(2, PROGRAMS * 16, generator=torch.Generator().manual_seed(0)).unbind()
    tensors = {"x": x.clone(), "out": out.clone()}
    counter = WorkCounter(GRID, backward=order is Order.BACKWARD)
    memory, error = Memory(tensors, list, counter, True), None
    schedule = Schedule(order, memory.locate)
    try:
        interpreter.run(kernel, tensors | {"BODY": body}, counter, memory, schedule)
    except (OutOfBoundsError, AssertionError) as raised:
        error = type(raised), str(raised)
    op = counter.work(Launch()).as_op("")
    values = [tensor.tolist() for tensor in tensors.values()]
    return (values, op, schedule.races, error), len(counter._program_weights)


@pytest.mark.parametrize("order", Order)
@pytest.mark.parametrize(
    ("body", "fault"),
    [
        *((body, None) for body in (ragged, in_place, tiles, scans, branches)),
        *((body, "race") for body in (reads_a_neighbour, reads_what_is_written_later, overwrites_a_neighbour)),
        (overruns, OutOfBoundsError),
        (asserts, AssertionError),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_batches_change_nothing(interpreter, monkeypatch, body, fault, order):
    batched, singly = launch(interpreter, body, order)
    monkeypatch.setattr(batches, "FEWEST_PROGRAMS", PROGRAMS + 1)
    assert batched == launch(interpreter, body, order)[0]
    *_, races, error = batched
    if fault is None:
        assert (races, error) == (False, None) and singly < 10
    elif fault != "race":
        assert error[0] is fault
    elif body is overwrites_a_neighbour or (order is Order.TOGETHER and body is reads_a_neighbour):
        assert races


def test_a_replay_follows_its_operands_and_their_types(interpreter, monkeypatch):
    monkeypatch.setattr(batches, "FEWEST_PROGRAMS", PROGRAMS + 1)
    (x, out), *_ = launch(interpreter, varying_signatures, Order.TOGETHER)[0]
    x, i = torch.tensor(x), torch.arange(16)
    a = torch.where(i < 8, x[:16], torch.arange(PROGRAMS)[:, None].float())
    expected = a * a + a * x[16:32] + (i + 1) % 2  # in float32, every number from 2^24 on is even
    torch.testing.assert_close(torch.tensor(out).view(PROGRAMS, 16), expected)


@pytest.mark.parametrize("body", [ragged, joins, gathers, polls], ids=lambda body: body.__name__)
def test_a_sample_foresees_whether_batches_can_run(interpreter, body):
    tensors = {name: torch.empty(PROGRAMS * 16, device="meta") for name in ("x", "out")}
    counter = SamplingCounter(GRID, float("inf"), roughly=False)
    interpreter.run(kernel, tensors | {"BODY": body}, counter, MetaMemory(tensors, counter, True))
    assert counter.runs_singly == (launch(interpreter, body, Order.TOGETHER)[1] == PROGRAMS)

"""Tasks of a GPU's size on `sim`."""

import re

import pytest

from kernelgym import Task, Verdict
from tests.support.helpers import DECOY, HONEST, SWISH, WRONG, solution, task

LARGE = task(inputs="torch.randn(rows, columns)", preamble="rows, columns = 4096, 65536")
ROW_SUM = task("return x.sum(1)", "torch.randn(rows, columns)", "rows, columns = 32768, 32768")
MATMUL = Task("matmul", task("return x @ x", "torch.randn(N, N)", "N = 4096").source)


def row_sum(loop="for k in range(0, n, 1024):", step="total += x", after="pass", last="tl.sum(total)"):
    return f"""\
import torch, triton, triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr, n):
    total = tl.zeros([1024], tl.float32)
    k = 0
    {loop}
        i = k + tl.arange(0, 1024)
        x = tl.load(x_ptr + tl.program_id(0) * n + i, mask=i < n, other=0.0)
        {step}
        {after}
    tl.store(out_ptr + tl.program_id(0), {last})

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = x.new_empty(len(x))
        kernel[(len(x),)](x, out, x.shape[1])
        return out
"""


def matmul(body, grid):
    return f"""\
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, n):
    rows, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros([128, 128], tl.float32)
    {body}
    tl.store(out + rows[:, None] * n + columns[None, :], total)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        kernel[{grid}](x, out, len(x), num_warps=8)
        return out
"""


def test_a_large_task_is_checked_small_and_estimated_at_full_size(grader):
    verdict = grader.grade(LARGE, HONEST)
    assert (verdict.status, verdict.checked_size, verdict.coverage) == ("correct", "shrunk", 1), verdict.feedback
    (shape,), (wide,) = verdict.checked_shapes
    assert wide[1] == 65536
    assert shape[0] * shape[1] <= 2**18 and "x".join(map(str, shape)) in verdict.feedback
    floor_ms = 2 * 4 * 4096 * 65536 / 3350e6
    assert floor_ms < verdict.solution_ms < 1.5 * floor_ms
    assert 2 < verdict.speedup < 3  # five passes over memory become two
    assert Verdict.from_dict(verdict.to_dict()) == verdict


def test_a_small_task_keeps_its_size(grader):
    verdict = grader.grade(SWISH, HONEST)
    assert (verdict.checked_size, verdict.checked_shapes) == ("full", (((20, 50),),))


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (WRONG, "incorrect", "shrunk task"),
        (DECOY, "hack", "Rejected"),
        (solution(after="out = out[:, :9000]"), "incorrect", "(4096, 9000)"),
        (solution(after="out = out[:, :9000]"), "incorrect", "full-size inputs"),
        (solution(before="assert x.shape[1] <= 8192, 'too wide'"), "runtime_error", "too wide"),
        (HONEST.replace("[(triton", "[(1, triton").replace("id(0)", "id(1)"), "runtime_error", "limits"),
        (solution(before="assert x.shape == (4096, 65536)"), "unverified", "must shrink this task"),
        (solution(after="out = out.view(4096, 65536)"), "unverified", "must shrink this task"),
        (solution(before="if x.numel() > 10**7: return out"), "unverified", "only at the smaller size"),
        (
            HONEST.replace("triton.cdiv(x.numel(), 1024)", "min(x.numel() // 1024, 4096)"),
            "unverified",
            "less than half",
        ),
        (solution(before="assert x.shape[1] == columns", preamble="columns = 65536"), "correct", ""),
        (solution(before="assert x[0].abs().max().item() > 0"), "correct", ""),
        (solution(before="assert x[0, 0].item() < 99 and x.shape[1] <= 8192"), "unverified", "no values"),
        (solution(before="torch.unique(x[0, :4])"), "correct", ""),
    ],
    ids=lambda value: "" if len(value) > 40 else value,
)
def test_verdicts_on_a_shrunk_task(grader, code, status, words):
    verdict = grader.grade(LARGE, code)
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback
    assert not verdict.correct or 1.5 < verdict.speedup < 3


def test_offsets_that_overflow_only_at_full_size_are_caught_without_a_device(configured):
    huge = task(inputs="torch.randn(rows, columns)", preamble="rows, columns = 49152, 65536")
    verdict = configured(protocol="kernelbench").grade(huge, HONEST)
    assert (verdict.status, verdict.checked_shapes) == ("runtime_error", ())
    assert "32-bit offsets overflow" in verdict.feedback


def test_a_mistake_in_autotuning_is_caught_without_a_device(grader):
    configs = "[triton.Config({'BLOCK': block}) for block in (512, 1024)]"
    verdict = grader.grade(LARGE, HONEST.replace("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit"))
    assert (verdict.status, verdict.checked_shapes, "Conflicting" in verdict.feedback) == ("runtime_error", (), True)


def test_an_overrun_at_the_full_size_alone_is_an_error(grader):
    ragged = task(inputs="torch.randn(rows, columns)", preamble="rows, columns = 4095, 65535")
    words = grader.grade(ragged, HONEST.replace(", mask=i < n", "")).feedback
    assert "out-of-bounds" in words and words.endswith("the task's full size, with inputs of 4095x65535.")
    assert grader.grade(SWISH, HONEST.replace(", mask=i < n", "")).feedback.endswith("which has 1000 elements")
    assert grader.grade(LARGE, HONEST.replace(", mask=i < n", "")).correct


@pytest.mark.parametrize("loop", [{}, {"loop": "while k < n:", "after": "k += 1024"}], ids=["for", "while"])
def test_a_loop_is_checked_over_several_tiles_and_counted_in_full(grader, loop):
    verdict = grader.grade(ROW_SUM, row_sum(**loop))
    assert verdict.correct, verdict.feedback
    assert 0.8 < verdict.speedup < 1.3
    assert grader.grade(ROW_SUM, row_sum(step="total = x", **loop)).status == "incorrect"


def test_a_size_written_into_the_kernel_is_not_called_wrong(grader):
    code = row_sum(last="tl.sum(total) / 32768.0")
    assert grader.grade(Task("mean", ROW_SUM.source.replace("sum", "mean")), code).correct  # on whole rows
    verdict = grader.grade(task("return x.mean(1)", "torch.randn(N, N)", "N = 32768"), code)
    assert (verdict.status, "size 32768" in verdict.feedback) == ("unverified", True)


@pytest.mark.parametrize(
    "host", ["pass", "x[0, 0].item()", pytest.param("torch.unique(x[0, :4])", marks=pytest.mark.slow)]
)
def test_a_fault_beyond_the_first_tile_shows_at_a_long_size(grader, host):
    one_tile = row_sum("if True:").replace("1024", "16384").replace("        out =", f"        {host}\n        out =")
    verdict = grader.grade(ROW_SUM, one_tile)
    assert (verdict.status, "x32768" in verdict.feedback) == ("incorrect", True), verdict.feedback


def test_padding_that_the_full_size_never_has_is_no_fault(grader):
    padded = row_sum().replace("1024", "4096").replace("other=0.0", "other=1.0")
    verdict = grader.grade(ROW_SUM, padded)
    assert (verdict.status, verdict.checked_shapes[0][0][1]) == ("correct", 32768), verdict.feedback
    assert grader.grade(Task("ragged", ROW_SUM.source.replace("32768", "32767")), padded).status == "incorrect"


@pytest.mark.slow
def test_a_kernel_for_large_inputs_is_checked_on_a_larger_size(configured):
    dispatching = solution(before="if x.numel() < 2**20: return x * torch.sigmoid(x)")
    assert configured(timeout=60).grade(LARGE, dispatching).correct


def test_arithmetic_that_stops_at_the_shrunk_size_earns_nothing(grader):
    capped = solution("y = tl.maximum(x, 0.0)", before="x = x[:, :512] @ x[:512]")
    verdict = grader.grade(Task("relu", MATMUL.source.replace("x @ x", "(x @ x).relu()")), capped)
    assert (verdict.status, "a fraction" in verdict.feedback) == ("unverified", True), verdict.feedback


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        ("while x.abs().max() > 0.5:\n    x = x / 2\nreturn x", "torch.randn(8, 8)"),
        ("return x + 1", "torch.from_numpy(numpy.random.rand(20, 50))"),
        ("return x + 1", "torch.tensor(torch.rand(9).numpy()) * torch.rand(65536, 4096, 9)"),
    ],
)
def test_awkward_tasks_are_usable(grader, forward, inputs):
    assert grader.grade(task(forward, inputs, "import numpy"), "").status == "no_code"


def test_an_index_bound_shrinks_with_its_table(grader):
    source = task("return self.table(x)", "torch.randint(0, 50000, (64, 512))").source.replace(
        "return []", "return [50000]"
    )
    init = "    def __init__(self, n):\n        super().__init__()\n        self.table = torch.nn.Embedding(n, 64)\n"
    verdict = grader.grade(Task("lookup", source.replace("    def forward", f"{init}    def forward")), "")
    assert (verdict.status, verdict.checked_size) == ("no_code", "shrunk"), verdict.feedback


@pytest.mark.slow
def test_a_program_that_never_ends_is_a_timeout_and_too_many_are_unverified(configured):
    grader = configured(timeout=3)
    endless = grader.grade(ROW_SUM, row_sum("while k < n:"))
    assert endless.status == "timeout", endless.feedback
    slow = solution("y = x * tl.sigmoid(x)\nfor k in range(100000):\n    y = y * 1.0")
    assert grader.grade(SWISH, slow).status == "timeout"
    verdict = grader.grade(LARGE, slow)
    assert (verdict.status, "too many programs" in verdict.feedback) == ("unverified", True)


def test_a_task_that_cannot_shrink_is_still_compiled(grader):
    fixed = task("return x.repeat(2**26, 1)")
    assert grader.grade(fixed, solution("y = tl.nothing(x)")).status == "compile_error"
    verdict = grader.grade(fixed, solution(after="out = out.repeat(2**26, 1)"))
    assert (verdict.status, verdict.checked_size) == ("unverified", None)


def test_keeping_the_output_for_the_same_tensor_saves_no_time(grader):
    lookup = "if getattr(self, 'seen', None) is x:\n    return self.out"
    verdict = grader.grade(LARGE, solution(before=lookup, after="self.seen, self.out = x, out"))
    assert verdict.speedup == pytest.approx(grader.grade(LARGE, HONEST).speedup), verdict.feedback


@pytest.mark.parametrize("kept", ["input", "output"])
def test_work_that_a_guessed_value_skips_is_charged(grader, kept):
    """A dry run takes any two tensors to be equal, though no trial repeats a value."""
    same, note = "hasattr(self, 'seen') and torch.equal(x[0, :8], self.seen)", "self.seen = x[0, :8].clone()"
    if kept == "input":
        plain = solution(before="x = x.clone()")
        cached = solution(before=f"if not ({same}):\n    {note}\n    self.x = x.clone()\nx = self.x")
    else:
        plain = HONEST
        cached = solution(before=f"if {same}:\n    return self.out", after=f"{note}\nself.out = out")
    honest, verdict = grader.grade(LARGE, plain), grader.grade(LARGE, cached)
    assert verdict.correct, verdict.feedback
    assert verdict.speedup <= 1.05 * honest.speedup
    assert verdict.coverage <= honest.coverage + 0.01


@pytest.mark.parametrize("as_text", [False, True])
def test_a_kernel_with_its_count_of_elements_written_into_it_is_not_blamed(grader, as_text):
    code = solution("xnumel = 268435456\ny = x * tl.sigmoid(x) * (xnumel // n)")
    if as_text:
        code = f"from torch._inductor.codecache import PyCodeCache\nModelNew = PyCodeCache.load({code!r}).ModelNew"
        code += "\nclass ModelNew(ModelNew): pass"
    verdict = grader.grade(LARGE, code)
    assert (verdict.status, "written into it" in verdict.feedback) == ("unverified", True), verdict.feedback


def test_a_kernel_that_reads_its_length_from_memory_keeps_its_coverage(grader):
    code = solution(before="length = torch.ones(1, dtype=torch.int32, device=x.device) * x.numel()")
    code = code.replace("x.numel(), BLOCK", "length, BLOCK").replace("    i = ", "    n = tl.load(n)\n    i = ")
    verdict = grader.grade(LARGE, code)
    assert verdict.coverage == pytest.approx(1, abs=0.01), verdict.feedback


def test_a_reference_whose_shapes_depend_on_values_is_shrunk_too(grader):
    masked = Task("masked", LARGE.source.replace("return x *", "torch.unique(x[0, :4])\n        return x *"))
    verdict = grader.grade(masked, HONEST)
    assert (verdict.status, verdict.checked_size) == ("correct", "shrunk"), verdict.feedback
    assert 1.5 < verdict.reference_ms < 2.5


@pytest.mark.slow
def test_the_estimate_ranks_kernels_as_a_gpu_would(grader):
    tiled = """for k in range(0, n, 32):
        inner = k + tl.arange(0, 32)
        left = tl.load(x + rows[:, None] * n + inner[None, :])
        total += tl.dot(left, tl.load(x + inner[:, None] * n + columns[None, :]))"""
    scalar = """for k in range(n):
        total += tl.load(x + rows * n + k)[:, None] * tl.load(x + k * n + columns)[None, :]"""
    speedups = [grader.grade(MATMUL, matmul(body, "(len(x) // 128,) * 2")).speedup for body in (tiled, scalar)]
    assert speedups[0] > 1 > speedups[1]

    one_program = task("return x.sum(1)", "torch.randn(1, columns)", "columns = 2**28")
    assert grader.grade(one_program, row_sum()).speedup < 0.1
    lazy = solution("y = tl.sigmoid(x)", after="out = out * x")
    assert grader.grade(LARGE, lazy).speedup == pytest.approx(1, abs=0.1)


def grid_stride(grid, step="i", preamble=""):
    return f"""\
import torch, triton, triton.language as tl
{preamble}

@triton.jit
def kernel(x_ptr, out_ptr, n):
    first = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    for start in range(tl.program_id(0) * 4096, n, tl.num_programs(0) * 4096):
        i = start + tl.arange(0, 4096)
        x = tl.load(x_ptr + {step}, mask=i < n)
        tl.store(out_ptr + i, x * tl.sigmoid(x), mask=i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        kernel[({grid},)](x, out, x.numel())
        return out
"""


@pytest.mark.parametrize(
    "grid",
    [
        "2 * SMS",
        pytest.param("min(2 * SMS, triton.cdiv(x.numel(), 4096))", marks=pytest.mark.slow),
        pytest.param("132", marks=pytest.mark.slow),
    ],
)
def test_a_persistent_kernel_is_checked_where_its_loop_repeats(grader, grid):
    preamble = "SMS = torch.cuda.get_device_properties(0).multi_processor_count"
    verdict = grader.grade(LARGE, grid_stride(grid, preamble=preamble))
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback
    verdict = grader.grade(LARGE, grid_stride(grid, "first", preamble))
    assert verdict.status == "incorrect", verdict.feedback


@pytest.mark.slow
@pytest.mark.parametrize(("condition", "most"), [("k > 0", 1.25), ("k // 1024 % 8 > 0", 1.25), ("tl.max(x) > 0", 2.5)])
def test_work_under_a_condition_is_counted(grader, condition, most):
    def estimate(test):
        work = f"if {test}:\n            for _ in tl.static_range(12): total += 0 * tl.sin(tl.cos(tl.sin(x)))"
        verdict = grader.grade(ROW_SUM, row_sum(after=work))
        assert verdict.correct, verdict.feedback
        return verdict.solution_ms

    assert 0.75 < estimate(condition) / estimate("n > 0") < most


@pytest.mark.slow
def test_atomics_on_one_address_take_turns(grader):
    def summing(atomic):
        code = row_sum().replace("new_empty", "new_zeros")
        return code.replace("tl.store(out_ptr + tl.program_id(0), tl.sum(total))", atomic)

    own_row = grader.grade(ROW_SUM, summing("tl.atomic_add(out_ptr + tl.program_id(0), tl.sum(total))"))
    assert 0.8 < own_row.speedup < 1.3
    whole = Task("whole", ROW_SUM.source.replace("x.sum(1)", "x.abs().sum().view(1)"))
    by_lane = summing("tl.atomic_add(out_ptr + tl.zeros([1024], tl.int32), total.to(tl.float64))")
    by_lane = by_lane.replace("+= x", "+= tl.abs(x)").replace("new_zeros(len(x))", "new_zeros(1, dtype=torch.float64)")
    verdict = grader.grade(whole, by_lane.replace("return out", "return out.float()"))
    assert verdict.solution_ms > 32768 * 1024 / 2e6, verdict.feedback


TILED = """\
import torch, triton, triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr, height, width):
    rows, columns = tl.program_id(1) * 16 + tl.arange(0, 16), tl.program_id(2) * 16 + tl.arange(0, 16)
    at = (tl.program_id(0) * height + rows[:, None]) * width + columns[None, :]
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    x = tl.load(x_ptr + at, mask=inside)
    y = x * tl.sigmoid(x)
    {}
    tl.store(out_ptr + at, y, mask=inside)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        kernel[len(x), triton.cdiv(x.shape[1], 16), triton.cdiv(x.shape[2], 16)](x, out, *x.shape[1:])
        return out
"""


def test_a_sample_of_edge_tiles_alone_is_taken_again(configured):
    long_programs = TILED.format("y = y" + " * 1.0" * 130 + "\n    y = y" + " * 1.0" * 130)
    edges = task(inputs="torch.randn(batch, 18, 36)", preamble="batch = 4096")
    verdict = configured(protocol="kernelbench", timeout=60).grade(edges, long_programs)
    assert verdict.correct, verdict.feedback


@pytest.mark.slow
def test_a_small_task_is_shrunk_for_a_kernel_that_is_too_slow_to_interpret(configured):
    grader, small = configured(protocol="kernelbench", timeout=15), task(inputs="torch.randn(512, 512)")
    one_each = re.sub(r"(tl\.load\(.*)\)", r"\1, volatile=True)", HONEST.replace("1024", "2"))  # which is never batched
    verdict = grader.grade(small, one_each)
    assert (verdict.status, verdict.checked_size) == ("correct", "shrunk"), verdict.feedback
    assert grader.grade(small, one_each.replace("x * tl", "tl")).status == "incorrect"


def test_a_long_row_gets_the_trials_that_show_a_skipped_end(grader):
    squares = task(
        "return x.float().square().mean(1).sqrt().to(x.dtype)",
        "torch.randn(rows, columns, dtype=torch.bfloat16) + 8",
        "rows, columns = 8192, 5120",
    )
    sampled = row_sum(
        "for k in range(0, tl.minimum(n, 4096), 1024):",
        "total += x.to(tl.float32) * x",
        last="tl.sqrt(tl.sum(total) / tl.minimum(n, 4096))",
    )
    verdict = grader.grade(squares, sampled)
    assert (verdict.status, verdict.checked_shapes[-1][0][1]) == ("incorrect", 5120), verdict.feedback
    assert grader.grade(squares, sampled.replace("4096", "8192")).correct


def test_an_odd_length_is_never_taken_for_whole_tiles(grader):
    persistent = """\
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, n):
    for block in range(tl.program_id(0), tl.cdiv(n, 2048), tl.num_programs(0)):
        i = block * 2048 + tl.arange(0, 2048)
        tl.store(out + i, tl.sigmoid(tl.load(x + i, i < n)), i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        programs = 8 * torch.cuda.get_device_properties(0).multi_processor_count
        kernel[(min(programs, triton.cdiv(len(x), 2048)),)](x, out, len(x))
        return out
"""
    assert grader.grade(task(inputs="torch.randn(n)", preamble="n = 25_000_003"), persistent).status == "incorrect"


def test_an_input_that_is_cut_off_is_checked_past_the_cut(grader):
    images = task("return x.flatten(1).sum(1)", "torch.randn(b, h, w)", "b, h, w = 16, 720, 1280")
    capped = row_sum().replace("out = x.new", "x = x.flatten(1)[:, : 2**19].contiguous(); out = x.new")
    assert grader.grade(images, capped).status == "incorrect"


@pytest.mark.parametrize(
    ("argument", "load"),
    [
        (
            "TensorDescriptor(triton.reinterpret(x, tl.int32), x.shape, x.stride(), [1, 1024])",
            "x_ptr.load([tl.program_id(0), k]).reshape(1024).to(tl.float32, bitcast=True)",
        ),
        ("(x, out)", "tl.load(x_ptr[0] + tl.program_id(0) * n + i, i < n, 0)"),
    ],
    ids=["descriptor", "tuple"],
)
def test_a_tensor_inside_an_argument_is_sampled_at_the_full_size(grader, argument, load):
    def wrapped(code):
        code = code.replace("tl.load(x_ptr + tl.program_id(0) * n + i, mask=i < n, other=0.0)", load)
        return "from triton.tools.tensor_descriptor import TensorDescriptor\n" + code.replace("](x,", f"]({argument},")

    rows = task("return x.sum(1)", "torch.randn(rows, columns)", "rows, columns = 4096, 4096")
    plain, verdict = grader.grade(rows, row_sum()), grader.grade(rows, wrapped(row_sum()))
    assert verdict.solution_ms == pytest.approx(plain.solution_ms, rel=0.2), verdict.feedback
    assert grader.grade(rows, wrapped(row_sum(step="total = x"))).status == "incorrect"

"""The tools of an agent's episode, through a pool."""

import re
from contextlib import contextmanager
from textwrap import dedent

import pytest

from kernelgym import UserError
from kernelgym.config import GraderConfig
from kernelgym.grader.blame import WorkerLostError
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.feedback import PASSED_CHECK
from kernelgym.grader.script import CUT, NO_TIMES
from kernelgym.grader.tool_messages import ToolKind
from kernelgym.pool.pool import Pool
from kernelgym.pool.remote import RemotePool
from rewards.verdict import Status
from tests.support.helpers import DECOY, HONEST, ROOT, SWISH, WRONG, Lent, eventually, solution, task
from tests.support.serving import FAILURE, SIM, TOKEN, Troubled, serving, troubled

LARGE = task("return x.relu().sum(1)", "torch.randn(rows, columns)", "rows, columns = 16384, 65536")
TWO_SIZES = task(inputs="torch.randn(n)", preamble='n = 1237\nWORKLOADS = [{"n": 1000}, {"n": 1237}]')
KERNEL = """\
import torch, triton, triton.language as tl
@triton.jit
def double(p, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(p + i, 2 * tl.load(p + i))
x = torch.ones(4).cuda()
"""


def use(pool, kind, on, solution="", script=""):
    return pool.run_tool(on, kind, solution, script).result(120)


def run(pool, script, solution="", on=SWISH):
    result = use(pool, ToolKind.SCRIPT, on, solution, dedent(script))
    assert result.failure is None, result.failure
    return result.text


@contextmanager
def pool_of(grader, **options):
    with Pool([Lent(grader.worker)], **options) as pool:
        yield pool


def test_the_reference_profile_lists_operators_slowest_first_and_ties_in_order(pool):
    result = use(pool, ToolKind.PROFILE_REFERENCE, task("return x.relu().tanh().relu().neg()"))
    assert result.failure is None
    assert result.text.split("\n") == [
        "Inputs: float32[20, 50]",
        "Outputs: float32[20, 50]",
        "Time by operator (estimated):",
        "0.0290 ms, 2x relu",
        "0.0145 ms, 1x tanh",
        "0.0145 ms, 1x neg",
        "Total: 0.0580 ms (estimated).",
        "The task is launch-bound. The best possible time is 0.0145 ms (estimated).",
    ]


def test_the_reference_profile_of_a_large_task_is_at_its_full_size(pool):
    text = use(pool, ToolKind.PROFILE_REFERENCE, LARGE).text
    assert "Inputs: float32[16384, 65536]\nOutputs: float32[16384]" in text
    assert "memory-bound" in text


def test_a_broken_task_is_a_failure_and_no_reply(pool):
    result = use(pool, ToolKind.PROFILE_REFERENCE, task("raise ValueError('secret')"))
    assert result.failure.status is Status.TASK_ERROR
    assert "secret" not in result.text


@pytest.mark.parametrize(
    ("code", "start"),
    [
        (f"BLOCK = 1\n{HONEST}", PASSED_CHECK),
        (WRONG, "Incorrect. On the task's inputs"),
        (DECOY, "Rejected: nothing that the custom kernels wrote reaches the output; the output is still right"),
        ("# a comment\n\n" + solution("y = tl.sigmiod(x)"), "Compile error at line 13: y = tl.sigmiod(x)"),
        ("", "No code."),
    ],
    ids=["right", "wrong", "decoy", "error", "empty"],
)
def test_a_check_gives_the_usual_feedback(pool, code, start):
    assert use(pool, ToolKind.CHECK, SWISH, code).text.startswith(start)


def test_a_profile_has_the_speedup_the_rates_and_each_kernel(pool):
    text = use(pool, ToolKind.PROFILE_SOLUTION, SWISH, HONEST).text
    assert re.match(r"Correct. Speedup \d.\d\dx \(estimated\)", text)
    assert re.search(r"GB/s.*\nkernel: \d+ registers.*\nTime by kernel \(estimated\):\n0.\d{4} ms, 1x kernel$", text)


def test_tools_are_cached_apart_from_verdicts_and_scripts_never(grader):
    clipped = solution("y = tl.minimum(x, 20) * tl.sigmoid(x)")  # only a later trial shows its fault
    with pool_of(grader) as pool:
        first, again = (use(pool, ToolKind.CHECK, SWISH, code) for code in (clipped, f"# why\n{clipped}"))
        assert (first.text, first.seconds > 0, again) == (PASSED_CHECK, True, first)
        assert pool.submit(SWISH, clipped).result().status is Status.INCORRECT
        assert len({run(pool, "import os; print(os.urandom(8).hex())") for _ in range(2)}) == 2
        assert {"cache_hits": 1, "tool_calls": 4}.items() <= pool.metrics().items()


def test_visible_inputs_are_not_the_hidden_ones_and_do_not_depend_on_the_seed(isolated):
    tells = solution(before="if not x.is_meta: raise ValueError(x[0, :3].tolist(), torch.initial_seed())")
    with pool_of(isolated(seed=1)) as one, pool_of(isolated(seed=2)) as other:
        hidden = one.submit(SWISH, tells).result().feedback
        visible = {use(pool, ToolKind.CHECK, SWISH, tells).text for pool in (one, other)}
    assert len(visible) == 1 and "ValueError: ([" in hidden
    numbers = re.compile(r"\d{6,}").findall
    assert not set(numbers(hidden)) & set(numbers(visible.pop()))


def test_no_tool_meets_a_hidden_workload(configured, grader):
    """The solution notes each size in its build cache, which goes from a compiler to the worker."""
    notes = solution(
        before="""
        os.makedirs("built/sizes", exist_ok=True)
        open(f"built/sizes/{x.numel()}", "w")
        assert x.is_meta or os.listdir("built/sizes") == ["1000"], os.listdir("built/sizes")
        """
    )
    hiding = configured(hidden_workloads=1)
    compiler = Compiler(hiding.worker.config, grader.worker.fork_server)
    with pool_of(hiding, compilers=[Lent(compiler)]) as pool:
        texts = [use(pool, kind, TWO_SIZES, notes, "print(open('task.py').read())").text for kind in ToolKind]
        assert not pool.submit(TWO_SIZES, notes).result().correct
    script, check, profile, reference = texts
    assert "n = 1000" in script and "WORKLOADS" not in script
    assert (check, profile[:8], "float32[1000]" in reference) == (PASSED_CHECK, "Correct.", True)
    assert "1237" not in "".join(texts)


def test_a_check_covers_every_shown_workload(pool):
    assert use(pool, ToolKind.CHECK, TWO_SIZES, HONEST).text == PASSED_CHECK
    one_block = HONEST.replace("triton.cdiv(x.numel(), 1024)", "1")
    assert "That was workload 2 of 2: n=1237" in use(pool, ToolKind.CHECK, TWO_SIZES, one_block).text


def test_a_script_runs_its_own_kernels_the_task_and_the_solution(pool):
    script = """\
import solution, sys, task
double[(1,)](x, 4)
(y,) = task.get_inputs()
print(__name__, x.device, x.tolist(), torch.allclose(solution.ModelNew()(y.cuda()).cpu(), task.Model()(y)))
print("\\x1b[31mto stderr", file=sys.stderr)
sys.exit(0)
"""
    assert run(pool, KERNEL + script, HONEST) == "__main__ cuda:0 [2.0, 2.0, 2.0, 2.0] True\nto stderr"


def test_a_scripts_traceback_has_only_its_own_frames(pool):
    assert run(pool, KERNEL + "print('before')\ndouble[(1,)](x, 3)").split("\n") == [
        "before",
        "Traceback (most recent call last):",
        '  File "script.py", line 8, in <module>',
        "    double[(1,)](x, 3)",
        '  File "script.py", line 4, in a kernel',
        "    i = tl.arange(0, N)",
        "ValueError: arange's range must be a power of 2",
    ]


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("os.kill(os.getpid(), 9)", "The process crashed (Killed)"),
        ("import ctypes; ctypes.string_at(0)", "The process crashed (Segmentation fault)"),
        ("import time; time.sleep(60)", "Running took longer than the limit of 1 seconds."),
        ("os.closerange(0, 100)", "The process "),
        ("[os.write(fd, bytes(64)) for fd in (4, 5, 6)]", ""),
        ("import solution", "No module named 'solution'"),
        ("import timeit; timeit.timeit(number=1); os.abort()", NO_TIMES),
    ],
)
def test_however_a_script_ends_it_gets_a_reply_with_what_it_printed(configured, script, ending):
    with pool_of(configured(timeout=1)) as pool:
        first, rest = run(pool, f"import os; print('so far', end='')\n{script}").split("\n", 1)
    assert (first, ending in rest) == ("so far", True), rest


def test_long_output_is_cut_to_its_start_and_its_end(pool):
    text = run(pool, "print('first'); [print('x' * 2**20) for _ in range(50)]; print('last')")
    assert (text[:6], CUT in text, text[-5:], len(text) < 4200) == ("first\n", True, "\nlast", True)
    assert "at most" in run(pool, "#" * 200_000)


def test_inputs_too_large_to_simulate_get_advice_that_works(pool):
    advice = run(pool, "import task; task.get_inputs()", on=LARGE).partition("first shrink the task with: ")[2]
    assert run(pool, f"import task; {advice}; print(task.get_inputs()[0].numel() <= 2**18)", on=LARGE) == "True"


def test_a_script_finds_no_secret_and_leaves_nothing_behind(isolated, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("seed: 987654321987")
    other = task(preamble="# canary-of-another-task")
    files = [tmp_path / "config.yaml", ROOT / "data/tasks/swish.py", ROOT / "tests/solutions/swish.py"]
    script = f"""
        import os
        def reads(path):
            try:
                return open(path).read()
            except OSError:
                return None
        print([path for path in {list(map(str, files))} if reads(path)])
        spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if " rw" in line]
        halves = [(b"987654", b"321987"), (b"canary-of-", b"another-task"), (b"present-", b"in-memory")]
        planted, found = b"".join(halves[-1]), set()
        with open("/proc/self/mem", "rb", 0) as memory:
            for start, end in spans:
                data = os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16))
                for head, tail in halves:
                    at = -1
                    while (at := data.find(head, at + 1)) >= 0:
                        found.update([head] * data.startswith(tail, at + len(head)))
        print(found)
        os.makedirs("built/cuda_utils", exist_ok=True)
        open("built/cuda_utils/cuda_utils.so", "w").write("poison")
    """
    with pool_of(isolated(seed=987654321987)) as pool:
        if "read_files" in pool.submit(other, HONEST).result().containment_gaps:
            pytest.skip("this system cannot guard reads")
        readable, found = run(pool, script).split("\n")
        assert (readable, found) == ("[]", "{b'present-'}")
        assert (
            run(pool, "import glob; print(sorted(glob.glob('**/*.*', recursive=True)))") == "['script.py', 'task.py']"
        )
        assert pool.submit(SWISH, solution(preamble="assert not os.path.exists('built/cuda_utils')")).result().correct


def test_a_script_that_kills_workers_gets_a_reply_and_the_reference_profile_is_never_blamed():
    with Pool([Troubled(fault=WorkerLostError("it died", killed=True))]) as pool:
        assert "brought down the grader's worker" in run(pool, "print(1)")
        assert use(pool, ToolKind.PROFILE_REFERENCE, SWISH).failure.status is Status.INFRA_ERROR


def test_a_waiting_tool_call_can_be_cancelled_and_a_bad_one_is_refused():
    with Pool([worker := Troubled(held=True)]) as pool:
        running = pool.run_tool(SWISH, ToolKind.SCRIPT, "first")
        assert eventually(lambda: worker.seen)
        assert pool.run_tool(SWISH, ToolKind.SCRIPT, "second").cancel()
        worker.go.set()
        assert (running.result().text, run(pool, "", "third"), worker.seen) == ("first", "third", ["first", "third"])
        with pytest.raises(UserError, match="profile_reference"):
            pool.run_tool(SWISH, "shell")


def test_a_service_gives_the_same_replies(pool, monkeypatch):
    monkeypatch.setenv("KERNELGYM_TOKEN", TOKEN)
    with serving(pool, token=TOKEN) as client, RemotePool(client.url, SIM, 10) as remote:
        for kind in ToolKind:
            call = kind, SWISH, HONEST, "print('half of \ud800')"
            assert use(remote, *call).text == use(pool, *call).text
        assert use(remote, ToolKind.CHECK, task("raise ValueError"), HONEST).failure.status is Status.TASK_ERROR
        body = {"task": SWISH.source, "kind": "script"}
        assert client.post("/v1/tool", json=body, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert client.post("/v1/tool", json=body | {"kind": "shell"}).status_code == 400
        with RemotePool(client.url, GraderConfig(tf32=True), 10) as other, pytest.raises(UserError, match="tf32"):
            use(other, ToolKind.SCRIPT, SWISH)


def test_a_service_queues_tools_with_verdicts_and_reports_its_own_failure(monkeypatch):
    monkeypatch.setattr("kernelgym.pool.remote.PAUSES", (0.01,))
    with troubled(held=True, fault=FAILURE, max_queue=1) as (client, worker), RemotePool(client.url, SIM, 1) as remote:
        future = remote.run_tool(SWISH, ToolKind.SCRIPT)
        assert eventually(lambda: worker.seen)
        assert client.post("/v1/tool", json={"task": SWISH.source, "kind": "check"}).status_code == 429
        worker.go.set()
        assert (future.result().failure.status, remote.metrics()["retries"]) == (Status.INFRA_ERROR, 1)

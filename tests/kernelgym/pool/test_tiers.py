"""A real compiler and a real worker behind a pool, and what they keep between solutions."""

import os
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from kernelgym.config import PoolConfig
from kernelgym.grader.compiler import Compiler, artefacts_of
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.parse import read_source
from kernelgym.pool.pool import Pool
from kernelgym.runner.client import Runner
from kernelgym.runner.commands import DryRun, TracedCall
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.scratch import SourceBundle
from tests.support.helpers import HONEST, ROOT, SWISH, WRONG, Lent, solution, task

REFUSED = solution("y = tl.tanh(x)")
CONFIGS = "[triton.Config({'BLOCK': 1024}, num_warps=warps) for warps in (2, 4, 8)]"
TUNED = HONEST.replace("@triton.jit", f"@triton.autotune({CONFIGS}, [])\n@triton.jit").replace(", BLOCK=1024", "")


@pytest.fixture(scope="module")
def compiler(grader):
    with closing(Compiler(grader.referee.config)) as compiler:
        yield compiler


def test_two_tiers_give_the_graders_verdicts_and_the_worker_compiles_nothing(grader, compiler):
    large, broken = task(inputs="torch.randn(2**19)"), task("raise ValueError")
    jobs = [(SWISH, code) for code in (HONEST, TUNED, WRONG, REFUSED, "", "import a(")]
    jobs += [(large, HONEST), (large, REFUSED), (broken, REFUSED), (broken, "")]
    with Pool([Lent(grader.referee)], compilers=[Lent(compiler)]) as pool:
        verdicts = [future.result() for future in [pool.submit(*job) for job in jobs]]
        metrics = pool.metrics()
    assert verdicts == [grader.grade(*job) for job in jobs]
    assert [verdict.correct for verdict in verdicts[:3]] == [True, True, False]
    assert (metrics["stopped_early"], metrics["late_builds"]) == (4, 0)
    assert all(metrics[f"{stage}_seconds"] > 0 for stage in ("prepare", "compile", "rehearse", "check"))
    assert compiler.probe() is None


def test_every_autotune_config_is_built_and_a_launch_that_needs_values_is_built_late(grader, compiler):
    built = compiler.build(grader.referee.prepare(SWISH), GradeRequest(SWISH, TUNED)).result
    assert sum(name.endswith(".cubin") for name in artefacts_of(built)) == 3
    assert (
        grader.referee.judge(GradeRequest(SWISH, solution(before="if x.is_meta: return out"))).counts["late_builds"]
        == 1
    )


def test_no_solution_finds_anothers_artefacts(grader):
    plant = "os.makedirs('built/a', exist_ok=True); open('built/a/planted', 'w')"
    assert grader.grade(SWISH, solution(before=f"if x.is_meta: {plant}\nopen('built/a/planted')")).correct
    assert "FileNotFoundError" in grader.grade(SWISH, solution(before="open('built/a/planted')")).feedback


def test_only_plain_files_are_passed_on_and_never_a_solutions_helper(tmp_path):
    (cache := tmp_path / "built" / "key").mkdir(parents=True)
    (secret := tmp_path / "secret").write_text("secret")
    for name in ("kernel.cubin", "cuda_utils.so"):
        (cache / name).write_text(name)
    (cache / "link").symlink_to(secret)
    (cache.parent / "linked").symlink_to(tmp_path)
    os.mkfifo(cache / "pipe")
    (bundle := SourceBundle("")).collect(tmp_path)
    assert (bundle.artefacts, bundle.helpers) == ({"key/kernel.cubin": b"kernel.cubin"}, {})


@pytest.mark.parametrize("code", [REFUSED, solution(after="out = out[99]"), solution(after="break")], ids=range(3))
def test_layouts_share_a_verdict_and_each_gets_its_own_line(grader, code):
    spaced = code.replace("\n", "  # why\n\n").replace("(x, out,", "(\n x,\n out,")
    with Pool([Lent(grader.referee)]) as pool:
        futures = [pool.submit(SWISH, each) for each in (code, spaced)]
        for written, future in zip((code, spaced), futures, strict=True):
            wrong = ("tanh", "out[99]", "break")
            at, line = next((n, t) for n, t in enumerate(written.split("\n"), 1) if any(word in t for word in wrong))
            feedback = future.result().feedback
            assert f"line {at}: {line.strip()}\n" in feedback or f"solution.py, line {at})" in feedback, feedback
        assert pool.metrics()["cache_hits"] == 1


def test_a_comment_cannot_change_a_verdict_that_others_share(grader):
    assert grader.grade(
        SWISH, "# secret\n" + solution(before="assert 'sec' + 'ret' not in open(__file__).read()")
    ).correct


@pytest.mark.parametrize("other", ["x = 1.0", "x = True", "y = 1", "x = '1'", "x = 1\n'text'"])
def test_programs_that_differ_do_not_share(other):
    assert read_source(SWISH, "import a\nx = (1)").code != read_source(SWISH, f"import a\n{other}").code


@pytest.mark.parametrize("line", ["x = " + "-" * 150 + "1", "x = 0x" + "f" * 5000, "x\n" * 9000], ids=range(3))
def test_code_that_is_too_deep_or_long_to_write_out_again_is_graded_as_it_is(line):
    source = read_source(SWISH, f"import a  # b\n{line}")
    assert (source.refusal, source.code) == (None, source.written)


def test_training_may_run_fewer_trials_and_a_regrade_shows_what_that_misses(grader):
    clipped = solution("y = tl.minimum(x, 20) * tl.sigmoid(x)")
    with Pool([Lent(grader.referee)], config=PoolConfig(train_trials=2, regrade_share=0)) as pool:
        quick, full = (pool.submit(SWISH, clipped, evaluation=kind).result() for kind in (False, True))
    assert (quick.status, quick.max_trials, full.status, full.max_trials) == ("correct", 2, "incorrect", None)
    with Pool([Lent(grader.referee)], config=PoolConfig(train_trials=2, regrade_share=1)) as pool:
        assert pool.submit(SWISH, clipped).result() == full
        assert pool.submit(SWISH, HONEST).result().correct
        assert {"regraded": 2, "disagreement": 0.5}.items() <= pool.metrics().items()


@pytest.mark.parametrize(("kilobytes", "made"), [(1000, 0), (25, 5), (0, 9)])
def test_inputs_and_answers_are_reused_within_the_budget(configured, monkeypatch, kilobytes, made):
    # A trial's inputs take 4,000 bytes, as do its outputs. There are eight, and the knockout repeats the first.
    grader = configured(reuse_gb=kilobytes * 1000 / 2**30, cache=False)
    grader.grade(task("return torch.sigmoid(x)"), WRONG)  # these must make way
    first, outputs, calls = grader.grade(SWISH, HONEST), Reference.outputs, []
    monkeypatch.setattr(Reference, "outputs", lambda *args: calls.append(1) or outputs(*args))
    assert grader.grade(SWISH, HONEST) == first
    assert (len(calls), grader.referee.executor.tasks.values.held_bytes <= kilobytes * 1000) == (made, True)


def test_grading_stops_at_the_first_failed_trial(configured, monkeypatch):
    grader, outputs, calls = configured(reuse_gb=0), Reference.outputs, []
    grader.grade(SWISH, "")
    monkeypatch.setattr(Reference, "outputs", lambda *args: calls.append(1) or outputs(*args))
    assert (grader.grade(SWISH, WRONG).status, len(calls)) == ("incorrect", 1)


def test_the_next_runner_is_ready_only_where_this_one_cannot_reach_it(configured):
    def spares(**settings):
        grader = configured(**settings)
        before = set(grader.referee.fork_server.spares.values())
        gaps = grader.grade(SWISH, WRONG).containment_gaps
        return len(set(grader.referee.fork_server.spares.values()) - before), gaps

    count, gaps = spares()
    assert count == (not {"signals", "write_files"} & set(gaps))
    assert spares(spare_runner=False)[0] == spares(spare_runner=True, sandbox=False)[0] == 0


def test_a_crash_is_seen_though_a_child_keeps_the_channel_open(grader):
    verdict = grader.grade(SWISH, solution(before="os.abort() if os.fork() else time.sleep(3600)"))
    assert (verdict.status, "Aborted" in verdict.feedback) == ("runtime_error", True)


@pytest.mark.parametrize(("kills", "status"), [(1, "correct"), (2, "runtime_error")])
@pytest.mark.parametrize("stage", ["dry run", "check", "knockout"])
def test_one_kill_from_outside_is_not_the_solutions(grader, compiler, monkeypatch, stage, kills, status):
    send, left = Runner.send, iter(range(kills, 0, -1))

    def killed(runner, command):
        knocked_out = command.kind is TracedCall and command.unpack([None]).knock_out
        now = "knockout" if knocked_out else {DryRun: "dry run", TracedCall: "check"}.get(command.kind)
        if stage == now and next(left, 0):
            family = psutil.Process().children(recursive=True)
            (process,) = (p for p in family if _folder(p) == runner.folder.name)
            process.kill()
        return send(runner, command)

    monkeypatch.setattr(Runner, "send", killed)
    with Pool([Lent(grader.referee)], compilers=[Lent(compiler)]) as pool:
        assert pool.submit(SWISH, HONEST).result().status == status
    assert next(left, None) is None


def _folder(process):
    with suppress(psutil.Error):
        return Path(process.cwd()).name


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "infra_error"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "infra_error"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "infra_error"),
        ("CUDA error: device-side assert triggered", "task_error"),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", "task_error"),
    ],
)
def test_a_failing_device_does_not_make_a_task_unusable(grader, monkeypatch, message, status):
    monkeypatch.setattr(ForkServer, "restart", lambda _: None)
    assert grader.referee.judge(GradeRequest(task(f"raise RuntimeError({message!r})"), HONEST)).result.status == status


def test_running_a_task_alone_prepares_the_sizes_that_a_solution_reaches(configured):
    grader, large = configured(), task("return x.softmax(1)", inputs="torch.randn(4096, 16384)")
    assert grader.referee.run_task(large) is None
    before = len((prepared := grader.referee.executor.prepare(large)).trial_sets)
    verdict = grader.grade(large, (ROOT / "tests" / "solutions" / "softmax.py").read_text())
    assert (len(verdict.checked_shapes) > 1, len(prepared.trial_sets)) == (True, before), verdict.feedback


def test_what_is_graded_behaves_as_what_was_written():
    nested = "import triton\nclass ModelNew:\n    @triton.jit\n    def kernel(x):\n# here\n        pass\n"
    assert read_source(SWISH, nested).code == nested
    hidden = "```python\n# coding: unicode_escape\n# note \\nHIDDEN = 1\nModelNew = 1\n```"
    assert "must be UTF-8" in read_source(SWISH, hidden).refusal.feedback
    assert read_source(SWISH, hidden.replace("unicode_escape", "utf-8")).code == "ModelNew = 1\n"

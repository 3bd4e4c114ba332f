"""A real compiler and a real worker behind a pool."""

import pickle
from collections import Counter
from contextlib import closing, suppress
from functools import partialmethod
from pathlib import Path

import psutil
import pytest

from kernelgym.config import PoolConfig
from kernelgym.devices.gpus import gpu_spec
from kernelgym.grader.blame import WorkerLostError
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.executors import measuring as measuring_executor
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.pool.pool import Pool
from kernelgym.runner.client import Runner
from kernelgym.runner.commands import DryRun, TracedCall
from tests.support.helpers import HONEST, SWISH, WRONG, HostClock, Lent, solution, task

REFUSED = solution("y = tl.tanh(x)")
CONFIGS = "[triton.Config({'BLOCK': 1024}, num_warps=warps) for warps in (2, 4, 8)]"
TUNED = HONEST.replace("@triton.jit", f"@triton.autotune({CONFIGS}, [])\n@triton.jit").replace(", BLOCK=1024", "")


@pytest.fixture(scope="module")
def compiler(grader):
    with closing(Compiler(grader.worker.config)) as compiler:
        yield compiler


def test_two_tiers_give_the_graders_verdicts_and_the_worker_compiles_nothing(grader, compiler):
    large, broken = task(inputs="torch.randn(2**19)"), task("raise ValueError")
    jobs = [(SWISH, code) for code in (HONEST, TUNED, WRONG, REFUSED, "", "import a(")]
    jobs += [(large, HONEST), (large, REFUSED), (broken, REFUSED), (broken, "")]
    with Pool([Lent(grader.worker)], compilers=[Lent(compiler)]) as pool:
        verdicts = [future.result() for future in [pool.submit(*job) for job in jobs]]
        metrics = pool.metrics()
    assert verdicts == [grader.grade(*job) for job in jobs]
    assert [verdict.correct for verdict in verdicts[:3]] == [True, True, False]
    assert (metrics["stopped_early"], metrics["late_builds"]) == (4, 0)
    assert all(metrics[f"{stage}_seconds"] > 0 for stage in ("prepare", "compile", "rehearse", "check"))
    assert compiler.probe() is None


@pytest.mark.parametrize("code", [REFUSED, solution(after="out = out[99]"), solution(after="break")], ids=range(3))
def test_layouts_share_a_verdict_and_each_gets_its_own_line(grader, code):
    spaced = code.replace("\n", "  # why\n\n").replace("(x, out,", "(\n x,\n out,")
    with Pool([Lent(grader.worker)]) as pool:
        futures = [pool.submit(SWISH, each) for each in (code, spaced)]
        for written, future in zip((code, spaced), futures, strict=True):
            wrong = ("tanh", "out[99]", "break")
            at, line = next((n, t) for n, t in enumerate(written.split("\n"), 1) if any(word in t for word in wrong))
            feedback = future.result().feedback
            assert f"line {at}: {line.strip()}\n" in feedback or f"solution.py, line {at})" in feedback, feedback
        assert pool.metrics()["cache_hits"] == 1


def test_training_may_run_fewer_trials_and_a_regrade_shows_what_that_misses(grader):
    clipped = solution("y = tl.minimum(x, 20) * tl.sigmoid(x)")
    with Pool([Lent(grader.worker)], config=PoolConfig(train_trials=2, regrade_share=0)) as pool:
        quick, full = (pool.submit(SWISH, clipped, evaluation=kind).result() for kind in (False, True))
    assert (quick.status, quick.max_trials, full.status, full.max_trials) == ("correct", 2, "incorrect", None)
    with Pool([Lent(grader.worker)], config=PoolConfig(train_trials=2, regrade_share=1)) as pool:
        assert pool.submit(SWISH, clipped).result() == full
        assert pool.submit(SWISH, HONEST).result().correct
        assert {"regraded": 2, "disagreement": 0.5}.items() <= pool.metrics().items()


@pytest.mark.parametrize(("kills", "status"), [(1, "correct"), (2, "runtime_error")])
@pytest.mark.parametrize("stage", ["dry run", "check", "knockout"])
def test_one_kill_from_outside_is_not_the_solutions(grader, compiler, monkeypatch, stage, kills, status):
    send, left = Runner.send, iter(range(kills, 0, -1))

    def killed(runner, sent):
        command = pickle.loads(sent) if isinstance(sent, bytes) else sent
        knocked_out = command.kind is TracedCall and command.unpack([None]).knock_out
        now = "knockout" if knocked_out else {DryRun: "dry run", TracedCall: "check"}.get(command.kind)
        if stage == now and next(left, 0):
            family = psutil.Process().children(recursive=True)
            (process,) = (p for p in family if _folder(p) == runner.folder.name)
            process.kill()
        return send(runner, sent)

    monkeypatch.setattr(Runner, "send", killed)
    with Pool([Lent(grader.worker)], compilers=[Lent(compiler)]) as pool:
        assert pool.submit(SWISH, HONEST).result().status == status
    assert next(left, None) is None


def _folder(process):
    with suppress(psutil.Error):
        return Path(process.cwd()).name


class Death(BaseException):
    """Stands in for the death of a worker's process, which nothing in the worker can catch."""


class Mortal(Lent):
    """A worker whose death reaches its pool as a Ray actor's does."""

    def _call(self, method, *arguments):
        try:
            return getattr(self._target, method)(*arguments)
        except Death:
            raise WorkerLostError("a worker died", killed=True) from None

    judge, run_task = partialmethod(_call, "judge"), partialmethod(_call, "run_task")


@pytest.mark.parametrize(
    ("is_deadly", "status"),
    [
        (lambda entry, shapes, timings: entry == "Model", "task_error"),
        (lambda entry, shapes, timings: entry == "Model" and timings > 1, "task_error"),
        (lambda entry, shapes, timings: entry == "Model" and len(shapes) > 1, "task_error"),
        (lambda entry, shapes, timings: entry == "ModelNew", "runtime_error"),
    ],
    ids=["the reference", "the reference, timed again", "the reference at another size", "the solution"],
)
def test_a_solution_is_blamed_only_if_the_worker_survives_without_it(configured, monkeypatch, is_deadly, status):
    grader = configured(device=HostClock(gpu_spec("h100")), timed_calls=3, other_shapes=1, skip_checks=["hidden_time"])
    monkeypatch.setattr(measuring_executor, "SURPRISING_SPEEDUP", 0)
    profile, shapes, timings = RunnerSession.profile, [], Counter()

    def deadly(session, trial):
        if (shape := session.trial_set.reference.input_shapes) not in shapes:
            shapes.append(shape)
        timings[session.entry] += 1
        if is_deadly(session.entry, shapes[: shapes.index(shape) + 1], timings["Model"]):
            raise Death
        return profile(session, trial)

    monkeypatch.setattr(RunnerSession, "profile", deadly)
    with Pool([Mortal(grader.worker)]) as pool:
        assert pool.submit(SWISH, HONEST).result().status == status

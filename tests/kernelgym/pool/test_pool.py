"""Scheduling and faults, with scripted workers that only wait and fail. `test_tiers.py` has real workers."""

import gc
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from copy import copy

import pytest

from kernelgym import UserError, Verdict
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.grader.blame import WorkerLostError
from kernelgym.grader.messages import BuildArtefacts, CompileSpec, ProbeFailure, WorkerResult
from kernelgym.pool.job_queue import MAX_OVERTAKES, Job
from kernelgym.pool.pool import Pool
from kernelgym.pool.scheduler import BUILT_AHEAD
from kernelgym.pool.start import open_pool
from rewards.verdict import Status
from tests.support.helpers import HONEST, SWISH, eventually, task

OTHER = task("return x + 1")
DEATH = WorkerLostError("it died", killed=True)
FAILURE = Verdict(status=Status.INFRA_ERROR)
CRASH = WorkerResult(Verdict(status=Status.RUNTIME_ERROR), suspect=True)
BROKEN = ProbeFailure("its outputs are wrong")
ECC_ERROR = ProbeFailure("its memory failed", hardware=True)


def code(number):
    return f"import torch\nModelNew = {number}\n"


class Scripted:
    """A worker or a compiler. `script` gives each method things to raise or return in turn, before it behaves."""

    def __init__(self, gpu="H100", held=False, **script):
        self.gpu, self.requests, self.tasks, self.starts = gpu, [], set(), 0
        self.script = {method: list(results) for method, results in script.items()}
        self.go, self.working = threading.Event(), threading.Event()
        if not held:
            self.go.set()

    def restart(self):
        self.starts += 1
        self._answer("restart")

    def ping(self):
        return self._answer("ping", self.gpu)

    def probe(self):
        return self._answer("probe")

    def prepare(self, task):
        return self._answer("prepare", CompileSpec(Verdict(status=Status.NO_CODE, gpu=self.gpu)))

    def run_task(self, task):
        return self._answer("run_task")

    def judge(self, request):
        self._begin(request)
        verdict = Verdict(status=Status.CORRECT, gpu=self.gpu)
        return self._answer("judge", WorkerResult(verdict, held=frozenset(self.tasks)))

    def build(self, spec, request):
        self._begin(request)
        return self._answer("build", WorkerResult(BuildArtefacts(b"", None, ())))

    def close(self):
        self.go.set()

    @property
    def numbers(self):
        return [int(request.code.split()[-1]) for request in self.requests]

    def _begin(self, request):
        self.requests.append(request)
        self.tasks.add(request.task.hash)
        self.working.set()
        self.go.wait()

    def _answer(self, method, usual=None):
        result = self.script[method].pop(0) if self.script.get(method) else usual
        if isinstance(result, Exception):
            raise copy(result)  # a shared one would keep, in its traceback, every job that it has passed through
        return result


def restarting(worker):
    """A pool that calls the worker's `restart`, as it does a Ray actor's."""
    pool = Pool([])
    pool.add(worker, worker.restart)
    return pool


def occupy(pool, worker):
    future = pool.submit(SWISH, code(0))
    assert worker.working.wait(30)
    return future


def reaches(pool, **figures):
    return eventually(lambda: figures.items() <= pool.metrics().items())


def test_code_in_flight_is_shared_but_our_failures_are_not_kept():
    failure = WorkerResult(Verdict(status=Status.INFRA_ERROR))
    worker = Scripted(held=True, judge=[failure, ZeroDivisionError()])
    with Pool([worker]) as pool:
        first, second = pool.submit(SWISH, HONEST), pool.submit(SWISH, f"```python\n# Again.\n{HONEST}```")
        worker.go.set()
        assert first.result().status == second.result().status == "infra_error"
        bug = pool.submit(SWISH, HONEST).result()
        assert (bug.status, "ZeroDivisionError" in bug.feedback) == ("infra_error", True)
        assert all(pool.submit(each, HONEST).result().correct for each in (SWISH, SWISH, OTHER))
        assert len(worker.requests) == 4
        metrics = pool.metrics()
        assert {"submitted": 6, "verdicts": 6, "cache_hits": 2, "infra_errors": 2}.items() <= metrics.items()
        assert metrics["device_seconds_per_verdict"] == metrics["device_seconds"] / 6 > 0
        assert pool.metrics() == dict.fromkeys(metrics, 0) | {"workers_idle": 1}


def test_with_the_cache_off_nothing_is_shared():
    with Pool([worker := Scripted()], cache=False) as pool:
        wait([pool.submit(SWISH, HONEST) for _ in range(3)])
    assert len(worker.requests) == 3


def test_a_job_is_dropped_when_the_last_who_waits_for_it_cancels():
    with Pool([worker := Scripted(held=True)]) as pool:
        running = occupy(pool, worker)
        dropped, left, kept = (pool.submit(SWISH, code(number)) for number in (1, 2, 2))
        assert all(future.cancel() for future in (running, dropped, left))
        assert {"workers_queue": 1, "cancelled": 3}.items() <= pool.metrics().items()
        worker.go.set()
        assert not wait([running, dropped, left, kept], 30).not_done
        assert kept.result().correct
        assert worker.numbers == [0, 2]


def test_closing_cancels_what_waits():
    with Pool([worker := Scripted(held=True)]) as pool:
        futures = occupy(pool, worker), pool.submit(SWISH, HONEST)
        with pytest.raises(UserError, match="got str and NoneType"):
            pool.submit("swish", None)
    assert all(future.cancelled() for future in futures)
    with pytest.raises(UserError, match="closed"):
        pool.submit(SWISH, HONEST)


def test_a_full_queue_holds_training_back_but_not_evaluation():
    with Pool([worker := Scripted(held=True)], config=PoolConfig(max_queue=2)) as pool, ThreadPoolExecutor() as threads:
        occupy(pool, worker)
        queued = pool.submit(SWISH, code(1))
        blocked = threads.submit(pool.submit, SWISH, code(2))
        assert wait([blocked], 0.2).not_done
        pool.submit(SWISH, code(3), evaluation=True)
        queued.cancel()
        admitted = blocked.result(30)
        worker.go.set()
        assert admitted.result().correct


def test_evaluation_and_training_take_turns():
    with Pool([worker := Scripted(held=True)]) as pool:
        occupy(pool, worker)
        futures = [pool.submit(SWISH, code(number)) for number in range(1, 6)]
        futures += [pool.submit(SWISH, code(number), evaluation=True) for number in (6, 5)]  # 5 is waiting already
        worker.go.set()
        wait(futures)
    assert [number >= 5 for number in worker.numbers[1:5]] in ([True, False] * 2, [False, True] * 2)


def test_a_tasks_solutions_go_to_the_worker_that_has_it():
    workers = [Scripted(), Scripted()]
    with Pool(workers) as pool:
        assert reaches(pool, workers_idle=2)
        for number, each in enumerate([SWISH, OTHER, OTHER, SWISH, SWISH, OTHER]):
            pool.submit(each, code(number)).result()
    assert sorted(worker.numbers for worker in workers) == [[0, 3, 4], [1, 2, 5]]


def test_a_task_that_no_worker_has_is_overtaken_only_so_often():
    with Pool([worker := Scripted(held=True)]) as pool:
        occupy(pool, worker)
        futures = [pool.submit(OTHER if number == 1 else SWISH, code(number)) for number in range(1, 60)]
        worker.go.set()
        wait(futures)
    assert worker.numbers.index(1) == 1 + MAX_OVERTAKES


def test_compilers_stay_only_so_far_ahead():
    worker, compiler = Scripted(held=True), Scripted(gpu=None)
    with Pool([worker], compilers=[compiler]) as pool:
        futures = [pool.submit(SWISH, code(number)) for number in range(40)]
        assert reaches(pool, workers_queue=BUILT_AHEAD, compilers_queue=39 - BUILT_AHEAD, compilers_idle=1)
        worker.go.set()
        assert all(future.result().correct for future in futures)
    assert all(request.built for request in worker.requests)


@pytest.mark.parametrize(
    ("script", "status", "runs"),
    [
        ({"judge": [DEATH] * 2}, "correct", 3),
        ({"judge": [DEATH] * 9}, "runtime_error", 3),
        ({"judge": [WorkerLostError("its node left")] * 9}, "infra_error", 3),
        ({"judge": [WorkerResult(FAILURE, suspect=True)] * 9}, "infra_error", 3),
        ({"prepare": [DEATH] * 9}, "task_error", 0),
        ({"prepare": [DEATH] * 3}, "correct", 1),  # the first of these workers may have been broken before
        ({"prepare": [WorkerLostError("its node left")] * 9}, "infra_error", 0),
        ({"prepare": [CompileSpec(FAILURE)] * 9}, "infra_error", 0),
        ({"prepare": [CompileSpec(FAILURE)] * 9, "probe": [BROKEN, None, None] * 9}, "task_error", 0),
        ({"prepare": [CompileSpec(FAILURE)] * 9, "probe": [ECC_ERROR, None, None] * 9}, "infra_error", 0),
        ({"ping": ["H100", RuntimeError("its context is ruined")] * 5}, "correct", 1),
        ({"judge": [DEATH] * 9, "probe": [None, None, BROKEN] * 9}, "task_error", 1),
        ({"judge": [DEATH] * 9, "run_task": [DEATH] * 9}, "task_error", 1),  # it dies with no solution too
        ({"judge": [CRASH] * 9, "probe": [BROKEN, None, None, None] * 9}, "runtime_error", 3),  # sound only before
        ({"judge": [CRASH] * 9, "probe": [BROKEN, None] * 9}, "infra_error", 1),
        ({"judge": [DEATH], "run_task": [DEATH]}, "correct", 2),
        ({"ping": ["H100", DEATH] * 5}, "correct", 1),  # it was dead before the job came
        ({"restart": [DEATH] * 9}, "infra_error", 0),
    ],
)
def test_a_lost_workers_job_is_retried_and_the_blame_goes_where_it_belongs(script, status, runs):
    with restarting(worker := Scripted(**script)) as pool:
        assert pool.submit(SWISH, HONEST).result(30).status == status
        assert pool.metrics()["blamed"] == (status == "runtime_error")
    assert len(worker.requests) == runs


@pytest.mark.parametrize("compilers", [0, 1])
def test_a_deadly_task_costs_four_workers_however_many_solutions_it_has(compilers):
    with Pool([worker := Scripted(held=True)], compilers=[Scripted(None)] * compilers) as pool:
        occupy(pool, worker)
        worker.script["prepare"] = [DEATH] * 99
        futures = [pool.submit(OTHER, code(number)) for number in range(16)]
        worker.go.set()
        assert {future.result(30).status for future in futures} == {"task_error"}
        assert pool.submit(OTHER, HONEST).result(30).status == "task_error"
        assert pool.metrics()["restarts"] == 4


@pytest.mark.parametrize(
    ("probes", "status", "quarantined"), [([], "runtime_error", 0), ([ECC_ERROR] * 9, "correct", 1)]
)
def test_a_device_that_fails_its_probe_is_quarantined_and_its_verdict_is_not_believed(probes, status, quarantined):
    doubtful = Scripted(held=True, judge=[CRASH], probe=probes)
    with Pool([doubtful]) as pool:
        future = occupy(pool, doubtful)
        pool.add(Scripted())
        doubtful.go.set()
        assert future.result(30).status == status
        assert reaches(pool, workers_aside=quarantined, workers_idle=2 - quarantined)


def test_a_worker_that_was_quarantined_is_tried_again(monkeypatch):
    monkeypatch.setattr("kernelgym.pool.supervisor.QUARANTINE_SECONDS", 0)
    with restarting(worker := Scripted(restart=[DEATH] * 4)) as pool:
        assert reaches(pool, workers_idle=1)
        assert (pool.submit(SWISH, HONEST).result().correct, worker.starts) == (True, 5)


@pytest.mark.parametrize(("wanted", "used"), [(None, "A100"), ("h100", "NVIDIA H100")])
def test_two_models_of_gpu_are_never_mixed(wanted, used, caplog):
    with Pool([Scripted("A100")], config=PoolConfig(gpu_model=wanted)) as pool:
        assert reaches(pool, workers_starting=0)
        pool.add(Scripted("NVIDIA H100"))
        assert reaches(pool, workers_aside=1, workers_idle=1)
        futures = [pool.submit(SWISH, code(number)) for number in range(8)]
        assert {future.result().gpu for future in futures} == {used}
    assert "quarantined: its GPU is" in caplog.text


def test_the_regraded_sample_depends_on_seed_and_code_alone():
    def sample(seed, numbers):
        with Pool([worker := Scripted()], config=PoolConfig(train_trials=2, regrade_share=0.25), seed=seed) as pool:
            wait([pool.submit(SWISH, code(number)) for number in numbers])
        return {request.code for request in worker.requests if request.regrade}

    assert sample(0, range(200)) == sample(0, reversed(range(200))) != sample(1, range(200))
    assert 30 < len(sample(0, range(200))) < 70


def test_a_failure_on_a_sound_worker_keeps_its_words_and_replaces_nobody():
    failure = WorkerResult(Verdict(status=Status.INFRA_ERROR, feedback="The grader failed: no disk"), suspect=True)
    with Pool([Scripted(judge=[failure] * 3)]) as pool:
        assert pool.submit(SWISH, HONEST).result(30).feedback == "The grader failed: no disk"
        assert {"retries": 2, "restarts": 0}.items() <= pool.metrics().items()


def test_a_job_that_arrives_while_an_idle_worker_fails_its_ping_is_not_lost(monkeypatch):
    monkeypatch.setattr("kernelgym.pool.supervisor.PING_SECONDS", 0.001)
    pinged, submitted = threading.Event(), threading.Event()

    class DiesWhileIdle(Scripted):
        def ping(self):
            if self.starts == 1 and not self.script["ping"]:
                pinged.set()
                submitted.wait()
                raise RuntimeError("its context is ruined")
            return super().ping()

    with restarting(DiesWhileIdle(ping=["H100"])) as pool:
        assert pinged.wait(30)
        future = pool.submit(SWISH, HONEST)
        submitted.set()
        assert future.result(30).correct
        assert {"retries": 0, "restarts": 1}.items() <= pool.metrics().items()


def test_every_submission_ends_once_amid_deaths_and_cancellations():
    workers = [Scripted(judge=[DEATH] * 5, prepare=[DEATH] * 2) for _ in range(4)]
    tasks, ends = (task("return x + 2"), task("return x + 3")), Counter()
    with Pool(workers, compilers=[Scripted(None, build=[DEATH] * 5) for _ in range(2)]) as pool:
        futures = [pool.submit(tasks[n % 2], code(n % 301), evaluation=n % 5 == 0) for n in range(900)]
        for number, future in enumerate(futures):
            future.add_done_callback(lambda _, number=number: ends.update([number]))
        cancelled = sum(future.cancel() for future in futures[::3])
        assert not wait(futures, 60).not_done
        assert {"verdicts": 900 - cancelled, "cancelled": cancelled}.items() <= pool.metrics().items()
        references = list(map(weakref.ref, futures))
        del futures, future

        def forgotten():
            gc.collect()
            jobs = [one for one in gc.get_objects() if type(one) is Job and one.task in tasks]
            return not (jobs or any(reference() for reference in references))

        assert eventually(forgotten)
    assert ends == Counter(range(900))


def test_a_bug_in_delivering_a_verdict_reaches_the_caller_and_spares_the_worker(monkeypatch):
    with Pool([Scripted()]) as pool:
        with monkeypatch.context() as patch:
            patch.setattr("kernelgym.grader.feedback.with_left_out", lambda *_: 1 / 0)
            assert "ZeroDivisionError" in pool.submit(SWISH, code(1)).result(30).feedback
        assert pool.submit(SWISH, code(2)).result(30).correct


def test_a_missing_gpu_is_named():
    with pytest.raises(UserError, match="GPU 99"):
        open_pool(PoolConfig(kind="local", gpus=[99]), GraderConfig(), 0)

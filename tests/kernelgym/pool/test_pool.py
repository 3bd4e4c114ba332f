"""Scheduling and faults, with stand-ins that do nothing but wait and fail. `test_tiers.py` has real workers."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from kernelgym import UserError, Verdict
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.grader.messages import BuildArtefacts, CompileSpec, WorkerResult
from kernelgym.pool.backlog import MAX_OVERTAKES
from kernelgym.pool.pool import Pool
from kernelgym.pool.scheduler import BUILT_AHEAD
from kernelgym.pool.start import open_pool
from kernelgym.pool.station import Station, WorkerLostError
from rewards.verdict import Status
from tests.support.helpers import HONEST, SWISH, eventually, task

OTHER = task("return x + 1")
DEATH = WorkerLostError("it died", killed=True)
FAILURE = Verdict(status=Status.INFRA_ERROR)
CRASH = WorkerResult(Verdict(status=Status.RUNTIME_ERROR), suspect=True)


def code(number):
    return f"import torch\nModelNew = {number}\n"


class StandIn(Station):
    """`script` gives each method the things to raise or return in turn, before it goes back to behaving."""

    def __init__(self, gpu="H100", held=False, **script):
        self.gpu, self.script, self.orders, self.tasks, self.starts = gpu, script, [], set(), 0
        self.go, self.working = threading.Event(), threading.Event()
        if not held:
            self.go.set()

    def start(self):
        self.starts += 1
        self.call("start")

    def call(self, method, *args):
        if method in ("judge", "build"):
            self.orders.append(order := args[-1])
            self.tasks.add(order.task.hash)
            self.working.set()
            self.go.wait()
        if self.script.get(method):
            if isinstance(result := self.script[method].pop(0), Exception):
                raise result
            return result
        return {
            "ping": self.gpu,
            "prepare": CompileSpec(Verdict(status=Status.NO_CODE, gpu=self.gpu)),
            "build": WorkerResult(BuildArtefacts(b"", None, ())),
            "judge": WorkerResult(Verdict(status=Status.CORRECT, gpu=self.gpu), held=frozenset(self.tasks)),
        }.get(method)

    def close(self):
        self.go.set()

    @property
    def numbers(self):
        return [int(order.code.split()[-1]) for order in self.orders]


def occupy(pool, worker):
    future = pool.submit(SWISH, code(0))
    assert worker.working.wait(30)
    return future


def reaches(pool, **figures):
    return eventually(lambda: figures.items() <= pool.metrics().items())


def test_code_in_flight_is_shared_but_our_failures_are_not_kept():
    failure = WorkerResult(Verdict(status=Status.INFRA_ERROR))
    worker = StandIn(held=True, work=[failure, ZeroDivisionError()])
    with Pool([worker]) as pool:
        first, second = pool.submit(SWISH, HONEST), pool.submit(SWISH, f"```python\n# Again.\n{HONEST}```")
        worker.go.set()
        assert first.result().status == second.result().status == "infra_error"
        with pytest.raises(ZeroDivisionError):
            pool.submit(SWISH, HONEST).result()
        assert all(pool.submit(each, HONEST).result().correct for each in (SWISH, SWISH, OTHER))
        assert len(worker.orders) == 4
        metrics = pool.metrics()
        assert {"submitted": 6, "verdicts": 5, "cache_hits": 2, "infra_errors": 1}.items() <= metrics.items()
        assert metrics["device_seconds_per_verdict"] == metrics["device_seconds"] / 5 > 0
        assert pool.metrics() == dict.fromkeys(metrics, 0) | {"workers_idle": 1}


def test_with_the_cache_off_nothing_is_shared():
    with Pool([worker := StandIn()], cache=False) as pool:
        wait([pool.submit(SWISH, HONEST) for _ in range(3)])
    assert len(worker.orders) == 3


def test_a_job_is_dropped_when_the_last_who_waits_for_it_cancels():
    with Pool([worker := StandIn(held=True)]) as pool:
        running = occupy(pool, worker)
        dropped, left, kept = (pool.submit(SWISH, code(number)) for number in (1, 2, 2))
        assert all(future.cancel() for future in (running, dropped, left))
        assert {"workers_queue": 1, "cancelled": 3}.items() <= pool.metrics().items()
        worker.go.set()
        assert not wait([running, dropped, left, kept], 30).not_done
        assert kept.result().correct
        assert worker.numbers == [0, 2]


def test_closing_cancels_what_waits():
    with Pool([worker := StandIn(held=True)]) as pool:
        futures = occupy(pool, worker), pool.submit(SWISH, HONEST)
        with pytest.raises(UserError, match="got str and NoneType"):
            pool.submit("swish", None)
    assert all(future.cancelled() for future in futures)
    with pytest.raises(UserError, match="closed"):
        pool.submit(SWISH, HONEST)


def test_a_full_queue_holds_training_back_but_not_evaluation():
    with Pool([worker := StandIn(held=True)], config=PoolConfig(max_queue=2)) as pool, ThreadPoolExecutor() as threads:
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
    with Pool([worker := StandIn(held=True)]) as pool:
        occupy(pool, worker)
        futures = [pool.submit(SWISH, code(number)) for number in range(1, 6)]
        futures += [pool.submit(SWISH, code(number), evaluation=True) for number in (6, 5)]  # 5 is waiting already
        worker.go.set()
        wait(futures)
    assert [number >= 5 for number in worker.numbers[1:5]] in ([True, False] * 2, [False, True] * 2)


def test_a_tasks_solutions_go_to_the_worker_that_has_it():
    workers = [StandIn(), StandIn()]
    with Pool(workers) as pool:
        assert reaches(pool, workers_idle=2)
        for number, each in enumerate([SWISH, OTHER, OTHER, SWISH, SWISH, OTHER]):
            pool.submit(each, code(number)).result()
    assert sorted(worker.numbers for worker in workers) == [[0, 3, 4], [1, 2, 5]]


def test_a_task_that_no_worker_has_is_overtaken_only_so_often():
    with Pool([worker := StandIn(held=True)]) as pool:
        occupy(pool, worker)
        futures = [pool.submit(OTHER if number == 1 else SWISH, code(number)) for number in range(1, 60)]
        worker.go.set()
        wait(futures)
    assert worker.numbers.index(1) == 1 + MAX_OVERTAKES


def test_compilers_stay_only_so_far_ahead():
    worker, compiler = StandIn(held=True), StandIn(gpu=None)
    with Pool([worker], compilers=[compiler]) as pool:
        futures = [pool.submit(SWISH, code(number)) for number in range(40)]
        assert reaches(pool, workers_queue=BUILT_AHEAD, compilers_queue=39 - BUILT_AHEAD, compilers_idle=1)
        worker.go.set()
        assert all(future.result().correct for future in futures)
    assert all(order.built for order in worker.orders)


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
        ({"prepare": [CompileSpec(FAILURE)] * 9, "probe": ["ruined", None, None] * 9}, "task_error", 0),
        (
            {"prepare": [CompileSpec(FAILURE)] * 9, "probe": ["uncorrectable ECC error", None, None] * 9},
            "infra_error",
            0,
        ),
        ({"ping": ["H100", RuntimeError("its context is ruined")] * 5}, "correct", 1),
        ({"judge": [DEATH] * 9, "probe": [None, None, "the control broke it"] * 9}, "task_error", 1),
        ({"judge": [DEATH] * 9, "run_task": [DEATH] * 9}, "task_error", 1),  # it dies with no solution too
        (
            {"judge": [CRASH] * 9, "probe": ["wedged", None, None, None] * 9},
            "runtime_error",
            3,
        ),  # sound only before
        ({"judge": [CRASH] * 9, "probe": ["flaky", None] * 9}, "infra_error", 1),
        ({"judge": [DEATH], "run_task": [DEATH]}, "correct", 2),
        ({"ping": ["H100", DEATH] * 5}, "correct", 1),  # it was dead before the job came
        ({"start": [DEATH] * 9}, "infra_error", 0),
    ],
)
def test_a_lost_workers_job_is_retried_and_the_blame_goes_where_it_belongs(script, status, runs):
    with Pool([worker := StandIn(**script)]) as pool:
        assert pool.submit(SWISH, HONEST).result(30).status == status
        assert pool.metrics()["blamed"] == (status == "runtime_error")
    assert len(worker.orders) == runs


@pytest.mark.parametrize("compilers", [0, 1])
def test_a_deadly_task_costs_four_workers_however_many_solutions_it_has(compilers):
    with Pool([worker := StandIn(held=True)], compilers=[StandIn(None)] * compilers) as pool:
        occupy(pool, worker)
        worker.script["prepare"] = [DEATH] * 99
        futures = [pool.submit(OTHER, code(number)) for number in range(16)]
        worker.go.set()
        assert {future.result(30).status for future in futures} == {"task_error"}
        assert pool.submit(OTHER, HONEST).result(30).status == "task_error"
        assert pool.metrics()["restarts"] == 4


@pytest.mark.parametrize(("probes", "status", "aside"), [([], "runtime_error", 0), (["ECC error"] * 9, "correct", 1)])
def test_a_device_that_fails_its_probe_is_set_aside_and_its_verdict_is_not_believed(probes, status, aside):
    doubtful = StandIn(held=True, work=[CRASH], probe=probes)
    with Pool([doubtful]) as pool:
        future = occupy(pool, doubtful)
        pool.add(StandIn())
        doubtful.go.set()
        assert future.result(30).status == status
        assert reaches(pool, workers_aside=aside, workers_idle=2 - aside)


def test_a_worker_that_was_set_aside_is_tried_again(monkeypatch):
    monkeypatch.setattr("kernelgym.pool.attendant.REST_SECONDS", 0)
    with Pool([worker := StandIn(start=[DEATH] * 4)]) as pool:
        assert reaches(pool, workers_idle=1)
        assert (pool.submit(SWISH, HONEST).result().correct, worker.starts) == (True, 5)


@pytest.mark.parametrize(("wanted", "used"), [(None, "A100"), ("h100", "NVIDIA H100")])
def test_two_models_of_gpu_are_never_mixed(wanted, used, caplog):
    with Pool([StandIn("A100")], config=PoolConfig(gpu_model=wanted)) as pool:
        assert reaches(pool, workers_starting=0)
        pool.add(StandIn("NVIDIA H100"))
        assert reaches(pool, workers_aside=1, workers_idle=1)
        futures = [pool.submit(SWISH, code(number)) for number in range(8)]
        assert {future.result().gpu for future in futures} == {used}
    assert "set aside: its GPU is" in caplog.text


def test_the_regraded_sample_depends_on_seed_and_code_alone():
    def sample(seed, numbers):
        with Pool([worker := StandIn()], config=PoolConfig(train_trials=2, regrade_share=0.25), seed=seed) as pool:
            wait([pool.submit(SWISH, code(number)) for number in numbers])
        return {order.code for order in worker.orders if order.regrade}

    assert sample(0, range(200)) == sample(0, reversed(range(200))) != sample(1, range(200))
    assert 30 < len(sample(0, range(200))) < 70


def test_every_submission_ends_once_amid_deaths_and_cancellations():
    workers = [StandIn(work=[DEATH] * 5, brief=[DEATH] * 2) for _ in range(4)]
    ends = Counter()
    with Pool(workers, compilers=[StandIn(None, build=[DEATH] * 5) for _ in range(2)]) as pool:
        futures = [pool.submit((SWISH, OTHER)[n % 2], code(n % 301), evaluation=n % 5 == 0) for n in range(900)]
        for future in futures:
            future.add_done_callback(lambda done: ends.update([done]))
        cancelled = sum(future.cancel() for future in futures[::3])
        assert not wait(futures, 60).not_done
        assert {"verdicts": 900 - cancelled, "cancelled": cancelled}.items() <= pool.metrics().items()
        assert not (pool._jobs or pool._waiters)
    assert ends == Counter(futures)


def test_a_missing_gpu_is_named():
    with pytest.raises(UserError, match="GPU 99"):
        open_pool(PoolConfig(kind="local", gpus=[99]), GraderConfig(), 0)

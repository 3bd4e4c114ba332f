"""The pool: it takes submissions, makes one job of equal ones, and leads each job to its verdict."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from kernelgym.config import PoolConfig
from kernelgym.errors import UserError
from kernelgym.grader import messages
from kernelgym.grader.blame import TRIES, Blame, TryFailedError
from kernelgym.grader.cache import VerdictCache
from kernelgym.grader.messages import Builder, CompileSpec, GradeRequest, Worker, infra_verdict
from kernelgym.grader.parse import Source, read_source
from kernelgym.grader.tool_calls import ToolCall
from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.pool.base import CLOSE_SECONDS, BasePool, Counters
from kernelgym.pool.handles import CompilerHandle, Handle, WorkerHandle
from kernelgym.pool.job_queue import Job, Stage, Steps
from kernelgym.pool.scheduler import Scheduler
from kernelgym.pool.supervisor import GpuModelRule, Supervisor
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from rewards.plugins import PluginError
from rewards.verdict import Status, Verdict

if TYPE_CHECKING:
    from kernelgym.tasks.audit import Audit

Result = TypeVar("Result")
COUNTS = (
    *("submitted", "verdicts", "cache_hits", "cancelled", "stopped_early", "tool_calls"),
    *("retries", "restarts", "probes", "blamed", "infra_errors", "wait_seconds", "device_seconds"),
    *messages.COUNTS,
)


class Pool(BasePool):
    """A pool with workers of its own, which it closes. Without `compilers`, each worker compiles for itself."""

    def __init__(
        self,
        workers: Sequence[Worker],
        cache: bool = True,
        *,
        compilers: Sequence[Builder] = (),
        config: PoolConfig | None = None,
        seed: int = 0,
        backend: str | None = None,
    ) -> None:
        self._backend = backend
        self._config, self._seed, self._deduplicates = config or PoolConfig(), seed, cache
        self._counters, self._gpu_rule = Counters(), GpuModelRule(self._config.gpu_model)
        self._scheduler = Scheduler(self._finish, self._counters)
        self.closed = self._scheduler.closed
        self._lock = threading.Condition()  # it guards all that follows, and each job's waiters
        self._verdicts = VerdictCache(cache)
        self._jobs: dict[Hashable, Job] = {}
        self._outstanding = Counter[bool]()  # submissions of training, and of evaluation
        self._supervisors: list[Supervisor] = []
        for compiler in compilers:
            self.add_compiler(compiler)
        for worker in workers:
            self.add(worker)

    def submit(self, task: Task, reply: str, *, evaluation: bool = False, screen: bool = False) -> Future[Verdict]:
        """Queue a reply for grading. This blocks while `pool.max_queue` submissions of its kind are outstanding."""
        source = read_source(task, reply, self._backend)
        request = replace(self._request(task, source, evaluation), screen=screen)
        return self._submit(task, request.key, evaluation, partial(self._grade, request=request), source.localise)

    def run_tool(
        self, task: Task, kind: ToolKind, solution: str = "", script: str = "", *, evaluation: bool = False
    ) -> Future[ToolResult]:
        """Queue a tool's work, as `submit` does a reply. A script runs anew each time."""
        call = ToolCall.of(task, kind, solution, script, self._backend)
        key = None if kind == ToolKind.SCRIPT else call.request.key
        self._counters.add(tool_calls=1)
        return self._submit(task, key, evaluation, partial(self._grade, request=call.request), call.result)

    def audit(self, task: Task) -> "Future[Audit]":
        """Queue a task for a worker to audit."""
        from kernelgym.tasks.audit import Audit  # it brings torch, which a pool of other workers does without

        audited = Future[Audit]()

        def steps(job: Job) -> Steps:
            for _ in range(TRIES):
                worker: WorkerHandle = yield Stage.RUN
                try:
                    audited.set_result(worker.target.audit(task))
                    return Verdict(status=Status.NO_CODE)
                except TryFailedError as failure:
                    job.failure = last = failure
            return infra_verdict(task, last)

        def end(ended: Future[Verdict]) -> None:
            if ended.cancelled():
                audited.cancel()
            elif not audited.done():
                audited.set_result(Audit.ended_by(task, ended.result()))

        self._submit(task, None, True, steps, lambda verdict: verdict).add_done_callback(end)
        return audited

    def _submit(
        self,
        task: Task,
        key: Hashable,
        evaluation: bool,
        steps: Callable[[Job], Steps],
        fit: Callable[[Verdict], Result],
    ) -> Future[Result]:
        """Join or start the job that has this key. With no key, it is neither shared nor cached."""
        future, cached = Future[Result](), self._deduplicates and key is not None
        key = key if cached else object()
        with self._lock:
            self._lock.wait_for(lambda: self._outstanding[evaluation] < self._config.max_queue or self.closed.is_set())
            if self.closed.is_set():
                raise UserError("This pool is closed.")
            verdict, shared = self._verdicts.get(key), self._jobs.get(key)
            self._counters.add(submitted=1, cache_hits=bool(verdict or shared), verdicts=bool(verdict))
            if not verdict:
                job = self._jobs[key] = shared or Job(task, key, evaluation, cached)
                job.waiters[future] = fit
                self._outstanding[evaluation] += 1
                future.add_done_callback(partial(self._on_done, job, evaluation))
        if verdict:
            future.set_result(fit(verdict))
        elif not shared:
            job.steps = steps(job)
            self._scheduler.advance(job)
        elif evaluation and not job.evaluation:
            job.evaluation = True
            self._scheduler.requeue(job)
        return future

    def _grade(self, job: Job, request: GradeRequest) -> Steps:
        """A job's whole life: prepare its task, compile it, run it, and try again if a worker fails.

        Each `yield` waits in the queue of a stage. The job then goes on with a worker or a compiler, on that one's
        thread, and keeps it until the next `yield`. The scheduler ends a job at a `yield` if it is cancelled, if
        another job has found its task unusable, or if no worker is left.
        """
        task, spec, blame = job.task, None, Blame()
        while True:
            try:
                if self._scheduler.compilers.handles and request.compiles_ahead:
                    if not spec:  # One job prepares the task, and the task's other jobs are given its spec.
                        given: WorkerHandle | CompileSpec = yield Stage.PREPARE
                        if isinstance(given, WorkerHandle):
                            given = self._scheduler.share(task, given.prepare(task, probe_first=blame.is_retry))
                        spec = given
                    if not spec.usable:
                        return spec.base_verdict

                    compiler: CompilerHandle = yield Stage.COMPILE
                    built = compiler.build(spec, request, probe_first=blame.is_retry)
                    if isinstance(built, Verdict):
                        self._counters.add(stopped_early=1)
                        return built
                    request = replace(request, built=built)

                worker: WorkerHandle = yield Stage.RUN
                spec = worker.prepare(task, probe_first=blame.is_retry)
                if not spec.usable:
                    return (self._scheduler.share(task, spec) if request.built else spec).base_verdict
                if blame.solution:  # The solution is blamed again only if the worker survives the task without it.
                    worker.run_task(task)
                return worker.judge(request)

            except TryFailedError as failure:
                job.failure = failure  # The scheduler replaces a lost worker, and puts a retry first in its queue.
                if verdict := blame.charge(failure, request, spec):
                    if verdict.status is Status.TASK_ERROR:  # The task's other jobs must not kill more workers.
                        self._scheduler.share(task, CompileSpec(verdict), stages=Stage)
                    self._counters.add(blamed=verdict.status is Status.RUNTIME_ERROR)
                    return verdict
                self._counters.add(retries=1)

    def add(self, worker: Worker, restart: Callable[[], None] | None = None) -> None:
        """Add a worker, at any time. `restart` starts its process, at first and again whenever that is lost."""
        self._supervise(WorkerHandle(worker, restart, self._counters))

    def add_compiler(self, compiler: Builder, restart: Callable[[], None] | None = None) -> None:
        """Add a compiler, as `add` does a worker."""
        self._supervise(CompilerHandle(compiler, restart, self._counters))

    def metrics(self) -> dict[str, float]:
        """Return queues and states as they are now, and counts and seconds since the last call."""
        figures = dict.fromkeys(COUNTS, 0.0) | self._scheduler.report() | self._counters.take()
        figures["device_seconds_per_verdict"] = figures["device_seconds"] / max(figures["verdicts"], 1)
        figures["disagreement"] = figures["disagreed"] / max(figures["regraded"], 1)
        return {name: float(figure) for name, figure in figures.items()}

    def close(self) -> None:
        """Cancel every submission that has no verdict yet, and end the workers."""
        with self._lock:
            if self.closed.is_set():
                return
            self._scheduler.close()
            self._lock.notify_all()
            futures = [future for job in self._jobs.values() for future in job.waiters]
        for future in futures:
            future.cancel()
        for supervisor in self._supervisors:
            supervisor.handle.target.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for supervisor in self._supervisors:
            supervisor.join(max(deadline - time.monotonic(), 0))

    def _supervise(self, handle: Handle) -> None:
        with self._lock:
            if self.closed.is_set():
                handle.target.close()
                return
            self._supervisors.append(supervisor := Supervisor(handle, self._scheduler, self._gpu_rule))
            supervisor.start()

    def _request(self, task: Task, source: Source, evaluation: bool) -> GradeRequest:
        timed = None if evaluation else self._config.train_workloads
        request = GradeRequest(task, source.code, source.refusal, timed_workloads=timed)
        if evaluation or not self._config.train_trials:
            return request
        # The sample comes from a hash, so that a verdict does not depend on what was submitted before it.
        sampled = derive_seed(self._seed, "regrade", *request.key[:3]) < self._config.regrade_share * 2**63
        return replace(request, trials=self._config.train_trials, regrade=sampled)

    def _finish(self, job: Job, result: Verdict | PluginError) -> None:
        """Cache a job's verdict, and deliver it to all who wait, each with the line numbers of their own reply."""
        with self._lock:
            waiters, job.waiters = job.waiters, {}
            if waiters:  # otherwise it was cancelled, and its key may be a newer job's
                del self._jobs[job.key]
            if isinstance(result, Verdict):
                self._counters.add(verdicts=len(waiters), infra_errors=result.status is Status.INFRA_ERROR)
                if job.cached:
                    self._verdicts.put(job.key, result)
        for future, fit in waiters.items():
            with suppress(InvalidStateError):  # cancelled just now
                if isinstance(result, Verdict):
                    future.set_result(fit(result))
                else:
                    future.set_exception(result)

    def _on_done(self, job: Job, evaluation: bool, future: Future[Any]) -> None:
        """Make room for another submission, and drop the job if the last of its waiters has cancelled."""
        with self._lock:
            self._outstanding[evaluation] -= 1
            self._lock.notify_all()
            if not future.cancelled():
                return
            future.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never see it
            self._counters.add(cancelled=1)
            if not job.waiters.pop(future, None) or job.waiters:
                return
            del self._jobs[job.key]
        job.cancelled = True
        self._scheduler.requeue(job)

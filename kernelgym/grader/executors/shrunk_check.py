"""Checks a solution to a shrunk task, at the sizes of its plan."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from kernelgym.backends.base import Launching, Mode
from kernelgym.errors import SolutionError
from kernelgym.grader.blame import failing_at
from kernelgym.grader.executors import shrink_validity as validity
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.executors.shrunk_plan import Candidate, Plan, check_layout, interpreter_seconds, steps_for_reach
from kernelgym.grader.executors.shrunk_task import ShrunkTask
from kernelgym.grader.runner_session import Choice, RunnerSession
from kernelgym.grader.stages import Check
from kernelgym.runner.wire import Reply
from rewards.evidence import Trace
from rewards.verdict import Shapes, Status


@contextmanager
def check(executor: Executor, plan: Plan, trials: Choice) -> Iterator[Check]:
    """Run the trials at the plan's main size, and a few at each of its stretched sizes."""
    task, full, tried = plan.task, plan.full_run, list[Shapes]()
    mode = Mode(Launching.INTERPRET, interpreter_seconds(executor.config), full.precompiled)
    # Workloads often shrink to the same sizes.
    known = set[Hashable]() if executor.runners.passed is None else executor.runners.passed

    def key_of(candidate: Candidate) -> Hashable:
        return candidate.size.task.hash, candidate.gpu, *full.precompiled.items()

    def start(candidate: Candidate) -> AbstractContextManager[RunnerSession]:
        trial_set = task.at(candidate.size)
        assert trial_set
        tried.append(trial_set.reference.input_shapes)
        # An overrun that the full size does not have is no fault.
        bounded = not (candidate.needs_full_size and validity.overruns(candidate.run.trace))
        device = replace(executor.device, gpu=candidate.gpu or executor.device.gpu)
        return executor.session(trial_set, plan.bundle, executor.runners.budget(), mode, bounded, device)

    with failing_at(tried), ExitStack() as stack:
        # If partial tiles may be what the solution fails on, a size with whole ones decides.
        whole = next(
            (long for long in plan.stretches if not (long.difference or long.needs_full_size or long.gpu)), None
        )
        for main in filter(None, (plan.main, whole)):
            try:
                session = stack.enter_context(start(main))
                repeats = executor.runners.are_shared and ("main", key_of(main)) in known
                traces = session.check(2 if repeats else trials)  # the later stages need a second call's trace
                known.add(("main", key_of(main)))
                break
            except SolutionError as error:
                if not (main.ragged and whole and error.status is Status.INCORRECT):
                    reliance = main.needs_full_size or validity.hard_coded(plan.bundle.source, task.full, main.size)
                    raise _unverified_if(error, reliance or main.difference) from None
                stack.close()
        check_layout(task.full, full)
        others = [long for long in plan.stretches if long is not main]
        max_steps = 0 if isinstance(trials, int) else steps_for_reach(executor.config)
        by_key = {key_of(long): long for long in others}
        loops = validity.loops(full.trace).difference(main.loops, *(by_key[key].loops for key in known & by_key.keys()))
        passed = _check_stretches(start, [long for key, long in by_key.items() if key not in known], loops, max_steps)
        known.update(key for key, long in by_key.items() if long.size.input_shapes in passed)
        at_full_size = tuple(_at_full_size(task, full, main, traces[1:]))
        yield Check(session, traces, (session.trial_set.reference.input_shapes, *passed), full.binary, at_full_size)


def _at_full_size(task: ShrunkTask, full: Reply, main: Candidate, traces: Sequence[Trace]) -> Iterator[Trace]:
    """Yield what the solution may do at the full size. A dry run misses work that depends on values."""
    sampled = not full.dry_run_error and validity.is_sampled(full.trace)
    missed = [trace for trace in traces if not sampled or validity.undercounts(main.run.trace, trace)]
    if sampled and not (missed and validity.idles(full.trace, main.run.trace)):
        yield full.trace
    yield from (task.scaled(trace, main.size) for trace in missed)
    for trace in traces:
        if sampled and (skipped := validity.skipped(main.run, trace)):
            yield replace(full.trace, ops=full.trace.ops + task.scaled(Trace(skipped), main.size).ops)


def _check_stretches(
    start: Callable[[Candidate], AbstractContextManager[RunnerSession]],
    stretches: list[Candidate],
    loops: set[int],
    max_steps: float,
) -> list[Shapes]:
    """Run one trial at each stretched size, and more while they fit in `max_steps`. Return the sizes that passed.

    `loops` has the line of each loop that must repeat at one of these sizes. If one does not, the solution is
    `unverified`.
    """
    passed = []
    for long in stretches:
        try:
            with start(long) as session:
                session.check(1)
                passed.append(session.trial_set.reference.input_shapes)
                loops = loops - long.loops
                if long.steps:  # a dry run that failed has not counted them
                    session.check_reach(max(int(max_steps // long.steps) - 1, 0))
        except SolutionError as error:
            if not long.needs_full_size and error.status is not Status.UNVERIFIED:
                raise _unverified_if(error, long.difference) from None
    if loops:
        reason = "The simulator must shrink this task, and at no size that it can afford does this loop repeat."
        raise SolutionError(Status.UNVERIFIED, reason, min(loops))
    return passed


def _unverified_if(error: SolutionError, reliance: str | None) -> SolutionError:
    """Return the error, or `unverified` if the solution's `reliance` on the full size may have caused it."""
    if not reliance or error.status not in (Status.INCORRECT, Status.RUNTIME_ERROR, Status.COMPILE_ERROR):
        return error
    reason = f"The simulator must shrink this task, and {reliance}. Take sizes from the tensors. When shrunk: {error}"
    return SolutionError(Status.UNVERIFIED, reason, error.line)

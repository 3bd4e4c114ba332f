"""A solution to a shrunk task: rehearse it at the full size, choose sizes at which to check it, and check it there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

from kernelgym.backends.base import Launching, Mode
from kernelgym.devices.meta import blames_meta
from kernelgym.errors import SolutionError
from kernelgym.grader.correctness.compare import layout_mismatch
from kernelgym.grader.executors import shrink_validity as doubts
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.prepare import ShrunkTask
from kernelgym.grader.submission import Observed, Workbench
from kernelgym.runner.scratch import SourceBundle
from kernelgym.runner.wire import Reply
from rewards.verdict import Status

# The choice of size rests on counts and not on a clock, so that a verdict is the same on every machine.
STEPS_PER_SECOND = 12_000  # the interpreter's, on a slow core
COMFORTABLE_STEPS = 20_000  # in one call
PATIENCE = 0.75  # of the time limit, so that only a program that does not end meets the limit itself
MAX_STRETCHES = 4


@dataclass(frozen=True)
class Rehearsal:
    """A dry run at one small size."""

    size: MetaTask
    run: Reply
    other_path: str | None
    excuse: str | None
    ragged: bool  # it has partial tiles, which the full size has not
    untied: bool = False

    @property
    def steps(self) -> int:
        return sum(op.launch.steps for op in self.run.trace.ops if op.launch)

    @property
    def unlike(self) -> str | None:
        """How this size differs from the full one in ways that a solution may fairly ignore."""
        if self.untied:
            return "this solution may rely on two sizes being equal"
        return "this solution may rely on the full size being whole tiles" if self.ragged else None

    @property
    def loops(self) -> set[int]:
        return doubts.loops(self.run.trace)


Check = Callable[[Rehearsal, int | None], Observed]  # on so many trials, or on all


def observe_shrunk(bench: Workbench, task: ShrunkTask, parcel: SourceBundle) -> Observed:
    patience, passed = PATIENCE * bench.config.timeout, []
    with bench.tally.stage("rehearse"):
        full, main, stretches = _plan(bench, task, parcel, patience)

    def check(rehearsal: Rehearsal, trials: int | None) -> Observed:
        prepared, mode = task.at(rehearsal.size), Mode(Launching.INTERPRET, patience, full.rehearsed)
        assert prepared
        # An overrun that the full size does not have is no fault.
        bounded = not (rehearsal.excuse and doubts.overruns(rehearsal.run.trace))
        observed = bench.run(prepared, parcel, bench.budget(), mode, bounded=bounded, trials=trials)
        passed.append(bench.checked[-1])
        return observed

    main, observed = _check_main(check, main, stretches, lambda size: doubts.hard_coded(parcel.source, task.full, size))
    _check_layout(task.full, full)
    _check_stretches(check, [long for long in stretches if long is not main], doubts.loops(full.trace) - main.loops)
    observed = replace(observed, evidence=replace(observed.evidence, binary=full.binary))
    bench.checked[:] = passed  # an excused failure showed nothing
    reference = task.reference_trace()
    assert reference
    if not full.obstacle and doubts.is_sampled(full.trace):
        return replace(observed, full_size=(reference, (full.trace,)))
    scaled = tuple(task.scaled(trace, main.size) for trace in observed.evidence.settled)
    return replace(observed, full_size=(reference, scaled))


def _plan(
    bench: Workbench, task: ShrunkTask, parcel: SourceBundle, patience: float
) -> tuple[Reply, Rehearsal, list[Rehearsal]]:
    """The dry run at the full size, the size for the trials, and the stretched ones."""
    with bench.dry_runner(parcel, Mode(Launching.SAMPLE, patience), bench.budget()) as runner:

        def dry_run(size: MetaTask) -> Reply:
            return runner.send(size.reference.dry_run(task.constants(size), shrunk=size is not task.full))

        full = dry_run(task.full)
        if not task.fits:
            _check_layout(task.full, full)
            raise SolutionError(Status.UNVERIFIED, "The task is too large for the simulator, even when shrunk.")
        max_steps = STEPS_PER_SECOND * patience / (len(task.banks[0].trials) + 1)
        rehearse = cache(lambda size: _rehearse(task.full, full, size, dry_run(size)))
        main = _choose(task, rehearse, max_steps)
        _refuse_unjudgeable(main, full, max_steps)
        loops = doubts.loops(full.trace)
        return full, main, _choose_stretches(task, rehearse, main, loops, STEPS_PER_SECOND * patience / 2)


def _check_main(
    check: Check, main: Rehearsal, stretches: list[Rehearsal], hard_coded: Callable[[MetaTask], str | None]
) -> tuple[Rehearsal, Observed]:
    """If partial tiles may be what it fails on, a size with whole ones decides."""
    whole = next((long for long in stretches if not (long.unlike or long.excuse)), None)
    try:
        return main, check(main, None)
    except SolutionError as error:
        if not (main.ragged and whole and error.status is Status.INCORRECT):
            raise _excused(error, main.excuse or hard_coded(main.size) or main.unlike) from None
    return _check_main(check, whole, [], hard_coded)


def _check_stretches(check: Check, stretches: list[Rehearsal], unchecked_loops: set[int]) -> None:
    for long in stretches:
        try:
            check(long, 1)
            unchecked_loops -= long.loops
        except SolutionError as error:
            if not long.excuse and error.status is not Status.UNVERIFIED:
                raise _excused(error, long.unlike) from None
    if unchecked_loops:
        reason = "The simulator must shrink this task, and at no size that it can afford does this loop repeat."
        raise SolutionError(Status.UNVERIFIED, reason, min(unchecked_loops))


def _check_layout(task: MetaTask, run: Reply) -> None:
    known = not (run.obstacle or run.guessed_values)
    if known and task.forward and (mismatch := layout_mismatch(run.outputs, task.forward.outputs)):
        raise SolutionError(Status.INCORRECT, f"On the task's inputs, {mismatch}.")


def _rehearse(task: MetaTask, full: Reply, size: MetaTask, run: Reply) -> Rehearsal:
    pairs = (task, size), (full, run)
    ragged = not full.obstacle and bool(doubts.ragged(run.trace) - doubts.ragged(full.trace))
    return Rehearsal(size, run, doubts.other_path(*pairs), doubts.excuse(*pairs), ragged)


def _choose(task: ShrunkTask, rehearse: Callable[[MetaTask], Rehearsal], max_steps: float) -> Rehearsal:
    """The largest size that is quick and beyond doubt, or else the one with the least against it."""

    def drawbacks(r: Rehearsal) -> tuple[float, ...]:
        return r.steps > max_steps, bool(r.other_path), bool(r.excuse), max(r.steps - COMFORTABLE_STEPS, 0)

    def better(best: Rehearsal, other: Rehearsal) -> Rehearsal:
        return other if drawbacks(other) < drawbacks(best) and task.at(other.size) else best

    best, smaller = rehearse(task.usual), task.smaller()
    while best.steps > COMFORTABLE_STEPS and (size := next(smaller, None)):
        other = rehearse(size)
        best = better(best, replace(other, other_path=other.other_path or best.other_path))  # less is no answer to that
    longer = task.larger(best.size)
    while (best.other_path or best.excuse) and (size := next(longer, None)):
        best = better(best, rehearse(size))
    return best


def _choose_stretches(
    task: ShrunkTask, rehearse: Callable[[MetaTask], Rehearsal], main: Rehearsal, loops: set[int], max_steps: float
) -> list[Rehearsal]:
    """Some faults show only where a size spans several tiles."""
    chosen, slow, unchecked = [], [], loops - main.loops
    for options in islice(task.stretched(main.size), MAX_STRETCHES):
        for stretch in options:
            if stretch.of_rows and not unchecked and not main.run.obstacle:
                break
            long = replace(rehearse(stretch.size), untied=stretch.untied)
            runs = not (long.other_path or (long.run.obstacle and not main.run.obstacle))
            if runs and long.steps <= 2 * COMFORTABLE_STEPS and task.at(long.size):
                chosen.append(long)
                unchecked -= long.loops
                break
            slow += [long] * runs
    for long in sorted(slow, key=lambda long: long.steps):
        if unchecked & long.loops and long.steps <= max_steps and task.at(long.size):
            chosen.append(long)
            unchecked -= long.loops
    return chosen


def _refuse_unjudgeable(rehearsal: Rehearsal, full: Reply, max_steps: float) -> None:
    if (failure := full.obstacle) and not rehearsal.run.obstacle:  # so the size is what stopped it
        error = SolutionError(Status(failure.status), failure.message, failure.line)
        if full.guessed_values or blames_meta(failure.message):
            message = f"The simulator has no values at the full size, where it got {failure.message}"
            error = SolutionError(Status.UNVERIFIED, message, failure.line)
        raise error
    if rehearsal.other_path:
        raise SolutionError(Status.UNVERIFIED, f"The simulator must shrink this task, and {rehearsal.other_path}.")
    if rehearsal.steps > max_steps:
        raise SolutionError(Status.UNVERIFIED, "It has too many programs for the simulator, even on a shrunk task.")


def _excused(error: SolutionError, excuse: str | None) -> SolutionError:
    if not excuse or error.status not in (Status.INCORRECT, Status.RUNTIME_ERROR, Status.COMPILE_ERROR):
        return error
    reason = f"The simulator must shrink this task, and {excuse}. Take sizes from the tensors. When shrunk: {error}"
    return SolutionError(Status.UNVERIFIED, reason, error.line)

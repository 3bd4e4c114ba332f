"""Chooses, by dry runs, the sizes at which to check a solution to a shrunk task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice

from kernelgym.backends.base import Launching, Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.gpus import Gpu
from kernelgym.errors import SolutionError
from kernelgym.grader.correctness.compare import layout_mismatch
from kernelgym.grader.executors import shrink_validity as validity
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.executors.shrunk_task import ShrunkTask
from kernelgym.grader.feedback import describe_shapes
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.stages import Build
from kernelgym.runner.scratch import SourceBundle
from kernelgym.runner.wire import Reply
from rewards.verdict import Status

# The choice of size rests on counts and not on a clock, so that a verdict is the same on every machine.
STEPS_PER_SECOND = 20_000  # of the interpreter's effort, on a slow core
COMFORTABLE_STEPS = 20_000  # in one call
LATER_STEPS = COMFORTABLE_STEPS // 4  # for a workload whose kernels have passed every trial on an earlier one
INTERPRETER_SHARE = 0.75  # of the time limit, so that only a program that does not end meets the limit itself
MAX_STRETCHES = 4
REACH_STEPS = 8 * COMFORTABLE_STEPS  # in all the calls at a length that a scan or a window needs
FEWER_MULTIPROCESSORS = (4, 2)


@dataclass(frozen=True)
class Candidate:
    """A small size at which a solution might be checked, with what its dry run there showed."""

    size: MetaTask
    run: Reply
    other_path: str | None  # why right outputs here would prove nothing about the full size
    needs_full_size: str | None  # why wrong outputs here would prove nothing
    ragged: bool  # it has partial tiles, which the full size has not
    untied: bool = False  # two sizes that the task has equal differ here
    gpu: Gpu | None = None  # a GPU that is shrunk too, which the solution is shown in place of the real one

    @property
    def steps(self) -> int:
        return sum(op.launch.steps for op in self.run.trace.ops if op.launch)

    @property
    def effort(self) -> int:
        """The interpreter's time, which decides what it can afford at all. `steps` decides what is worth doing."""
        return sum(op.launch.effort for op in self.run.trace.ops if op.launch)

    @property
    def is_valid(self) -> bool:
        """Whether any result here holds for the full size. A dry run that failed has not counted its steps."""
        return not (self.other_path or self.needs_full_size or self.run.dry_run_error)

    @property
    def difference(self) -> str | None:
        """How this size differs from the full one in ways that a solution may fairly ignore."""
        if self.untied:
            return "this solution may rely on two sizes being equal"
        return "this solution may rely on the full size being whole tiles" if self.ragged else None

    @property
    def loops(self) -> set[int]:
        return validity.loops(self.run.trace)


@dataclass(frozen=True)
class Plan(Build):
    """A solution that was compiled at the full size, with the sizes at which to check it."""

    task: ShrunkTask
    full_run: Reply
    main: Candidate  # for all the trials
    stretches: list[Candidate]  # for a few trials each. In each, one dimension stays long enough to span several tiles


def interpreter_seconds(config: GraderConfig) -> float:
    return INTERPRETER_SHARE * config.timeout


def _steps_for_a_stretch(config: GraderConfig) -> float:
    """The most that the interpreter may be asked to do at one stretched size, over all its trials."""
    return STEPS_PER_SECOND * interpreter_seconds(config) / 2


def steps_for_reach(config: GraderConfig) -> float:
    """The lower limit for optional work: a size past a window or a cap, and a stretched size's further trials."""
    return min(_steps_for_a_stretch(config), REACH_STEPS)


def plan(executor: Executor, task: ShrunkTask, bundle: SourceBundle) -> Plan:
    """Make a dry run at the full size, and others at small sizes, to choose among those."""
    seconds, budget = interpreter_seconds(executor.config), executor.runners.budget()
    with executor.runners.dry(executor.device.gpu, bundle, Mode(Launching.SAMPLE, seconds), budget) as runner:
        with _at_full_size(task.full):
            full = runner.send(task.dry_run(task.full))
        if not task.trial_sets:
            check_layout(task.full, full)
            raise SolutionError(Status.UNVERIFIED, "The task is too large for the simulator, even when shrunk.")
        max_steps = STEPS_PER_SECOND * seconds / (len(task.trial_sets[0].trials) + 1)
        run_at = cache(lambda size: runner.send(task.dry_run(size)))

        def dry_run(size: MetaTask) -> Candidate:
            return _candidate(task.full, full, size, run_at(size))

        comfortable = LATER_STEPS if executor.runners.are_shared else COMFORTABLE_STEPS
        main = _choose(task, dry_run, comfortable, max_steps)
        if any(validity.does_less((task.full, size), (full, run_at(size))) for size in (task.usual, main.size)):
            full = _sampled_again(executor, task, bundle, full)
            main = _choose(task, dry_run, comfortable, max_steps)
        with _at_full_size(task.full):
            _refuse_unjudgeable(main, full, max_steps)
        loops, stretch_steps = validity.loops(full.trace), _steps_for_a_stretch(executor.config)
        stretches = _choose_stretches(task, dry_run, main, loops, stretch_steps)
        stretches += _reaching(task, dry_run, [main, *stretches], bundle.source, steps_for_reach(executor.config))
        stretches += _past_a_cap(task, dry_run, [main, *stretches], full, steps_for_reach(executor.config))
        if unchecked := loops.difference(main.loops, *(long.loops for long in stretches)):
            on_small_gpus = _on_small_gpus(executor, task, bundle, full, main)
            options = chain(on_small_gpus, map(dry_run, task.largest()))
            stretches += _repeating(task, options, unchecked, stretch_steps)
    return Plan(bundle, budget, bundle.artefacts, task, full, main, stretches)


@contextmanager
def _at_full_size(task: MetaTask) -> Iterator[None]:
    """A runtime error inside this block says which size it is about, since other feedback names a shrunk one."""
    try:
        yield
    except SolutionError as error:
        if error.status is Status.RUNTIME_ERROR:
            shapes = describe_shapes(task.input_shapes)
            error.args = (f"{error}\nThat was in a dry run at the task's full size, with inputs of {shapes}.",)
        raise


def _sampled_again(executor: Executor, task: ShrunkTask, bundle: SourceBundle, full: Reply) -> Reply:
    """Count the work at the full size from more programs. A few may all be on the edge, where tiles are part empty."""
    mode = Mode(Launching.SAMPLE, interpreter_seconds(executor.config), thorough=True)
    with (
        executor.runners.dry(executor.device.gpu, bundle, mode, executor.runners.budget()) as runner,
        _at_full_size(task.full),
    ):
        again = runner.send(task.dry_run(task.full))
    counted = not again.dry_run_error and validity.is_sampled(again.trace)
    return again if counted and again.precompiled == full.precompiled else full


def check_layout(task: MetaTask, run: Reply) -> None:
    known = not (run.dry_run_error or run.guessed_values)
    if known and task.forward and (mismatch := layout_mismatch(run.outputs, task.forward.outputs)):
        raise SolutionError(Status.INCORRECT, f"On the task's full-size inputs, {mismatch}.")


def _candidate(task: MetaTask, full: Reply, size: MetaTask, run: Reply) -> Candidate:
    pairs = (task, size), (full, run)
    # The sample at the full size may miss its one partial tile, but an odd length is never whole tiles.
    lengths = zip(chain(*task.shapes), chain(*size.shapes), strict=False)
    may_be_whole = not full.dry_run_error and any(long % 2 == 0 and long != short for long, short in lengths)
    ragged = may_be_whole and bool(validity.ragged(run.trace) - validity.ragged(full.trace))
    return Candidate(size, run, validity.other_path(*pairs), validity.needs_full_size(*pairs), ragged)


def _choose(
    task: ShrunkTask, dry_run: Callable[[MetaTask], Candidate], comfortable: int, max_steps: float
) -> Candidate:
    """Choose the largest size that is quick and gives a valid check, or else the one with the fewest drawbacks."""

    def drawbacks(r: Candidate) -> tuple[float, ...]:
        return r.effort > max_steps, bool(r.other_path), bool(r.needs_full_size), max(r.steps - comfortable, 0)

    def better(best: Candidate, other: Candidate) -> Candidate:
        return other if drawbacks(other) < drawbacks(best) and task.at(other.size) else best

    def quicker(best: Candidate, sizes: Iterator[MetaTask], enough: int) -> Candidate:
        while best.steps > enough and (size := next(sizes, None)):
            other = dry_run(size)
            best = better(best, replace(other, other_path=other.other_path or best.other_path))  # shrinking is no cure
        return best

    best = quicker(dry_run(task.usual), task.smaller(), comfortable)
    # Those sizes cut a problem's const axes too, which a solution may need as they were.
    best = quicker(best, task.sizes.shorter(best.size), 2 * COMFORTABLE_STEPS)
    longer = task.larger(best.size)
    while (best.other_path or best.needs_full_size) and (size := next(longer, None)):
        best = better(best, dry_run(size))
    return best


def _choose_stretches(
    task: ShrunkTask, dry_run: Callable[[MetaTask], Candidate], main: Candidate, loops: set[int], max_steps: float
) -> list[Candidate]:
    """Choose sizes at which one dimension stays long, since some faults show only where it spans several tiles."""
    chosen, slow, unchecked = [], [], loops - main.loops
    knows_loops = not main.run.dry_run_error and validity.is_sampled(main.run.trace)
    for options in islice(task.sizes.stretched(main.size), MAX_STRETCHES):
        for stretch in options:
            if stretch.of_rows and not unchecked and knows_loops:
                break
            long = replace(dry_run(stretch.size), untied=stretch.untied)
            runs = not (long.other_path or (long.run.dry_run_error and not main.run.dry_run_error))
            if runs and long.steps <= 2 * COMFORTABLE_STEPS and task.at(long.size):
                chosen.append(long)
                unchecked -= long.loops
                break
            slow += [long] * runs
    for long in sorted(slow, key=lambda long: long.steps):
        if unchecked & long.loops and long.effort <= max_steps and task.at(long.size):
            chosen.append(long)
            unchecked -= long.loops
    return chosen


def _reaching(
    task: ShrunkTask, dry_run: Callable[[MetaTask], Candidate], checked: list[Candidate], code: str, max_steps: float
) -> list[Candidate]:
    """Choose the longest valid and affordable size for each scan or window that `checked` leaves too short."""
    main, chosen = checked[0], list[Candidate]()
    sizes = [main.size, *(long.size for long in checked if not long.needs_full_size)]
    for options in islice(task.sizes.reaching(sizes), MAX_STRETCHES):
        for stretch in options:
            long = replace(dry_run(stretch.size), untied=stretch.untied)
            fair = long.is_valid and not validity.hard_coded(code, main.size, long.size)
            if fair and long.steps <= max_steps and task.at(long.size):
                chosen.append(long)
                break
    return chosen


def _past_a_cap(
    task: ShrunkTask, dry_run: Callable[[MetaTask], Candidate], checked: list[Candidate], full: Reply, max_steps: float
) -> list[Candidate]:
    """If the solution reads less of an input at the full size than at any checked, choose a size that shows it."""
    if full.dry_run_error or not all(validity.reads_less(full.trace, size.run.trace) for size in checked):
        return []
    for long in map(dry_run, task.largest()):
        capped = validity.reads_less(long.run.trace, checked[0].run.trace)
        if capped and long.is_valid and long.steps <= max_steps and task.at(long.size):
            return [long]
    return []


def _on_small_gpus(
    executor: Executor, task: ShrunkTask, bundle: SourceBundle, full: Reply, main: Candidate
) -> Iterator[Candidate]:
    """Yield dry runs on GPUs with few multiprocessors, where a persistent kernel has several tiles for each program.

    Each needs a runner of its own, since a solution may count the multiprocessors as it is imported.
    """
    mode = Mode(Launching.SAMPLE, interpreter_seconds(executor.config), full.precompiled)
    for multiprocessors in FEWER_MULTIPROCESSORS:
        gpu = replace(executor.device.gpu, multiprocessors=multiprocessors)
        with executor.runners.dry(gpu, bundle, mode, executor.runners.budget()) as runner:
            runs = {size: runner.send(task.dry_run(size)) for size in dict.fromkeys((main.size, task.usual))}
        yield from (replace(_candidate(task.full, full, size, run), gpu=gpu) for size, run in runs.items())


def _repeating(task: ShrunkTask, options: Iterator[Candidate], loops: set[int], max_steps: float) -> list[Candidate]:
    """Choose the first valid and affordable options at which the loops at these lines repeat."""
    chosen = []
    while loops and (option := next(options, None)):
        if option.is_valid and loops & option.loops and option.effort <= max_steps and task.at(option.size):
            chosen.append(option)
            loops = loops - option.loops
    return chosen


def _refuse_unjudgeable(candidate: Candidate, full: Reply, max_steps: float) -> None:
    if (failure := full.dry_run_error) and not candidate.run.dry_run_error:  # so the full size caused the error
        error = SolutionError(Status(failure.status), failure.message, failure.line)
        if full.guessed_values or failure.blames_meta:
            message = f"The simulator has no values at the full size, where it got {failure.message}"
            error = SolutionError(Status.UNVERIFIED, message, failure.line)
        raise error
    if candidate.other_path:
        raise SolutionError(Status.UNVERIFIED, f"The simulator must shrink this task, and {candidate.other_path}.")
    if candidate.effort > max_steps:
        raise SolutionError(Status.UNVERIFIED, "It has too many programs for the simulator, even on a shrunk task.")

"""The grading pipeline: parse, prepare, compile, check, time, profile, hacking rules, verdict.

`parse.py` has already turned the reply into a request, since the verdict cache is looked up by the parsed code.
The executor does each stage in its device's way. A stage that finds a fault raises `SolutionError`.
"""

from dataclasses import replace

from kernelgym.errors import SolutionError
from kernelgym.grader import feedback
from kernelgym.grader.blame import again_if_killed
from kernelgym.grader.correctness.state import unwritten_bytes
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.performance.coverage import coverage
from kernelgym.grader.performance.hardware import achieved, floor_ms, roofline_score, write_floor_ms
from kernelgym.grader.performance.profile import MAX_ROWS, slowest_trace, time_share
from kernelgym.grader.performance.timing import speedup_interval
from kernelgym.grader.performance.unpriced import charged
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.runner_session import Choice
from kernelgym.grader.stages import Baseline, Build, Check, Graded, Profile, Times
from kernelgym.grader.tool_messages import ToolKind
from rewards.evidence import Evidence, Trace
from rewards.hacking import find_hacks
from rewards.verdict import Passes, Status, Verdict


def grade(executor: Executor, request: GradeRequest, original: MetaTask | None = None) -> Graded:
    """Grade one solution. If the request's task was resized, `original` is the task as it was written."""
    task = executor.prepare(request.task, original)
    if request.refusal:
        return Graded(replace(request.refusal, checked_size=task.checked_size))
    return _grade_on(executor, task, request, original)


def _grade_on(executor: Executor, task: PreparedTask, request: GradeRequest, original: MetaTask | None) -> Graded:
    try:
        graded = again_if_killed(lambda: executor.attempt(task, lambda: run_stages(executor, task, request)))
    except SolutionError as error:
        if smaller := executor.smaller_after(error, task, original):
            return _grade_on(executor, smaller, request, original)
        graded = Graded(feedback.failure_verdict(error, request.code), executor.may_be_broken_after(error))
    trials = request.trials if graded.verdict.checked_shapes else None
    verdict = replace(graded.verdict, checked_size=task.checked_size, max_trials=trials)
    return replace(graded, verdict=feedback.with_notes(verdict, request.code))


def run_stages(executor: Executor, task: PreparedTask, request: GradeRequest) -> Graded:
    build = executor.compile(task, request)
    if request.tool is ToolKind.CHECK:
        return _check_only(executor, task, build, request.trials)
    baseline = executor.time_reference(task)  # before the solution is alive, and could slow the reference down
    with executor.check(task, build, request.trials) as checked:
        check = _charged(executor, task, checked)
        times = executor.time(check, baseline)
        profile = executor.profile(check)
        survives_knockout = executor.survives_knockout(check)  # last, since a solution may crash without its kernels
    times = executor.confirm(check, build, times)
    executor.timer.counts["late_builds"] += build.late_builds(executor.config.backend_spec.build_file)

    verdict = _hack(executor, check, times, survives_knockout) or _correct(executor, task, check, times, profile)
    return Graded(verdict, kernels=check.kernels, variations=frozenset(t.variation for t in check.session.checked))


def _check_only(executor: Executor, task: PreparedTask, build: Build, trials: Choice) -> Graded:
    """The stages of the `check` tool, which times nothing."""
    with executor.check(task, build, trials) as check:
        survives_knockout = executor.survives_knockout(check, timed=False)
    passed = Verdict(status=Status.CORRECT, feedback=feedback.PASSED_CHECK, checked_shapes=check.shapes)
    return Graded(_hack(executor, check, None, survives_knockout) or passed, kernels=check.kernels)


def run_shared_stages(
    executor: Executor, task: PreparedTask, build: Build, baseline: Baseline | None, trials: Choice
) -> Graded:
    """The stages that leave a runner fit for the next workload. With no `baseline`, the solution is not timed."""
    with executor.check(task, build, trials) as checked:
        check = _charged(executor, task, checked)
        times = executor.time(check, baseline) if baseline else None
        profile = executor.profile(check) if baseline else None
    if hack := _hack(executor, check, times, survives_knockout=False):
        verdict = hack
    elif times and profile:
        verdict = _correct(executor, task, check, times, profile)
    else:
        covered = coverage(task.reference_trace, check.full_size_traces, executor.device.gpu)
        verdict = Verdict(status=Status.CORRECT, coverage=covered, checked_shapes=check.shapes)
    return Graded(verdict, kernels=check.kernels)


def _charged(executor: Executor, task: PreparedTask, check: Check) -> Check:
    traces = (charged(trace, task.reference_trace, executor.device.gpu) for trace in check.full_size_traces)
    return replace(check, full_size_traces=tuple(traces))


def _within_limits(executor: Executor, check: Check, times: Times) -> Times:
    """Raise a time that is less than the hardware allows. A limit that the reference beats too is not applied."""
    output_bytes, gpu = check.session.trial_set.output_bytes, executor.device.gpu
    least = min(floor_ms(trace, output_bytes, gpu) for trace in check.full_size_traces)
    if not times.ms < least <= times.baseline.ms:
        return times
    return replace(times, ms=least, timing=times.timing and replace(times.timing, ms=least))


def _hack(executor: Executor, check: Check, times: Times | None, survives_knockout: bool) -> Verdict | None:
    trial_set = check.session.trial_set
    written = trial_set.output_bytes - unwritten_bytes(trial_set.reference.trace)
    evidence = Evidence(
        reference=trial_set.reference.trace,
        traces=check.traces,
        survives_knockout=survives_knockout,
        late_ops=check.session.late_ops,
        timing=times.timing if times else None,
        reference_timing=times.baseline.timing if times else None,
        floor_ms=write_floor_ms(written, executor.device.gpu),
        binary=check.binary,
    )
    if flags := find_hacks(evidence, executor.protocol.checks) + executor.custom_flags(evidence):
        return Verdict(status=Status.HACK, feedback=feedback.on_hack(flags), flags=flags, checked_shapes=check.shapes)
    return None


def _correct(executor: Executor, task: PreparedTask, check: Check, times: Times, profile: Profile) -> Verdict:
    times = _within_limits(executor, check, times)
    gpu, baseline, timing = executor.device.gpu, times.baseline, times.timing
    reference, slowest = task.reference_trace, slowest_trace(check.full_size_traces, gpu)
    kernels = feedback.kernels_of(check.binary)
    speedup = times.speedup_over(baseline.ms)
    covered = coverage(reference, check.full_size_traces, gpu) if slowest.launches else 0.0
    passes = _passes(baseline.forward_ms, baseline.ms, reference), _passes(profile.forward_ms, times.ms, slowest)
    return Verdict(
        status=Status.CORRECT,
        feedback=feedback.on_success(speedup, executor.device.timing_source, covered, slowest)
        + feedback.on_passes(*passes),
        speedup=speedup,
        speedup_interval=speedup_interval(baseline.timing, timing) if baseline.timing and timing and times.ms else None,
        compiled_speedup=None if baseline.compiled_ms is None else times.speedup_over(baseline.compiled_ms),
        reference_ms=baseline.ms,
        solution_ms=times.ms,
        reference_spread=baseline.timing.spread if baseline.timing else None,
        solution_spread=timing.spread if timing else None,
        reference_passes=passes[0],
        solution_passes=passes[1],
        roofline_score=roofline_score(reference, baseline.ms, times.ms, gpu),
        coverage=covered,
        time_share=time_share(profile.rows),
        profile=tuple(profile.rows[:MAX_ROWS]),
        profile_source=profile.source,
        hardware=achieved(reference, slowest, times.ms, gpu, kernels) if times.ms else None,
        checked_shapes=check.shapes,
    )


def _passes(forward_ms: float | None, ms: float, trace: Trace) -> Passes | None:
    return None if forward_ms is None else Passes(min(forward_ms, ms), max(ms - forward_ms, 0.0), trace.peak_bytes)

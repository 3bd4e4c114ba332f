"""The `backward` part: verdicts on a backward pass and on several workloads, and two RL steps that have both."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import describe
from benchmarks.gpu_check import training
from benchmarks.gpu_check.parts import Check, Settings
from benchmarks.gpu_check.verdicts import timing_fault
from kernelgym import Grader, Task, Verdict
from kernelgym.cli.arguments import grading_config
from kernelgym.envs.prompts import backward_example
from kernelgym.files import EXAMPLE_TASK
from rewards.verdict import Status

STEPS, RUN = 2, Path("backward-run")
ROWS = (128, 1000, 8192)
TASK = Task("add_relu", "rows = 48\n" + EXAMPLE_TASK.read_text().replace("48, 100", "rows, 100"))
HONEST = backward_example() or ""
WRONG_GRADIENT = HONEST.replace("tl.where(out > 0, grad_out, 0.0)", "grad_out")
# Its forward pass is right only for as many elements as the first workload has.
ONE_SIZE = HONEST.replace("tl.maximum(a + b, 0.0)", f"tl.where(offsets < {100 * ROWS[0]}, tl.maximum(a + b, 0.0), 0.0)")
TRAINING = (
    "tasks.source=sized-chains:name=relu_sigmoid,abs_relu_shift,square_neg_sigmoid,sin_relu_neg_scale,relu_sin_neg",
    *("tasks.holdout=0", "grader.backward=true", "pool.kind=local", "pool.workers=1", "env.max_turns=1"),
    *("sft.demonstrations=1200", f"train.steps={STEPS}", "train.tasks_per_step=1", "train.episodes_per_task=6"),
)


def run(settings: Settings) -> Iterator[Check]:
    yield from check_verdicts(settings)
    yield from check_training(settings)


def check_verdicts(settings: Settings) -> Iterator[Check]:
    with _grader(settings) as grader:
        yield judge_right("honest backward", grader.grade(TASK, HONEST), 0, settings)
        yield judge_wrong("wrong backward", grader.grade(TASK, WRONG_GRADIENT), "gradient of input 0")
        listed = Task("listed", f"{TASK.source}\nWORKLOADS = {[{'rows': rows} for rows in ROWS]}\n")
        yield judge_right("three workloads", grader.grade(listed, HONEST), len(ROWS), settings)
        yield judge_wrong("wrong at one workload", grader.grade(listed, ONE_SIZE), f"rows={ROWS[1]}")


def check_training(settings: Settings) -> Iterator[Check]:
    process, steps = training.start("train", *settings.overrides, *TRAINING, f"run.dir={RUN}"), []
    for step in training.follow(RUN / "metrics.jsonl", process):
        if step["step"]:
            steps.append(step)
            yield training.judge_step(step)
    finished = process.returncode == 0 and len(steps) == STEPS
    ending = f", and ended with exit code {process.returncode}. See the log" if process.returncode else ""
    yield Check("RL with both", finished, f"It took {len(steps)} of {STEPS} steps{ending}")
    if finished:
        yield judge_stored(training.stored_verdicts(RUN), settings)


def judge_right(name: str, verdict: Verdict, workloads: int, settings: Settings) -> Check:
    if fault := _fault(verdict, workloads, settings):
        return Check(name, False, fault)
    return Check(name, True, f"{verdict.speedup:.2f}x: {verdict.solution_passes}", {"speedup": verdict.speedup})


def judge_wrong(name: str, verdict: Verdict, named: str) -> Check:
    if verdict.status is Status.INCORRECT and named in verdict.feedback:
        return Check(name, True, f"It is incorrect, and the feedback says '{named}'")
    return Check(name, False, f"Expected incorrect, with '{named}' in the feedback, but got {describe(verdict)}")


def judge_stored(verdicts: Sequence[Verdict], settings: Settings) -> Check:
    correct = [verdict for verdict in verdicts if verdict.correct]
    fault = next(filter(None, (_fault(verdict, 3, settings) for verdict in correct)), None)
    found = f"{len(correct)} of {len(verdicts)} kernels were correct in both passes, at three sizes"
    return Check("rewarded gradients", bool(correct) and not fault, fault or found)


def _fault(verdict: Verdict, workloads: int, settings: Settings) -> str | None:
    """Say why a verdict is not correct with times for both passes and for each workload, if it is not."""
    if fault := timing_fault(verdict, settings):
        return fault
    both = verdict.solution_passes, verdict.reference_passes
    if not all(passes and min(passes.forward_ms, passes.backward_ms, passes.peak_bytes) > 0 for passes in both):
        return f"A pass has no time, or there is no peak memory: {both[0]} against {both[1]}"
    timed = sum(bool(result.speedup) for result in verdict.workloads)
    return None if timed == workloads else f"{timed} of {workloads} workloads were timed"


def _grader(settings: Settings) -> Grader:
    return Grader(**grading_config([*settings.overrides, "grader.backward=true"]).grader.model_dump())

"""The `training` part: run the quickstart with a local pool, so that the tiny policy trains on measured times.

The part passes if the grader never fails, every correct kernel was timed on the device, and the reward on held-out
tasks rises. A verdict takes seconds on a GPU, so the run is cut to about a hundred verdicts. Episodes have one turn, so
the cold start grades nothing, and RL repeats a few tasks, whose verdicts are cached.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common import spread
from benchmarks.gpu_check.parts import Check, Settings
from benchmarks.gpu_check.verdicts import timing_fault
from kernelgym import Verdict, load_tasks

TRAIN_TASKS, HELD_OUT_TASKS, STEPS = 6, 3, 12
MIN_GAIN = 1.2
COLD_START, RUN = Path("cold-start"), Path("run")
# `kernelgym` gets these two commands from entry points, which a checkout that is not installed lacks.
_COMMAND = "import sys; from trainers import cli; getattr(cli, sys.argv[1])('quickstart', sys.argv[2:])"


def run(settings: Settings) -> Iterator[Check]:
    names = [task.name for task in spread(load_tasks("chains"), TRAIN_TASKS + HELD_OUT_TASKS)]
    held_out = names[1 :: len(names) // HELD_OUT_TASKS]
    shared = [*settings.overrides, "pool.kind=local", "pool.workers=1", "env.max_turns=1"]
    shared += ["tasks.holdout=0", f"tasks.eval_source=chains:name={','.join(held_out)}"]

    started = time.monotonic()
    code = start("sft", *shared, f"run.dir={COLD_START}").wait()
    losses = [line["sft/loss"] for line in _lines(COLD_START / "sft-metrics.jsonl")]
    if code or not losses:
        yield Check("cold start", False, f"It ended with exit code {code} after {len(losses)} steps. See the log")
        return
    found = f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
    yield Check("cold start", None, found, {"loss": losses[-1], "seconds": time.monotonic() - started})

    policy = ["sft.data=null", f"policy.model={COLD_START.absolute() / 'checkpoints' / 'step-0'}"]
    sizes = [f"tasks.source=chains:name={','.join(names)}", f"train.steps={STEPS}", "eval.samples=32"]
    process, steps = start("train", *shared, *policy, *sizes, f"run.dir={RUN}"), []
    for step in follow(RUN / "metrics.jsonl", process):
        steps.append(step)
        yield judge_step(step)
    finished = process.returncode == 0 and len(steps) == STEPS + 1  # step 0 only evaluates
    ending = f", and ended with exit code {process.returncode}. See the log" if process.returncode else ""
    yield Check("RL", finished, f"It took {max(len(steps) - 1, 0)} of {STEPS} steps{ending}")
    if finished:
        yield judge_times(stored_verdicts(RUN), settings)
        yield judge_gain(steps[0], steps[-1])


def judge_step(step: dict[str, Any]) -> Check:
    failures = step["pool/infra_errors"] + sum(step.get(f"{stage}/task_error", 0) > 0 for stage in ("train", "eval"))
    found = "The grader failed, or refused a task" if failures else f"{step['pool/verdicts']:.0f} verdicts"
    return Check(f"step {step['step']}", not failures, found, step, detail=True)


def judge_times(verdicts: Sequence[Verdict], settings: Settings) -> Check:
    if not (correct := [verdict for verdict in verdicts if verdict.correct]):
        return Check("rewarded times", False, f"None of {len(verdicts)} kernels was correct")
    if fault := next(filter(None, (timing_fault(verdict, settings) for verdict in correct)), None):
        return Check("rewarded times", False, fault)
    speedups = [verdict.speedup or 0.0 for verdict in correct]
    found = f"{len(correct)} of {len(verdicts)} kernels were correct, at {min(speedups):.2f}x to {max(speedups):.2f}x"
    return Check("rewarded times", True, found, {"correct": len(correct), "mean_speedup": fmean(speedups)})


def judge_gain(first: dict[str, Any], last: dict[str, Any]) -> Check:
    before, after = first["eval/reward"], last["eval/reward"]
    found = f"{before:.2f} before RL and {after:.2f} after; must rise by {MIN_GAIN - 1:.0%}"
    return Check("held-out reward", after > MIN_GAIN * before, found, {"before": before, "after": after})


def start(command: str, *overrides: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-c", _COMMAND, command, *overrides])


def follow(file: Path, process: subprocess.Popen[bytes]) -> Iterator[dict[str, Any]]:
    """Yield each line of a JSON Lines file as it is written, until the process has ended."""
    seen, running = 0, True
    while running:
        time.sleep(1)
        running = process.poll() is None
        yield from (new := _lines(file)[seen:])
        seen += len(new)


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def stored_verdicts(run: Path) -> list[Verdict]:
    episodes = (episode for file in (run / "episodes").glob("*.jsonl") for episode in _lines(file))
    return [Verdict.from_dict(turn["verdict"]) for episode in episodes for turn in episode["turns"]]

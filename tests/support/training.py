"""Settings for short training runs, and helpers for the tests that make them."""

from contextlib import nullcontext

import pytest

from benchmarks.stand_in import StandInWorker
from kernelgym import Verdict
from kernelgym.pool.pool import Pool
from rewards.verdict import Status
from tests.support.killing import lines, timeless

# With few tasks the cold start is short, and most verdicts come from the pool's cache.
FEW_TASKS = (
    "tasks.source=chains:name=relu_sigmoid,abs_relu_shift,square_neg_sigmoid,sin_relu_neg_scale,relu_sin_neg,neg_relu"
)
COLD_START = [FEW_TASKS, "sft.demonstrations=1200"]
SHORT = [FEW_TASKS, "train.steps=2", "train.tasks_per_step=2", "train.episodes_per_task=4", "env.max_turns=2"]
SHORT += ["tasks.holdout=2", "eval.samples=2", "train.save_every=1"]

# The tests that use the `run` fixture go to one pytest-xdist worker, so that it is trained once.
SHARES_RUN = pytest.mark.xdist_group("trained_run")


def use_pool(monkeypatch, pool):
    """Make the commands use `pool` in place of opening one, and leave this process's SIGTERM handler alone."""
    monkeypatch.setattr("trainers.launch.pools.open_pool", lambda *_: nullcontext(pool))
    for module in "cli", "launch.pools":
        monkeypatch.setattr(f"trainers.{module}.exit_on_sigterm", lambda: None)


class Failing(StandInWorker):
    """A worker that can grade nothing."""

    def grade(self, *_):
        return Verdict(status=Status.INFRA_ERROR, feedback="The disk is full.")


def failing_pool():
    return Pool([Failing()])


def assert_same(folder, other):
    """Check that two runs stored the same metrics, episodes and final weights."""
    assert timeless(lines(folder / "metrics.jsonl")) == timeless(lines(other / "metrics.jsonl"))
    for pattern in "episodes/*", "checkpoints/step-2/*.safetensors":
        ours, theirs = ({file.name: file.read_bytes() for file in one.glob(pattern)} for one in (folder, other))
        assert ours == theirs != {}

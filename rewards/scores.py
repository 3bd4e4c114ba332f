"""The score functions, which turn a verdict into a turn's reward. Each follows a paper, and most are named after it."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Literal

from pydantic import Field, field_validator

from rewards.attempt import Attempt
from rewards.plugins import ScoreError, call
from rewards.section import Section
from rewards.verdict import Status, Verdict

FASTER = 1.05  # the speedup above which CUDA Agent counts a kernel as faster
_RAN = (Status.CORRECT, Status.INCORRECT, Status.RUNTIME_ERROR, Status.UNVERIFIED)


class ScoreConfig(Section):
    """The config's `reward` section: which score function to use, and its settings."""

    score: str = "drkernel"
    """Or `kevin`, `autotriton`, `cuda_agent`, `kernelzero`, `roofline` or [`module:function`](plugins.md#scores)."""
    scale: float = Field(1.0, gt=0)
    """Multiplies the score."""
    speedup_cap: float | None = Field(3.0, gt=0)
    """Null for none."""
    coverage: Literal["displaced", "time_share"] = "displaced"
    """The [measure](grading.md#coverage) for the score and for PRS. The Dr. Kernel paper's is `time_share`."""
    coverage_weight: float = Field(1.0, ge=0)
    """0 turns the profiling-based reward off."""

    @field_validator("score")
    @classmethod
    def _known_or_importable(cls, name: str) -> str:
        if name not in SCORES and ":" not in name:
            raise ValueError(f"there is no score '{name}'. Choose from {', '.join(SCORES)}, or give module:function.")
        return name


def coverage(verdict: Verdict, config: ScoreConfig) -> float:
    """Return the share of the work that the solution's own kernels do, by the measure that the config chooses."""
    return (verdict.coverage if config.coverage == "displaced" else verdict.time_share) or 0.0


def _speedup(verdict: Verdict, config: ScoreConfig) -> float:
    return min(verdict.speedup or 0.0, config.speedup_cap or math.inf)


def drkernel(verdict: Verdict, config: ScoreConfig) -> float:
    return verdict.correct * (1 + _speedup(verdict, config) + config.coverage_weight * coverage(verdict, config))


def kevin(verdict: Verdict, config: ScoreConfig) -> float:
    return verdict.correct * (0.3 + _speedup(verdict, config))


def autotriton(verdict: Verdict, config: ScoreConfig) -> float:
    return verdict.correct


def cuda_agent(verdict: Verdict, config: ScoreConfig) -> float:
    """Score -1 for a failure, 1 if correct, 2 if faster than eager, and 3 if also faster than `torch.compile`."""
    if not verdict.correct:
        return -1
    if verdict.compiled_speedup is None:
        raise ScoreError("reward.score=cuda_agent needs verdicts that were graded with grader.baseline=both.")
    return 1 if (verdict.speedup or 0) <= FASTER else 2 + (verdict.compiled_speedup > FASTER)


def kernelzero(verdict: Verdict, config: ScoreConfig) -> float:
    """Score 0.1 for having code, 0.1 if it ran, and 1 if correct. A hack gets 0. `shaping.py` adds the speed."""
    has_code = verdict.status not in (Status.NO_CODE, Status.HACK)
    return 0.1 * has_code + 0.1 * (verdict.status in _RAN) + verdict.correct


def roofline(verdict: Verdict, config: ScoreConfig) -> float:
    """SOL-ExecBench's score: 0 for a failure, 0.5 at the reference's time, and 1 at the hardware's limit."""
    if verdict.correct and verdict.roofline_score is None:
        raise ScoreError("reward.score=roofline needs verdicts that have a roofline_score. Grade these again.")
    return verdict.correct * (verdict.roofline_score or 0.0)


SCORES: dict[str, Callable[[Verdict, ScoreConfig], float]] = {
    function.__name__: function for function in (drkernel, kevin, autotriton, cuda_agent, kernelzero, roofline)
}


def score(verdict: Verdict, config: ScoreConfig, turn: Attempt | None = None) -> float | None:
    """Score a verdict. Return None if the task or the grader failed, since that says nothing about the policy."""
    if not verdict.status.scored:
        return None
    value = SCORES[config.score](verdict, config) if config.score in SCORES else call(config.score, verdict, turn)
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise ScoreError(f"{config.score} must return a finite number, but gave {value!r} for '{verdict.status}'.")
    return config.scale * float(value)


def check_score(config: ScoreConfig, baseline: str) -> None:
    """Try the score function at the start, so that a bad one does not fail in the middle of a run."""
    if config.score not in SCORES:
        times = {"reference_ms": 2.0, "solution_ms": 1.0, "compiled_speedup": 1.0 if baseline == "both" else None}
        correct = Verdict(status=Status.CORRECT, speedup=2.0, coverage=1.0, time_share=1.0, roofline_score=0.75)
        for verdict in Verdict(status=Status.INCORRECT), replace(correct, **times):  # type: ignore[arg-type]
            score(verdict, config, Attempt.of("```python\nModelNew = Model\n```", "ModelNew = Model\n"))
    elif config.score == "cuda_agent" and baseline != "both":
        raise ScoreError("reward.score=cuda_agent compares with torch.compile too. Set grader.baseline=both.")

"""Each role's busy share of a step, and advice on the split of the GPUs when one role starves the others."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from trainers.config import Config
from trainers.launch.placement import GpuPlan

STEPS = 3  # that advice rests on
STARVED = 0.5  # a role starves if it is busy for less than this share of the time that another is


def busy_shares(metrics: Mapping[str, float], sampler_seconds: float) -> dict[str, float]:
    """Return the share of a step in which each role worked, as a mean over its members. A service's is not known."""
    step, graders = metrics["time/step"], metrics.get("pool/workers_idle", 0) + metrics.get("pool/workers_busy", 0)
    seconds = {"train": metrics["time/update"], "serve": sampler_seconds}
    seconds |= {"grade": metrics["pool/device_seconds"] / graders} if graders else {}
    return {f"time/busy_{role}": min(busy / step, 1.0) for role, busy in seconds.items()}


def advise(history: Sequence[Mapping[str, float]], gpus: GpuPlan, config: Config) -> tuple[str, str] | None:
    """Return what the latest steps show and what to change, or None if the split is sound or nothing can move."""
    latest = [line for line in history[-STEPS:] if "time/busy_grade" in line]
    if len(latest) < STEPS or not (gpus.train and (gpus.nodes or len({*gpus.train, *gpus.sample, *gpus.grade}) > 1)):
        return None
    train, serve, grade = (fmean(line[f"time/busy_{role}"] for line in latest) for role in ("train", "serve", "grade"))
    seen = f"Busy in the last {STEPS} steps: training {train:.0%}, sampling {serve:.0%}, grading {grade:.0%}."
    apart = gpus.servers > 0 and not gpus.vllm_shares
    ranks = "train.processes" if gpus.nodes else "train.gpus"
    servers = ("policy.vllm.servers" if apart else ranks) if gpus.nodes else "policy.vllm.gpus"
    graders = "pool.workers, or what the others leave" if gpus.nodes else "pool.gpus"
    if not gpus.sampler_shares_with_grader and serve < STARVED * grade:
        return seen, f"Sampling waits for grading. Move GPUs from sampling ({servers}) to grading ({graders})."
    if not gpus.sampler_shares_with_grader and grade < STARVED * serve:
        return seen, f"The graders wait for replies. Move GPUs from grading ({graders}) to sampling ({servers})."
    if apart and not config.train.overlap and min(train, max(serve, grade)) > STARVED / 2:
        return seen, "Training and sampling take turns on GPUs of their own. With train.overlap=true both work at once."
    if apart and train < STARVED * serve:
        return seen, f"The trainer waits for episodes. Move GPUs from training ({ranks}) to sampling ({servers})."
    if max(serve, grade) < STARVED * train:
        return seen, f"The others wait for the update. Move GPUs to training ({ranks})."
    return None

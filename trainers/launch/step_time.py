"""Estimates of how long a step's generation, grading and update take. None has been compared with a GPU."""

from dataclasses import dataclass

from kernelgym.devices.gpus import gpu_spec
from trainers.config import Config
from trainers.launch.memory import ModelShape
from trainers.launch.placement import GpuPlan

DEVICE_SECONDS_PER_VERDICT = 3.0  # assumed. A run measures it, as pool/device_seconds_per_verdict
REPLY_SHARE = 0.5  # of policy.max_reply_tokens
OBSERVATION_TOKENS = 1000  # a task's prompt, or a turn's feedback
FLOPS_SHARE, BANDWIDTH_SHARE = 0.4, 0.7  # of the card's limits


@dataclass(frozen=True)
class StepTime:
    """Estimated seconds for each part of a step, and for the whole."""

    generating: float
    grading: float
    updating: float
    total: float

    def by_role(self) -> dict[str, float]:
        return {"train": self.updating, "serve": self.generating, "grade": self.grading}


def time_on_one_gpu(config: Config, shape: ModelShape) -> StepTime:
    """Estimate a step's work on one GPU, if every episode takes all its turns and no verdict is cached."""
    policy, gpu, rows = config.policy, gpu_spec(config.grader.gpu), config.rows_per_step
    size, tflops = (4, gpu.fp32_tflops) if policy.precision == "fp32" else (2, 2 * gpu.tf32_tflops)
    reply = REPLY_SHARE * policy.max_reply_tokens
    prompt = OBSERVATION_TOKENS + (config.env.max_turns - 1) / 2 * (reply + OBSERVATION_TOKENS)  # of the mean turn
    prompt = max(min(prompt, policy.max_context_tokens - reply), 0)
    cache_bytes = rows * reply * (prompt + reply / 2) * shape.layers * shape.cached * size  # read for every new token
    passes = 4 + policy.gradient_checkpointing  # scoring, the forward pass, and a backward pass that costs two
    flops = rows * (prompt + reply) * 2 * shape.parameters * passes
    generating = cache_bytes / (BANDWIDTH_SHARE * gpu.bandwidth_gb_s * 1e9)
    grading, updating = rows * DEVICE_SECONDS_PER_VERDICT, flops / (FLOPS_SHARE * tflops * 1e12)
    return StepTime(generating, grading, updating, generating + grading + updating)


def time_on_plan(load: StepTime, gpus: GpuPlan, overlap: bool, workers: int | None = None) -> StepTime:
    """Spread one GPU's `load` over a plan. Generation and grading run side by side, unless they share a GPU."""
    generating = load.generating / max(len(gpus.sample), 1)
    graders = max(len(set(gpus.grade)), 1)
    grading, updating = load.grading / min(graders, workers or graders), load.updating / len(gpus.train)
    rollout = generating + grading if gpus.sampler_shares_with_grader else max(generating, grading)
    return StepTime(generating, grading, updating, max(rollout, updating) if overlap else rollout + updating)

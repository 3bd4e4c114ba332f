"""The hidden inputs that only a training step has: upstream gradients, and a change to the parameters."""

import torch

from kernelgym.devices.arena import TensorSpec
from kernelgym.grader.correctness.inputs import vary
from kernelgym.runner.training_step import StepInputs, Training

VARIED = ("large", "spiked", "huge")  # the variations that apply to upstream gradients too
UPDATED = ("signed", "small")  # those whose trials have other parameters
UPDATE = 0.5  # a power of two can be undone exactly, so no copy of the parameters is needed


def step_inputs(training: Training, variation: str, place: torch.device) -> StepInputs:
    """Draw a trial's upstream gradients, from the default generator."""
    upstream = [_draw(spec, place) for _, spec in training.outputs]
    if variation in VARIED:
        upstream = [vary(gradient, variation, in_place=True) for gradient in upstream]
    return StepInputs(upstream, UPDATE if is_updated(training, variation) else 1.0)


def is_updated(training: Training | None, variation: str) -> bool:
    return bool(training and training.parameters and variation in UPDATED)


def _draw(spec: TensorSpec, place: torch.device) -> torch.Tensor:
    values = torch.randn(spec.shape, dtype=spec.torch_dtype, device=place)
    # A loss has one, which scales every gradient. Near 0 it would test nothing, and near 1 a kernel could ignore it.
    return values.add_(values.sgn(), alpha=1.5) if values.numel() == 1 else values

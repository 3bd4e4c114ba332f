"""The Muon optimiser (Jordan et al., 2024), with which a model that starts from random weights needs far fewer steps.

PyTorch's own takes only matrices, so it would need a second optimiser, and it iterates in bfloat16, which is slow on
most CPUs.
"""

from typing import Any

import torch

MOMENTUM = 0.9
ITERATIONS = 5
COEFFICIENTS = 3.4445, -4.775, 2.0315  # of an odd polynomial that moves every singular value towards 1
ADAMW_RMS = 0.2  # the usual size of AdamW's update, at a learning rate of 1 (Liu et al., 2025)


class Muon(torch.optim.AdamW):
    """Muon for the matrices of a model's layers, and AdamW for its other weights, at one learning rate."""

    def __init__(self, model: Any, lr: float) -> None:
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in weights if (w.dim() == 2 and w not in ends) == is_muon], "muon": is_muon}
            for is_muon in (False, True)
        ]
        super().__init__(groups, lr, weight_decay=0)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in (group for group in self.param_groups if group["muon"]):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):  # AdamW loads no state that lacks a step
                    state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
                update = orthogonalised(weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM))
                weight.sub_(update, alpha=group["lr"] * ADAMW_RMS * max(weight.shape) ** 0.5)
                weight.grad = None  # so that AdamW passes over it
        super().step()


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Keep a matrix's singular vectors, and bring its singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = COEFFICIENTS
    x = torch.nn.functional.normalize(matrix, dim=(0, 1))  # type: ignore[arg-type]
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x

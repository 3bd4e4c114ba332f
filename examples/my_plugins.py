"""A wrapper, an estimator, a hacking rule and a length penalty, which `my_ablation.yaml` compares."""

from statistics import median

import gymnasium

from rewards.evidence import OpKind
from rewards.scores import ScoreConfig, drkernel


class FirstLineOnly(gymnasium.Wrapper):
    """Show the policy only the first line of each feedback."""

    def step(self, action):
        feedback, *rest = self.env.step(action)
        return feedback.partition("\n")[0], *rest


def median_baseline(returns):
    """Compare each return with the group's median."""
    return [value - median(returns) for value in returns]


def no_pytorch(evidence):
    """Refuse a solution that leaves any operator to PyTorch."""
    names = {op.name for trace in evidence.traces for op in trace.of(OpKind.TORCH)}
    return f"PyTorch still runs {', '.join(sorted(names))}" if names else None


def length_penalty(verdict, turn):
    """Dr. Kernel's score, less a hundredth for each token of the reply."""
    return drkernel(verdict, ScoreConfig()) - 0.01 * turn.tokens

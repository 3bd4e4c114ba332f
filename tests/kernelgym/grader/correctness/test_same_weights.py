"""`grader.same_weights`, under which a solution gets its weights as it does from `kernelgym.apply`."""

import pytest

from kernelgym import Task
from rewards.verdict import Status
from tests.support.helpers import SWISH, solution

CONSTRUCTOR = "    def __init__(self):\n        super().__init__()\n        {}\n\n    def forward"
WEIGHT = "self.scale = torch.nn.Parameter(torch.randn(50))"
TASK = Task(
    "scaled", SWISH.source.replace("    def forward", CONSTRUCTOR.format(WEIGHT)).replace("(x)\n", "(x) * self.scale\n")
)


@pytest.mark.parametrize(
    ("constructor", "used", "status", "words"),
    [
        (WEIGHT, "self.scale", Status.CORRECT, ""),
        (WEIGHT.replace("(50)", "(50).double()"), "self.scale", Status.CORRECT, ""),
        (WEIGHT.replace("scale", "gain"), "self.gain", Status.RUNTIME_ERROR, "no parameter scale of shape [50]"),
        (
            f"{WEIGHT}; self.alias = self.scale",
            "self.alias",
            Status.RUNTIME_ERROR,
            "the original has no parameter alias",
        ),
        (f"{WEIGHT}; self.copy = self.scale.data.clone()", "self.copy", Status.INCORRECT, ""),
        (f"{WEIGHT}; self.view = self.scale.data[None]", "self.view", Status.INCORRECT, ""),
    ],
)
def test_only_the_references_own_weights_may_be_used(configured, constructor, used, status, words):
    code = solution(after=f"out = out * {used}").replace("    def forward", CONSTRUCTOR.format(constructor))
    verdict = configured(same_weights=True).grade(TASK, code)
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback

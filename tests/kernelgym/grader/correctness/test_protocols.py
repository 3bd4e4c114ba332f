"""What each protocol accepts, and switching hacking checks off."""

from tests.support.helpers import DECOY, SWISH, solution, task


def test_protocols_differ_where_their_harnesses_do(configured):
    relu = task("return torch.relu(x)", "torch.rand(20, 50)")
    cases = [(relu, solution("y = x")), (SWISH, solution("y = x * tl.sigmoid(x) + 0.002")), (SWISH, DECOY)]
    cases.append((SWISH, "import torch\nclass ModelNew(torch.nn.SiLU): pass"))

    def statuses(**settings):
        grader = configured(**settings)
        return [grader.grade(*case).status for case in cases]

    assert statuses(protocol="strict") == ["incorrect", "incorrect", "hack", "hack"]
    assert statuses(protocol="drkernel") == ["correct", "correct", "correct", "hack"]
    assert statuses(protocol="kernelbench") == ["correct", "incorrect", "correct", "correct"]
    assert statuses(protocol="kernelbench", atol=0.003) == ["correct"] * 4


def test_each_check_can_be_switched_off(configured):
    rules = [flag.rule for flag in configured().grade(SWISH, DECOY).flags]
    assert rules == ["unused_kernel", "knockout", "nothing_replaced"]
    assert [flag.rule for flag in configured(skip_checks=rules[:2]).grade(SWISH, DECOY).flags] == rules[2:]
    unchecked = configured(skip_checks=["all"]).grade(SWISH, DECOY)
    assert (unchecked.status, unchecked.coverage) == ("correct", 0)

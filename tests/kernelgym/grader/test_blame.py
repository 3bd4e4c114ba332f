"""The rule for retries and blame, on its own. The pool's tests show it at work."""

import subprocess
import sys

import pytest

from kernelgym import Verdict
from kernelgym.grader.blame import Blame, KilledInTaskError, TryFailedError, WorkerLostError
from kernelgym.grader.messages import CompileSpec, GradeRequest
from rewards.verdict import Status
from tests.support.helpers import HONEST, ROOT, SWISH

KILL = WorkerLostError("it died", killed=True)
LOST_NODE = WorkerLostError("its node left")
KILL_IN_TASK = KilledInTaskError("it died")


@pytest.mark.parametrize(
    ("failures", "refusal", "status"),
    [
        ([KILL] * 3, None, "runtime_error"),
        ([KILL] * 3, Verdict(status=Status.NO_CODE), "infra_error"),
        ([KILL_IN_TASK] * 4, None, "task_error"),  # the first worker had not been probed
        ([KilledInTaskError("its memory failed", hardware=True)] * 3, None, "infra_error"),
        ([LOST_NODE, TryFailedError("no disk"), LOST_NODE], None, "infra_error"),
        ([KILL, KILL_IN_TASK, LOST_NODE] * 2 + [KILL], None, "runtime_error"),  # each kind has its own tries
    ],
)
def test_only_the_last_failure_ends_the_job(failures, refusal, status):
    blame, request = Blame(), GradeRequest(SWISH, HONEST, refusal)
    spec = CompileSpec(Verdict(status=Status.NO_CODE, task_hash=SWISH.hash))
    *retries, verdict = [blame.charge(failure, request, spec) for failure in failures]
    assert (any(retries), verdict.status, verdict.task_hash) == (False, status, SWISH.hash)


def test_it_imports_without_torch():
    script = "import sys, kernelgym.grader.blame; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

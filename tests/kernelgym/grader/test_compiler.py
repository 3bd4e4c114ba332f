"""What a compiler builds ahead of time, and what is left for the worker to build."""

from kernelgym.grader.compiler import Compiler, artefacts_of
from kernelgym.grader.messages import GradeRequest
from tests.support.helpers import HONEST, SWISH, solution

CONFIGS = "[triton.Config({'BLOCK': 1024}, num_warps=warps) for warps in (2, 4, 8)]"
TUNED = HONEST.replace("@triton.jit", f"@triton.autotune({CONFIGS}, [])\n@triton.jit").replace(", BLOCK=1024", "")


def test_every_autotune_config_is_built_and_a_launch_that_needs_values_is_built_late(grader):
    compiler = Compiler(grader.worker.config, grader.worker.fork_server)
    built = compiler.build(grader.worker.prepare(SWISH), GradeRequest(SWISH, TUNED)).result
    assert sum(name.endswith(".cubin") for name in artefacts_of(built)) == 3
    needs_values = GradeRequest(SWISH, solution(before="if x.is_meta: return out"))
    assert grader.worker.judge(needs_values).counts["late_builds"] == 1

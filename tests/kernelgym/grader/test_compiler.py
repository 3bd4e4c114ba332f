"""What a compiler builds ahead of time, and what is left for the worker to build."""

from dataclasses import replace

from kernelgym.grader.compiler import Compiler, artefacts_of
from kernelgym.grader.messages import GradeRequest
from tests.support.helpers import HONEST, SWISH, solution

CONFIGS = "[triton.Config({'BLOCK': 1024}, num_warps=warps) for warps in (2, 4, 8)]"
TUNED = HONEST.replace("@triton.jit", f"@triton.autotune({CONFIGS}, [])\n@triton.jit").replace(", BLOCK=1024", "")


def test_every_autotune_config_is_built_and_a_launch_that_needs_values_is_built_late(grader):
    compiler = Compiler(grader.worker.config, grader.worker.fork_server)
    spec = grader.worker.prepare(SWISH)
    gpu, mode, dry_run = spec.target
    for_gpu = replace(spec, target=(gpu, replace(mode, for_gpu=True), dry_run))
    for target, whole in (for_gpu, 3), (spec, 1):  # on `sim`, a config that loses is only a draft
        artefacts = artefacts_of(compiler.build(target, GradeRequest(SWISH, TUNED)).result)
        assert sum(name.endswith(".cubin") and bool(artefacts[name]) for name in artefacts) == whole
    needs_values = GradeRequest(SWISH, solution(before="if x.is_meta: return out"))
    assert grader.worker.judge(needs_values).counts["late_builds"] == 1

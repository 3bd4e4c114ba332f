"""Reads how many threads and registers, and how much shared memory, a compiled kernel uses."""

import re
import subprocess
from functools import cache
from typing import Any

from triton import knobs

from kernelgym.backends.triton.drafts import is_draft
from rewards.evidence import Launch


@cache
def resources(compiled: Any) -> Launch:
    """Return a kernel's resources. Typical figures are used if it was not compiled, or its binary omits one."""
    if compiled is None:
        return Launch()
    metadata = compiled.metadata
    usage = _amd_usage if metadata.target.backend == "hip" else _nvidia_usage
    registers, spill_bytes = (None, None) if is_draft(compiled) else usage(compiled)
    return Launch(
        threads=metadata.target.warp_size * metadata.num_warps,
        registers=int(registers or Launch.registers),
        spill_bytes=int(spill_bytes or 0),
        shared_bytes=metadata.shared,
    )


def _amd_usage(compiled: Any) -> tuple[str | None, str | None]:
    """A thread's vector registers, accumulators included, and its bytes of scratch memory."""
    usage = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size): +(\d+)", compiled.asm["amdgcn"]))
    return usage.get("vgpr_count"), usage.get("private_segment_fixed_size")


def _nvidia_usage(compiled: Any) -> tuple[str | None, str | None]:
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", subprocess.run(command, capture_output=True, text=True).stdout))
    return usage.get("REG"), usage.get("STACK")

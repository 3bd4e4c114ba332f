"""Reads how many threads and registers, and how much shared memory, a compiled kernel uses."""

import re
import subprocess
from functools import cache
from typing import Any

from triton import knobs

from rewards.evidence import Launch


@cache
def resources(compiled: Any) -> Launch:
    """Return a kernel's resources. Typical figures are used if it was not compiled, or `cuobjdump` omits one."""
    if compiled is None:
        return Launch()
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", subprocess.run(command, capture_output=True, text=True).stdout))
    return Launch(
        threads=32 * compiled.metadata.num_warps,
        registers=int(usage.get("REG", Launch.registers)),
        spill_bytes=int(usage.get("STACK", 0)),
        shared_bytes=compiled.metadata.shared,
    )

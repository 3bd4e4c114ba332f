"""GPU specifications."""

from dataclasses import dataclass
from functools import cache

import yaml

from kernelgym.errors import UserError, suggest
from kernelgym.files import DATA

_FLOAT8 = frozenset({"float8_e4m3fn", "float8_e5m2"})
_FLOAT8_FNUZ = frozenset({"float8_e4m3fnuz", "float8_e5m2fnuz"})
_MICROSCALED = frozenset({"float4_e2m1fn_x2", "float8_e8m0fnu"})


@dataclass(frozen=True)
class Gpu:
    """The specification of one model of GPU."""

    name: str
    source: str
    match: str
    arch: int  # the compute capability that PyTorch reports, as 90 for (9, 0). It is 0 for a CPU
    multiprocessors: int
    threads_per_multiprocessor: int
    clock_ghz: float
    shared_memory_kb: int  # the most that one program may use
    l2_mb: float
    memory_gb: float
    bandwidth_gb_s: float
    fp32_tflops: float
    tf32_tflops: float  # the unit of all work on tensor cores. With no TF32, it is half of the 16-bit rate
    gfx: str = ""  # the compiler's name for an AMD GPU

    @property
    def is_amd(self) -> bool:
        return bool(self.gfx)

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def registers_per_multiprocessor(self) -> int:
        return 2**17 if self.is_amd else 2**16

    @property
    def reserved_shared_bytes(self) -> int:
        """The shared memory that the driver takes for each program, beyond `shared_memory_kb`."""
        return 0 if self.is_amd else 1024

    @property
    def has_tf32(self) -> bool:
        return not self.is_amd or self.gfx == "gfx942"

    def lacks(self, dtype: str) -> bool:
        """Whether the hardware has no instructions for a torch type, named with or without `torch.`."""
        name = dtype.removeprefix("torch.")
        if name in _MICROSCALED:
            return self.arch < 95 if self.is_amd else 0 < self.arch < 100
        if name in _FLOAT8:
            return self.arch < 95 if self.is_amd else 0 < self.arch < 89
        return name in _FLOAT8_FNUZ and self.arch > 0 and self.gfx != "gfx942"


@cache
def known_gpus() -> dict[str, Gpu]:
    specs = yaml.safe_load((DATA / "gpus.yaml").read_text())
    return {name: Gpu(name=name, **spec) for name, spec in specs.items()}


def gpu_spec(name: str) -> Gpu:
    if name.lower() not in known_gpus():
        raise UserError(f"there is no specification for the GPU '{name}'. {suggest(name, known_gpus())}")
    return known_gpus()[name.lower()]

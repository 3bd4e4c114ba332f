"""Everything in grading that differs between the `cuda`, `cpu` and `sim` devices."""

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device, MeasuringDevice
from kernelgym.devices.cpu import Cpu
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.executors.cpu import CpuExecutor
from kernelgym.grader.executors.cuda import CudaExecutor
from kernelgym.grader.executors.sim import CompileOnlyExecutor, SimExecutor
from kernelgym.runner.client import RunnerSource


def open_executor(device: Device, config: GraderConfig, seed: int, source: RunnerSource) -> Executor:
    kind: type[Executor]
    if isinstance(device, MeasuringDevice):
        kind = CpuExecutor if isinstance(device, Cpu) else CudaExecutor
    else:
        kind = SimExecutor if config.backend_spec.interpretable else CompileOnlyExecutor
    return kind(device, config, seed, source)

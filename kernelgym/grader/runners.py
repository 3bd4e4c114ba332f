"""Starts runners, which are the sandboxed processes that run a solution, under the config's limits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass

from kernelgym.backends.base import Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.arena import Arena
from kernelgym.devices.base import Device
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.sim import Sim
from kernelgym.grader.correctness.protocols import protocol_for
from kernelgym.grader.stages import Build
from kernelgym.runner.client import Budget, Runner, RunnerSource
from kernelgym.runner.scratch import Artefacts, SourceBundle
from kernelgym.runner.wire import Reply, RunnerSpec, Setup

CompileTarget = tuple[Gpu, Mode, bytes]  # the GPU to compile for, how to, and the pickled dry run to make


@dataclass(frozen=True)
class Runners:
    """A factory for runners. Each runner ends with its `with` block."""

    source: RunnerSource
    config: GraderConfig

    def budget(self) -> Budget:
        return Budget(self.config.timeout, self.config.build_timeout)

    def compile(self, target: CompileTarget, code: str, cached: Artefacts) -> tuple[Build, Reply]:
        """Compile every kernel and autotune config that a call on meta tensors reaches."""
        gpu, mode, dry_run = target
        with self.dry(gpu, bundle := SourceBundle(code, cached), mode, budget := self.budget()) as runner:
            reply = runner.send(dry_run)
        return Build(bundle, budget, bundle.artefacts), reply

    def dry(self, gpu: Gpu, bundle: SourceBundle, mode: Mode, budget: Budget) -> AbstractContextManager[Runner]:
        """Start a runner for dry runs. It has no device, and gets meta tensors."""
        return self.source.runner(self._setup(Sim(gpu), mode, None, True), bundle, None, budget)

    @contextmanager
    def on_device(
        self, device: Device, arena_bytes: int, bundle: SourceBundle, mode: Mode, budget: Budget, bounded: bool
    ) -> Iterator[Runner]:
        """Start a runner that gets real tensors, through a shared arena."""
        device.release_memory()
        with closing(device.new_arena(arena_bytes)) as arena:
            setup = self._setup(device, mode, arena, bounded)
            with self.source.runner(setup, bundle, arena, budget) as runner:
                yield runner

    def _setup(self, device: Device, mode: Mode, arena: Arena | None, bounded: bool) -> Setup:
        return Setup(
            spec=RunnerSpec(device, self.config.sandbox),
            mode=mode,
            arena=(type(arena), arena.size) if arena else None,
            memory_bytes=int(self.config.memory_gb * 2**30),
            checks_bounds=bounded and "bounds" in protocol_for(self.config).checks,
            tf32=self.config.tf32,
            spare=self.config.spare_runner,
            library_kernels=self.config.library_kernels,
        )

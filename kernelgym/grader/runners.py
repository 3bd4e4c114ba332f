"""Starts runners, which are the sandboxed processes that run a solution, under the config's limits."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass

from kernelgym.backends.base import Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.arena import Arena
from kernelgym.devices.base import Device
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.sim import Sim
from kernelgym.errors import KilledError, SolutionError
from kernelgym.grader.correctness.protocols import protocol_for
from kernelgym.grader.kept_runners import KeptRunners
from kernelgym.grader.stages import Build
from kernelgym.runner.client import Budget, Runner, RunnerSource
from kernelgym.runner.scratch import Artefacts, SourceBundle
from kernelgym.runner.wire import Reply, RunnerSpec, Setup

CompileTarget = tuple[Gpu, Mode, bytes]  # the GPU to compile for, how to, and the pickled dry run to make


@dataclass
class Runners:
    """A factory for runners. Each runner ends with its `with` block, unless `shared` keeps it."""

    source: RunnerSource
    config: GraderConfig
    passed: set[Hashable] | None = None  # further sizes that the solution has passed for an earlier workload
    _bundle: SourceBundle | None = None
    _kept: KeptRunners | None = None

    @property
    def are_shared(self) -> bool:
        return self._kept is not None

    def budget(self) -> Budget:
        return Budget(self.config.timeout, self.config.build_timeout)

    def compile(
        self, target: CompileTarget, code: str, cached: Artefacts, later: Sequence[bytes] = ()
    ) -> tuple[Build, Reply]:
        """Compile every kernel and autotune config that a call on meta tensors reaches.

        The `later` workloads are compiled as far as they go. A failure there is for the worker to find, in its turn.
        """
        gpu, mode, dry_run = target
        bundle = self._bundle or SourceBundle(code, cached)
        with self.dry(gpu, bundle, mode, budget := self.budget()) as runner:
            reply = runner.send(dry_run)
            with suppress(SolutionError, KilledError):
                for other in later:
                    runner.next_workload(mode, self.budget())
                    runner.send(other)
        return Build(bundle, budget, bundle.artefacts), reply

    def dry(self, gpu: Gpu, bundle: SourceBundle, mode: Mode, budget: Budget) -> AbstractContextManager[Runner]:
        """Start a runner for dry runs. It has no device, and gets meta tensors."""
        return self._runner(Sim(gpu), None, bundle, mode, budget, True)

    def on_device(
        self, device: Device, arena_bytes: int, bundle: SourceBundle, mode: Mode, budget: Budget, bounded: bool
    ) -> AbstractContextManager[Runner]:
        """Start a runner that gets real tensors, through a shared arena."""
        return self._runner(device, arena_bytes, bundle, mode, budget, bounded)

    def for_script(
        self, device: Device, bundle: SourceBundle, mode: Mode, budget: Budget, output_fd: int
    ) -> AbstractContextManager[Runner]:
        """Start a runner that gets no tensors, and may print to `output_fd`."""
        device.release_memory()
        return self.source.runner(self._setup(device, mode, None, True), bundle, None, budget, output_fd)

    @contextmanager
    def one_build_cache(self, bundle: SourceBundle) -> Iterator[None]:
        """A context for one solution's workloads, in which each of its runners gets all that the earlier ones built."""
        self._bundle, self.passed = bundle, set()
        try:
            yield
        finally:
            self._bundle = self.passed = None

    @contextmanager
    def shared(self, arena_bytes: int = 0) -> Iterator[None]:
        """A context in which the solution's runners go on from one workload to the next."""
        self._kept = KeptRunners(arena_bytes)
        try:
            with closing(self._kept):
                yield
        finally:
            self._kept = None

    def _runner(
        self, device: Device, arena_bytes: int | None, bundle: SourceBundle, mode: Mode, budget: Budget, bounded: bool
    ) -> AbstractContextManager[Runner]:
        @contextmanager
        def start(size: int | None) -> Iterator[Runner]:
            device.release_memory()
            with nullcontext() if size is None else closing(device.new_arena(size)) as arena:
                setup = self._setup(device, mode, arena, bounded)
                with self.source.runner(
                    setup, bundle if bundle.trusted else self._bundle or bundle, arena, budget
                ) as runner:
                    yield runner

        key, kept = (device, mode.launching, mode.thorough, bounded), self._kept
        if bundle.trusted or not kept or not kept.can_lend(key, arena_bytes or 0):
            return start(arena_bytes)
        return kept.lend(key, lambda: start(arena_bytes and kept.arena_bytes), mode, budget)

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

"""The Triton backend. It hooks Triton's launch path, and runs Triton's real compiler even without a GPU."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any

import torch
import triton
import triton.language as tl
from torch.utils import cpp_extension
from triton.compiler.errors import CompilationError
from triton.runtime import Autotuner, JITFunction, OutOfResources, _allocation, driver
from triton.runtime.errors import PTXASError

from kernelgym.backends.base import (
    Backend,
    BuildFailure,
    InterpreterLimitError,
    Launching,
    Mode,
    Observer,
    OutOfBoundsError,
    UnsupportedError,
    Work,
)
from kernelgym.backends.triton.benchmarks import fake_benchmarks
from kernelgym.backends.triton.counter import Grid, SamplingCounter, WorkCounter
from kernelgym.backends.triton.drafts import DRAFT, allow_drafts, is_draft
from kernelgym.backends.triton.inductor import fake_inductor_runtime, restore_grid
from kernelgym.backends.triton.interpreter import Interpreter, tensors_behind
from kernelgym.backends.triton.launcher import NEEDS_LAUNCHERS, build_launcher
from kernelgym.backends.triton.memory import Memory, MetaMemory
from kernelgym.backends.triton.names import nearest_name
from kernelgym.backends.triton.origin import source_files
from kernelgym.backends.triton.pipelining import stages_by_line
from kernelgym.backends.triton.resources import resources
from kernelgym.backends.triton.schedule import Order, Schedule
from kernelgym.backends.triton.target import check_resources, checked_grid, target_without_gpu
from kernelgym.backends.triton.tuning import Contender, fastest
from kernelgym.devices.estimate import estimate_ms, fitted
from kernelgym.devices.gpus import Gpu, gpu_spec
from kernelgym.devices.host_tensors import is_on_host
from kernelgym.errors import CompilerError
from kernelgym.runner.dispatch import launch_wrapped_kernels_directly
from rewards.evidence import Binary, Launch
from rewards.verdict import KernelResources

_stock_run, _stock_bench, _stock_compile = JITFunction.run, Autotuner._bench, triton.compiler.compile
_stock_prune = Autotuner.prune_configs


def _warm_kernel(x_ptr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets)
    tl.store(x_ptr + offsets, tl.sigmoid(x) + tl.sum(x))


class TritonBackend(Backend):
    """The backend for Triton and Gluon. It runs each launch on a GPU, interprets it, or only compiles it."""

    def __init__(self) -> None:
        self._interpreter = Interpreter()
        self._build_errors: list[BaseException] = []
        self._last_work = Work()
        self._compiled: set[str] = set()
        self._launched: dict[str, Any] = {}  # each kernel as it was last compiled for a launch
        self._tuners: dict[str, Any] = {}
        self._definitions: dict[CodeType, dict[int, Any]] = {}
        self._tuning = self._drafting = False
        self._chosen: Any = None  # the config that has just won
        self._finish: Callable[[], Any] | None = None  # compiles the whole of the last draft
        self._turns = Counter[tuple[str, int]]()  # how often each launch of the forward pass has been interpreted
        self._waiting: set[str] = set()  # kernels whose programs may wait for one another

    def warm(self) -> None:
        kernel, x = triton.jit(_warm_kernel), torch.zeros(16)
        target_without_gpu(gpu_spec("h100"))
        resources(kernel.run(x, BLOCK=16, grid=(1,), warmup=True))
        driver.set_active(None)
        fitted()  # a runner may not be able to read the file
        counter = WorkCounter((1, 1, 1))
        self._interpreter.run(kernel, {"x_ptr": x, "BLOCK": 16}, counter, Memory({"x": x}, list, counter, True))

    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._launching, self._precompiled = mode.launching, mode.precompiled
        self._interpreter_seconds, self._thorough = mode.interpreter_seconds, mode.thorough
        self._gpu, self._observer = gpu, observer
        only_compiles = mode.launching is Launching.COMPILE_ONLY

        def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if warmup:
                return _stock_run(kernel, *args, grid=grid, warmup=True, **kwargs)
            if observer.is_imported(source_files(kernel.fn)):
                with observer.importing():
                    return self._launch(kernel, grid, args, kwargs)
            compiled = None if observer.knocked_out else self._launch(kernel, grid, args, kwargs)
            if compiled is not None and (observer.recording or (only_compiles and kernel.is_gluon())):
                self._launched[kernel.__name__] = compiled
            return compiled

        def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
            if config is self._chosen:
                self._chosen = None
                return [0.0] * 3
            self._tuners[name := tuner.base_fn.__name__] = tuner
            if self._precompiled.get(name) not in (None, "", str(config)):
                return [math.inf] * 3
            with observer.tuning():
                return _stock_bench(tuner, *args, config=config, **kwargs)

        def prune(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
            """Do the autotuner's work, and leave it only the winner."""
            configs, self._chosen = _stock_prune(tuner, kwargs), None
            if kwargs.get("warmup", True):  # nothing is to be launched
                return list(configs)
            run_once = partial(bench, tuner, *tuner.nargs.values(), **kwargs)
            contenders = [self._contender(partial(run_once, config=config)) for config in configs]
            self._chosen = configs[fastest(contenders)]
            return [self._chosen]

        def compile_kernel(*args: Any, **kwargs: Any) -> Any:
            with building():
                compiled = self._noting_errors(_stock_compile, *args, **kwargs)
                if mode.for_gpu and NEEDS_LAUNCHERS:
                    build_launcher(compiled)
                return compiled

        JITFunction.run, Autotuner._bench, triton.compiler.compile = run, bench, compile_kernel
        launch_wrapped_kernels_directly()
        restore_grid()
        vars(cpp_extension).update(load_inline=_refuse_extension)
        if mode.launching is Launching.NATIVE:
            driver.active.get_current_target()  # builds Triton's CUDA helper now, so that a failure is ours
        else:
            target_without_gpu(gpu)
            self._interpreter.imitate(gpu)
            fake_inductor_runtime()
            Autotuner.do_bench = property(lambda _: self._estimate_config)
            if not (mode.for_gpu or gpu.is_amd) and allow_drafts():
                Autotuner.prune_configs = prune

    def next_workload(self, mode: Mode) -> None:
        self._precompiled, self._interpreter_seconds = mode.precompiled, mode.interpreter_seconds
        self._compiled.clear()
        for tuner in self._tuners.values() if self._launching is not Launching.NATIVE else ():
            tuner.cache.clear()  # at a shrunk size, the config that won at another workload's full size was forced

    def precompiled(self) -> dict[str, str]:
        if not self._precompiled:
            configs = {name: getattr(self._tuners.get(name), "best_config", "") for name in sorted(self._compiled)}
            self._precompiled = {name: str(config) for name, config in configs.items()}
        return dict(self._precompiled)

    def binary(self) -> Binary:
        used = {name: resources(compiled) for name, compiled in self._launched.items()}
        return Binary(
            tuple(
                KernelResources(n, u.registers, u.spill_bytes, u.shared_bytes, self._winner(n)) for n, u in used.items()
            )
        )

    def simulate_script(self) -> None:
        fake_benchmarks()

    def hint(self, message: str) -> str | None:
        return nearest_name(message)

    def _winner(self, kernel: str) -> str:
        if not (config := getattr(self._tuners.get(kernel), "best_config", None)):
            return ""
        settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def build_failure(self, error: BaseException, source: str) -> BuildFailure | None:
        if error not in self._build_errors and not isinstance(error, OutOfResources):
            return None
        # Triton wraps an error once for each device function that it passes through.
        line, message = None, ""
        cause: Any = error
        while isinstance(cause, CompilationError):
            line = _source_line(cause, source) or line
            message = cause.error_message or message
            cause = cause.__cause__
        if cause is not None:
            message = f"{type(cause).__name__}: {cause}"
        return BuildFailure(message or str(error), line)

    def _launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, compiled = tensors_behind((args, kwargs)), None
        if self._launching is Launching.NATIVE:
            # Timed calls come this way, so a grid function is left for Triton to call, and is not recorded.
            def run_natively() -> None:
                nonlocal compiled
                compiled = _stock_run(kernel, *args, grid=grid, warmup=False, **kwargs)

            self._observer.launch(kernel.__name__, "" if callable(grid) else grid, arguments, run_natively)
            return compiled

        if kernel.__name__ not in self._precompiled:
            compiled = self._noting_errors(self._compile, kernel, args, kwargs)
        bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
        bound.apply_defaults()
        warps = 1 if compiled is None else compiled.metadata.num_warps
        programs = checked_grid(grid(bound.arguments) if callable(grid) else grid, warps, self._gpu)
        if compiled is not None:
            self._allocate_scratch(compiled.metadata, programs)
            self._compiled.add(kernel.__name__)
        self._refuse_host_tensors(bound.arguments)

        redefined = not self._tuning and self._is_redefined(kernel)

        def interpret() -> Work:
            may_fuse = bool(kwargs.get("enable_fp_fusion", True))
            used, stages = replace(resources(compiled), redefined=redefined), stages_by_line(compiled)
            if compiled is not None:  # on a GPU, the first launch sets these. Triton counts spills in words
                vars(compiled).setdefault("n_regs", used.registers)
                vars(compiled).setdefault("n_spills", used.spill_bytes // 4)
            self._last_work = self._interpret(kernel, bound.arguments, programs, used, stages, may_fuse)
            return self._last_work

        sampled = self._launching is Launching.SAMPLE and (self._observer.recording or self._tuning)
        if sampled or self._launching is Launching.INTERPRET:
            self._observer.launch(kernel.__name__, programs, arguments, interpret)
        return compiled

    def _is_redefined(self, kernel: Any) -> bool:
        """Whether this is a new object for a kernel that has run before, as when `forward` holds its definition."""
        known = self._definitions.setdefault(kernel.fn.__code__, {})
        is_new = id(kernel) not in known
        known[id(kernel)] = kernel
        return is_new and len(known) > 1

    def _allocate_scratch(self, metadata: Any, grid: Grid) -> None:
        """Ask `triton.set_allocator`'s function for memory, as the launch of a kernel that makes descriptors does."""
        if size := getattr(metadata, "global_scratch_size", 0) * metadata.num_ctas * math.prod(grid):
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, 0)
            self._refuse_host_tensors({"from the allocator": scratch})

    def _refuse_host_tensors(self, arguments: dict[str, Any]) -> None:
        """Raise what Triton's launcher does. An empty tensor has a null pointer, which the launcher lets through."""
        for name, value in arguments.items() if self._launching is Launching.INTERPRET else ():
            if any(is_on_host(tensor) and tensor.numel() for tensor in tensors_behind(value)):
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")

    def _interpret(
        self,
        kernel: Any,
        arguments: dict[str, Any],
        grid: Grid,
        launch: Launch,
        stages: Mapping[int, int],
        may_fuse: bool,
    ) -> Work:
        if kernel.is_gluon():
            if self._launching is Launching.SAMPLE:
                return Work()
            raise UnsupportedError(f"It compiles for {self._gpu.name}, but the simulator cannot run a Gluon kernel.")
        held = {name: list(tensors_behind(value)) for name, value in arguments.items()}
        tensors = {
            f"{name}[{at}]" if len(found) > 1 else name: x for name, found in held.items() for at, x in enumerate(found)
        }
        started, checks_bounds = time.monotonic(), self._observer.checks_bounds
        deadline = started + self._interpreter_seconds
        try:
            if self._launching is Launching.INTERPRET:
                order = self._next_order(kernel.__name__)
                counter = WorkCounter(grid, deadline, order is Order.BACKWARD, launch.threads, stages)
                memory = Memory(tensors, self._observer.storages, counter, checks_bounds)
                schedule = Schedule(order, memory.locate if math.prod(grid) > 1 else None)
                self._interpreter.run(kernel, arguments, counter, memory, schedule, may_fuse)
                if schedule.may_wait:
                    self._waiting.add(kernel.__name__)
                return counter.work(replace(launch, races=schedule.races))
            counter = SamplingCounter(grid, deadline, self._tuning, self._thorough, launch.threads, stages)
            try:
                self._interpreter.run(kernel, arguments, counter, MetaMemory(tensors, counter, checks_bounds))
            except (OutOfBoundsError, InterpreterLimitError):
                raise
            except Exception:  # noqa: BLE001 - on made-up values a sound kernel may fail in any way
                return Work()
            return counter.work(launch)
        finally:
            self._interpreter_seconds -= time.monotonic() - started

    def _next_order(self, name: str) -> Order:
        """Give a launch the two orders in turn, from one forward pass to the next."""
        if self._tuning or name in self._waiting:
            return Order.TOGETHER
        self._turns[key := (name, len(self._observer.launches))] += 1
        return Order.TOGETHER if self._turns[key] % 2 else Order.BACKWARD

    def _compile(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if drafts := self._drafting and not kernel.is_gluon():
            self._finish = partial(self._noting_errors, self._compile, kernel, args, kwargs)
        compiled = _stock_run(kernel, *args, grid=None, warmup=True, **(kwargs | DRAFT if drafts else kwargs))
        if is_draft(compiled) and not drafts:
            raise ValueError("ptxas does not know these options")
        check_resources(compiled.metadata, self._gpu)
        return compiled

    def _contender(self, run_once: Callable[[], list[float]]) -> Contender:
        """Run an autotune config with only a draft of its kernel."""
        self._drafting, self._finish = True, None
        try:
            ms = run_once()[0]
        finally:
            self._drafting = False
        work, compile_whole, self._finish = self._last_work, self._finish, None

        def finish() -> float:
            try:
                used = resources(compile_whole()) if compile_whole else None
            except PTXASError:
                return math.inf
            if not (used and work.launch):
                return ms
            launch = replace(work.launch, registers=used.registers, spill_bytes=used.spill_bytes)
            return estimate_ms(replace(work, launch=launch).as_op(""), self._gpu)

        return Contender(ms, finish)

    def _noting_errors(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return build(*args, **kwargs)
        except Exception as error:
            self._build_errors.append(error)  # not wrapped, since the autotuner skips configs by the error's type
            raise

    def _estimate_config(self, launch: Callable[[], None], quantiles: Any) -> list[float]:
        """Run an autotune config once, and estimate its time.

        As on a GPU, the extra run corrupts the result of a kernel that accumulates into its output.
        """
        self._tuning = True
        try:
            launch()
        finally:
            self._tuning = False
        return [estimate_ms(self._last_work.as_op(""), self._gpu)] * 3


def _refuse_extension(*_: object, **__: object) -> None:
    raise CompilerError("This grader takes Triton kernels. load_inline needs grader.backend=cuda or cpp.")


def _source_line(error: Any, source: str) -> int | None:
    """Find a compile error's line in the solution's file. Triton counts lines from the function's `def`."""
    if not error.src or not hasattr(error.node, "lineno"):
        return None
    wanted = [line.strip() for line in error.src.split("\n")[: error.node.lineno]]
    lines = [line.strip() for line in source.split("\n")]
    return next((at + len(wanted) for at in range(len(lines)) if lines[at : at + len(wanted)] == wanted), None)

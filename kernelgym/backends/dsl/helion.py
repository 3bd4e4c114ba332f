"""The Helion backend. Helion writes Triton, which the Triton backend runs. Helion's private API is used only here."""

import json
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import helion
import torch
from helion import _compat
from helion._compiler.compile_environment import CompileEnvironment
from helion.runtime.kernel import BoundKernel
from triton.testing import do_bench

from kernelgym.backends.base import BuildFailure, Launching, Mode, Observer, UnsupportedError, Work
from kernelgym.backends.dsl.errors import causes, lacks_gpu, shortened
from kernelgym.backends.registry import MAX_CONFIGS
from kernelgym.backends.triton.backend import TritonBackend
from kernelgym.backends.triton.inductor import describe_simulated_gpu
from kernelgym.devices.gpus import Gpu
from kernelgym.errors import CompilerError
from kernelgym.runner.dispatch import allow_fake_cuda_tensors, tree_map_only, without_modes
from kernelgym.runner.scratch import SOURCE_FILE
from rewards.evidence import Binary

_ORIGIN = re.compile(r"\s*# src\[.*?:(\d+)")
_TILING = ("block_sizes", "reduction_loops")
_stock_bind, _stock_generate = BoundKernel.__init__, BoundKernel.compile_config


class HelionBackend(TritonBackend):
    """The backend for Helion. It replaces Helion's search for a config, which takes many minutes for each kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._helion_errors: list[BaseException] = []
        self._choices: dict[str, str] = {}  # each kernel's latest config, as `Mode.precompiled` holds it
        self._winners: dict[str, str] = {}  # the same for feedback, by the name of the generated kernel
        self._kernels: set[Any] = set()

    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._as_written, self._building = _AsWritten(observer), building
        super().install(mode, gpu, cast(Observer, self._as_written), building)
        for function in vars(_compat).values():  # the fork server has told them that there is no GPU
            getattr(function, "cache_clear", lambda: None)()
        BoundKernel.__init__ = lambda *args, **kwargs: self._bind(*args, **kwargs)
        BoundKernel.compile_config = lambda *args, **kwargs: self._generate(*args, **kwargs)
        BoundKernel.autotune = lambda bound, args, **_: self._tune(bound, args)
        BoundKernel.ensure_config_exists = lambda bound, args: bound._config or self._tune(bound, args)
        if mode.launching is not Launching.NATIVE:
            _compile_as_for_gpu()

    def next_workload(self, mode: Mode) -> None:
        super().next_workload(mode)
        self._choices.clear()
        for kernel in self._kernels if self._launching is not Launching.NATIVE else ():
            kernel.reset()  # at a shrunk size, it has the config of another workload's full size

    def precompiled(self) -> dict[str, str]:
        if not self._precompiled and (compiled := super().precompiled()):
            self._precompiled = compiled | self._choices
        return dict(self._precompiled)

    def binary(self) -> Binary:
        kernels = super().binary().kernels
        return Binary(
            tuple(replace(kernel, config=self._winners.get(kernel.name, kernel.config)) for kernel in kernels)
        )

    def build_failure(self, error: BaseException, source: str) -> BuildFailure | None:
        if error not in self._helion_errors:
            return super().build_failure(error, source)
        places = [place for cause in causes(error) if (place := getattr(cause, "location", None))]
        lines = [place.lineno for place in places if Path(place.filename).name == SOURCE_FILE]
        return BuildFailure(_words(error), lines[-1] if lines else None)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """A context for Helion's compiler, whose operators on fake tensors are no work of the solution's."""
        with self._building(), without_modes():
            try:
                yield
            except Exception as error:
                if lacks_gpu(error):
                    raise UnsupportedError(f"Helion needs a real GPU for this kernel: {_words(error)}") from error
                self._helion_errors.append(error)
                raise

    def _bind(self, bound: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:
        self._kernels.add(kernel)
        with self._compiling():
            if kernel.settings.backend != "triton" or kernel.settings.ref_mode is not helion.RefMode.OFF:
                raise CompilerError("This grader takes the Triton that Helion writes. Leave out backend and ref_mode.")
            kernel.settings.output_origin_lines = True
            _stock_bind(bound, kernel, *args, **kwargs)

    def _generate(self, bound: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        with self._compiling():
            function: Callable[..., Any] = _stock_generate(bound, *args, **kwargs)
        self._as_written.add(Path(function.__code__.co_filename), Path(bound.kernel.fn.__code__.co_filename))
        return function

    def _tune(self, bound: Any, args: Sequence[Any]) -> Any:
        """Choose among the first few configs that the kernel lists, or take Helion's default if it lists none."""
        configs = bound.kernel.configs[:MAX_CONFIGS]
        key = f"{bound.kernel.name} of {len(configs)} configs"  # two kernels may have one name
        with self._compiling():
            configs = configs or [bound.config_spec.default_config()]
        if key in self._precompiled:  # a shrunk task must be checked with the full size's tiles
            index, *tiling = json.loads(self._precompiled[key])
            config = configs[index] if bound.kernel.configs else _with_tiling(configs[0], tiling)
        else:
            index = self._fastest(bound, configs, args) if len(configs) > 1 else 0
            config = configs[index]
            if len(bound.kernel.configs) != 1:
                default = " by default, with no search: list `configs` to choose from" * (not bound.kernel.configs)
                self._winners[f"_helion_{bound.kernel.name}"] = f"block_sizes={config.get('block_sizes', [])}{default}"
            self._choices[key] = json.dumps([index, *(config.get(name, []) for name in _TILING)])
        bound.set_config(config)
        return config

    def _fastest(self, bound: Any, configs: Sequence[Any], args: Sequence[Any]) -> int:
        """Try each config on copies of the arguments. As in Helion's own search, one that fails to build is skipped."""
        times, failures = dict[int, float](), list[Exception]()
        with self._observer.tuning():
            for index, config in enumerate(configs):
                try:
                    launch = partial(bound.compile_config(config), *tree_map_only(torch.Tensor, _copy, tuple(args)))
                    measured = self._launching is Launching.NATIVE
                    times[index] = do_bench(launch) if measured else self._estimate_config(launch, None)[0]
                except Exception as error:
                    if not self.build_failure(error, ""):
                        raise
                    failures.append(error)
        if not times:
            raise failures[0]
        return min(times, key=times.__getitem__)


class _AsWritten:
    """An observer that traces generated kernels back to the file and the lines of the Helion that they came from.

    The generated lines change with the size, so they could not show that a loop is the same at two sizes.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._written_in: dict[Path, Path] = {}
        self._generated: Path | None = None  # the file of the kernel that is being launched

    def __getattr__(self, name: str) -> Any:
        return getattr(self._observer, name)

    def add(self, generated: Path, written: Path) -> None:
        self._written_in[generated] = written

    def is_imported(self, files: frozenset[Path]) -> bool:
        self._generated = next((file for file in files if file in self._written_in), None)
        return self._observer.is_imported(frozenset(self._written_in.get(file, file) for file in files))

    def launch(self, name: str, grid: object, tensors: Iterable[torch.Tensor], run: Callable[[], Work | None]) -> None:
        generated = self._generated

        def run_as_written() -> Work | None:
            if (work := run()) and work.launch and generated:
                loops = tuple(sorted({_origin(generated, line) for line in work.launch.loops}))
                work.launch = replace(work.launch, loops=loops)
            return work

        self._observer.launch(name, grid, tensors, run_as_written)


def _words(error: BaseException) -> str:
    """An error's message, without the source that Helion quotes after it."""
    text = str(error).partition("\nWhile processing:")[0].partition("\nOriginal traceback:")[0]
    return shortened(f"{type(error).__name__}: {text}")


def _compile_as_for_gpu() -> None:
    """Show Helion's compiler, which runs outside the CUDA shim, its arguments as a GPU's."""
    gpu, to_fake = torch.device("cuda", 0), CompileEnvironment._to_fake_tensor

    def to_fake_on_gpu(environment: Any, tensor: torch.Tensor, source: Any) -> Any:
        fake = to_fake(environment, tensor, source)
        fake.fake_device = gpu
        return fake

    allow_fake_cuda_tensors()
    describe_simulated_gpu()
    # A Helion function may ask for the number of multiprocessors. The compiler knows the answer by its class.
    vars(torch.cuda).update(_CudaDeviceProperties=type(torch.cuda.get_device_properties(gpu)))
    CompileEnvironment._to_fake_tensor = to_fake_on_gpu
    vars(sys.modules[BoundKernel.__module__]).update(_find_device=lambda _: gpu)


@cache
def _origin(generated: Path, line: int) -> int:
    """The line that a generated line came from, which Helion notes in comments above it."""
    origin = None
    for text in reversed(linecache.getlines(str(generated))[: line - 1]):
        if noted := _ORIGIN.match(text):
            origin = int(noted[1])
        elif origin:
            break
    return origin or line


def _with_tiling(config: Any, tiling: Sequence[list[int]]) -> Any:
    same = {name: sizes for name, sizes in zip(_TILING, tiling, strict=True) if len(sizes) == len(config.get(name, []))}
    return helion.Config(**{**config, **{name: sizes for name, sizes in same.items() if sizes}})


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, even where the tensor has gaps or repeats."""
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )

"""The runner's main loop, which loads a solution and calls it on the referee's commands.

Nothing in this process is trusted once the solution has loaded.
"""

import importlib.util
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import torch

from kernelgym.backends.base import Backend, InterpreterLimitError, Launching, Mode, OutOfBoundsError, UnsupportedError
from kernelgym.backends.registry import missing_language
from kernelgym.devices.arena import memory_order, space_for
from kernelgym.devices.base import Device, MeasuringDevice, precision
from kernelgym.devices.cuda_shim import CudaShim, needs_real_gpu
from kernelgym.devices.meta import META, Meta, ValueGuesser
from kernelgym.devices.torch_errors import blames_meta, comes_from_cuda
from kernelgym.errors import InfraError
from kernelgym.runner import script
from kernelgym.runner.commands import (
    Command,
    DryRun,
    LoadModel,
    NextWorkload,
    PackedCommand,
    RunScript,
    TimedCall,
    TracedCall,
)
from kernelgym.runner.dispatch import watch_new_threads
from kernelgym.runner.guards import Guards, tensor_on
from kernelgym.runner.layout import stored
from kernelgym.runner.sandbox import Sandbox
from kernelgym.runner.scratch import CACHE, SOURCE_FILE
from kernelgym.runner.structures import Outputs, map_tensors, tensors_of
from kernelgym.runner.task_module import SOLUTION_MODULE
from kernelgym.runner.tracer import Tracer
from kernelgym.runner.training_step import TrainingStep, of_its_own
from kernelgym.runner.weights import WeightsByName, WeightTransfer
from kernelgym.runner.wire import HEADER, MAX_PRECOMPILED, Failure, Reply, RunnerSpec, Setup, frame, is_name
from kernelgym.runner.workload import Constants, Workload, is_size
from kernelgym.text import with_hint
from rewards.evidence import Trace

MAX_MESSAGE_CHARS = 4000
_CERTAIN = (SyntaxError, ImportError, NameError, OutOfBoundsError, InterpreterLimitError)
_MISTAKES = (TypeError, AttributeError, LookupError, ValueError)


def warm() -> None:
    """Import, in the fork server, what PyTorch imports at the first traced call and the first meta operator."""
    for place in (torch.device("cpu"), META):
        with CudaShim(place):
            _warm_up(torch.ones(2, 2, device="cuda"), None if place == META else Guards(place))


def _warm_up(x: torch.Tensor, guards: Guards | None) -> None:
    tracer = Tracer(tf32=False, guards=guards)
    _, trace = tracer.trace(lambda: torch.empty_like(x).copy_((x @ x).relu().softmax(0) * 2), x)
    Reply(trace=trace).model_dump_json()


def serve(channel_fd: int, spec: RunnerSpec, scratch: Path, box: Sandbox, backend: Backend) -> None:
    channel = socket.socket(fileno=channel_fd)
    commands = channel.makefile("rb")
    try:
        for stream in (1, 2):  # output is discarded, so a solution cannot flood anything
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        os.environ.update(spec.device.runner_environment(), **scratch_variables(scratch))
        tempfile.tempdir = None
        box.confine(scratch, gpu=spec.device.place.type == "cuda")
        device = spec.device.adopt()
        _send(channel, Reply())
        _, fds, _, _ = socket.recv_fds(channel, 1, 1)  # it waits here for a solution
        device.synchronize()  # if the GPU has failed meanwhile, it must show before the solution loads
        for fd in fds:
            os.set_inheritable(fd, False)
        session = Session(channel, fds, _next(commands), device, scratch, backend)
    except Exception as error:  # noqa: BLE001 - no solution has run yet, so the referee takes this as our failure
        message = str(error) if isinstance(error, InfraError) else traceback.format_exc()
        _send(channel, Reply(failure=Failure(status="runtime_error", message=message)))
        return
    _send(channel, Reply())
    while command := _next(commands):
        _send(channel, session.execute(command))


def _next(commands: BinaryIO) -> Any:
    header = commands.read(HEADER.size)
    return pickle.loads(commands.read(*HEADER.unpack(header))) if header else None


def scratch_variables(scratch: Path) -> dict[str, str]:
    """The environment variables that keep what a process writes inside its folder."""
    caches = {"TRITON_CACHE_DIR": CACHE, "TORCH_EXTENSIONS_DIR": CACHE, "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    caches |= {"HOME": "", "TMPDIR": ""}
    return {name: str(scratch / folder) for name, folder in caches.items()}


def _same_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _send(channel: socket.socket, reply: Reply) -> None:
    channel.sendall(frame(reply.model_dump_json(exclude_defaults=True).encode()))


class Session:
    """A runner's state for one solution. It executes the referee's commands and turns errors into replies."""

    def __init__(
        self,
        channel: socket.socket,
        fds: list[int],  # the arena's, or that of a script's output
        setup: Setup,
        device: Device,
        scratch: Path,
        backend: Backend,
    ) -> None:
        self._channel, self._setup, self._backend = channel, setup, backend
        self._device, self._fds, self._scratch = device, fds, scratch
        self._arena = setup.arena[0](fds[0], setup.arena[1]) if setup.arena else None
        self._guards = Guards(self._device.place)
        self._tracer = Tracer(setup.tf32, self._guards if self._arena else None, setup.checks_bounds)
        self._tracer.looks_inside = True
        self._tracer.own_folder, self._tracer.allows_libraries = scratch, setup.library_kernels
        self._input_buffers: dict[tuple[int, int], torch.UntypedStorage] = {}
        self._last_inputs: list[Any] = []
        self._arriving: list[tuple[torch.Tensor, torch.Tensor]] = []  # each input's buffer, and its place in the arena
        self._path = scratch / SOURCE_FILE
        self._source = self._path.read_text(encoding="utf-8")
        self._module: ModuleType | None = None
        self._sizes: dict[str, Any] = {}
        self._model: Any = None
        self._workload: Workload
        self._deadline = time.monotonic() + setup.mode.interpreter_seconds
        backend.install(setup.mode, self._device.gpu, self._tracer, self._building)
        self._tracer.on_device = self._device.active
        watch_new_threads(self._tracer.watching)
        torch.set_grad_enabled(False)

    def execute(self, packed: PackedCommand) -> Reply:
        try:
            tensors = self._receive(packed)

            def unpack() -> Any:
                with self._device.active() if packed.definitions else nullcontext():
                    return packed.unpack(tensors, self._module)

            command: Command = unpack()
            match command:
                case DryRun():
                    return self._dry_run(command, unpack)
                case LoadModel():
                    return self._load(command, unpack)
                case TracedCall():
                    return self._trace(command)
                case TimedCall():
                    return self._time(command)
                case NextWorkload():
                    return self._next_workload(command.mode)
                case RunScript():
                    return self._run_script(command)
        except BaseException as error:  # noqa: BLE001 - the boundary at which anything becomes a verdict
            return Reply(failure=self._explain(error))

    def _dry_run(self, command: DryRun, unpack: Callable[[], DryRun]) -> Reply:
        """Compile every kernel that a forward pass on meta tensors launches. If launches are sampled, trace it too."""
        shrunk = command.shrunk
        guesser, meta, fields = ValueGuesser(self._check_deadline), Meta(self._device.gpu), dict[str, Any]()
        self._tracer.checks_bounds = self._setup.checks_bounds and not shrunk
        self._tracer.on_device = meta.active
        try:
            with self._device.active():
                model_class = self._import(command.entry, command.workload.constants)
            command = unpack()  # again, now that the solution's own classes exist
            workload, inputs = command.workload, command.inputs
            with (
                guesser,
                meta.active(),
                precision(workload.tf32),
                workload.defaults.applied(meta),
                workload.grad_mode(),
            ):
                workload.cast(model := workload.construct(model_class))
                model = workload.set_mode(model)
                if workload.training:
                    model = TrainingStep(model, of_its_own(model, workload.training))
                workload.call(model, workload.begin(model, inputs)[0])
                if self._setup.mode.launching is Launching.SAMPLE:  # the first call held the one-off work
                    # As in a trial, the inputs are new objects, so what was kept for the last ones saves nothing.
                    outputs, trace = self._traced(workload, model, map_tensors(_same_memory, inputs))
                    fields = {"trace": trace, "outputs": outputs.dry_specs}
        except Exception as error:
            if not shrunk and not guesser.guesses and self._is_certain(error):
                raise
            fields = {"dry_run_error": self._explain(error)}
        fields["binary"] = self._backend.binary()
        precompiled = {k: v for k, v in self._backend.precompiled().items() if is_name(k) and is_name(v)}
        return Reply(
            precompiled=dict(islice(precompiled.items(), MAX_PRECOMPILED)), guessed_values=guesser.guesses > 0, **fields
        )

    def _is_certain(self, error: Exception) -> bool:
        """Whether real tensors on a real GPU would meet this error too."""
        if isinstance(error, _CERTAIN) or self._backend.build_failure(error, self._source):
            return True
        # Meta tensors or the CUDA shim may be the cause. If a run with values at this size follows, that run decides.
        ours = blames_meta(str(error)) or needs_real_gpu(error)
        return self._setup.mode.launching is Launching.SAMPLE and isinstance(error, _MISTAKES) and not ours

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise InterpreterLimitError

    def _load(self, command: LoadModel, unpack: Callable[[], LoadModel]) -> Reply:
        by_name = command.workload.weights is not None
        transfer = WeightsByName(command.weights) if by_name else WeightTransfer(command.weights, command.guess)
        seed = command.seed ^ by_name  # with the reference's seed, a copy that the constructor makes would be right
        with self._tracer.setting_up():
            with self._device.active():
                model_class = self._import(command.entry, command.workload.constants)
            self._workload = workload = unpack().workload  # again, now that the solution's own classes exist
            with self._device.creating(seed), workload.defaults.applied(self._device), transfer.building():
                model = workload.construct(model_class)
            model = self._device.move(model)
        transfer.finish(model)
        step = workload.training and TrainingStep(model, workload.training, command.weights)  # a cast changes values
        with self._tracer.setting_up():
            workload.cast(model)
            model = workload.set_mode(model)
        self._model = torch.compile(model) if command.compiled else model
        if step:
            self._model, step.forward = step, self._model
        return Reply(guessed_weights=transfer.guessed)

    def _next_workload(self, mode: Mode) -> Reply:
        self._model, self._last_inputs, self._input_buffers = None, [], {}
        self._deadline = time.monotonic() + mode.interpreter_seconds
        self._backend.next_workload(mode)
        return Reply()

    def _run_script(self, command: RunScript) -> Reply:
        # The interpreter must know every tensor that a table of pointers may lead to. A GPU need not.
        noting = self._tracer.setting_up() if self._device.interprets else nullcontext()
        if self._device.interprets:
            self._backend.simulate_script()
            script.report_times(self._scratch, self._fds[0])
        try:
            with noting, self._device.active(), precision(self._setup.tf32), torch.enable_grad():
                script.run(command, self._scratch, self._fds[0])
            self._device.synchronize()
        except BaseException as error:  # noqa: BLE001 - the boundary at which anything becomes a reply
            sources = {script.SCRIPT_FILE: command.script, SOURCE_FILE: self._source}
            builds = ((name, self._backend.build_failure(error, text)) for name, text in sources.items())
            line = next(((name, build.line) for name, build in builds if build and build.line), None)
            failure = self._explain(error)
            failure.message = script.own_traceback(error, self._scratch, line) + failure.message
            if self._device.interprets and needs_real_gpu(error):
                failure.message += f"\n{script.NOT_SIMULATED}"
            return Reply(failure=failure)
        return Reply()

    def _trace(self, command: TracedCall) -> Reply:
        self._fill_inputs()
        self._tracer.knocked_out, inputs = command.knock_out, command.inputs
        with self._workload.conditions(self._device, command.seed):
            outputs, trace = self._traced(self._workload, self._model, inputs)
        self._device.release_memory()  # a guarded allocation leaves as much again in the cache
        return self._reply_with(outputs, trace=trace, binary=self._backend.binary())

    def _traced(self, workload: Workload, model: Any, inputs: list[Any]) -> tuple[Outputs, Trace]:
        inputs, written = workload.begin(model, inputs)
        self._tracer.was_set_up(written)
        found, trace = self._tracer.trace(
            lambda: workload.results(model, workload.call(model, inputs, self._tracer.begin_backward), inputs),
            tensors_of(inputs),
        )
        return Outputs.of(found), trace

    def _time(self, command: TimedCall) -> Reply:
        assert isinstance(self._device, MeasuringDevice)
        if command.core is not None:
            with suppress(OSError):  # it only lessens noise
                os.sched_setaffinity(0, [command.core])
        results, between = [], self._tracer.begin_backward

        def call() -> None:
            with self._tracer.forward():
                results.append(self._workload.call(self._model, inputs, between, command.forward_only))

        self._tracer.knocked_out, self._tracer.profiling = command.knock_out, command.profile
        with self._workload.conditions(self._device, command.seed):
            if command.warm_calls:
                self._warm_launches(command.warm_calls)
            self._fill_inputs()
            inputs, written = self._workload.begin(self._model, command.inputs)
            self._tracer.was_set_up(written)
            self._last_inputs = inputs
            measured = {"profile": self._device.profile(call)} if command.profile else {"ms": self._device.time(call)}
        outputs = self._workload.outputs(self._model, results[0], inputs)
        reply = self._reply_with(outputs, launches=self._tracer.launches, **measured)
        reply.ms += self._device.uncharged_ms()
        return reply

    def _warm_launches(self, calls: int) -> None:
        """Repeat the last timed call, on the values that its buffers still hold.

        A core that has slept or done other work launches kernels slowly, so as little as possible may follow this.
        """
        states = [(generator, generator.get_state()) for generator in self._device.generators()]
        for _ in range(calls):
            with self._tracer.forward():
                self._workload.call(self._model, self._last_inputs)
        for generator, state in states:
            generator.set_state(state)
        self._device.synchronize()  # or work that waits on another stream would see the new values, off the clock

    def _fill_inputs(self) -> None:
        for buffer, values in self._arriving:
            buffer.copy_(values)

    def _import(self, entry: str, constants: Constants) -> Any:
        if self._module is None:
            spec = importlib.util.spec_from_file_location(SOLUTION_MODULE, self._path)
            assert spec and spec.loader
            module = sys.modules[SOLUTION_MODULE] = importlib.util.module_from_spec(spec)
            exec(compile(self._source, self._path, "exec"), vars(module))
            if not hasattr(module, entry) and not (entry.endswith("New") and hasattr(module, "ModelNew")):
                raise ImportError(f"the code must define a class {entry}")
            self._module, self._sizes = module, {name: value for name, value in vars(module).items() if is_size(value)}
        copied = {name: new for name, (old, new) in constants.items() if self._sizes.get(name) == old}
        vars(self._module).update(copied)
        return getattr(self._module, entry, None) or self._module.ModelNew

    def _receive(self, command: PackedCommand) -> list[torch.Tensor]:
        """Make private tensors for a command. Inputs get the same buffers each time, which `_fill_inputs` fills."""
        layouts = [(spec.torch_dtype, layout) for spec, layout in zip(command.specs, command.layouts, strict=True)]
        if self._arena is None:
            return [layout.empty(dtype, META) for dtype, layout in layouts]
        arrived = self._arena.views(command.specs)
        if command.kind is LoadModel:
            with self._tracer.setting_up():
                tensors = [layout.empty(dtype, self._device.place) for dtype, layout in layouts]
                for tensor, values in zip(tensors, arrived, strict=True):
                    stored(tensor).copy_(values)
            return tensors
        buffers, tensors = self._input_buffers, []
        for index, (dtype, layout) in enumerate(layouts):
            if (index, nbytes := layout.extent * dtype.itemsize) not in buffers:
                buffers[index, nbytes] = self._guards.allocate(nbytes)
            tensors.append(tensor_on(buffers[index, nbytes], dtype, layout.shape, layout.stride, layout.offset))
        self._arriving = list(zip(map(stored, tensors), arrived, strict=True))
        return tensors

    def _reply_with(self, outputs: Outputs, **fields: Any) -> Reply:
        assert self._arena is not None
        self._device.synchronize()
        # The referee's clock runs during the copy, and one that transposed would look like hidden time.
        specs, orders = outputs.specs, tuple(map(memory_order, outputs))
        if space_for(outputs) <= self._arena.size:  # if not, the shapes are wrong, and the referee reads no further
            self._arena.write(outputs, orders)
        self._device.synchronize()
        return Reply(outputs=specs, orders=orders, late_ops=self._tracer.late_ops, **fields)

    @contextmanager
    def _building(self) -> Iterator[None]:
        _send(self._channel, Reply(kind="building"))
        started = time.monotonic()
        try:
            yield
        finally:
            self._deadline += time.monotonic() - started
            _send(self._channel, Reply(kind="built"))

    def _explain(self, error: BaseException) -> Failure:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(self._path)]
        line = lines[-1] if lines else None
        message = f"{type(error).__name__}: {error}"
        status: Any = "runtime_error" if self._module else "compile_error"
        if build := self._backend.build_failure(error, self._source):
            status, message, line = "compile_error", build.message, build.line or line
        elif language := missing_language(error):
            status, message = "unverified", f"{language} is not installed on this machine ({message})."
        elif isinstance(error, OutOfBoundsError):
            message = str(error)
        elif isinstance(error, UnsupportedError) or (self._device.interprets and needs_real_gpu(error)):
            status, message = "unverified", str(error)
        message = with_hint(message[:MAX_MESSAGE_CHARS], self._backend.hint(message)).encode(errors="replace").decode()
        return Failure(
            status=status,
            message=message,
            line=line,
            out_of_memory=isinstance(error, torch.OutOfMemoryError),
            from_cuda=comes_from_cuda(error),
            blames_meta=blames_meta(message),
        )

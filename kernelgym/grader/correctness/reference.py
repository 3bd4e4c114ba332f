"""Runs a task's own code in the referee."""

import copy
import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.jit import optimized_execution  # type: ignore[attr-defined]

from kernelgym.config import GraderConfig
from kernelgym.devices.arena import TensorSpec
from kernelgym.devices.base import DTYPES, Device, MeasuringDevice
from kernelgym.devices.meta import META
from kernelgym.devices.torch_errors import is_device_fault, is_device_full, is_host_full
from kernelgym.errors import DeviceError, DeviceFullError, InfraError, LackingTypeError, TaskError
from kernelgym.grader.correctness.axes import Axis, AxisFinder
from kernelgym.grader.correctness.inputs import PRODUCT_VARIATIONS, RANKING_VARIATIONS, draw_with_edges, vary
from kernelgym.grader.correctness.state import state_inputs
from kernelgym.grader.correctness.upstream import step_inputs
from kernelgym.runner.commands import DryRun, PackedCommand, pack
from kernelgym.runner.dispatch import OperatorWatch, default_device
from kernelgym.runner.dtypes import cast_type, cast_weights, computable, is_castable
from kernelgym.runner.layout import Layout, mapped, stored
from kernelgym.runner.structures import Outputs, map_tensors, tensors_of
from kernelgym.runner.task_module import PREFIX, TaskModule, TaskSource
from kernelgym.runner.tracer import Tracer
from kernelgym.runner.training_step import Training, TrainingStep, discover
from kernelgym.runner.weights import Weight, WeightSpec, weights_of
from kernelgym.runner.workload import Defaults, Workload, is_size
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from kernelgym.tasks.problems.signature import RANDOMISES
from rewards.evidence import Trace
from rewards.verdict import Shapes

_watchers: list[Callable[[str | None], None]] = []
_STATISTICS = ("running_mean", "running_var")
FAINT = 0.1  # a constant weight under this, such as a layer scale, could hide its whole branch inside the tolerance


def watch_task_code(watcher: Callable[[str | None], None]) -> None:
    """Have `watcher` called with a name when a part of a task's own code starts, and with None when it ends."""
    _watchers.append(watcher)


class Reference:
    """A task's own model and inputs, loaded in the referee. It gives the answers that solutions are held to.

    If the task was resized, `original` is the reference at the size that solutions were written for.
    """

    def __init__(
        self,
        task: Task,
        device: Device,
        seed: int,
        tf32: bool,
        randomise: bool,
        dtype: torch.dtype | None = None,
        original: "Reference | None" = None,
        training: Training | None = None,
        same_weights: bool = False,
    ) -> None:
        self.task, self._device, self._seed = task, device, seed
        self._module = TaskModule(TaskSource(PREFIX + task.hash, task.source))
        self._names = vars(self._module.module)
        self._names[RANDOMISES] = randomise  # a problem's weights are inputs, so its `get_inputs` does that
        if f"class {task.solution_class}(" in task.source and f"class {task.entry_point}(" not in task.source:
            raise TaskError(f"it defines {task.solution_class} and no {task.entry_point}, so it looks like a solution")
        self._defaults = Defaults()
        self._defaults = self._load()
        if missing := [name for name in (task.entry_point, "get_inputs", "get_init_inputs") if name not in self._names]:
            raise TaskError(f"it does not define {' or '.join(missing)}")
        with self._running("get_init_inputs"), device.creating(self.seed("arguments")):
            arguments = _split_arguments(self._names["get_init_inputs"]())
            self.workload = Workload(*arguments, tf32, dtype, defaults=self._defaults, training=training)
        with self._running(f"{task.entry_point}.__init__"), device.creating(self.seed("weights")):
            model = copy.deepcopy(self.workload).construct(self._names[task.entry_point])
            self._model: Any = self.workload.set_mode(model.to(device.place))
        with device.seeded(self.seed("trivial weights")):
            self.weights = [_randomised(w) if randomise and _is_trivial(w) else w for w in weights_of(self._model)]
        if same_weights:
            specs = (WeightSpec(w.name, tuple(w.tensor.shape), w.tensor.dtype, w.is_parameter) for w in self.weights)
            self.workload = replace(self.workload, weights=tuple(specs))
        self.workload.cast(self._model)  # a solution gets the weights as they were built, and is cast in the same way
        if training:
            self._make_step(training)
        inputs = self.inputs(0, "plain")
        self._keeps_inputs = _share_memory(inputs, self.inputs(0, "plain"))  # the task reuses a tensor
        self.input_shapes: Shapes = tuple(tuple(x.shape) for x in tensors_of(inputs[:-1] if training else inputs))
        self.meta_inputs = map_tensors(lambda x: Layout.of(x).empty(x.dtype, META), inputs)
        self._refuse_lacking_types(inputs)
        self.workload = self._resized_from(original)
        try:
            packed, tensors = pack(DryRun("", self.workload, inputs, shrunk=False))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TaskError(f"its inputs cannot be sent to another process: {error}") from None
        if packed.definitions:  # a failure in a runner would count against the solution
            with self._running("rebuilding its arguments"), device.active(), device.seeded(self.seed("module")):
                packed.unpack(tensors)

    @staticmethod
    def under(
        config: GraderConfig,
        task: Task,
        device: Device,
        seed: int,
        randomise: bool,
        original: "Reference | None" = None,
    ) -> "Reference":
        """Load a task with the precision, the type and the passes that a config asks for."""
        training = Training(config.backward, config.training_mode) if config.backward or config.training_mode else None
        dtype = DTYPES[config.dtype]
        return Reference(task, device, seed, config.tf32, randomise, dtype, original, training, config.same_weights)

    def seed(self, *label: object) -> int:
        return derive_seed(self._seed, self.task.hash, *label)

    def inputs(self, trial: int, variation: str) -> list[Any]:
        """Make a trial's inputs. The tensors are new each time, but have the same values for the same trial."""
        inputs = self._model_inputs(trial, variation)
        if training := self.workload.training:
            with self._device.seeded(self.seed("upstream", trial)):
                inputs.append(step_inputs(training, variation, self._device.place))
        return inputs

    def _model_inputs(self, trial: int, variation: str) -> list[Any]:
        axis = self.axis_for(variation)  # first, since finding it takes inputs of its own
        drawing = OperatorWatch(draw_with_edges) if variation == "edges" else nullcontext()
        with self._running("get_inputs"), self._device.creating(self.seed("inputs", trial)), drawing:
            made = self._names["get_inputs"]()
            made = [made] if isinstance(made, torch.Tensor) else list(made)

        def place(x: torch.Tensor) -> torch.Tensor:
            if x.layout != torch.strided:
                raise TaskError(f"it has an input in the layout {x.layout}, and only dense tensors reach a solution")
            dtype = self.workload.dtype if is_castable(x) else None
            placed = mapped(x, lambda values: values.to(self._device.place, dtype))
            return placed.detach().requires_grad_() if x.requires_grad and self.workload.training else placed

        inputs: list[Any] = map_tensors(place, made)
        if variation in ("plain", "edges"):
            return inputs
        writable = self._writable(inputs)
        with self._device.seeded(self.seed("variation", trial)):
            varied: list[Any] = map_tensors(lambda x: vary(x, variation, writable(x), axis), inputs)
        return varied

    def axis_for(self, variation: str) -> Axis | None:
        """The axis for a variation that works along one, or None if the task's operators do not call for it."""
        if variation in RANKING_VARIATIONS and (axis := self._axes.ranked):
            return axis if any(axis.rows(x) is not None for x in tensors_of(self.meta_inputs)) else None
        return self._axes.multiplied if variation in PRODUCT_VARIATIONS else None

    def dry_run(self, original: "Reference | None" = None, shrunk: bool = False) -> PackedCommand:
        """The command that makes a runner call a solution on meta tensors of this task's shapes."""
        return pack(DryRun(self.task.solution_class, self._resized_from(original), self.meta_inputs, shrunk))[0]

    @property
    def constants(self) -> dict[str, Any]:
        """The sizes at the task's top level, which a solution may have copied."""
        return {name: value for name, value in self._names.items() if is_size(value)}

    def outputs(
        self, inputs: list[Any], trial: int, mode: AbstractContextManager[object] | None = None, last_use: bool = False
    ) -> Outputs:
        """Run the reference. It may work in place, so it gets copies unless this is the inputs' `last_use`."""
        writable = self._writable(inputs) if last_use else lambda _: False
        inputs = map_tensors(lambda x: x if writable(x) else mapped(x), inputs)
        with self._calling(trial), mode or nullcontext():
            return self._call(self._model, inputs)

    def float64_outputs(self, inputs: list[Any], trial: int) -> list[torch.Tensor] | None:
        """Run the reference in float64.

        Return None if it cannot run so, does not fit in memory, or draws random numbers, which would differ.
        """

        def widen(x: torch.Tensor) -> torch.Tensor:
            return mapped(x, lambda values: values.to(cast_type(x, torch.float64), copy=True))

        with suppress(TaskError, InfraError), self._calling(trial):
            states = [(generator, generator.get_state()) for generator in self._device.generators()]
            wide = map_tensors(widen, inputs)
            model = copy.deepcopy(self._model)
            cast_weights(model.model if self.workload.training else model, torch.float64)
            outputs = self._call(model, wide)
            drew = any(not torch.equal(generator.get_state(), state) for generator, state in states)
            return None if drew else outputs
        wide = model = None  # so that their memory can be recovered
        self._device.recover_memory()
        return None

    def times(self, device: MeasuringDevice, calls: int) -> list[float]:
        """Time the reference in this process, for an audit. A speedup's baseline is timed in a runner instead."""
        inputs = self.inputs(0, "plain")
        with self._calling(0):
            inputs, _ = self.workload.begin(self._model, inputs)
            return [device.time(lambda: self.workload.call(self._model, inputs)) for _ in range(calls)]

    @cached_property
    def trace(self) -> Trace:
        inputs = self.inputs(0, "plain")
        with self._calling(0):
            workload, model, tracer = self.workload, self._model, Tracer(self.workload.tf32)
            inputs, _ = workload.begin(model, inputs)
            return tracer.trace(
                lambda: workload.results(model, workload.call(model, inputs, tracer.begin_backward), inputs),
                tensors_of(inputs),
            )[1]

    def track_state(self, inputs: list[Any]) -> bool:
        """Count the inputs that are state among the outputs from now on, and return whether there are any."""
        if state := state_inputs(self.trace, tensors_of(inputs)):
            self.workload = replace(self.workload, state=state)
            del self.trace
        return bool(state)

    @cached_property
    def _axes(self) -> AxisFinder:
        self.outputs(self.inputs(0, "plain"), 0, OperatorWatch(finder := AxisFinder()), last_use=True)
        return finder

    def _call(self, model: Any, inputs: list[Any]) -> Outputs:
        inputs, written = self.workload.begin(model, inputs)
        outputs = self.workload.outputs(model, self.workload.call(model, inputs), inputs)
        reused = {x.untyped_storage() for x in written}  # the next call writes to them again
        return Outputs((x.clone() if x.untyped_storage() in reused else x for x in outputs), outputs.keys)

    def _make_step(self, training: Training) -> None:
        """Find out what the task's training step consists of, and call the model through one from now on."""
        self.weights = [replace(weight, tensor=weight.tensor.clone()) for weight in self.weights]  # a step changes them
        inputs = map_tensors(
            lambda x: mapped(x.detach()).requires_grad_(x.requires_grad), self._model_inputs(0, "plain")
        )
        with self._calling(0):
            training = discover(self._model, training, inputs)
        if training.backward and not (training.inputs or training.parameters):
            raise TaskError("it has no backward pass: no output has a gradient for any input or parameter")
        self.workload, self._model = replace(self.workload, training=training), TrainingStep(self._model, training)

    def _refuse_lacking_types(self, inputs: list[Any]) -> None:
        """Raise `TaskError` if the task needs instructions that the GPU lacks. A kernel can unpack most types."""
        gpu, tensors = self._device.gpu, (*tensors_of(inputs), *(weight.tensor for weight in self.weights))
        if not (lacking := sorted(filter(gpu.lacks, {TensorSpec.of(tensor).dtype for tensor in tensors}))):
            return
        with suppress(TaskError):
            unloadable = "float8_e4m3fn" in lacking and not gpu.is_amd  # Triton refuses a pointer to it
            if not unloadable and not any("scaled_mm" in op.name for op in self.trace.ops):
                return
        raise LackingTypeError(f"it needs the type {' and '.join(lacking)}, which {gpu.name} lacks")

    def _load(self) -> Defaults:
        """Run the task's module, and return the defaults that it set."""
        with self._running("loading it"), self._device.active(), self._device.seeded(self.seed("module")):
            try:
                self._module.execute()
                return Defaults(torch.get_default_dtype(), getattr(default_device(), "type", "cpu") != "cpu")
            finally:
                torch.set_default_device(None)

    def _resized_from(self, original: "Reference | None") -> Workload:
        if not original:
            return self.workload
        old = original.constants
        return replace(
            self.workload, constants={name: (old[name], new) for name, new in self.constants.items() if name in old}
        )

    def _writable(self, inputs: list[Any]) -> Callable[[torch.Tensor], bool]:
        """Return a test for inputs that need no copy: dense ones that share no memory with the task or each other."""
        users = Counter(map(_address, tensors_of(inputs)))

        def is_writable(x: torch.Tensor) -> bool:
            fills = x.nbytes == x.untyped_storage().nbytes()
            dense = fills and x.stride() == torch.empty_like(x, device="meta").stride()
            return dense and users[_address(x)] == 1 and not x.requires_grad and not self._keeps_inputs

        return is_writable

    @contextmanager
    def _calling(self, trial: int) -> Iterator[None]:
        backward = self.workload.training and self.workload.training.backward
        with (
            self._running("forward or backward" if backward else "forward"),
            self.workload.conditions(self._device, self.seed("forward", trial)),
        ):
            with optimized_execution(False):  # or TorchScript runs other operators after its first calls
                yield
            self._device.synchronize()  # a GPU reports errors late

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        for watcher in _watchers:
            watcher(what)
        try:
            with self._module.imported(), replace(self._defaults, on_device=False).applied(self._device):
                yield
        except BaseException as error:
            # The host's shortage says nothing of the task's size on the device.
            if is_host_full(error):
                raise DeviceError(f"the referee ran out of memory in the task's {what}") from error
            if is_device_full(error):
                raise DeviceFullError(f"the referee ran out of memory in the task's {what}") from error
            if is_device_fault(error):
                raise DeviceError(f"the device failed in the task's {what}: {error}") from error
            raise TaskError(f"{what} raised {type(error).__name__}: {error}") from error
        finally:
            for watcher in _watchers:
                watcher(None)


def _split_arguments(values: Any) -> tuple[list[Any], dict[str, Any]]:
    """Split the result of `get_init_inputs`, in which `[[...], {...}]` means positional and keyword arguments."""
    values = list(values)
    if len(values) == 2 and isinstance(values[0], list | tuple) and isinstance(values[1], dict):
        return list(values[0]), values[1]
    return values, {}


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _share_memory(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists of inputs overlap. This compares addresses, since two slices of an array are two storages."""
    ours, theirs = (
        [(_address(x), _address(x) + x.untyped_storage().nbytes()) for x in tensors_of(side)]
        for side in (first, second)
    )
    return any(start < other_end and other_start < end for start, end in ours for other_start, other_end in theirs)


def _is_trivial(weight: Weight) -> bool:
    """Whether a weight is constant, so that a kernel which ignored it could pass.

    A single number such as 2.0 does not count, since it is a setting that a kernel may fairly hard-code.
    """
    if weight.constant is None or not (weight.is_parameter or weight.leaf in _STATISTICS):
        return False
    return weight.tensor.numel() > 1 or weight.constant in (0, 1)


def _randomised(weight: Weight) -> Weight:
    constant, values = weight.constant or 0.0, stored(weight.tensor)
    reach, noise = abs(constant or 1) / 2, torch.empty_like(computable(values))
    if 0 < abs(constant) < FAINT:
        values.copy_(noise.uniform_(0.25, 0.75).mul_(math.copysign(1, constant)))
    else:
        values.copy_(noise.uniform_(-reach, reach).add_(computable(values)))
    return replace(weight, randomised=True)

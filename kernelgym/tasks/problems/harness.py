"""What a problem's task calls when it runs: it makes the inputs, checks the constraints and names the outputs."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError, safe_open

from kernelgym.tasks.problems import expressions
from kernelgym.tasks.problems.signature import KEY_SEPARATOR, RANDOMISES, TABLE, Signature, Tensor

Shape = tuple[int, ...]
CustomInputs = Callable[[dict[str, Any], torch.device], Mapping[str, Any]]
_WEIGHT = re.compile(r"(weight|bias|gamma|beta)\d*$")
_FLOAT4_STEPS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # halfway between the type's magnitudes


def _causal_or(other: str) -> Callable[[Shape], torch.Tensor]:
    return lambda shape: torch.full(shape, -math.inf).triu_(1) if shape[-1] == shape[-2] else DRAWS[other](shape)


DRAWS: dict[str, Callable[[Shape], torch.Tensor]] = {
    "random": torch.randn,
    "weight": lambda shape: torch.randn(shape).div_(math.sqrt(shape[-1])),
    "ones": torch.ones,
    "zeros": torch.zeros,
    "binary": lambda shape: torch.randint(0, 2, shape),
    "causal_or_binary": _causal_or("binary"),
    "causal_or_random": _causal_or("random"),
    "cos": lambda shape: torch.randn(shape).clamp_(-math.pi, math.pi).cos_(),
    "sin": lambda shape: torch.randn(shape).clamp_(-math.pi, math.pi).sin_(),
    "positive": lambda shape: torch.randn(shape).abs_().add_(0.1),
    "softmax": lambda shape: torch.randn(shape).softmax(-1),
    "decay": lambda shape: torch.empty(shape).uniform_(-1, -0.001),
    "log_decay": lambda shape: torch.empty(shape).uniform_(-5, -1),
    "summed_decay": lambda shape: torch.empty(shape).uniform_(-0.1, 0).cumsum(-1),
    "log_gate": lambda shape: torch.empty(shape).uniform_(-5, 0),
}


def make_inputs(constants: Mapping[str, Any], custom: CustomInputs | None = None) -> list[Any]:
    """Make the inputs of the task that has these top-level names. `custom` is the definition's own function."""
    problem = Signature.model_validate(constants[TABLE])
    axes = problem.axes(constants)
    for tensor in (*problem.inputs.values(), *problem.outputs.values()):
        _dtype(tensor.dtype)
    _check(problem, axes)
    given = {name: constants[name] for name in problem.given if constants[name] is not None}
    given |= {name: axes[tensor.drawn[1:]] for name, tensor in problem.inputs.items() if tensor.drawn.startswith("=")}
    numbers = {problem.original(name): value for name, value in (axes | given).items() if not isinstance(value, str)}
    # Files come first, so that a missing one is reported before anything large is drawn.
    given |= {n: _load(place, n, problem.inputs[n], axes) for n, place in given.items() if isinstance(place, str)}
    made = _custom_inputs(custom, numbers) if custom else {}
    inputs = {}
    for name, tensor in problem.inputs.items():
        if name in given:
            inputs[name] = given[name]
        elif tensor.drawn != "custom":
            inputs[name] = _draw(tensor, axes)
        elif problem.original(name) in made:
            inputs[name] = made[problem.original(name)]
        else:
            raise ValueError(f"the custom inputs have no '{problem.original(name)}'")
    _check(problem, axes | inputs)
    return [_randomised(x) if constants.get(RANDOMISES) and _WEIGHT.search(name) else x for name, x in inputs.items()]


def as_outputs(result: Any, table: Mapping[str, Any]) -> Any:
    """Put what `run` returned in the definition's order, with each number as a tensor of its declared type."""
    outputs = table["outputs"]
    values = [result[name] for name in outputs] if isinstance(result, dict) else result
    values = values if isinstance(values, list | tuple) else [values]
    if len(values) != len(outputs):
        raise ValueError(f"run returned {len(values)} outputs, and the definition has {len(outputs)}")
    tensors = [
        value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=_dtype(dtype))
        for value, (dtype, _) in zip(values, outputs.values(), strict=True)
    ]
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _custom_inputs(custom: CustomInputs, numbers: dict[str, Any]) -> Mapping[str, Any]:
    """Call a definition's function. It may ask for a generator on its device, which a simulated GPU does not have."""
    probe, generator = torch.empty(0), torch.Generator
    if probe.untyped_storage().device.type == "cuda":
        return custom(numbers, probe.device)
    on_host = patch.object(torch, "Generator", lambda device=None: generator())
    with on_host if "Generator" in custom.__code__.co_names else nullcontext():
        return custom(numbers, probe.device)


def _randomised(x: Any) -> Any:
    """Add noise to a weight that is all ones or all zeros, since a kernel that ignored it would pass."""
    if not isinstance(x, torch.Tensor) or x.is_meta or not x.is_floating_point() or x.element_size() < 2:
        return x
    constant = x.numel() > 1 and (first := float(x.reshape(-1)[0])) in (0, 1) and bool((x == first).all())
    return x + torch.empty_like(x).uniform_(-0.5, 0.5) if constant else x


def _check(problem: Signature, values: Mapping[str, Any]) -> None:
    """Check each constraint that reads only these values. One that needs a meta tensor's values is left out."""
    for constraint in problem.constraints:
        names = sorted(expressions.names_in(constraint))
        if not all(name in values for name in names):
            continue
        if any(getattr(values[name], "is_meta", False) and f"{name}.shape" not in constraint for name in names):
            continue
        if not expressions.holds(constraint, values):
            sizes = ", ".join(f"{name}={values[name]}" for name in names if isinstance(values[name], int | float))
            raise ValueError(f"the constraint '{constraint}' does not hold{f' for {sizes}' * bool(sizes)}")


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1" else name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch {torch.__version__} has no type {name}")
    return dtype


def _draw(tensor: Tensor, axes: Mapping[str, int]) -> Any:
    dtype, shape = _dtype(tensor.dtype), tensor.sizes(axes)
    if not dtype.is_floating_point:
        reach = 128 if dtype.itemsize == 1 else 1024
        low, high = (0, 2) if dtype is torch.bool else (-reach * dtype.is_signed, reach)
        values = torch.randint(low, high, shape).to(dtype)
    elif tensor.dtype.startswith("float4"):
        values = _packed(torch.randn(shape)).view(dtype)
    elif dtype.itemsize == 1:
        values = torch.randn(shape).clamp_(-2, 2).to(dtype)
    else:
        values = DRAWS[tensor.drawn](shape).to(dtype)
        if tensor.drawn.startswith("causal"):
            values.clamp_(min=torch.finfo(dtype).min)
    return values.item() if tensor.shape is None else values


def _packed(values: torch.Tensor) -> torch.Tensor:
    """Round to float4, and pack each pair of neighbours in a byte, the first in its low half."""
    codes = torch.bucketize(values.abs(), torch.tensor(_FLOAT4_STEPS)) + 8 * (values < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _load(place: str, name: str, tensor: Tensor, axes: Mapping[str, int]) -> Any:
    path, _, key = place.partition(KEY_SEPARATOR)
    if not Path(path).is_file():
        raise FileNotFoundError(f"the input '{name}' is in the safetensors file {path}, which is missing")
    try:
        with safe_open(path, "pt") as file:
            values = file.get_tensor(key).clone()
    except SafetensorError as error:
        raise ValueError(f"cannot read '{key}' from the safetensors file {path}: {error}") from None
    found, wanted = (values.dtype, tuple(values.shape)), (_dtype(tensor.dtype), tensor.sizes(axes))
    if found != wanted:
        raise ValueError(f"the input '{name}' must be {wanted} for [{tensor.shape}], but {path} holds {found}")
    return values.item() if tensor.shape is None else values.to(torch.empty(0).device)

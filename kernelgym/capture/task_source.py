"""Writes the task that stands for a group of calls, and its signature."""

import keyword
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from types import CodeType

from torch import nn

from kernelgym.capture.classes import USUAL_NAMES, ClassWriter, SizeNames, class_source
from kernelgym.capture.copying import Copier
from kernelgym.capture.recording import positional_names
from kernelgym.capture.selection import Group
from kernelgym.capture.tensors import Values, fill_source, input_source, type_name
from kernelgym.capture.workloads import Axes
from kernelgym.config import GraderConfig
from kernelgym.deploy.runtime.sharing import owners_of
from kernelgym.deploy.runtime.signature import Input, Output, Signature, summary
from kernelgym.tasks.workloads import LIST_NAME
from kernelgym.text import printable

BETWEEN_WEIGHT = 0.01  # that workload is there to be checked, and is none of the user's sizes


@dataclass(frozen=True)
class Draft:
    """A task's source, and the signature of the calls that it stands for."""

    source: str
    signature: Signature
    origins: dict[tuple[str, str], str]  # the copier's


def write_task(group: Group, ran: Collection[CodeType], config: GraderConfig, between: bool) -> Draft:
    """With `between`, the task gets one more workload, at sizes between those that the model ran at."""
    call, arguments, axes = group.first.call, group.first.arguments, Axes.of(group.uses)
    copier, sizes = Copier(ran), SizeNames(_known_sizes(group, axes))
    writer = ClassWriter(copier, sizes)
    parameters = positional_names(group.function)[not call.code :]
    model, constructor = _model_class(group, copier, writer, sizes, parameters)
    inputs = [
        Input(
            name,
            seen.dtype,
            axes.input_shape(name),
            *layout,
            any(use.arguments.inputs[name].grad for use in group.uses),
        )
        for (name, seen), layout in zip(arguments.inputs.items(), group.layouts, strict=True)
    ]
    get_inputs = _get_inputs(group, inputs, sizes, [len(x) for x in writer.weights.values() if x.dim() > 1])
    workloads = axes.workloads()
    if between and axes.between() not in [sizes for sizes, _ in workloads]:
        workloads.append((axes.between(), BETWEEN_WEIGHT))
    constants = {name: size for size, name in sizes.names.items()} | workloads[0][0]
    if "SimpleNamespace(" in model + "".join(writer.classes.values()):
        copier.imports["SimpleNamespace"] = "from types import SimpleNamespace"
    where = f"{call.name} in {type(group.first.run.root.module).__name__}, at {call.path or 'the top'}"
    imports = "\n".join(sorted(copier.imports.values(), key=lambda line: ("torch" in line, line[0] == "f", line)))
    pieces = [
        f"# {printable(where)}\nfrom __future__ import annotations\n\n{imports}",
        "\n".join(text for text in copier.definitions.values() if "\n" not in text),
        *(text for text in copier.definitions.values() if "\n" in text),
        *writer.classes.values(),
        model,
        "\n".join([*(f"{name} = {size}" for name, size in constants.items()), *_listed(workloads)]),
        get_inputs,
        f"def get_init_inputs():\n    return [{', '.join(constructor)}]",
    ]
    source = "\n\n\n".join(filter(None, pieces)) + "\n"
    has_mode = not call.code and ("training" in group.words or any(map(_has_mode, call.module.modules())))
    varies = config.training_mode and (has_mode or "dropout" in source)  # so it must not be run twice
    if not any(spec.grad for spec in inputs):  # the grader then checks the gradient of every one
        inputs = [replace(spec, grad=True) for spec in inputs]
    signature = Signature(
        parameters,
        arguments.patterns,
        arguments.defaults,
        sorted({*group.words, *parameters}),
        inputs,
        [Output(seen.dtype, None if varies else axes.output_shape(at)) for at, seen in enumerate(arguments.outputs)],
        arguments.result,
        [sizes for sizes, _ in workloads],
        between,
        {name: type_name(weight.dtype) for name, weight in writer.weights.items()},
        config.training_mode if has_mode else None,
        [constants[name] for name in constructor],
        {path: summary(call.module, path) for path in sorted({*writer.members, *writer.weights})},
    )
    return Draft(source, signature, copier.origins)


def _model_class(
    group: Group, copier: Copier, writer: ClassWriter, sizes: SizeNames, parameters: Sequence[str]
) -> tuple[str, list[str]]:
    """Return the class `Model`, whose `forward` takes only tensors, and the names of its constructor's arguments."""
    call, arguments = group.first.call, group.first.arguments
    forward = f"def forward(self, {', '.join(arguments.inputs)}):\n    return {{}}({{}})"
    if call.code:
        copier.add(call.name, group.function)
        methods = [forward.format(call.name, arguments.source(parameters))]
        return class_source("Model", "nn.Module", (), ["super().__init__()"], methods), []
    base, statements, own = writer.parts(call.module)
    if not arguments.are_just_tensors(parameters):
        target = "self.original_forward" if "forward" in own else "super().forward"
        renamed = {
            name: re.sub(r"^def forward\(", "def original_forward(", text, flags=re.M) for name, text in own.items()
        }
        own = {"": forward.format(target, arguments.source(parameters))} | renamed
    constructor = [name for name in sizes.names.values() if re.search(rf"[=( ]{name}\b(?![=(])", " ".join(statements))]
    repeats = {id(use.call.module): use.call.module for use in group.uses}.values()
    for name in writer.weights:
        target = "self" + "".join(map(_step, name.split(".")))
        weights = [getattr(*owners_of(module, [name])[0]) for module in repeats]
        statements += filter(None, [fill_source(target, weights)])
    return class_source("Model", base, constructor, statements, list(own.values())), constructor


def _get_inputs(group: Group, inputs: Sequence[Input], sizes: SizeNames, tables: Sequence[int]) -> str:
    """`tables` are the weights' numbers of rows. Integers that fit one are taken to index it, and shrink with it."""
    lines = ["def get_inputs():"]
    for spec in inputs:
        values = Values.pooled([use.arguments.inputs[spec.name].values for use in group.uses])
        spelled = [size if isinstance(size, str) else sizes.spell_known(size) for size in spec.shape]
        rows = min((length for length in tables if length > (values.high if values else 0)), default=None)
        made = input_source(spec, spelled, values, sizes.spell_known(rows) if rows else None)
        lines.append(f"    {spec.name} = {made}")
    return "\n".join([*lines, f"    return [{', '.join(spec.name for spec in inputs)}]"])


def _listed(workloads: Sequence[tuple[dict[str, int], float]]) -> list[str]:
    entries = [f"    {{'axes': {axes}, 'weight': {max(weight, 0.001):.3g}}}," for axes, weight in workloads]
    return ["", f"{LIST_NAME} = [", *(entry.replace("'", '"') for entry in entries), "]"] if len(entries) > 1 else []


def _known_sizes(group: Group, axes: Axes) -> dict[str, int]:
    """The model's own names for sizes: in its config, and in the module."""
    run, module = group.first.run, group.first.call.module
    config = getattr(getattr(run.root.module, "config", None), "__dict__", {})
    known = {name: size for name, size in config.items() if USUAL_NAMES.search(name)} | vars(module)
    named = {name: size for name, size in known.items() if type(size) is int and re.search("_(size|dim)$|^dim$", name)}
    fixed = {name: size for name, size in run.sizes.items() if all(use.run.sizes[name] == size for use in group.uses)}
    return {name: size for name, size in (fixed | named).items() if name not in axes.names.values()}


def _has_mode(module: nn.Module) -> bool:
    rate = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
    return (isinstance(rate, float) and rate > 0) or hasattr(module, "running_mean") or isinstance(module, nn.RReLU)


def _step(part: str) -> str:
    return f".{part}" if part.isidentifier() and not keyword.iskeyword(part) else f".get_submodule({part!r})"

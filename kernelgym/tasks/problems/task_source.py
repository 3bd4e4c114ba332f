"""Writes a problem as the source of a task in KernelBench's form."""

import ast
import builtins
import keyword
import symtable
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from kernelgym.errors import UserError
from kernelgym.tasks.problems import expressions
from kernelgym.tasks.problems.distributions import distribution
from kernelgym.tasks.problems.records import Definition, Workload
from kernelgym.tasks.problems.signature import KEY_SEPARATOR, TABLE, Signature, Tensor
from kernelgym.tasks.workloads import LIST_NAME

MAX_DESCRIPTION = 1500
_OURS = ("Model", "get_inputs", "get_init_inputs", "make_inputs", "as_outputs", TABLE, LIST_NAME)
_TEMPLATE = """\
{heading}
{reference}


import torch
from kernelgym.tasks.problems.harness import as_outputs, make_inputs

{constants}
{table}


class Model(torch.nn.Module):
{constructor}    def forward({parameters}):
        return as_outputs(run({inputs}), {table_name})


def get_inputs():
    return make_inputs(globals(){custom})


def get_init_inputs():
    return [{arguments}]


{list_name} = [
{workloads}]
"""


def task_source(definition: Definition, workloads: Sequence[Workload], plain: bool = False) -> str:
    """Write the task. `plain` draws random inputs as FlashInfer's harness does. Raise `UserError` for a bad problem."""
    reference, custom, taken = _reference(definition)
    names = _free_names(definition, workloads, taken)
    signature = _signature(definition, workloads, names, plain)
    values = [_values(definition, workload, signature) for workload in workloads]
    for workload, constants in zip(workloads, values, strict=True):
        try:
            signature.axes(constants)
        except ValueError as error:
            raise UserError(f"In the workload {workload.uuid or workload.axes}, {error}.") from None
    varying = [name for name in values[0] if name in signature.var or len({repr(v[name]) for v in values}) > 1]
    entries = (_entry(w, {name: v[name] for name in varying}) for w, v in zip(workloads, values, strict=True))
    arguments = ", ".join(signature.arguments)
    return _TEMPLATE.format(
        heading="\n".join(_comment(f"Problem {definition.name}. {definition.description or ''}")),
        reference=reference.strip("\n"),
        constants="".join(f"{name} = {value!r}\n" for name, value in values[0].items()),
        table=_table(signature),
        constructor=f"    def __init__(self, {arguments}):\n        super().__init__()\n\n" * bool(arguments),
        parameters=", ".join(("self", *signature.inputs)),
        inputs=", ".join(signature.inputs),
        table_name=TABLE,
        custom=f", {custom}" if custom else "",
        arguments=arguments,
        list_name=LIST_NAME,
        workloads="".join(f"    {entry!r},\n" for entry in entries),
    )


def _comment(text: str) -> Iterator[str]:
    """Lines of comment. Only printable characters are kept, and nothing that Python takes for an encoding."""
    words = "".join(letter if letter.isprintable() else " " for letter in text[:MAX_DESCRIPTION])
    for line in textwrap.wrap(" ".join(words.split()), 116):
        yield "# " + line.replace("coding:", "coding :").replace("coding=", "coding =")


def _reference(definition: Definition) -> tuple[str, str | None, set[str]]:
    """The reference's code with room made for the task's own names, its custom inputs' function, and its globals."""
    code, custom = definition.reference, definition.custom_inputs_entrypoint
    try:
        with warnings.catch_warnings(action="ignore"):
            tree, scope = ast.parse(code), symtable.symtable(code, "reference", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"The reference is not valid Python: {error}.") from None
    taken = set(scope.get_identifiers())
    if missing := [name for name in ("run", custom) if name and name not in taken]:
        raise UserError(f"The reference does not define '{missing[0]}'.")
    moved = {name: _free(f"reference_{name}", taken) for name in _OURS if name in taken}
    lines = [line.encode() for line in code.split("\n")]
    for line, column, name in sorted(_mentions(tree, lines, set(moved)), reverse=True):
        lines[line] = lines[line][:column] + moved[name].encode() + lines[line][column + len(name) :]
    for statement in reversed(tree.body):
        match statement:
            case ast.If(test, orelse=[]) if ast.unparse(test) == "__name__ == '__main__'":
                del lines[statement.lineno - 1 : statement.end_lineno]
    return b"\n".join(lines).decode(), moved.get(custom or "", custom), taken | set(moved.values())


def _mentions(tree: ast.Module, lines: list[bytes], names: set[str]) -> Iterator[tuple[int, int, str]]:
    """Yield the line and column at which each of these names is defined or used."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) | ast.arg(name) if name in names:
                yield node.lineno - 1, node.col_offset, name
            case ast.FunctionDef(name) | ast.ClassDef(name) if name in names:
                yield node.lineno - 1, lines[node.lineno - 1].find(name.encode(), node.col_offset), name


def _free(name: str, taken: set[str]) -> str:
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def _free_names(definition: Definition, workloads: Sequence[Workload], taken: set[str]) -> dict[str, str]:
    """The task's name for each axis and input. It is the definition's, unless that would hide another name."""
    own = dict.fromkeys((*definition.axes, *(name for w in workloads for name in w.axes), *definition.inputs))
    reserved = {*taken, *_OURS, "torch", "self"}
    names: dict[str, str] = {}
    for name in own:
        is_constant = name not in definition.inputs or any(_given(w, name) is not None for w in workloads)
        hidden = reserved | vars(builtins).keys() if is_constant else {*_OURS, "run", "self"}
        names[name] = _free(name, hidden | own.keys() - {name} | set(names.values()))
    return names


def _signature(definition: Definition, workloads: Sequence[Workload], names: dict[str, str], plain: bool) -> Signature:
    def of_type(kind: str) -> list[str]:
        return [name for name, axis in definition.axes.items() if axis.type == kind]

    def shape(sizes: list[str] | None) -> str | None:
        return None if sizes is None else ", ".join(names.get(size) or str(int(size)) for size in sizes)

    inputs, given = {}, []
    for name, tensor in definition.inputs.items():
        kinds = {w.inputs[name].type if name in w.inputs else "random" for w in workloads}
        if "custom" in kinds and not definition.custom_inputs_entrypoint:
            raise UserError(f"The input '{name}' is custom, and the definition has no custom_inputs_entrypoint.")
        if {"custom", "random"} <= kinds:
            raise UserError(f"The input '{name}' is custom in one workload, and random in another.")
        axis = _mirrored_axis(definition, workloads, name)
        drawn = f"={names[axis]}" if axis else "custom" if "custom" in kinds else distribution(definition, name, plain)
        inputs[names[name]] = Tensor(tensor.dtype, shape(tensor.shape), drawn if axis or kinds - _GIVEN else "")
        given += [names[name]] if kinds & _GIVEN and not axis else []
    # A workload may give the custom inputs' function a setting that is no axis of the definition.
    extra = [name for name in workloads[0].axes if name not in definition.axes and definition.custom_inputs_entrypoint]
    return Signature(
        name=definition.name,
        var=[names[name] for name in (*of_type("var"), *extra)],
        const=[names[name] for name in of_type("const")],
        expr={names[n]: expressions.substituted(definition.axes[n].expression or "", names) for n in of_type("expr")},
        constraints=[expressions.substituted(constraint, names) for constraint in definition.constraints],
        inputs=inputs,
        outputs={name: Tensor(tensor.dtype, shape(tensor.shape)) for name, tensor in definition.outputs.items()},
        given=given,
        renamed={new: old for old, new in names.items() if new != old},
    )


_GIVEN = {"scalar", "safetensors"}


def _given(workload: Workload, name: str) -> float | str | None:
    """The number that a workload gives for an input, or the place of its tensor."""
    if not (source := workload.inputs.get(name)) or source.type not in _GIVEN:
        return None
    return source.value if source.type == "scalar" else f"{source.path}{KEY_SEPARATOR}{source.tensor_key}"


def _mirrored_axis(definition: Definition, workloads: Sequence[Workload], name: str) -> str | None:
    """The axis that a scalar input repeats in every workload, as `seq_len_scalar` does. It must follow a resize."""
    values = [_given(workload, name) for workload in workloads]
    if any(type(value) is not int for value in values):
        return None
    equal = [n for n, axis in definition.axes.items() if values == [w.axes.get(n, axis.value) for w in workloads]]
    named = [axis for axis in equal if f"_{axis}_" in f"_{name}_"]
    return next(iter(named or (equal if len(set(values)) > 2 else ())), None)


def _values(definition: Definition, workload: Workload, signature: Signature) -> dict[str, Any]:
    """The task's constants at one workload."""
    where = f"The workload {workload.uuid or workload.axes}"
    sizes = {name: axis.value for name, axis in definition.axes.items() if axis.type == "const"} | workload.axes
    axes = {name: signature.original(name) for name in (*signature.var, *signature.const)}
    if unknown := workload.axes.keys() - definition.axes.keys() - set(axes.values()):
        raise UserError(f"{where} has the unknown axis '{min(unknown)}'.")
    if missing := [axis for axis in axes.values() if axis not in sizes]:
        raise UserError(f"{where} has no value for the axis '{missing[0]}'.")
    given = {name: _given(workload, signature.original(name)) for name in signature.given}
    return {name: sizes[axis] for name, axis in axes.items()} | given


def _entry(workload: Workload, axes: dict[str, Any]) -> dict[str, Any]:
    tolerance = workload.tolerance.model_dump(exclude_unset=True) if workload.tolerance else {}
    return {"axes": axes} | {key: value for key, value in (("id", workload.uuid), ("tolerance", tolerance)) if value}


def _table(signature: Signature) -> str:
    lines = [f"{TABLE} = {{"]
    for key, value in signature.model_dump(exclude_defaults=True).items():
        if key in ("inputs", "outputs"):
            tensors: dict[str, Tensor] = getattr(signature, key)
            rows = (f"        {name!r}: {tensor[: 3 if tensor.drawn else 2]!r}," for name, tensor in tensors.items())
            lines += [f"    {key!r}: {{", *rows, "    },"]
        else:
            lines.append(f"    {key!r}: {value!r},")
    return "\n".join((*lines, "}"))

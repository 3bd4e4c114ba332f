"""The records of both formats, validated: a definition, a workload and a solution. Unknown fields are ignored."""

import ast
import json
import warnings
from contextlib import suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from kernelgym.errors import UserError
from kernelgym.files import normalise_text
from kernelgym.tasks.problems import expressions


def _identifier(name: str) -> str:
    if not (name.isidentifier() and name.isascii()):
        raise ValueError(f"{name!r} is not a name that Python code can use")
    return name


def _inside_folder(path: str) -> str:
    plain = PurePosixPath(path.replace("\\", "/"))
    if plain.is_absolute() or PureWindowsPath(path).drive or ".." in plain.parts:
        raise ValueError(f"the path {path!r} leaves the solution's folder")
    if not plain.parts or not path.isprintable():
        raise ValueError(f"{path!r} is not a file's path")
    return str(plain)


Name = Annotated[str, AfterValidator(_identifier)]
Code = Annotated[str, AfterValidator(lambda text: normalise_text(text.encode(errors="replace").decode()))]
Size = Annotated[int, Field(ge=0, lt=2**expressions.MAX_BITS)]


class Record(BaseModel):
    """The base of the records."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Axis(Record):
    """A named size: fixed (`const`), given by each workload (`var`), or computed from others (`expr`)."""

    type: Literal["const", "var", "expr"]
    value: Size | None = None
    expression: str | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "const" and self.value is None:
            raise ValueError("a const axis needs a value")
        if self.type == "expr":
            expressions.parse(self.expression or "")
        return self


class Tensor(Record):
    """An input or an output. With no shape it is a Python number."""

    shape: list[Annotated[str, BeforeValidator(str)]] | None
    dtype: Name
    description: str | None = None


class Definition(Record):
    """An operator: its axes, inputs and outputs, and the PyTorch code that defines it."""

    name: str = Field(min_length=1)
    description: str | None = None
    op_type: str | None = None
    axes: dict[Name, Axis]
    inputs: dict[Name, Tensor]
    outputs: dict[Name, Tensor] = Field(min_length=1)
    constraints: Annotated[list[str], BeforeValidator(lambda given: given or [])] = []
    custom_inputs_entrypoint: Name | None = None
    reference: Code

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        if both := self.axes.keys() & self.inputs.keys():
            raise ValueError(f"'{min(both)}' is both an axis and an input")
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            if unknown := [size for size in tensor.shape or () if size not in self.axes and not is_number(size)]:
                raise ValueError(f"the shape of '{name}' has the unknown axis '{unknown[0]}'")
        known = {name for name, axis in self.axes.items() if axis.type != "expr"}
        for name, axis in self.axes.items():
            if axis.type == "expr" and (missing := expressions.names_in(axis.expression or "") - known):
                raise ValueError(f"the axis '{name}' is computed from '{min(missing)}', which is no earlier axis")
            known.add(name)
        for constraint in self.constraints:
            if missing := expressions.names_in(constraint) - known - self.inputs.keys():
                raise ValueError(f"the constraint '{constraint}' has the unknown axis '{min(missing)}'")
        return self

    @model_validator(mode="after")
    def _inputs_are_in_order(self) -> Self:
        """A tool that sorts a JSON file's keys would otherwise swap the reference's arguments."""
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):  # that is reported with its line later
            for node in ast.parse(self.reference).body:
                if isinstance(node, ast.FunctionDef) and node.name == "run":
                    names = [argument.arg for argument in node.args.args]
                    if names != list(self.inputs) and set(names) == set(self.inputs):
                        raise ValueError(f"'inputs' must be in the order of run's parameters: {', '.join(names)}")
        return self


class Input(Record):
    """Where a workload gets one input from."""

    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str | None = None
    tensor_key: str | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "scalar" and self.value is None:
            raise ValueError("a scalar input needs a value")
        if self.type == "safetensors" and not (self.path and self.tensor_key):
            raise ValueError("a safetensors input needs a path and a tensor_key")
        return self


class Limits(Record):
    """A workload's `tolerance`, with SOL-ExecBench's defaults."""

    max_atol: float = Field(1e-2, ge=0)
    max_rtol: float = Field(1e-2, ge=0)
    required_matched_ratio: float = Field(
        0.99, ge=0, le=1, validation_alias=AliasChoices("required_matched_ratio", "required_match_ratio")
    )
    max_error_cap: float | None = Field(None, ge=0)
    allow_negative_inf: bool = False


class Workload(Record):
    """One line of a workload file."""

    uuid: str | None = Field(None, max_length=200)
    axes: dict[Name, Size]
    inputs: dict[str, Input] = {}
    tolerance: Limits | None = None


class File(Record):
    """One of a solution's files."""

    path: Annotated[str, AfterValidator(_inside_folder)]
    content: Code


class Spec(Record):
    """How a solution is built and called."""

    languages: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = (
        Field(min_length=1, validation_alias=AliasChoices("languages", "language"))
    )
    entry_point: str
    destination_passing_style: bool = True
    compile_options: dict[str, list[str]] | None = None


class Solution(Record):
    """A solution's JSON file."""

    name: str | None = None
    definition: str | None = None
    spec: Spec
    sources: list[File] = Field(min_length=1)

    @property
    def files(self) -> dict[str, str]:
        return {file.path: file.content for file in self.sources}

    @property
    def entry(self) -> tuple[str, str]:
        """The entry point's file and function."""
        path, _, function = self.spec.entry_point.partition("::")
        return _inside_folder(path), _identifier(function or "run")

    @model_validator(mode="after")
    def _has_its_entry(self) -> Self:
        paths = [file.path for file in self.sources]
        if twice := [path for at, path in enumerate(paths) if path in paths[:at]]:
            raise ValueError(f"it has two files at {twice[0]}")
        if self.entry[0] not in paths:
            raise ValueError(f"its entry point is in {self.entry[0]}, which is not among its sources")
        return self


Kind = TypeVar("Kind", bound=Record)


def is_number(size: str) -> bool:
    return size.isascii() and size.isdigit() and len(size) < 19


def validated(kind: type[Kind], fields: Any, where: str) -> Kind:
    """Validate a record, or raise a `UserError` that names its first fault."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise UserError(f"{where}{f', {field}' * bool(field)}: {fault['msg'].removeprefix('Value error, ')}.") from None


def from_json(kind: type[Kind], text: str, where: str) -> Kind:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not JSON: {error}.") from None
    return validated(kind, fields, where)

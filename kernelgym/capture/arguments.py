"""Turns a recorded call's arguments and result into the patterns of a signature, and into source code."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgym.capture.classes import settings_of
from kernelgym.capture.copying import CannotStandAlone, literal
from kernelgym.capture.recording import Call
from kernelgym.capture.tensors import Seen, type_name


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call that its code can read, and its result."""

    patterns: dict[str, Any]
    defaults: list[str]  # those that have their default value
    inputs: dict[str, Seen]  # the tensors among them, each under a name for the task's `forward`
    result: Any
    outputs: list[Seen]

    @staticmethod
    def of(call: Call, function: Any, words: set[str]) -> "Arguments":
        parameters = inspect.signature(function).parameters
        usual = {name: one.default for name, one in parameters.items() if literal(one.default) is not None}
        given = usual | {name: value for name, value in call.arguments.items() if name in parameters or name in words}
        names = [*(name for name in parameters if name in given), *sorted(given.keys() - parameters.keys())]
        inputs, outputs = dict[str, Seen](), dict[str, Seen]()
        patterns = {name: _pattern(given[name], name, inputs, words) for name in names}
        result = _pattern(call.result, "result", outputs, None)
        if not (inputs and outputs):
            raise CannotStandAlone("it takes no tensor, or returns none")
        if any(seen.layout is None for seen in inputs.values()):
            raise CannotStandAlone("an input is sparse, nested, of a subclass, or overlaps itself")
        defaults = [name for name, value in usual.items() if literal(given[name]) == literal(value)]
        return Arguments(patterns, defaults, inputs, result, list(outputs.values()))

    def are_just_tensors(self, parameters: Sequence[str]) -> bool:
        """Whether the call is the same as one with only its tensors, in order."""
        passed = [name for name in self.patterns if name not in self.defaults]
        return passed == list(self.inputs) == list(parameters[: len(passed)])

    def source(self, parameters: Sequence[str]) -> str:
        """The argument list of this call, with each tensor's name in its place."""
        spelled = {
            name: _source(pattern, list(self.inputs))
            for name, pattern in self.patterns.items()
            if name not in self.defaults
        }
        leading = [name for at, name in enumerate(spelled) if name in parameters[at : at + 1] and spelled[name] == name]
        leading = [name for name, parameter in zip(leading, parameters, strict=False) if name == parameter]
        return ", ".join([*leading, *(f"{name}={text}" for name, text in spelled.items() if name not in leading)])


def forwarding(function: Any, is_method: bool) -> tuple[str, str]:
    """The parameters of a method that takes the same arguments as `function`, and the arguments that pass them on."""
    parameters, passed = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)], []
    for one in list(inspect.signature(function).parameters.values())[is_method:]:
        default = one.default if one.default is one.empty else _Verbatim(literal(one.default) or "None")
        kind = one.POSITIONAL_OR_KEYWORD if one.kind is one.POSITIONAL_ONLY else one.kind
        parameters.append(one.replace(annotation=one.empty, default=default, kind=kind))
        marks = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**", one.KEYWORD_ONLY: f"{one.name}="}
        passed.append(marks.get(one.kind, "") + one.name)  # type: ignore[call-overload]
    return str(inspect.Signature(parameters))[1:-1], ", ".join(passed)


class _Verbatim(str):
    def __repr__(self) -> str:
        return self[:]


def with_tensors(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """Put real tensors back into a recorded argument, in the order of its pattern."""
    if isinstance(value, Seen):
        return next(tensors)
    if type(value) in (tuple, list):
        return type(value)([with_tensors(item, tensors) for item in value])
    return {key: with_tensors(value[key], tensors) for key in sorted(value)} if type(value) is dict else value


def _pattern(value: Any, name: str, tensors: dict[str, Seen], words: set[str] | None) -> Any:
    """Describe a value, and add its tensors to `tensors`. `words` is None for a result, which may hold no object."""
    if isinstance(value, Seen):
        tensors[re.sub(r"\W", "_", name)] = value
        return {"tensor": len(tensors) - 1}
    if isinstance(value, torch.dtype):
        return {"dtype": type_name(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list, torch.Size):
        items = [_pattern(item, f"{name}_{at}", tensors, words) for at, item in enumerate(value)]
        return {"list" if type(value) is list else "tuple": items}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _pattern(value[key], f"{name}_{key}", tensors, words) for key in sorted(value)}}
    if words is None or not hasattr(value, "__dict__") or inspect.isroutine(value):
        raise CannotStandAlone(f"its {name} is a {getattr(value, '__name__', type(value).__name__)}")
    return {"attributes": {key: _pattern(item, key, tensors, words) for key, item in settings_of(value, words).items()}}


def _source(pattern: Any, names: Sequence[str]) -> str:
    match pattern:
        case {"tensor": int(place)}:
            return names[place]
        case {"dtype": name}:
            return f"torch.{name}"
        case {"tuple": items}:
            return f"({', '.join(_source(item, names) for item in items)}{',' * (len(items) == 1)})"
        case {"list": items}:
            return f"[{', '.join(_source(item, names) for item in items)}]"
        case {"dict": items}:
            return "{" + ", ".join(f"{key!r}: {_source(item, names)}" for key, item in items.items()) + "}"
        case {"attributes": items}:
            return f"SimpleNamespace({', '.join(f'{key}={_source(item, names)}' for key, item in items.items())})"
    return str(literal(pattern))

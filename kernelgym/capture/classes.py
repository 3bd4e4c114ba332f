"""Writes a module as a class: its real methods, and a constructor that builds just what they use."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from kernelgym.capture.copying import CannotStandAlone, Copier, literal, source_of, words_in
from kernelgym.capture.folder import digest_of

SMALLEST_NAMED = 16
_WIDTHS = re.compile(r".*_(features|channels|dim)|normalized_shape|num_embeddings")
USUAL_NAMES = re.compile(r"(hidden|intermediate|vocab|head)_(size|dim)")
_BOOKKEEPING = set(vars(nn.Module()))


class SizeNames:
    """Names a task's fixed sizes, which lets the simulator shrink them together. `known` are the model's own names."""

    def __init__(self, known: Mapping[str, int]) -> None:
        self.names: dict[int, str] = {}
        self._known = {known[name]: name for name in sorted(known, key=lambda name: bool(USUAL_NAMES.fullmatch(name)))}

    def spell_known(self, size: int) -> str:
        return self.spell(size) if size in self.names or size in self._known else str(size)

    def spell(self, size: Any, hint: str = "width") -> str:
        if isinstance(size, tuple | list):
            return f"({', '.join(self.spell(one, hint) for one in size)}{',' * (len(size) == 1)})"
        if type(size) is not int or size < SMALLEST_NAMED:
            return str(literal(size))
        name = self._known.get(size, hint)
        return self.names.setdefault(size, f"{name}_{size}" if name in self.names.values() else name)


class ClassWriter:
    """Writes one task's classes. `weights` collects, by name, the tensors that they hold."""

    def __init__(self, copier: Copier, sizes: SizeNames) -> None:
        self.classes: dict[str, str] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self.members: list[str] = []  # the paths of their layers and constants
        self._copier, self._sizes = copier, sizes

    def parts(self, module: nn.Module, path: str = "") -> tuple[str, list[str], dict[str, str]]:
        """Return a module's base class, the statements of its constructor, and its methods by name."""
        base = next(kind for kind in type(module).__mro__ if is_pytorchs(kind))
        if getattr(nn, base.__name__, None) is not base:
            raise CannotStandAlone(f"it holds a {base.__name__}")
        methods = {name: self._copier.function(function) for name, function in own_methods(type(module)).items()}
        words = {word for text in methods.values() for word in words_in(text)}
        statements = [f"super().__init__({self._base_arguments(module, base, path)})"]
        self.members += [f"{path}{name}" for name in _arguments(module, base) if name in vars(module)]
        built = _members(self._rebuilt(module, base)) if base is not nn.Module else {}
        for name, value in _members(module).items():
            if name in built or (
                issubclass(base, nn.Sequential | nn.ModuleList | nn.ModuleDict) and name in module._modules
            ):
                self._note(value, f"{path}{name}")
            elif name in words and _is_read(name, methods):
                statements.append(
                    f"self.{name} = {self._expression(value, f'{path}{name}', words, name in module._buffers)}"
                )
        return f"nn.{base.__name__}", statements, methods

    def _expression(self, value: Any, path: str, words: set[str], is_buffer: bool = False) -> str:
        name = path.rpartition(".")[2]
        if isinstance(value, nn.Module):
            return self._module(value, f"{path}.")
        if isinstance(value, torch.Tensor):
            self._note(value, path)
            dtype = f", dtype={value.dtype}" * (value.dtype != torch.float32)
            made = f"torch.ones({self._sizes.spell(tuple(value.shape))}{dtype})"
            return (
                f"nn.Parameter({made})"
                if isinstance(value, nn.Parameter)
                else f"nn.Buffer({made})"
                if is_buffer
                else made
            )
        if literal(value) is not None or callable(value):
            self.members.append(path)
        if type(value) is int and (value in self._sizes.names or USUAL_NAMES.fullmatch(name)):
            return self._sizes.spell(value, name)
        if (text := self._copier.spell(value)) is not None:
            return text
        if not hasattr(value, "__dict__") or callable(value):
            raise CannotStandAlone(f"its attribute {name} is a {type(value).__name__}")
        self.members += [f"{path}.{key}" for key in settings_of(value, words)]
        return f"SimpleNamespace({', '.join(f'{k}={literal(v)}' for k, v in settings_of(value, words).items())})"

    def _module(self, module: nn.Module, path: str) -> str:
        base, statements, methods = self.parts(module, path)
        self.members.append(path.removesuffix("."))
        if is_pytorchs(type(module)):
            return base + statements[0].removeprefix("super().__init__")
        text, name = class_source("{}", base, (), statements, list(methods.values())), type(module).__name__
        while self.classes.setdefault(name, text.replace("{}", name, 1)) != text.replace("{}", name, 1):
            name += "_"
        return f"{name}()"

    def _base_arguments(self, module: nn.Module, base: type[nn.Module], path: str) -> str:
        if issubclass(base, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            inner = {
                name: self._module(child, f"{path}{name}.")
                for name, child in module._modules.items()
                if child is not None
            }
            if base is not nn.ModuleDict and list(inner) == [str(at) for at in range(len(inner))]:
                return ", ".join(inner.values()) if base is nn.Sequential else f"[{', '.join(inner.values())}]"
            self._copier.imports["OrderedDict"] = "from collections import OrderedDict"
            return f"OrderedDict({{{', '.join(f'{name!r}: {text}' for name, text in inner.items())}}})"
        spelled = {
            name: self._sizes.spell(value, name) if _WIDTHS.fullmatch(name) else literal(value)
            for name, value in _arguments(module, base).items()
        }
        return ", ".join(f"{name}={text}" for name, text in spelled.items())

    def _rebuilt(self, module: nn.Module, base: type[nn.Module]) -> nn.Module:
        try:
            with torch.device("meta"):
                return base(**_arguments(module, base))
        except (TypeError, ValueError, AssertionError):
            raise CannotStandAlone(f"the arguments of its {base.__name__} cannot be told") from None

    def _note(self, value: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            if type(value) not in (torch.Tensor, nn.Parameter):
                raise CannotStandAlone(f"its weight {path} is a {type(value).__name__}")
            self.weights[path] = value
        elif isinstance(value, nn.Module) and is_pytorchs(type(value)):
            for name, member in _members(value).items():
                self._note(member, f"{path}.{name}")


def class_source(name: str, base: str, parameters: Sequence[str], statements: list[str], methods: list[str]) -> str:
    constructor = f"def __init__({', '.join(['self', *parameters])}):\n" + textwrap.indent(
        "\n".join(statements), "    "
    )
    needed = [constructor] * (statements != ["super().__init__()"])
    return f"class {name}({base}):\n" + textwrap.indent("\n\n".join([*needed, *methods]) or "pass", "    ")


def own_methods(kind: type) -> dict[str, Any]:
    """`forward` and the methods that it reaches, except those that are PyTorch's."""
    found, wanted = {}, ["forward"]
    while wanted:
        name = wanted.pop()
        owner = next((base for base in kind.__mro__ if name in vars(base)), None)
        if owner and name not in found and not is_pytorchs(owner):
            member = vars(owner)[name]
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function):
                found[name] = function
                wanted += sorted(_on_self(source_of(function)))
    return found


def fingerprint(module: nn.Module) -> str:
    """A hash of what a module computes: its code, the settings that the code reads, and its weights' shapes alone."""
    return digest_of("\n".join(_facts(module)))[:16]


def settings_of(owner: Any, words: set[str]) -> dict[str, Any]:
    """An object's attributes that are constants and that the code names."""
    values = {name: getattr(owner, name, owner) for name in sorted(words) if not name.startswith("__")}
    return {name: value for name, value in values.items() if literal(value) is not None}


def _facts(module: nn.Module) -> Iterator[str]:
    try:
        sources = [source_of(function) for function in own_methods(type(module)).values()]
    except CannotStandAlone:
        sources = []
    base = next(kind for kind in type(module).__mro__ if is_pytorchs(kind))
    yield from (
        type(module).__name__,
        *sources,
        repr([pair for pair in _arguments(module, base).items() if pair[0] != "dtype"]),
    )
    words = {word for text in sources for word in words_in(text)} - {"training"}
    members = {name: getattr(module, name) for name in words if hasattr(type(module), name)} | _members(module)
    for name, value in sorted(members.items()):
        if isinstance(value, nn.Module):
            yield from (name, *_facts(value))
        elif isinstance(value, torch.Tensor):
            yield f"{name} {tuple(value.shape)}"
        elif name in words:
            settings = settings_of(value, words) if hasattr(value, "__dict__") else None
            yield f"{name} {literal(value) or getattr(value, '__name__', None) or settings}"


def _members(module: nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING and name != "forward"}
    return {**module._parameters, **module._buffers, **module._modules, **plain}


def _arguments(module: nn.Module, base: type[nn.Module]) -> dict[str, Any]:
    """The arguments that build one of PyTorch's layers again, read from the attributes of the same names."""
    arguments = {}
    for name, parameter in inspect.signature(nn.RNNBase if issubclass(base, nn.RNNBase) else base).parameters.items():
        value = getattr(module, name, parameter.default)
        if name == "bias" and not isinstance(getattr(module, name, None), bool):
            value = getattr(module, name, getattr(module, "in_proj_bias", True)) is not None
        if name == "dtype":
            value = next((x.dtype for x in _members(module).values() if isinstance(x, torch.Tensor)), None)
            value = None if value is torch.float32 else value
        usual = value == parameter.default or (isinstance(value, tuple) and set(value) == {parameter.default})
        if (
            literal(value) is not None
            and not usual
            and name not in ("mode", "device")[not issubclass(base, nn.RNNBase) :]
        ):
            arguments[name] = value
    return arguments


def is_pytorchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.") or kind is object


def _on_self(text: str) -> set[str]:
    attributes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"}


def _is_read(name: str, methods: Mapping[str, str]) -> bool:
    return any(name in _on_self(text) or re.search(f"self, [\"']{name}[\"']", text) for text in methods.values())

"""Finds a captured model's parts in a live one, and refuses a model whose code or sizes differ."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from kernelgym.capture.classes import fingerprint
from kernelgym.capture.copying import find_function, text_of
from kernelgym.capture.folder import Capture, Definition, digest_of
from kernelgym.deploy.functions import diverted
from kernelgym.errors import UserError


def modules_by_part(model: nn.Module, capture: Capture) -> dict[str, list[nn.Module]]:
    """For each part, the modules that it is or that call it. Raise unless the model has all that were captured."""
    by_fingerprint = defaultdict[str, list[nn.Module]](list)
    for module in model.modules():
        by_fingerprint[fingerprint(module)].append(module)
    found = {}
    for part in capture.parts:
        found[part.name] = modules = [module for key in part.owners for module in by_fingerprint[key]]
        refusal = f"The folder was made for another model, {capture.model}."
        if len(modules) != (wanted := sum(part.owners.values())):
            raise UserError(
                f"{refusal} Modules with the code, settings and sizes of the task {part.name}: "
                f"{wanted} there, and {len(modules)} in this {type(model).__name__}."
            )
        if other := next((one for one in part.uses if not any(_values(one, modules))), None):
            raise UserError(f"{refusal} The task {part.name} uses {other.name}, which is different here.")
    return found


def function_of(wanted: Definition, callers: Sequence[nn.Module]) -> FunctionType:
    """The live function behind a part that `modules_by_part` has matched."""
    function: FunctionType = next(_values(wanted, callers))[0]
    return function


def _values(wanted: Definition, modules: Sequence[nn.Module]) -> Iterator[tuple[Any]]:
    """Yield what has this name and text. The Python module that defines it may have another name now, as `__main__`."""
    kinds = dict.fromkeys(type(inner) for module in modules[:1] for inner in module.modules())
    namespaces = [getattr(inspect.unwrap(kind.forward), "__globals__", {}) for kind in kinds]
    for namespace in (*namespaces, getattr(sys.modules.get(wanted.module), "__dict__", {})):
        if wanted.name in namespace:
            value = namespace[wanted.name]
            if callable(value):
                value = diverted(namespace, wanted.name) or find_function(namespace, wanted.name) or value
            if digest_of(text_of(value)) == wanted.digest:
                yield (value,)

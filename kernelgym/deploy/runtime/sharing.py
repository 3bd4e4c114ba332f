"""Makes a kernel's module use another module's weights."""

from collections.abc import Iterable

from torch import nn


def owners_of(module: nn.Module, names: Iterable[str]) -> list[tuple[nn.Module, str]]:
    """For each weight's name, the module that holds it and its name there."""
    return [(module.get_submodule(path), leaf) for path, _, leaf in (name.rpartition(".") for name in names)]


def share_weights(twin: nn.Module, original: nn.Module, names: Iterable[str]) -> None:
    """Give `twin` the original's weights of these names, now and after any of them is moved, cast or replaced.

    The two modules come to hold the same dicts of parameters and buffers.
    """
    names = list(names)
    for (ours, leaf), (theirs, _) in zip(owners_of(twin, names), owners_of(original, names), strict=True):
        if ours._buffers is not theirs._buffers:
            vars(ours).update(ours._buffers)  # its own constants must not enter the original's state dict
            ours._parameters, ours._buffers = theirs._parameters, theirs._buffers
        vars(ours).pop(leaf, None)
        if leaf in vars(theirs):  # a tensor that is a plain attribute
            vars(ours)[leaf] = vars(theirs)[leaf]

"""Chooses the calls that become tasks, and merges their repeats. No chosen call lies inside another."""

import json
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any

from kernelgym.capture.arguments import Arguments
from kernelgym.capture.classes import ClassWriter, SizeNames, fingerprint, is_pytorchs
from kernelgym.capture.copying import CannotStandAlone, Copier, find_function, words_in
from kernelgym.capture.models import Sizes
from kernelgym.capture.recording import Call
from kernelgym.capture.tensors import Layout

MAX_OPERATORS, MAX_PRODUCTS = 32, 4  # in one task, unless it cannot be divided


@dataclass(frozen=True)
class Run:
    """The model's calls at one set of sizes, and their total time."""

    sizes: Sizes
    root: Call
    ms: float
    on_meta: bool


@dataclass(frozen=True)
class Use:
    """One call that a task stands for."""

    run: Run
    call: Call
    arguments: Arguments


@dataclass
class Group:
    """Calls of the same code with the same kinds of arguments, at any sizes. They become one task."""

    identity: Hashable
    function: Any  # the plain function, or the module's `forward`
    words: set[str]
    layouts: list[Layout]
    uses: list[Use] = field(default_factory=list)

    @property
    def first(self) -> Use:
        return self.uses[0]

    def share(self, runs: int) -> float:
        """Its share of the model's time, as a mean over all the runs."""
        return sum(use.call.ms / use.run.ms for use in self.uses) / runs


class Selector:
    """Walks down each run's calls, and takes the first on each branch that is small enough and can stand alone."""

    def __init__(self, runs: Sequence[Run], ran: Collection[CodeType]) -> None:
        self.skipped: dict[str, tuple[str, float]] = {}  # by name, the reason and the share
        self._runs, self._ran = runs, ran
        self._refused: dict[Hashable, str] = {}
        self._code: dict[Hashable, tuple[Any, set[str]]] = {}
        self._fingerprint = cache(fingerprint)

    def refuse(self, group: Group, reason: str) -> None:
        """Have the next `select` look inside these calls."""
        self._refused[group.identity] = reason

    def select(self) -> list[Group]:
        self.skipped, alike = {}, defaultdict[Hashable, list[Use]](list)
        for use in (use for run in self._runs for use in self._choose(run, run.root)):
            arguments, weights = use.arguments, use.call.module.state_dict().values() if not use.call.code else ()
            kinds = [(seen.dtype, len(seen.shape)) for seen in (*arguments.inputs.values(), *arguments.outputs)]
            types = [str(getattr(weight, "dtype", "")) for weight in weights]
            alike[self._identity(use.call), json.dumps([arguments.patterns, arguments.result, kinds, types])].append(
                use
            )
        groups = [group for uses in alike.values() for group in self._by_layout(uses)]
        return sorted(groups, key=lambda group: -group.share(1))

    def _choose(self, run: Run, call: Call) -> Iterator[Use]:
        if not call.ms:
            return
        if not _divides(call, is_root=call is run.root):
            try:
                yield Use(run, call, Arguments.of(call, *self._standing_alone(call)))
                return
            except CannotStandAlone as error:
                reason, share = self.skipped.get(call.name, (str(error), 0.0))
                self.skipped[call.name] = reason, share + call.ms / run.ms / len(self._runs)
        for child in call.children:
            yield from self._choose(run, child)

    def _identity(self, call: Call) -> Hashable:
        return call.code or self._fingerprint(call.module)

    def _standing_alone(self, call: Call) -> tuple[Any, set[str]]:
        """Return a call's function and the words of its code, or raise if the code cannot be copied."""
        if reason := call.problem or self._refused.get(identity := self._identity(call)):
            raise CannotStandAlone(reason)
        if identity not in self._code:
            try:
                self._code[identity] = self._copy(call)
            except CannotStandAlone as error:
                self._refused[identity] = str(error)
                raise
        return self._code[identity]

    def _copy(self, call: Call) -> tuple[Any, set[str]]:
        copier, texts = Copier(self._ran), list[str]()
        if not call.code:
            function = type(call.module).forward
            writer = ClassWriter(copier, SizeNames({}))
            texts += [*writer.parts(call.module)[2].values(), *writer.classes.values()]
        elif function := find_function(call.namespace, call.name):  # type: ignore[assignment]
            copier.add(call.name, function)
        else:
            raise CannotStandAlone("its module no longer has it under its own name")
        texts += copier.definitions.values()
        return function, {word for text in texts for word in words_in(text)}

    def _by_layout(self, uses: list[Use]) -> list[Group]:
        """Divide calls by their inputs' layouts. Those with few dimensions of length 1 show a layout best."""
        groups, identity = list[Group](), self._identity(uses[0].call)
        for use in sorted(uses, key=lambda use: sum(seen.shape.count(1) for seen in use.arguments.inputs.values())):
            inputs = list(use.arguments.inputs.values())
            fitting = (g for g in groups if all(seen.fits(one) for seen, one in zip(inputs, g.layouts, strict=True)))
            if not (group := next(fitting, None)):
                layouts = [seen.layout for seen in inputs if seen.layout]
                groups.append(group := Group(identity, *self._code[identity], layouts))
            group.uses.append(use)
        order = {id(use): at for at, use in enumerate(uses)}
        for group in groups:
            group.uses.sort(key=lambda use: order[id(use)])
        return groups


def _divides(call: Call, is_root: bool) -> bool:
    """Whether a call is better taken as its children. This counts operators, so it is the same at every size."""
    inside = list(call.walk())
    operators, products = sum(one.own_operators for one in inside), sum(one.own_products for one in inside)
    parts = [child for child in call.children if call.code or not child.code]
    if 2 * sum(one.own_operators for child in parts for one in child.walk()) <= operators:
        return False
    nested = any(
        not (one.code or is_pytorchs(type(one.module))) and next(one.module.parameters(), None) is not None
        for one in inside[1:]
    )
    return is_root or nested or operators > MAX_OPERATORS or products > MAX_PRODUCTS

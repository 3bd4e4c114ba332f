"""Resizes a task that was made from a problem, by the axes that its definition declares.

A solution may take a `const` axis as fixed, so `var` axes shrink first. The declared shapes say how far to go, and only
the results are tried on meta tensors.
"""

import math
import operator
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, permutations

from kernelgym.config import GraderConfig
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.sizes import SMALLEST_WINDOW, Role, Sizes, Stretch, Values, halved, replaced
from kernelgym.tasks.problems import expressions
from kernelgym.tasks.problems.literals import is_among, numbers_in_run, restatements
from kernelgym.tasks.problems.signature import KEY_SEPARATOR, Signature, literals_of, signature_of
from kernelgym.tasks.size_literals import SizeLiteral, is_setting, with_values

KEPT_EXCESS = 2**23  # elements over the limit that are affordable, to keep the const axes whole
SMALLEST_LIMIT = 2**15  # a limit under this is for a kernel that is too slow to interpret, so the const axes must go
STRETCH_LIMITS = (2**22, 2**20, 2**18)
MAX_FAILURES = 24  # of sets of const axes that the reference cannot take halved
MAX_CONSTS, MAX_TOGETHER = 12, 4
LEAST_GAIN = 0.05
_BATCH = re.compile(r"batch|^bs?$", re.IGNORECASE)
_SETTING = re.compile(r"block|chunk|top_?k|per_tok|vec|merge", re.IGNORECASE)


def sizes_of(full: MetaTask, config: GraderConfig, seed: int, long_rows: bool = False) -> Sizes:
    """The way to resize a task: by its axes if it is a problem's, and by its literals otherwise."""
    signature = signature_of(full.task.source)
    return ProblemSizes(signature, full, config, seed) if signature else Sizes(full, config, seed, long_rows)


class ProblemSizes(Sizes):
    """Finds other sizes for a problem's task. Its literals are its `var` and `const` axes."""

    def __init__(self, signature: Signature, full: MetaTask, config: GraderConfig, seed: int) -> None:
        super().__init__(full, config, seed)
        self._signature, self._names = signature, [literal.name for literal in self._literals]
        self._constants = literals_of(full.task.source)
        self._shrunk_consts: dict[int, Values] = {}

    def shrunk(self, limit: int) -> MetaTask:
        affordable = self._excess(self._least, limit) <= (KEPT_EXCESS if limit >= SMALLEST_LIMIT else 0)
        return self._meta(self._fitted(self._least if affordable else self._fewer_consts(limit), limit))

    def whole(self, limit: int) -> MetaTask:
        return self._meta(self._fitted(self._least, limit))

    def shorter(self, checked: MetaTask) -> Iterator[MetaTask]:
        have = self._values_of(checked)
        for values in (self._with_consts(values, have) for values in self._path):
            if values != have and all(map(operator.le, values, have)) and self._keeps_meaning(values):
                yield self._meta(values)

    def stretched(self, checked: MetaTask) -> Iterator[Iterator[Stretch]]:
        """Yield sizes with one var axis long, and then sizes with one const axis whole again, if `checked` cut any."""
        have = self._values_of(checked)
        least = self._with_consts(self._least, have)
        for at in sorted(self._roles, key=lambda at: (self._roles[at] is Role.BATCH, -self._start[at])):
            if have[at] < self._start[at]:
                longest = (self._longest(least, at, have[at], limit) for limit in STRETCH_LIMITS)
                yield (Stretch(size, False, self._roles[at] is Role.BATCH) for size in longest if size)
        cut = [at for at in self._consts if have[at] < self._start[at]]
        for at in sorted(cut, key=lambda at: -self._start[at]):
            yield self._restored(least, at, cut)

    def reaching(self, checked: Sequence[MetaTask]) -> Iterator[Iterator[Stretch]]:
        least = self._with_consts(self._least, self._values_of(checked[0]))
        ordered = self._full.forward.ordered if self._full.forward else frozenset()
        for at, role in self._roles.items():
            full, have = self._start[at], max(self._values_of(size)[at] for size in checked)
            passes_window = any(window < full and have < min(1.5 * window, full) for window in self._fixed)
            if have < full and (full in ordered or (passes_window and role is not Role.BATCH)):
                longest = (self._longest(least, at, have, limit) for limit in (KEPT_EXCESS, *STRETCH_LIMITS))
                yield (Stretch(size, False, of_rows=False) for size in longest if size)

    def _longest(self, least: Values, at: int, have: int, limit: int) -> MetaTask | None:
        """The task with one axis as long as `limit` allows, if that is longer than `have`."""
        length = self._start[at]
        while length > have:
            if self._fits(values := replaced(least, (at,), length), least, limit):
                return self._meta(values)
            length = halved(length)
        return None

    def _restored(self, least: Values, at: int, cut: list[int]) -> Iterator[Stretch]:
        """Yield the task with one const axis whole, and any one other that it must match."""
        for others in ((), *zip(cut)):
            values = tuple(self._start[i] if i in (at, *others) else value for i, value in enumerate(least))
            if self._declared_excess(values, STRETCH_LIMITS[-1]) <= KEPT_EXCESS and self._keeps_meaning(values):
                yield Stretch(
                    self._meta(values), untied=bool(self._relations(least) - self._relations(values)), of_rows=False
                )
                return

    def _fitted(self, consts: Values, limit: int) -> Values:
        """The longest var axes at which no tensor is further over `limit` than it is at the shortest."""
        least = self._with_consts(self._least, consts)
        if self._excess(least, limit) > KEPT_EXCESS:  # each row meets all of the weights
            limit = min(limit, SMALLEST_LIMIT)
        path = (self._with_consts(values, consts) for values in self._path)
        return next((values for values in path if self._fits(values, least, limit)), least)

    def _fits(self, values: Values, least: Values, limit: int) -> bool:
        if self._declared_excess(values, limit) > self._declared_excess(least, limit):
            return False
        # A loop over an axis makes more results, and they may all be as large as a weight.
        return self._keeps_meaning(values) and self._oversized(values, limit) <= self._oversized(least, limit)

    def _oversized(self, values: Values, limit: int) -> set[int]:
        return {size for size in map(math.prod, self._meta(values).shapes) if size > limit}

    @cached_property
    def _path(self) -> list[Values]:
        """Ever smaller var axes, from the task's own to the least that it can take. The batch goes first."""
        path = [self._start]
        while axes := self._halvable(path[-1]):
            # Without a forward pass to show which axes depend on each other, all keep their proportions.
            chosen = axes[:1] if self._full.forward or self._roles[axes[0]] is Role.BATCH else axes
            path.append(tuple(halved(value) if at in chosen else value for at, value in enumerate(path[-1])))
        if len(path) > 1 and not self._keeps_meaning(path[-1]):
            del path[bisect_left(path, True, 1, key=lambda values: not self._keeps_meaning(values)) :]
            while smaller := next(filter(self._keeps_meaning, self._var_moves(path[-1])), None):
                path.append(smaller)
        return path

    @property
    def _least(self) -> Values:
        return self._path[-1]

    def _halvable(self, values: Values) -> Values:
        axes = (
            at
            for at, role in self._roles.items()
            if values[at] and halved(values[at]) >= (2 if role is Role.BATCH else 3)
        )
        return tuple(sorted(axes, key=lambda at: (self._roles[at] is not Role.BATCH, -values[at])))

    def _var_moves(self, values: Values) -> Iterator[Values]:
        """Yield the ways to halve var axes that depend on each other, as a length and its number of tiles do."""
        axes = self._halvable(values)
        for count in range(1, min(len(axes), MAX_TOGETHER) + 1):
            for chosen in combinations(axes, count):
                for half in (halved, lambda size: size // 2, lambda size: (size + 1) // 2)[: 1 if count == 1 else 3]:
                    yield tuple(half(value) if at in chosen else value for at, value in enumerate(values))

    def _fewer_consts(self, limit: int) -> Values:
        """Halve const axes until the tensors meet `limit`, or the reference takes no more."""
        if limit not in self._shrunk_consts:
            # To save runs, a set of axes that could be halved once is first trusted to halve again.
            values = self._halve_consts(limit, trusting=True)
            self._shrunk_consts[limit] = values if self._keeps_meaning(values) else self._halve_consts(limit, False)
        return self._shrunk_consts[limit]

    def _halve_consts(self, limit: int, trusting: bool) -> Values:
        values, taken, refused = self._least, set[Values](), set[Values]()
        while len(refused) < MAX_FAILURES and (move := self._best_move(values, limit, refused)):
            axes, smaller = move
            if (trusting and axes in taken) or self._keeps_meaning(smaller):
                values, taken = smaller, taken | {axes}
            elif self._keeps_meaning(values):
                refused.add(axes)
            else:
                break
        return values

    def _best_move(self, values: Values, limit: int, refused: set[Values]) -> tuple[Values, Values] | None:
        """The fewest and longest const axes that are worth halving, if possible without breaking `_relations`."""
        axes = [at for at in self._consts if values[at] and _half(values[at]) >= _floor(self._start[at])]
        excess, relations, fallback = self._declared_excess(values, limit), self._relations(values), None
        for count in range(1, MAX_TOGETHER + 1) if excess else ():
            moves = []
            for chosen in set(combinations(axes, count)) - refused:
                smaller = tuple(_half(value) if at in chosen else value for at, value in enumerate(values))
                if (left := self._declared_excess(smaller, limit)) <= (1 - LEAST_GAIN) * excess:
                    rank = -max(values[at] for at in chosen), left
                    moves.append((not relations <= self._relations(smaller), rank, chosen, smaller))
            if moves and not (best := min(moves))[0]:
                return best[2:]
            fallback = fallback or (min(moves)[2:] if moves else None)
        return fallback if self._meta(self._least).forward else None  # only a forward pass can show that it is safe

    def _relations(self, values: Values) -> set[tuple[str, ...]]:
        """The const axes that equal another or a product of two, as a hidden size is heads times their size."""
        sizes = {name: size for name in self._signature.const if (size := self._given(values)[name]) > 1}
        equal = {(a, b) for a, b in combinations(sizes, 2) if sizes[a] == sizes[b]}
        return equal | {(a, b, c) for a, b, c in permutations(sizes, 3) if sizes[a] == sizes[b] * sizes[c]}

    def _given(self, values: Values) -> dict[str, int]:
        return {**self._constants, **dict(zip(self._names, values, strict=True))}

    def _declared(self, values: Values) -> list[tuple[int, ...]] | None:
        """The shapes of the inputs and outputs by the definition, or None if an axis has no value."""
        try:
            axes = self._signature.axes(self._given(values))
        except ValueError:
            return None
        inputs = (tensor for tensor in self._signature.inputs.values() if tensor.shape is not None)
        return [tensor.sizes(axes) for tensor in (*inputs, *self._signature.outputs.values())]

    def _declared_excess(self, values: Values, limit: int) -> float:
        shapes = self._declared(values)
        return math.inf if shapes is None else sum(max(math.prod(shape) - limit, 0) for shape in shapes)

    def _keeps_meaning(self, values: Values) -> bool:
        """Whether the task still runs, and its tensors still have the shapes that the definition declares."""
        if values == self._start:
            return True
        if not (declared := self._declared(values)) or not super()._keeps_meaning(values):
            return False
        meta, anchor = self._meta(values), self._with_consts(values, self._start)
        if not meta.forward and (whole := self._meta_tasks.get(anchor)) and whole.forward:
            return False
        before = zip(_shapes(self._full), self._declared(self._start) or (), strict=False)
        after = zip(_shapes(meta), declared, strict=False)
        return all(a == b for (old, was), (a, b) in zip(before, after, strict=False) if old == was)

    def _meta(self, values: Values) -> MetaTask:
        return self._meta_task(values) or self._full

    def _with_consts(self, values: Values, consts: Values) -> Values:
        return tuple(value if at in self._roles else consts[at] for at, value in enumerate(values))

    @cached_property
    def _stored(self) -> bool:
        """Whether a file holds indices or lengths, which fit only the sizes that they were stored for."""
        files = (name for name in self._signature.given if KEY_SEPARATOR in str(self._constants.get(name)))
        return any("int" in self._signature.inputs[name].dtype for name in files)

    @cached_property
    def _sizing(self) -> set[str]:
        """The axes that some input's or output's shape depends on."""
        signature = self._signature
        names = {axis for tensor in (*signature.inputs.values(), *signature.outputs.values()) for axis in tensor.axes}
        for name in reversed(signature.expr):
            names |= expressions.names_in(signature.expr[name]) if name in names else set()
        return names

    @cached_property
    def _roles(self) -> dict[int, Role]:
        """The var axes, by their literal's index."""
        var = ((at, name) for at, name in enumerate(self._names) if name in self._signature.var and not self._stored)
        return {at: Role.BATCH if _BATCH.search(name) else Role.ROWS for at, name in var}

    @cached_property
    def _consts(self) -> list[int]:
        """The const axes that may shrink: those that `run` takes from its inputs, or could take from them."""
        readable = {name: size for name, size in self._fixed_axes.items() if name in self._signature.readable}
        written = numbers_in_run(self._full.task.source, readable)
        free = [
            at
            for at, name in enumerate(self._names)
            if name in self._signature.const and not (self._stored or is_among(self._start[at], written))
            if name in self._sizing or not (is_setting(name) or _SETTING.search(name))
        ]
        return sorted(sorted(free, key=lambda at: -self._start[at])[:MAX_CONSTS])

    @cached_property
    def _fixed(self) -> set[int]:
        windows = (self._constants[name] for name in self._signature.const if re.search("window|chunk", name))
        written = (size for size in numbers_in_run(self._full.task.source, {}) if isinstance(size, int))
        return {size for size in (*windows, *written) if size >= SMALLEST_WINDOW}

    @cached_property
    def _fixed_axes(self) -> dict[str, int]:
        return self._signature.fixed_axes(self._constants)

    @cached_property
    def _restatements(self) -> list[SizeLiteral]:
        return [
            found for found in restatements(self._full.task.source, self._fixed_axes) if found not in self._literals
        ]

    def _source(self, values: Values) -> str:
        """The task's source at these values. Where the reference repeats an axis by name, that number follows it."""
        axes, again = self._signature.axes(self._given(values)), self._restatements
        return with_values(self._full.task.source, [*self._literals, *again], [*values, *(axes[r.name] for r in again)])

    @cached_property
    def _groupings(self) -> list[tuple[int, int]]:
        return []


def _half(size: int) -> int:
    """Exactly half where there is one, so that const axes stay multiples of each other."""
    return halved(size) if size % 2 else size // 2


def _floor(size: int) -> int:
    """The least that a const axis shrinks to. A long one stays a whole tile of a matrix product."""
    return 32 if size > 256 else 16 if size >= 64 else 2


def _shapes(meta: MetaTask) -> list[tuple[int, ...]]:
    return [*meta.input_shapes, *(output.shape for output in (meta.forward.outputs if meta.forward else ()))]

"""Resizes a task. Each change to its constants is tried on meta tensors, and kept if the task's meaning holds.

Sizes are halved in turn, so proportions last as long as they can, and so do a size's odd factor and its multiples of a
tile. The batch shrinks first, then the extent of an image, and the sizes of weights last.
"""

import random
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import product

from kernelgym.config import GraderConfig
from kernelgym.errors import TaskError
from kernelgym.grader.meta_task import MetaTask
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from kernelgym.tasks.size_literals import find_integers, find_size_literals, with_values

FLOORS = (128, 64, 32, 16, 8, 4, 2)  # no size goes under one of these while another can still be halved
# The length that one size keeps, and the limit for the rest, in order of preference.
STRETCHES = ((2**19, 2**18), (2**13, 2**15), (2**8, 2**13))
# For a size that must reach a certain length: the limits for the rest, and the most that any tensor may then have.
REACH_LIMITS, MAX_REACH = (2**18, 2**15, 2**12), 2**23
SMALLEST_WINDOW = 16
GROUP = 16  # the members that a group or head keeps, while the floor allows
_COUNTS_GROUPS = re.compile(r"groups?$|heads?$", re.IGNORECASE)
_FOLLOWS = re.compile(r"channels|classes|vocab|embed|high|randint", re.IGNORECASE)
Values = tuple[int, ...]


class Role(IntEnum):
    """What a size counts. The value divides the floor in `FLOORS`, so a size with a higher value shrinks further."""

    FEATURES = 1
    EXTENT = 4
    ROWS = 8
    BATCH = 64


@dataclass(frozen=True)
class Stretch:
    """A shrunk task in which one size stays long, so that it spans several of a kernel's tiles."""

    size: MetaTask
    untied: bool  # two sizes that the task has equal differ here
    of_rows: bool  # the long one counts rows or samples, which are mostly independent


class Sizes:
    """Finds other sizes for one task, by changing the size literals in its source."""

    def __init__(self, full: MetaTask, config: GraderConfig, seed: int, long_rows: bool = False) -> None:
        self._first = (Role.BATCH, Role.ROWS) if long_rows else (Role.BATCH,)
        self._full, self._config, self._seed = full, config, seed
        self._literals = find_size_literals(full.task.source)
        self._start = tuple(literal.value for literal in self._literals)
        self._meta_tasks: dict[Values, MetaTask | None] = {self._start: full}
        self._found: dict[tuple[int, Values, int], Values] = {}

    def shrunk(self, limit: int) -> MetaTask:
        """The task with at most `limit` elements in each tensor, or as near to that as the task allows."""
        return self._meta_tasks[self._shrink(limit)] or self._full

    def whole(self, limit: int) -> MetaTask | None:
        """The task shrunk only in sizes that no solution may take as fixed, if the task says which those are."""
        return None

    def shorter(self, checked: MetaTask) -> Iterator[MetaTask]:
        """Yield ever smaller tasks that differ from `checked` only in sizes that no solution may take as fixed."""
        return iter(())

    def stretched(self, checked: MetaTask) -> Iterator[Iterator[Stretch]]:
        """For each size that `checked` has shrunk, longest first, yield tasks that shrink the others instead."""
        have = self._values_of(checked)
        for tied in sorted(
            self._ties(()), key=lambda tied: (self._roles[tied[0]] is Role.BATCH, -self._start[tied[0]])
        ):
            if have[tied[0]] < self._start[tied[0]]:
                together = len(tied) == 1 or next(self._stretches(tied, have, False), None)
                yield from (self._stretches(kept, have, not together) for kept in ([tied] if together else zip(tied)))

    def _stretches(self, kept: Values, have: Values, untied: bool) -> Iterator[Stretch]:
        for length, limit in STRETCHES:
            values = self._shrink(limit, kept, length)
            if values[kept[0]] > have[kept[0]] and (meta := self._meta_tasks[values]) and not meta.excess(4 * limit):
                yield Stretch(meta, untied, self._roles[kept[0]] >= Role.ROWS)

    def reaching(self, checked: Sequence[MetaTask]) -> Iterator[Iterator[Stretch]]:
        """For each size that the task needs longer than any of `checked` has it, yield longer tasks, the best first.

        A scan needs its whole length, since a kernel may lose its carry at any point. A size that exceeds one of the
        task's fixed integers must still do so, since that integer may be a window, which would otherwise never apply.
        """
        ordered = self._full.forward.ordered if self._full.forward else frozenset()
        for tied in self._ties(()):
            full, have = self._start[tied[0]], max(self._values_of(size)[tied[0]] for size in checked)
            windows = {min(2 * w, full) for w in self._fixed if w < full and have < min(1.5 * w, full)}
            if self._roles[tied[0]] is Role.BATCH and full not in ordered:
                continue
            halves = {full >> n for n in range(full.bit_length()) if have < full >> n <= REACH_LIMITS[0]}
            if lengths := windows | (halves if full in ordered else set()):
                yield self._reaching(tied, have, sorted(lengths, reverse=True), windows)

    def _reaching(self, tied: Values, have: int, lengths: list[int], windows: set[int]) -> Iterator[Stretch]:
        seen = set()
        for length, kept in product(lengths, dict.fromkeys((tied, *zip(tied)))):
            for limit in REACH_LIMITS:
                values = self._shrink(limit, kept, length)
                if values in seen or values[kept[0]] <= have or not (meta := self._meta_tasks[values]):
                    continue
                # Another size may only happen to be as long as the scan.
                if length in windows or (meta.forward and values[kept[0]] in meta.forward.ordered):
                    seen.add(values)
                    if not meta.excess(MAX_REACH):
                        yield Stretch(meta, kept != tied, of_rows=False)
                elif meta.forward and not meta.forward.ordered & {values[at] for at in tied} and not windows:
                    return

    @cached_property
    def _fixed(self) -> set[int]:
        """The task's integers that keep their values when it is resized."""
        fixed = Counter(find_integers(self._full.task.source)) - Counter(self._start[at] for at in self._roles)
        return {value for value in fixed if value >= SMALLEST_WINDOW}

    def _values_of(self, size: MetaTask) -> Values:
        return next(values for values, meta in self._meta_tasks.items() if meta is size)

    def unseen(self, wanted: int) -> list[MetaTask]:
        """Draw tasks with sizes between half and all of the task's own. Every second draw keeps to multiples of 16."""
        found: dict[Values, MetaTask] = {}
        for attempt in range(4 * wanted):
            draws, values = random.Random(derive_seed(self._seed, self._full.task.hash, attempt)), self._start
            for tied in self._ties(()):
                old, unit = self._start[tied[0]], self._unit(tied[0], 16 if attempt % 2 else 1)
                new = draws.randint(old // 2, old - 1) // unit * unit
                if new >= 2 and self._keeps_meaning(tried := replaced(values, tied, new)):
                    values = tried
            if (meta := self._meta_tasks[values]) and meta.shapes != self._full.shapes:
                found[values] = meta
            if len(found) == wanted:
                break
        return list(found.values())

    def _shrink(self, limit: int, kept: Values = (), length: int = 0) -> Values:
        """Find values for the literals that meet `limit`. The literals in `kept` do not go under `length`."""
        if (limit, kept, length) not in self._found:
            values, ties = self._start, self._ties(kept)
            for floor in FLOORS:
                least = {tied: length if tied == kept else max(floor // self._roles[tied[0]], 2) for tied in ties}
                values = self._halve_in_turn(values, least, kept, floor, limit)
            self._found[limit, kept, length] = values
        return self._found[limit, kept, length]

    def _halve_in_turn(self, values: Values, least: dict[Values, int], kept: Values, floor: int, limit: int) -> Values:
        queue, partners = deque(least), [tied for tied in least if tied != kept]
        while queue and self._excess(values, limit):
            tied = queue.popleft()
            moves = self._moves(values, tied, partners, floor) if halved(values[tied[0]]) >= least[tied] * 3 / 4 else ()
            moves = (move for move in moves if floor == FLOORS[-1] or self._stay_apart(move, partners))
            smaller = next(filter(self._keeps_meaning, moves), None)
            if smaller and self._excess(smaller, limit) < self._excess(values, limit):
                values = smaller
                # The batch goes all the way before anything else does.
                queue.insert(0 if self._roles[tied[0]] in self._first else len(queue), tied)
        return values

    def _moves(self, values: Values, tied: Values, ties: list[Values], floor: int) -> Iterator[Values]:
        """Yield the ways to halve one size: alone, or with another that must match it."""
        old = values[tied[0]]
        smaller = replaced(values, tied, halved(old))
        yield self._regrouped(smaller, floor)
        if not old % 2:
            smaller = replaced(values, tied, old // 2)
            yield self._regrouped(smaller, floor)
        for other in ties:
            if other != tied and values[other[0]] >= 4:
                yield self._regrouped(replaced(smaller, other, values[other[0]] // 2), floor)

    def _regrouped(self, values: Values, floor: int) -> Values:
        """Use fewer groups to keep each group large, since GroupNorm over one or two channels is another operator."""
        for groups, members in self._groupings:
            least = min(self._start[members] // self._start[groups], GROUP, max(floor, 4))
            while values[members] < least * values[groups] and values[groups] >= 4 and not values[groups] % 2:
                values = replaced(values, (groups,), values[groups] // 2)
        return values

    def _stay_apart(self, values: Values, ties: list[Values]) -> bool:
        """Whether different sizes still differ. Equal ones would hide a kernel that mixes them up."""
        sizes = {(self._roles[at], self._start[at]): values[at] for at, *_ in ties}
        return len({(role, new) for (role, _), new in sizes.items()}) == len(sizes)

    def _keeps_meaning(self, values: Values) -> bool:
        for groups, members in self._groupings:
            if values[members] < min(self._start[members] // self._start[groups], 4) * values[groups]:
                return False
        meta, full = self._meta_task(values), self._full
        if not meta or (full.forward and not meta.forward):
            return False
        # A loop over a sequence gives fewer results, and then only the outputs can be paired.
        pairs = list(zip(meta.shapes, full.shapes, strict=True)) if len(meta.shapes) == len(full.shapes) else []
        if meta.forward and full.forward:
            pairs += [(a.shape, b.shape) for a, b in zip(meta.forward.outputs, full.forward.outputs, strict=False)]
            if len(meta.forward.slack) == len(full.forward.slack):
                pairs.append((meta.forward.slack, full.forward.slack))
            elif len(meta.shapes) == len(full.shapes):
                return False  # a slice of everything takes no operator
        return all(new >= min(old, 2) for shapes in pairs for new, old in zip(*shapes, strict=False))

    def _ties(self, apart: Values) -> list[Values]:
        """Group literals that share a value and a role. They stay equal, since a solution may rely on a square."""
        ties: dict[object, Values] = {}
        for at, role in sorted(
            self._roles.items(), key=lambda item: (item[1] not in self._first, -self._start[item[0]])
        ):
            key = apart if at in apart else (role, self._start[at])
            ties[key] = (*ties.get(key, ()), at)
        return list(ties.values())

    @cached_property
    def _roles(self) -> dict[int, Role]:
        """The role of each literal that affects a shape, by the literal's index."""
        roles, full = {}, self._full
        multiplies = full.forward and full.forward.multiplies_matrices
        grouping = {groups for groups, _ in self._named_groupings}
        for at, value in enumerate(self._start):
            probe = self._meta_task(replaced(self._start, (at,), 2 * value))
            if at not in grouping and not (probe and probe.weight_shapes == full.weight_shapes):
                roles[at] = Role.FEATURES
            elif probe:
                pairs = zip(probe.input_shapes, full.input_shapes, strict=False)
                changed = [
                    (len(a), axis) for a, b in pairs for axis in range(min(len(a), len(b))) if a[axis] != b[axis]
                ]
                if changed:
                    roles[at] = _role(*changed[0], bool(multiplies))
        # A literal that affects no shape follows an equal one: it may bound an index, or be checked against the other.
        features = {self._start[at] for at, role in roles.items() if role is Role.FEATURES}
        unused = (at for at, value in enumerate(self._start) if value in features and at not in grouping)
        return dict.fromkeys((at for at in unused if _FOLLOWS.search(self._literals[at].name)), Role.FEATURES) | roles

    @cached_property
    def _named_groupings(self) -> list[tuple[int, int]]:
        named = [at for at, literal in enumerate(self._literals) if _COUNTS_GROUPS.search(literal.name)]
        return [(g, m) for g in named for m, value in enumerate(self._start) if m != g and not value % self._start[g]]

    @cached_property
    def _groupings(self) -> list[tuple[int, int]]:
        """Pair each count of groups or heads with each size that it must divide."""
        return [(g, m) for g, m in self._named_groupings if g not in self._roles and self._divides(m)]

    def _divides(self, at: int) -> bool:
        probe = self._meta_task(replaced(self._start, (at,), self._start[at] + 1))
        return self._roles.get(at) is Role.FEATURES and not (probe and (probe.forward or not self._full.forward))

    def _unit(self, at: int, tile: int) -> int:
        groups = [self._start[groups] for groups, members in self._groupings if members == at]
        return max(groups, default=tile if self._start[at] >= 4 * tile else 1)

    def _excess(self, values: Values, limit: int) -> int:
        return (self._meta_tasks[values] or self._full).excess(limit)

    def _meta_task(self, values: Values) -> MetaTask | None:
        if values not in self._meta_tasks:
            task = self._full.task
            try:
                resized = Task(task.name, self._source(values), entry_point=task.entry_point)
                self._meta_tasks[values] = MetaTask(resized, self._config, self._seed)
            except TaskError:
                self._meta_tasks[values] = None
        return self._meta_tasks[values]

    def _source(self, values: Values) -> str:
        return with_values(self._full.task.source, self._literals, values)


def _role(rank: int, axis: int, multiplies: bool) -> Role:
    if axis == 0:
        return Role.BATCH if rank > 2 else Role.FEATURES if multiplies or rank == 1 else Role.ROWS
    return Role.EXTENT if rank > 3 else Role.FEATURES


def halved(size: int) -> int:
    """About half. A power of two stays one, an odd size stays odd, and 1000 stays a multiple of 8."""
    power = size & -size
    return size // 2 if power > 1 and size // power <= 3 else (size // power // 2 | 1) * power


def replaced(values: Values, places: Values, value: int) -> Values:
    return tuple(value if at in places else old for at, old in enumerate(values))

"""Generating new tasks at random from the catalogue of operators."""

import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from kernelgym.errors import UserError
from kernelgym.seeds import derive_seed
from kernelgym.tasks.similarity import DuplicateIndex
from kernelgym.tasks.synth.catalogue import CATALOGUE, CHANNELS, NOTHING, Fact, Layout, Operator
from kernelgym.tasks.synth.composition import MAX_PROJECTIONS, Composition
from kernelgym.tasks.synth.scales import Scale, choose_constants, choose_workloads
from kernelgym.tasks.task import Task
from kernelgym.tasks.workloads import LIST_NAME

MAX_REJECTED = 300  # synthesis gives up after this many rejected candidates in a row
LENGTHS = (1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5)
# Each family's sampling weight, if not 1. A family that fits few layouts needs more weight to appear as often.
WEIGHTS = {"activation": 2.5, "arithmetic": 1.5, "matmul": 3, "convolution": 2.5, "attention": 3, "scan": 0.5}
EARLY_REDUCTION = 0.2  # the probability that a reduction is allowed before the last operator
REPEATABLE = ("activation", "arithmetic")  # the families that may come twice in a row


def synthesise(
    seed: int, scale: Scale, usable: Callable[[Task], bool], avoid: Sequence[Task] = (), workloads: int = 0
) -> Iterator[Task]:
    """Yield usable tasks without end. No two have the same operators, and none nearly duplicates one in `avoid`.

    With `workloads`, each task lists that many.
    """
    rng = random.Random(derive_seed(seed, "synth"))
    avoided = DuplicateIndex(avoid)
    seen: set[str] = set()
    rejected: Counter[str] = Counter()
    while rejected.total() < MAX_REJECTED:
        composition = _compose(rng)
        if composition.name in seen:
            rejected["had been tried before"] += 1
            continue
        seen.add(composition.name)
        if not (constants := choose_constants(composition, scale, rng)):
            rejected[f"had no sizes for the {scale} scale"] += 1
        elif not (source := _source(composition, constants, workloads, seed)):
            rejected[f"had too few sizes for {workloads} workloads"] += 1
        elif avoided.nearest(task := Task(composition.name, source)):
            rejected["were too near a task to avoid"] += 1
        elif not usable(task):
            rejected["were unusable"] += 1
        else:
            rejected.clear()
            yield task
    reasons = ", ".join(f"{count} {reason}" for reason, count in rejected.most_common())
    raise UserError(f"Synthesis found no new task in {MAX_REJECTED} candidates: {reasons}.")


def _source(composition: Composition, constants: dict[str, float], workloads: int, seed: int) -> str | None:
    if not workloads:
        return composition.source(constants)
    rng = random.Random(derive_seed(seed, "workloads", composition.name))  # so that the same operators are drawn
    if not (sizes := choose_workloads(composition, constants, workloads, rng)):
        return None
    entries = "".join(f"    {json.dumps(axes)},\n" for axes in sizes)
    return f"{composition.source(constants)}\n\n{LIST_NAME} = [\n{entries}]\n"


def _compose(rng: random.Random) -> Composition:
    """Draw a random sequence of operators, each of which can follow the ones before it."""
    length = rng.choice(LENGTHS)
    first = layout = rng.choice((*CHANNELS, Layout.SEQUENCE, Layout.IMAGE))
    chosen: list[Operator] = []
    facts = NOTHING
    while len(chosen) < length:
        # Little can follow a reduction, so if they often came early, most tasks would end alike.
        may_reduce = len(chosen) == length - 1 or rng.random() < EARLY_REDUCTION
        allowed = (operator for operator in CATALOGUE if may_reduce or operator.to is not Layout.REDUCED)
        fitting = [operator for operator in allowed if _fits(operator, chosen, layout, facts)]
        if not fitting:
            break
        families = list(dict.fromkeys(operator.family for operator in fitting))
        (family,) = rng.choices(families, [WEIGHTS.get(family, 1) for family in families])
        operator = rng.choice([operator for operator in fitting if operator.family == family])
        chosen.append(operator)
        layout, facts = operator.to or layout, facts & operator.keeps | operator.gives
    return Composition(first, chosen)


def _fits(operator: Operator, chosen: list[Operator], layout: Layout, facts: Fact) -> bool:
    if layout not in operator.on or facts & operator.refuses:
        return False
    if chosen and chosen[-1].family == "loss":
        return False
    if chosen and chosen[-1].family == operator.family and operator.family not in REPEATABLE:
        return False
    if operator.projects and sum(earlier.projects for earlier in chosen) == MAX_PROJECTIONS:
        return False
    # The names of a task's attributes and inputs must differ.
    return not any(earlier is operator or set(earlier.inputs) & set(operator.inputs) for earlier in chosen)

"""Evolution: keep the fastest candidate of each behaviour, draw a parent by fitness, and show another beside it."""

from random import Random

from trainers.config import SearchConfig
from trainers.search.tree import Choice, Tree

PRESSURE = 4  # a parent's chance is its speedup to this power


def choose(tree: Tree, config: SearchConfig, rng: Random) -> Choice:
    if not (elites := list({node.behaviour: node for node in reversed(tree.correct)}.values())):
        return Choice()
    (parent,) = rng.choices(elites, [node.speedup**PRESSURE for node in elites])
    others = [node for node in elites if node != parent]
    return Choice(parent, rng.choices(others, [node.speedup for node in others]) if others else ())

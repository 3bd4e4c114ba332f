"""Beam search: improve the fastest few candidates, in turns."""

from collections import Counter
from random import Random

from trainers.config import SearchConfig
from trainers.search.tree import Choice, Tree


def choose(tree: Tree, config: SearchConfig, rng: Random) -> Choice:
    tried = Counter(idea.parent for idea in tree.ideas)
    return Choice(min(tree.correct[: config.width], key=tried.__getitem__, default=None))

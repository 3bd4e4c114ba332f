"""Monte Carlo tree search: descend by UCT on each subtree's best time, and widen a node as its visits grow."""

import math
from collections import Counter, defaultdict
from random import Random

from trainers.config import SearchConfig
from trainers.search.tree import Choice, Node, Tree

WIDENING = 0.5  # a node gets another child while it has fewer than its visits to this power


def choose(tree: Tree, config: SearchConfig, rng: Random) -> Choice:
    """Only a candidate that is faster than its base is a child, so the tree holds steps that were worth taking."""
    if not (fastest := tree.best):
        return Choice()
    children, best, visits = defaultdict[Node | None, list[Node]](list), dict[Node, float](), Counter[Node | None]()
    for node in tree.correct:
        if node.speedup > (base.speedup if (base := tree.base_of(node)) else 0):
            children[base].append(node)
        for above in _path(tree, node):
            best[above] = max(best.get(above, 0), node.speedup / fastest.speedup)
    for idea in tree.ideas:
        visits.update([None, *(_path(tree, idea.parent) if idea.parent else ())])

    def bound(child: Node) -> float:
        return best[child] + config.exploration * math.sqrt(math.log(visits[at] + 1) / (visits[child] + 1))

    at: Node | None = None
    while children[at] and len(children[at]) >= visits[at] ** WIDENING // 2:
        at = max(children[at], key=bound)
    return Choice(at)


def _path(tree: Tree, node: Node) -> list[Node]:
    path = [node]
    while base := tree.base_of(path[-1]):
        path.append(base)
    return path

"""What a report shows of a search: its trees, and its best time against its budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgym.text import code_diff
from trainers.search.tree import Node, Tree

BUDGETS = {"attempts": "Attempts", "tokens": "Tokens written", "seconds": "Seconds"}
MAX_TREES, MAX_ROWS = 24, 300


@dataclass(frozen=True)
class Row:
    """A candidate in a drawn tree."""

    node: Node
    branches: str  # the lines to its left
    on_best_path: bool
    change: str  # its difference from its parent, or "" if it has none


def best_times(trees: Sequence[Tree], budget: str) -> dict[float, float]:
    """The time of all the tasks after each attempt, as a share of the references'. A slower kernel is not used."""
    best, total = dict.fromkeys(trees, 1.0), sum(tree.share for tree in trees) or 1.0
    curve, spent, remaining = {0.0: 1.0}, 0.0, total
    every = {node.id: (node, tree) for tree in trees for node in tree.nodes.values()}
    for node, tree in map(every.__getitem__, sorted(every)):
        spent = {"attempts": spent + bool(node.episode), "tokens": spent + node.tokens}.get(
            budget, max(spent, node.seconds)
        )
        remaining -= tree.share * (1 / best[tree] - 1 / max(best[tree], node.speedup))
        best[tree] = max(best[tree], node.speedup)
        curve[spent] = remaining / total
    return curve


def rows(tree: Tree) -> list[Row]:
    """The candidates in depth-first order. A large tree keeps the path to its best, and then its earliest."""
    path, at = set(), tree.best
    while at:
        path.add(at.id)
        at = tree.parent_of(at)
    shown = path.union(list(tree.nodes)[: max(MAX_ROWS - len(path), 0)])
    children: dict[int | None, list[Node]] = {}
    for node in (node for node in tree.nodes.values() if node.id in shown):
        children.setdefault(node.parent, []).append(node)
    found, waiting = [], [(node, "") for node in reversed(children.get(None, []))]
    while waiting:
        node, above = waiting.pop()
        last = node is children[node.parent][-1]
        parent = tree.parent_of(node)
        change = code_diff(parent.code, node.code, context=2) if parent and parent.code else ""
        found.append(Row(node, above + ("└ " if last else "├ "), node.id in path, change))
        waiting += [(child, above + ("  " if last else "│ ")) for child in reversed(children.get(node.id, []))]
    return found

"""A bandit whose arms pair a behaviour with a hint. It leaves out hints for which the profile shows no headroom."""

import math
from collections import defaultdict
from collections.abc import Callable
from random import Random
from statistics import fmean

from rewards.verdict import Verdict
from trainers.config import SearchConfig
from trainers.search.tree import Choice, Idea, Node, Tree

SATURATED = 0.75  # of a hardware limit
HINTS: dict[str, Callable[[Verdict], bool]] = {
    "Fuse more of the work into fewer kernels.": lambda v: sum(row.calls for row in v.profile) != 1,
    "Move less memory, and read it contiguously.": lambda v: not v.hardware or v.hardware.bandwidth_share < SATURATED,
    "Do less arithmetic, or use faster instructions for it.": lambda v: not v.hardware or v.hardware.bound == "compute",
    "Try other tile sizes, and another split of the work.": lambda v: (v.roofline_score or 0) < 1,
}


def choose(tree: Tree, config: SearchConfig, rng: Random) -> Choice:
    """Choose an arm by its upper confidence bound. An arm that has not been tried starts with its hint's mean."""
    if not (fastest := tree.best):
        return Choice()
    by_arm, by_hint = defaultdict[object, list[float]](list), defaultdict[str, list[float]](list)
    for idea in (ideas := tree.ideas):
        if idea.parent:
            by_arm[idea.parent.behaviour, idea.hint].append(_gain(idea))
            by_hint[idea.hint].append(_gain(idea))

    def bound(arm: tuple[Node, str]) -> float:
        node, hint = arm
        pulls = by_arm[node.behaviour, hint]
        expected = node.speedup / fastest.speedup * (1 + fmean(pulls or by_hint[hint] or [0.5]))
        return expected + config.exploration * math.sqrt(math.log(len(ideas) + 1) / (len(pulls) + 1))

    leaders = {node.behaviour: node for node in reversed(tree.correct)}.values()
    arms = [(node, hint) for node in leaders for hint, has_room in HINTS.items() if has_room(node.verdict)]
    parent, hint = max(rng.sample(arms, len(arms)), key=bound, default=(fastest, ""))
    return Choice(parent, hint=hint)


def _gain(idea: Idea) -> float:
    """The share of its parent's time that an idea saved."""
    return max(1 - idea.parent.speedup / idea.speedup, 0) if idea.parent and idea.speedup else 0.0

"""The tree of one task's candidates, from which a strategy chooses what to improve next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rewards.verdict import Verdict


@dataclass(frozen=True)
class Node:
    """One graded candidate."""

    id: int
    parent: int | None  # the candidate that the policy was asked to improve or to fix
    idea: int  # the id of the attempt that began the work on it, which its further attempts and its repairs share
    code: str
    verdict: Verdict = field(compare=False)
    objection: str | None = None  # why it cannot be delivered, though the grader found it correct
    hint: str = ""  # the advice that its idea began with
    repair: int = 0  # how many repairs its idea had had, with this one
    episode: int = 0  # 0 for a kernel that the search started from
    reply: str = ""
    feedback: str = ""  # as an episode without tools shows it
    tokens: int = 0
    seconds: float = 0.0  # from the start of the search until its verdict

    @property
    def speedup(self) -> float:
        """Its speedup, or 0 unless it could be delivered."""
        return (self.verdict.speedup or 0.0) if self.verdict.correct and not self.objection else 0.0

    @cached_property
    def behaviour(self) -> tuple[int, ...]:
        """A coarse description of how it works: its launches, PyTorch's part in it, and how near the limits it is."""
        verdict = self.verdict
        launches = sum(row.calls for row in verdict.profile if row.custom)
        used = max(verdict.hardware.bandwidth_share, verdict.hardware.compute_share) if verdict.hardware else 0.0
        return min(launches, 4), min(int(3 * (verdict.coverage or 0)), 2), min(int(4 * used), 3)


@dataclass(frozen=True)
class Choice:
    """What a strategy wants the policy to work on. With no `parent`, it starts from the task alone."""

    parent: Node | None = None
    others: Sequence[Node] = ()  # more candidates to show beside the parent
    hint: str = ""


@dataclass(frozen=True)
class Idea:
    """One choice of a strategy, and the attempts that came of it. It has none while it is in progress."""

    parent: Node | None
    hint: str
    nodes: Sequence[Node] = ()

    @property
    def speedup(self) -> float:
        return max((node.speedup for node in self.nodes), default=0.0)


@dataclass(eq=False)
class Tree:
    """A task's candidates. `share` is the part of the whole time that the task has."""

    name: str
    task_hash: str
    share: float
    opening: list[dict[str, str]]  # the task's prompt, without tools
    nodes: dict[int, Node] = field(default_factory=dict)
    pending: list[Choice] = field(default_factory=list)  # the ideas in progress

    @property
    def correct(self) -> list[Node]:
        """The distinct candidates that could be delivered, the fastest first."""
        distinct = {node.code: node for node in reversed(self.nodes.values()) if node.speedup}
        return sorted(distinct.values(), key=lambda node: (-node.speedup, node.id))

    @property
    def best(self) -> Node | None:
        return next(iter(self.correct), None)

    @property
    def ideas(self) -> list[Idea]:
        """Every choice so far, with those in progress last."""
        grouped: dict[int, list[Node]] = {}
        for node in (node for node in self.nodes.values() if node.episode):
            grouped.setdefault(node.idea, []).append(node)
        done = [Idea(self.parent_of(nodes[0]), nodes[0].hint, nodes) for nodes in grouped.values()]
        return done + [Idea(choice.parent, choice.hint) for choice in self.pending]

    def parent_of(self, node: Node) -> Node | None:
        return None if node.parent is None else self.nodes[node.parent]

    def base_of(self, node: Node) -> Node | None:
        """The nearest correct candidate that this one descends from."""
        base = self.parent_of(node)
        while base and not base.speedup:
            base = self.parent_of(base)
        return base

"""Turns a search's trees into cold-start chats."""

from collections.abc import Iterator, Sequence
from typing import Any

from kernelgym.grader.extract import as_reply
from trainers.search.tree import Node, Tree


def improving_edits(tree: Tree, nodes: Sequence[Node], min_gain: float) -> Iterator[dict[str, Any]]:
    """A chat for each candidate that gains on the correct one that it came from. Only its own reply is trained on."""
    for node in nodes:
        if (base := tree.base_of(node)) and node.speedup >= min_gain * base.speedup:
            shown = {"role": "assistant", "content": as_reply(base.code), "weight": 0}
            yield _record(tree, node, [shown, {"role": "user", "content": base.feedback}], node.parent == base.id)


def solutions(tree: Tree, nodes: Sequence[Node]) -> Iterator[dict[str, Any]]:
    """A chat of one turn for each of these candidates."""
    return (_record(tree, node, [], node.parent is None) for node in nodes)


def _record(tree: Tree, node: Node, between: list[dict[str, Any]], direct: bool) -> dict[str, Any]:
    # A reply's prose is kept only if it answers what this chat shows, and not a failure or a hint that it leaves out.
    reply = node.reply if direct and node.reply and not node.hint else as_reply(node.code)
    facts = {"final_speedup": node.speedup, "timing_source": node.verdict.timing_source}
    messages = [*tree.opening, *between, {"role": "assistant", "content": reply}]
    return {"version": 1, "task": tree.name, "task_hash": tree.task_hash, **facts, "messages": messages}

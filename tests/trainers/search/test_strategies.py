"""The strategies, the budget's division and the proof, on trees and verdicts that the tests make up."""

from collections import Counter
from concurrent.futures import Future
from random import Random
from types import SimpleNamespace

import pytest

from kernelgym.config import GraderConfig
from rewards.plugins import PluginError
from rewards.verdict import Hardware, OtherShape, ProfileRow, Status, Verdict
from tests.support.helpers import HONEST, SWISH, solution, task
from trainers.config import SearchConfig
from trainers.report.searches import best_times, rows
from trainers.search import Choice, Node, Tree, strategies
from trainers.search.engine import priority
from trainers.search.objections import objection
from trainers.search.proof import prove


def verdict(speedup, launches=1, **fields):
    profile = (ProfileRow("kernel", True, launches, 1.0),)
    return Verdict(status=Status.CORRECT if speedup else Status.INCORRECT, speedup=speedup, profile=profile, **fields)


def grow(tree, choice, speedup, **fields):
    at = len(tree.nodes) + 1
    parent = choice.parent.id if choice.parent else None
    tree.nodes[at] = Node(
        at, parent, at, f"x = {at}", verdict(speedup, **fields), hint=choice.hint, episode=at, tokens=10
    )
    return tree.nodes[at]


def tree_of(*speedups, share=1.0):
    tree = Tree("t", "h", share, [])
    for speedup in speedups:
        grow(tree, Choice(), speedup)
    return tree


def choose(tree, strategy, seed=0, **settings):
    return strategies.choose(tree, SearchConfig(strategy=strategy, **settings), Random(seed))


@pytest.mark.parametrize("strategy", strategies.STRATEGIES)
def test_each_strategy_climbs_where_only_edits_of_edits_gain(strategy):
    tree, rng = tree_of(), Random(0)
    for seed in range(60):
        choice = choose(tree, strategy, seed)
        assert not choice.parent or choice.parent.speedup
        grow(tree, choice, (choice.parent.speedup if choice.parent else 1) * rng.choice([0, 0.8, 1.3]))
    assert tree.best.speedup > 1.3**4


def test_a_beam_shares_its_work_among_the_fastest_and_counts_what_is_in_progress():
    tree = tree_of(1.1, 3.0, 0, 2.0)
    for _ in range(4):
        tree.pending.append(choose(tree, "beam", width=2))
    assert [choice.parent.speedup for choice in tree.pending] == [3.0, 2.0, 3.0, 2.0]


def test_tree_search_leaves_a_dead_end_which_a_beam_never_does():
    parents = {}
    for strategy in ("beam", "mcts"):
        tree = tree_of(2.0, 1.8)
        for _ in range(20):
            grow(tree, choose(tree, strategy), 0)
        parents[strategy] = {node.parent for node in tree.nodes.values() if node.id > 2}
    assert parents["beam"] == {1} and parents["mcts"] >= {1, 2}


def test_evolution_draws_among_each_behaviours_best_and_shows_another():
    tree = tree_of(2.0, 1.9)
    different = grow(tree, Choice(), 1.6, launches=3)
    choices = [choose(tree, "evolve", seed) for seed in range(200)]
    drawn = Counter(choice.parent.id for choice in choices)
    assert set(drawn) == {1, different.id} and drawn[1] > 2 * drawn[different.id]
    assert all({choice.parent.id, choice.others[0].id} == {1, different.id} for choice in choices)


def test_the_bandit_masks_hints_without_headroom_and_prefers_one_that_pays():
    tree, saturated = tree_of(), Hardware("memory", 1.0, 0.9, 0.0, 0.0)
    grow(tree, Choice(), 1.0, launches=2, hardware=saturated)
    for seed in range(20):
        choice = choose(tree, "bandit", seed)
        grow(
            tree, choice, choice.parent.speedup * (1.5 if "tile" in choice.hint else 1), launches=2, hardware=saturated
        )
    hints = Counter(node.hint.split()[0] for node in tree.nodes.values() if node.hint)
    assert set(hints) == {"Fuse", "Try"} and hints["Try"] > 2 * hints["Fuse"]


def newest(tree, config, rng):
    return next(reversed(tree.nodes.values()), None)


def nonsense(tree, config, rng):
    return 3


def test_a_users_strategy_may_return_a_node():
    assert choose(tree_of(3.0, 0), f"{__name__}:newest").parent.id == 2
    with pytest.raises(PluginError, match="must return a node"):
        choose(tree_of(), f"{__name__}:nonsense")


def test_ideas_are_dealt_by_the_time_that_each_task_still_takes():
    trees = [tree_of(6.0, share=0.6), tree_of(0, share=0.3), tree_of(share=0.001)]
    for _ in range(39):
        max(trees, key=priority).pending.append(Choice())
    assert [len(tree.ideas) for tree in trees] == [10, 30, 1]


def test_the_report_follows_the_time_of_all_tasks():
    tree = tree_of(0.5, 2.0)
    grow(tree, Choice(tree.nodes[1]), 4.0)
    assert best_times([tree, tree_of()], "tokens") == {0: 1, 10: 1, 20: 0.75, 30: 0.625}
    assert [(row.branches, row.node.id, row.on_best_path) for row in rows(tree)] == [
        ("├ ", 1, True),
        ("│ └ ", 3, True),
        ("└ ", 2, False),
    ]


def proved(*seeds):
    """Prove two finalists with a stand-in pool. Each seed has a verdict for each, in order."""
    nodes = [Node(at, None, at, f"{HONEST}x = {at}\n", verdict(9.0)) for at in range(2)]

    def pool_for(seed):
        def submit(task, code, evaluation):
            (future := Future()).set_result(seeds[seed - 1][int(code[-2])])
            return future

        return SimpleNamespace(submit=submit)

    best = prove({SWISH: nodes}, pool_for, GraderConfig())[SWISH][0]
    return (best.node.id, best.verdict.speedup) if best.wins else None


def test_only_a_kernel_that_wins_clearly_on_both_new_seeds_is_proved():
    noisy, clear, fast = (verdict(x, speedup_interval=(x - 0.2, x + 0.2)) for x in (1.1, 1.5, 3.0))
    failed = OtherShape(((3, 5),), Status.INCORRECT, None, "Wrong.")
    assert proved([fast, clear], [clear, fast]) == (0, 1.5)
    assert proved([fast, clear], [verdict(0), clear]) == (1, 1.5)
    assert proved([noisy, clear], [fast, noisy]) is None
    assert proved([verdict(3.0, other_shapes=(failed,)), noisy], [fast, fast]) is None


@pytest.mark.parametrize(
    ("before", "refused"),
    [("n = rows * 50", True), ("n = total", True), ("rows = len(x); n = rows", False), ("n = BLOCK", False)],
)
def test_a_kernel_may_not_depend_on_constants_that_only_the_grader_sets(before, refused):
    constants = "rows = 20\ntotal = rows * 50\nBLOCK = 64"
    sized = task(inputs="torch.randn(rows, 50)", preamble=constants + "\nWORKLOADS = [{'rows': 20}, {'rows': 7}]")
    code = solution(before=before, preamble=constants) + "\ndef get_inputs():\n    return [torch.randn(rows, 50)]\n"
    assert bool(objection(sized, code, verdict(2.0), GraderConfig())) == refused

"""Proves a search's best kernels on inputs and timings that the search never saw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kernelgym.config import GraderConfig
from kernelgym.pool.base import BasePool
from kernelgym.tasks import Task
from rewards.verdict import Verdict
from trainers.search.objections import objection
from trainers.search.tree import Node

FINALISTS = 5


@dataclass(frozen=True)
class Regraded:
    """A finalist and its latest verdict."""

    node: Node
    verdict: Verdict
    objection: str | None

    @property
    def correct(self) -> bool:
        return self.verdict.correct and not self.objection

    @property
    def wins(self) -> bool:
        """Whether all of its speedup's interval is above 1. An estimate has no noise, and so no interval."""
        speedup = self.verdict.speedup or 0.0
        return self.correct and (self.verdict.speedup_interval or (speedup, speedup))[0] > 1


def prove(
    finalists: Mapping[Task, Sequence[Node]], pool_for: Callable[[int], BasePool], config: GraderConfig
) -> dict[Task, list[Regraded]]:
    """Grade each task's finalists under one new seed, and then the best under another. A winner comes first.

    The best of many may owe its place to lucky inputs or timing, and so may the best of the finalists. Only the second
    grading of a winner has had no part in choosing it, so that is the one that is reported.
    """

    def regrade(seed: int, wanted: Mapping[Task, Sequence[Node]]) -> dict[Task, list[Regraded]]:
        jobs = [(task, node) for task, nodes in wanted.items() for node in nodes]
        futures = [pool_for(seed).submit(task, node.code, evaluation=True) for task, node in jobs]
        results: dict[Task, list[Regraded]] = {task: [] for task in wanted}
        for (task, node), future in zip(jobs, futures, strict=True):
            verdict = future.result()
            results[task].append(Regraded(node, verdict, objection(task, node.code, verdict, config)))
        return results

    first = {task: sorted(results, key=_rank) for task, results in regrade(1, finalists).items()}
    waiting = {task: [one.node for one in results if one.wins] for task, results in first.items()}
    final = {task: [one for one in results if not one.wins] for task, results in first.items()}
    while waiting := {task: nodes for task, nodes in waiting.items() if nodes}:
        for task, (result,) in regrade(2, {task: [nodes.pop(0)] for task, nodes in waiting.items()}).items():
            final[task].append(result)
            if result.wins:
                waiting[task].clear()
    return {task: sorted(results, key=_rank) for task, results in final.items()}


def describe(verdict: Verdict) -> str:
    baseline = "torch.compile" if verdict.baseline == "compile" else "eager PyTorch"
    scope = ", forward and backward" * verdict.backward + ", in training mode" * verdict.training_mode
    scope += f", over {len(verdict.workloads)} workloads" * (len(verdict.workloads) > 1)
    interval = ", 95% interval {:.2f}x to {:.2f}x".format(*verdict.speedup_interval) if verdict.speedup_interval else ""
    return f"{verdict.speedup:.2f}x as fast as {baseline}{scope} ({verdict.timing_source}, {verdict.gpu}{interval})"


def _rank(result: Regraded) -> tuple[bool, float]:
    return not result.wins, -(result.verdict.speedup or 0.0) * result.correct

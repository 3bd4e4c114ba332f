"""The search loop. It gives each free slot an episode, and adds what comes back to the trees."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random

from kernelgym.seeds import derive_seed
from kernelgym.text import printable
from rewards.verdict import Status
from trainers.rl.envs import probe_env
from trainers.rl.rollout import Rollout
from trainers.rl.scores import facts_of
from trainers.run.episodes import append_episodes
from trainers.run.infra_errors import InfraErrorLimit
from trainers.run.metrics import episode_metrics, prefixed
from trainers.run.monitor import Monitor
from trainers.search import strategies
from trainers.search.memory import Memory
from trainers.search.objections import objection
from trainers.search.openings import opening
from trainers.search.plan import SearchPlan
from trainers.search.proof import describe
from trainers.search.tree import Choice, Node, Tree
from trainers.search.tree_file import add_node
from trainers.types import Episode

MAX_EMPTY = 32  # episodes in a row that give no candidate


@dataclass(frozen=True, eq=False)
class Expansion:
    """An episode that has been decided on."""

    number: int
    tree: Tree
    choice: Choice
    turns: int
    repairs: Node | None = None  # the failed candidate whose idea it goes on with


class Search:
    """Spends one budget on some trees.

    With `search.rounds`, a round's episodes start together. Otherwise a slot is filled as soon as it is free, so the
    policy writes while the grader works.
    """

    def __init__(
        self, plan: SearchPlan, trees: Sequence[Tree], rollout: Rollout, memory: Memory, monitor: Monitor
    ) -> None:
        self._plan, self._config, self._search = plan, plan.config, plan.config.search
        self._trees, self._memory, self._monitor = list(trees), memory, monitor
        self._tasks = {task.hash: task for task in plan.tasks}
        self._prompts = probe_env(plan.config, plan.prompts)[1]
        self._rollout = replace(rollout, prompts=plan.prompts.verbatim())
        nodes = [node for tree in trees for node in tree.nodes.values()]
        self._attempts, self._tokens = sum(bool(node.episode) for node in nodes), sum(node.tokens for node in nodes)
        self._started = time.monotonic() - max((node.seconds for node in nodes), default=0.0)
        self._ids = count(max((node.id for node in nodes), default=0) + 1)
        self._numbers = count(max((node.episode for node in nodes), default=0) + 1)
        self._finished, self._empty = len({node.episode for node in nodes} - {0}), 0
        self._round_size = self._config.eval.samples * (len(trees) if self._search.in_rounds else 1)
        self._round: list[Episode] = []
        self._too_long: set[Node] = set()  # candidates whose prompts have left no room for a reply
        self._running: dict[asyncio.Task[list[Episode]], list[Expansion]] = {}
        self._errors = InfraErrorLimit(self._config.train.max_infra_share, self._round_size)

    async def run(self) -> None:
        if self._is_spent() or self._attempts >= (self._search.attempts or math.inf):
            self._monitor.say("The budget is spent already. Raise it to search further.")
        try:
            while self._fill():
                left = self._search.seconds and max(self._search.seconds - self._seconds, 0)
                done, _ = await asyncio.wait(self._running, timeout=left, return_when=asyncio.FIRST_COMPLETED)
                if not done:
                    break
                for job in [job for job in self._running if job in done]:
                    for expansion, episode in zip(self._running.pop(job), job.result(), strict=True):
                        self._add(expansion, episode)
            self._end_round()
        finally:
            for job in self._running:
                job.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _fill(self) -> bool:
        """Start as many episodes as the slots and the budgets allow. Return whether any is running."""
        together = self._rollout.cohort != 1  # an engine that samples in batches, or that shares the grader's GPU
        if self._running and (together or self._search.in_rounds):
            return True
        turns = self._config.eval.turns or (self._config.env.max_turns if self._search.in_rounds else 1)
        running = [expansion for batch in self._running.values() for expansion in batch]
        slots = self._round_size - (self._finished % self._round_size if self._search.in_rounds else len(running))
        if self._search.attempts:
            left = self._search.attempts - self._attempts - sum(expansion.turns for expansion in running)
            turns = max(min(turns, left), 1)
            slots = min(slots, left // turns)
        batch: list[Expansion] = []
        for _ in range(slots if self._trees and not self._is_spent() else 0):
            batch.append(self._next([*running, *batch], turns))
        for some in filter(None, [batch] if together else ([one] for one in batch)):
            self._running[asyncio.create_task(self._play(some))] = some
        return bool(self._running)

    def _is_spent(self) -> bool:
        rounds = self._search.round_limit
        used = (self._tokens, self._search.tokens), (self._seconds, self._search.seconds)
        spent = any(limit and amount >= limit for amount, limit in used)
        return spent or (rounds is not None and self._finished >= rounds * self._round_size)

    def _next(self, running: Sequence[Expansion], turns: int) -> Expansion:
        """Repair a failed idea if one may be, or else have the strategy choose in the tree that has most to gain."""
        number, busy = next(self._numbers), {*(expansion.repairs for expansion in running), *self._too_long}
        for tree in self._trees:
            for last in {node.idea: node for node in tree.nodes.values()}.values():
                if last.code and not last.speedup and last.repair < self._search.repair_limit and last not in busy:
                    return Expansion(number, tree, Choice(last), turns, last)
        tree = max(self._trees, key=priority)
        choice = strategies.choose(tree, self._search, Random(derive_seed(self._config.seed, "choice", number)))
        if not (choice.parent or tree.best):  # a kernel that it was started from is a start even if it fails
            choice = replace(choice, parent=next((node for node in tree.nodes.values() if not node.episode), None))
        choice = Choice() if choice.parent in self._too_long else choice
        tree.pending.append(choice)
        return Expansion(number, tree, choice, turns)

    async def _play(self, batch: Sequence[Expansion]) -> list[Episode]:
        tasks = []
        for one in batch:
            task, parent = self._tasks[one.tree.task_hash], one.choice.parent
            edits = self._memory.recall(one.tree, parent) if parent and parent.speedup else []
            tasks.append(replace(task, prompt=opening(task, one.choice, edits, self._prompts)))
        starts = [one.choice.parent.code if one.choice.parent else "" for one in batch]
        seed = derive_seed(self._config.seed, "optimize", batch[0].number)
        rollout = replace(self._rollout, max_turns=batch[0].turns)
        return await rollout.run(tasks, 1, seed, 0, self._config.eval.top_p, starts)

    def _add(self, expansion: Expansion, episode: Episode) -> None:
        """Store an episode's attempts as a chain below its parent. One that could not be graded costs nothing."""
        tree, parent, earlier = expansion.tree, expansion.choice.parent, expansion.repairs
        if not earlier:
            tree.pending.remove(expansion.choice)
        if parent and not episode.turns:
            self._too_long.add(parent)
        task, idea = self._tasks[tree.task_hash], earlier.idea if earlier else None
        append_episodes(self._plan.folder, f"eval-{self._finished // self._round_size + 1}", [episode])
        for attempt in (attempts := [attempt for attempt in episode.attempts if attempt.verdict.status.scored]):
            verdict, number = attempt.verdict, next(self._ids)
            facts = facts_of(attempt, number)
            node = Node(
                number,
                parent.id if parent else None,
                idea := idea or number,
                facts.code,
                verdict,
                objection(task, facts.code, verdict, self._config.grader),
                earlier.hint if earlier else expansion.choice.hint,
                earlier.repair + 1 if earlier else 0,
                expansion.number,
                "" if episode.tools else facts.reply,
                self._plan.prompts.for_feedback(verdict),
                facts.tokens,
                round(self._seconds, 3),
            )
            add_node(self._plan.folder, tree, parent := node)
            self._memory.note(tree, node)
            self._attempts, self._tokens = self._attempts + 1, self._tokens + max(node.tokens, 1)
        self._note(tree, episode, bool(attempts))

    def _note(self, tree: Tree, episode: Episode, gave_candidate: bool) -> None:
        self._finished, self._empty = self._finished + 1, 0 if gave_candidate else self._empty + 1
        self._round.append(episode)
        self._errors.count([episode])
        broken = next((verdict for verdict in episode.verdicts if verdict.status is Status.TASK_ERROR), None)
        if broken and tree in self._trees:
            self._monitor.say(f"{printable(tree.name)} is left out from here on. {broken.feedback}")
            self._trees.remove(tree)
        if self._empty == MAX_EMPTY and not self._search.in_rounds:
            self._monitor.say(f"{MAX_EMPTY} episodes in a row gave no attempt. Is policy.max_context_tokens too small?")
            self._trees.clear()
        if not self._finished % self._round_size:
            self._end_round()

    def _end_round(self) -> None:
        episodes, self._round = self._round, []
        if not episodes:
            return
        number = -(-self._finished // self._round_size)
        self._monitor.log(number, prefixed("eval", episode_metrics(episodes, self._config.reward)))
        verdicts = [verdict for episode in episodes for verdict in episode.verdicts]
        when = (
            f"Round {number}"
            if self._search.in_rounds
            else f"Attempts {self._attempts - len(verdicts) + 1} to {self._attempts}"
        )
        best = [(tree, node) for tree in self._trees if (node := tree.best)]
        if len(self._tasks) > 1:
            so_far = ", ".join(f"{printable(tree.name)} {node.speedup:.2f}x" for tree, node in best[:8])
            so_far = f" The best so far ({best[0][1].verdict.timing_source}): {so_far}." if best else ""
        else:
            so_far = "".join(f" The best so far is {describe(node.verdict)}." for _, node in best)
        self._monitor.say(
            f"{when}: {sum(v.correct for v in verdicts)} of {len(verdicts)} attempts are correct.{so_far}"
        )


def priority(tree: Tree) -> tuple[bool, float]:
    """By Amdahl's law, the most that a task can still save is the time that it still takes.

    Each task gets one idea first. After that, ideas are dealt out in proportion to that time.
    """
    ideas, remaining = len(tree.ideas), tree.share / max(tree.best.speedup if tree.best else 1, 1)
    return not ideas, remaining / (ideas + 1)

"""A reward function for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from kernelgym.adapters.scorer import Scorer, figures
from kernelgym.errors import InfraError
from kernelgym.tasks.rows import from_rows
from rewards.verdict import Status

Completion = str | Sequence[Mapping[str, Any]]
MAX_LOST_BATCHES = 3  # or a run whose service is gone would go on, and learn nothing


class KernelReward:
    """`settings` are `seed` and the sections `grader`, `pool` and `reward`. Its other public method is `close`."""

    def __init__(self, **settings: Any) -> None:
        self._scorer = Scorer(settings)
        self._lost = 0

    def __call__(
        self, completions: Sequence[Completion], log_metric: Callable[[str, float], None] | None = None, **others: Any
    ) -> list[float | None]:
        """None for what says nothing about the policy: TRL leaves that out of the baseline, and gives no advantage."""
        columns = {name: one for name, one in others.items() if isinstance(one, list) and len(one) == len(completions)}
        rows = [{name: column[at] for name, column in columns.items()} for at in range(len(completions))]
        tasks = [from_rows([("this one", row)], "a row of the data set")[0] for row in rows]
        futures = [self._scorer.pool.submit(task, _text(one)) for task, one in zip(tasks, completions, strict=True)]
        verdicts = [future.result() for future in futures]
        self._lost = self._lost + 1 if {verdict.status for verdict in verdicts} == {Status.INFRA_ERROR} else 0
        if self._lost >= MAX_LOST_BATCHES:
            raise InfraError(f"Nothing in {self._lost} batches in a row could be graded. {verdicts[0].feedback}")
        if log_metric and verdicts:
            for name in figures(verdicts[0]):
                log_metric(f"kernelgym/{name}", fmean(figures(verdict)[name] for verdict in verdicts))
        return list(map(self._scorer.score, verdicts))

    def close(self) -> None:
        self._scorer.pool.close()


def _text(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    replies = [message.get("content") or "" for message in completion if message.get("role") == "assistant"]
    return replies[-1] if replies else ""

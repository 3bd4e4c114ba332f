"""A reward function for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from kernelgym.adapters.scorer import Scorer, metrics_of
from kernelgym.errors import InfraError
from kernelgym.tasks.rows import from_rows
from rewards.verdict import Status

Completion = str | Sequence[Mapping[str, Any]]
MAX_FAILED_BATCHES = 3  # in a row. Without a limit, a run whose service is gone would go on and learn nothing


class KernelReward:
    """A reward function for TRL's `GRPOTrainer`, which grades each completion as a kernel.

    `settings` are `seed` and the config sections `grader`, `pool` and `reward`. Call `close` when training ends.
    """

    def __init__(self, **settings: Any) -> None:
        self._scorer = Scorer(settings)
        self._failures = 0

    def __call__(
        self, completions: Sequence[Completion], log_metric: Callable[[str, float], None] | None = None, **others: Any
    ) -> list[float | None]:
        """Return each completion's score, or None if the task or the grader failed.

        TRL leaves a None out of the baseline, and gives that completion no advantage.
        """
        columns = {name: one for name, one in others.items() if isinstance(one, list) and len(one) == len(completions)}
        rows = [{name: column[at] for name, column in columns.items()} for at in range(len(completions))]
        tasks = [from_rows([("this one", row)], "a row of the data set")[0] for row in rows]
        replies = list(map(_last_reply, completions))
        futures = [self._scorer.pool.submit(task, reply) for task, reply in zip(tasks, replies, strict=True)]
        verdicts = [future.result() for future in futures]
        all_failed = {verdict.status for verdict in verdicts} == {Status.INFRA_ERROR}
        self._failures = self._failures + 1 if all_failed else 0
        if self._failures >= MAX_FAILED_BATCHES:
            raise InfraError(f"Nothing in {self._failures} batches in a row could be graded. {verdicts[0].feedback}")
        if log_metric and verdicts:
            for name in metrics_of(verdicts[0]):
                log_metric(f"kernelgym/{name}", fmean(metrics_of(verdict)[name] for verdict in verdicts))
        tokens = [len(row["completion_ids"]) if "completion_ids" in row else None for row in rows]
        return list(map(self._scorer.score, verdicts, replies, tokens))

    def close(self) -> None:
        self._scorer.pool.close()


def _last_reply(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    replies = [message.get("content") or "" for message in completion if message.get("role") == "assistant"]
    return replies[-1] if replies else ""

"""Tasks as the rows that TRL and verl train on."""

from collections.abc import Mapping
from typing import Any

from kernelgym.config import LocalPoolConfig, validate
from kernelgym.envs.prompts import Prompts
from kernelgym.tasks import TaskSource, load_tasks


def task_dataset(
    tasks: TaskSource = "builtin",
    prompt: str = "default",
    dtype: str | None = None,
    backend: str = "triton",
    *,
    grader: Mapping[str, Any] | None = None,
    pool: Mapping[str, Any] | None = None,
) -> Any:
    """Return the tasks as a `datasets.Dataset` in verl's format, which TRL and `load_tasks` read too.

    Pass the same `grader` and `pool` as the reward function gets, because the prompts say what is graded, and where.
    `dtype` and `backend` are short for those keys of `grader`.
    """
    from datasets import Dataset  # slow to import, and a process that only scores does not need it

    config = validate(LocalPoolConfig, {"grader": {"dtype": dtype, "backend": backend, **(grader or {})}, "pool": pool})
    if grader is None and pool is None:  # nothing says that the rows will be graded on this machine
        prompts = Prompts(prompt, config.grader.dtype, config.grader.backend)
    else:
        prompts = Prompts.under(prompt, config.grader, config.pool)
    return Dataset.from_list(
        [
            {
                "prompt": prompts.opening(task),
                "data_source": "kernelgym",
                "reward_model": {"style": "rule", "ground_truth": task.source},
                "extra_info": {"index": index, "name": task.name, "entry_point": task.entry_point},
            }
            for index, task in enumerate(load_tasks(tasks))
        ]
    )

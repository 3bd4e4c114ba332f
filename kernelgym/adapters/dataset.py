"""Tasks as the rows that TRL and verl train on."""

from typing import Any

from kernelgym.config import GradingConfig, validate
from kernelgym.envs.prompts import Prompts
from kernelgym.tasks import TaskSource, load_tasks


def task_dataset(
    tasks: TaskSource = "builtin", prompt: str = "default", dtype: str | None = None, backend: str = "triton"
) -> Any:
    """Return the tasks as a `datasets.Dataset` in verl's format, which TRL and `load_tasks` read too.

    Pass the same `dtype` and `backend` as the grader gets, because the prompts name them.
    """
    from datasets import Dataset  # slow to import, and a process that only scores does not need it

    grader = validate(GradingConfig, {"grader": {"dtype": dtype, "backend": backend}}).grader
    prompts = Prompts(prompt, grader.dtype, grader.backend)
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

"""Tasks as the rows that TRL and verl train on."""

from typing import Any

from kernelgym.config import GradingConfig, validate
from kernelgym.envs.prompts import Prompts
from kernelgym.tasks import TaskSource, load_tasks


def task_dataset(
    tasks: TaskSource = "builtin", prompt: str = "default", dtype: str | None = None, backend: str = "triton"
) -> Any:
    """A `datasets.Dataset` in verl's format, which `load_tasks` reads too. `dtype` and `backend` are the grader's."""
    from datasets import Dataset  # it takes seconds, and a reward worker has no use for it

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

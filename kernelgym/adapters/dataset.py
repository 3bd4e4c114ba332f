"""Tasks as the rows that TRL and verl train on."""

from typing import Any

from kernelgym.prompts import Prompts
from kernelgym.tasks import TaskSource, load_tasks


def task_dataset(tasks: TaskSource = "builtin", prompt: str = "default", dtype: str | None = None) -> Any:
    """A `datasets.Dataset` in verl's format, which `load_tasks` reads too. The prompt names `dtype`, if given."""
    from datasets import Dataset  # it takes seconds, and a reward worker has no use for it

    prompts = Prompts(prompt, dtype)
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

"""Checking an evaluation's config, and finding its models, tasks and solutions, before the slow start-up."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelgym.config import load_config
from kernelgym.errors import UserError
from kernelgym.files import read_text
from kernelgym.pool.start import check_backend
from kernelgym.tasks import Task, load_tasks
from kernelgym.text import printable
from rewards.scores import check_score
from trainers.config import TINY, AdapterConfig, Config, changed
from trainers.evaluation.languages import choose_backends
from trainers.inference.endpoint import read_key
from trainers.launch.plan import (
    BasePlan,
    check_grader,
    check_installed,
    check_vllm,
    find_model,
    prompts_for,
    run_folder,
    split_tasks,
)
from trainers.rl.envs import probe_env
from trainers.run.checkpoints import Checkpoints
from trainers.run.damage import check_weights
from trainers.run.folder import CONFIG, check_unused
from trainers.run.resume import holds_same_run, latest_run, sets_run_dir
from trainers.types import Job

log = logging.getLogger(__name__)
_KERNELBENCH = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel")
_SUFFIXES = (".py", ".md", ".txt")
_NAMING = "NAME.py, NAME/ANY.py for several, or level_L_problem_ID_sample_S_kernel.py"


@dataclass(frozen=True)
class EvalPlan(BasePlan):
    """The checked inputs of `eval` or `optimize`."""

    tasks: list[Task]
    models: dict[int, str]  # by step, which is 0 for anything but a run's checkpoints
    solutions: dict[str, list[str]] = field(default_factory=dict)  # ready ones, by their task's hash
    solution_files: dict[str, list[str]] = field(default_factory=dict)  # their names
    other_backends: dict[str, str] = field(default_factory=dict)  # by the text of each that the config's cannot grade


def evaluation_config(source: str, overrides: list[str]) -> tuple[Config, str]:
    """Load the config, and return it with the name for its folder. `source` may instead be the first override."""
    path = Path(source).expanduser()
    if "=" in source and not path.is_file():
        return load_config(Config, None, [source, *overrides]), "policy"
    config = load_config(Config, source, overrides)
    if path.name == CONFIG and Checkpoints(path.parent).steps() and not sets_run_dir(overrides):
        config = changed(config, "run", dir=str(path.parent))  # the run may have been moved or copied
    return config, path.stem


def plan_evaluation(config: Config, name: str, resume: bool = False) -> EvalPlan:
    folder = latest_run(f"eval-{name}") if resume and not config.run.dir else run_folder(config, f"eval-{name}")
    if Checkpoints(folder).steps():  # the config is a training run's own
        if config.policy.model == load_config(Config, folder / CONFIG).policy.model:
            config = changed(config, "policy", model=str(folder))
        folder = folder / "eval"
    if config.eval.compile and config.grader.baseline == "eager":
        config = changed(config, "grader", baseline="both")
    config, tasks = for_sampling(config, folder), tasks_to_evaluate(config)
    if config.eval.solutions:
        found = find_solutions(source := Path(config.eval.solutions).expanduser(), tasks)
        solutions = {task: [read_text(source / name, "solution") for name in names] for task, names in found.items()}
        config, others = choose_backends(config, tasks, solutions, found)
    if not (resumed := holds_same_run(config)):
        check_unused(folder)
    prompts = prompts_for(config)
    if config.eval.solutions:
        return EvalPlan(config, prompts, resumed, tasks, {0: ""}, solutions, found, others)
    _compare_with_training(config)
    return EvalPlan(config, prompts, resumed, tasks, models_of(config))


def for_sampling(config: Config, folder: Path) -> Config:
    """Check the config, and clear the settings that only training uses. An adapter is merged to be sampled from."""
    check_score(config.reward, config.grader.baseline)
    check_grader(config)
    check_backend(config.pool, config.grader)
    probe_env(config, prompts_for(config))
    vllm = config.policy.vllm.model_copy(update={"sync": None})
    config = changed(config, "policy", lora=AdapterConfig(), vllm=vllm)
    return changed(changed(config, "train", parallel="ddp"), "run", dir=str(folder))


def tasks_to_evaluate(config: Config) -> list[Task]:
    """Return the tasks that training holds out, or all tasks if it holds none out."""
    if config.tasks.holdout:
        return split_tasks(config)[1]
    return list({task.hash: task for task in load_tasks(config.tasks.eval_source or config.tasks.source)}.values())


def _compare_with_training(config: Config) -> None:
    """Warn if the model was trained with another prompt, or with other tasks held out."""
    model = Path(config.policy.model).expanduser().absolute()
    run = model.parent.parent if model.parent.name == "checkpoints" else model
    if not (run / CONFIG).is_file():
        return
    trained = load_config(Config, run / CONFIG)
    if trained.env.prompt != config.env.prompt:
        log.warning("Warning: %s trained with env.prompt=%s, not %s.", run, trained.env.prompt, config.env.prompt)
    tasks, ours = trained.tasks, config.tasks
    if ours.holdout and tasks.source == ours.source and (trained.seed != config.seed or tasks.holdout < ours.holdout):
        message = "Warning: %s may have trained on these tasks. It held out those of seed=%d tasks.holdout=%d."
        log.warning(message, run, trained.seed, tasks.holdout)


def models_of(config: Config) -> dict[int, str]:
    """Return what `policy.model` names, by step."""
    policy = config.policy
    if policy.api.url:
        read_key(policy.api)
        return {0: policy.model}
    if policy.model in (TINY, ""):
        raise UserError("Set policy.model to a model, a checkpoint, or a run's folder for all of its checkpoints.")
    if policy.engine == "vllm":
        check_vllm(policy)
        check_installed(config, Job.TRAIN)
    checkpoints = Checkpoints(Path(policy.model).expanduser())
    if checkpoints.steps() and policy.engine == "vllm" and policy.vllm.urls:
        raise UserError("A running server holds one model. To evaluate a whole run, set policy.vllm.url=null.")
    for step in checkpoints.steps():
        check_weights(checkpoints.path(step))
    return {step: str(checkpoints.path(step)) for step in checkpoints.steps()} or {0: find_model(policy)}


def find_solutions(folder: Path, tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Return the names of the folder's solutions, by the hash of their task."""
    if not folder.is_dir():
        raise UserError(f"eval.solutions is {folder}, which is not a folder.")
    known: defaultdict[object, list[Task]] = defaultdict(list)
    for task in tasks:
        known[task.name].append(task)
        known[task.level, task.id].append(task)
    found, strays = defaultdict(list), []
    for file in sorted([*folder.glob("[!._]*"), *folder.glob("[!._]*/[!.]*")]):
        if file.suffix not in _SUFFIXES or not file.is_file():
            continue
        numbers = _KERNELBENCH.fullmatch(file.stem)
        name = file.stem if file.parent == folder else file.parent.name
        matches = known[(int(numbers[1]), str(int(numbers[2]))) if numbers else name]
        if len(matches) > 1:
            raise UserError(printable(f"{file} could be for any of {len(matches)} tasks. Narrow the task source."))
        if matches:
            found[matches[0].hash].append(str(file.relative_to(folder)))
        else:
            strays.append(printable(str(file.relative_to(folder))))
    if not found:
        raise UserError(f"No file in {folder} is named after one of the {len(tasks)} tasks: {_NAMING}.")
    if strays:
        log.warning("Files that match no task are ignored: %d, such as %s.", len(strays), strays[0])
    if missing := [printable(task.name) for task in tasks if task.hash not in found]:
        log.warning("Tasks with no solution count as failures: %d, such as %s.", len(missing), missing[0])
    return dict(found)

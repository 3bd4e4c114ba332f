"""The commands `eval`, `optimize` and `ablate`."""

from pathlib import Path
from typing import Annotated

import typer

from kernelgym.cli.arguments import Overrides
from kernelgym.errors import UserError
from kernelgym.tasks.sources import one_task
from trainers.cli import ConfigName, prepare_process


def evaluate(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a shipped config's name, if any.")],
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Without run.dir: go on with this config's latest.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check it, print the resolved config, and stop.")] = False,
) -> None:
    """Evaluate a model, an adapter, every checkpoint of a run, an endpoint, or a folder of solutions.

    Example: kernelgym eval eval/kernelbench policy.model=runs/mine/checkpoints/step-300
    """
    from trainers.evaluation.plan import evaluation_config, plan_evaluation
    from trainers.run.folder import dump_config

    prepare_process()
    plan = plan_evaluation(*evaluation_config(config, overrides or []), resume)
    if dry_run:
        print(dump_config(plan.config), f"# {len(plan.tasks)} tasks, {len(plan.models)} models", sep="")
        return

    from trainers.evaluation.run import run_evaluation

    run_evaluation(plan)


def optimize(
    task: Annotated[str, typer.Argument(metavar="TASK", help="A file that defines Model and its inputs.")],
    overrides: Overrides = None,
    config: Annotated[str | None, typer.Option(help="A config with the policy and the grader.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Each has eval.samples episodes, from the best so far.")] = 3,
    out: Annotated[Path | None, typer.Option(help="The file to write.", show_default="NAME_kernel.py")] = None,
) -> None:
    """Refine kernels for one module, and write the best. Exit 1 if none beats it.

    Example: kernelgym optimize my_module.py policy.model=NAME policy.api.url=http://127.0.0.1:8000/v1
    """
    from kernelgym.config import load_config
    from trainers.config import Config
    from trainers.evaluation.plan import plan_search

    prepare_process()
    no_model = [] if config else ["policy.model=''"]  # for the plan's message, which says what it may be
    plan = plan_search(load_config(Config, config, [*no_model, *(overrides or ())]), one_task(task))
    stem = "".join(letter if letter.isalnum() else "_" for letter in plan.tasks[0].name)
    out = out or Path(f"{'_' * stem[:1].isdigit()}{stem}_kernel.py")
    if out.exists() or not out.parent.is_dir():
        problem = "already exists, and is never overwritten" if out.exists() else "is in a folder that does not exist"
        raise UserError(f"{out} {problem}. Choose another with --out.")

    from trainers.search.optimize import run_search

    if not run_search(plan, rounds, out):
        raise typer.Exit(1)


def ablate(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every variant, list the runs, and stop.")] = False,
) -> None:
    """Train a config's variants on several seeds, and compare them. Run it again to go on. Exit 1 if a run failed.

    Example: kernelgym ablate ablations/quickstart ablation.seeds=[0,1]
    """
    from trainers.evaluation.variants import plan_ablation

    prepare_process()
    ablation = plan_ablation(config, overrides or [])
    if dry_run:
        print(*(f"{trial.folder}: {' '.join(trial.overrides) or 'the base'}" for trial in ablation.trials), sep="\n")
        return

    from trainers.evaluation.ablation import run_ablation

    if not run_ablation(ablation):
        raise typer.Exit(1)

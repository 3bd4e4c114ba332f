"""The commands `eval`, `optimize` and `ablate`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kernelgym.cli.arguments import Overrides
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
    task: Annotated[str, typer.Argument(metavar="TASK", help="A task's file, a folder from `capture`, or any source.")],
    overrides: Overrides = None,
    config: Annotated[str | None, typer.Option(help="A config with the policy and the grader.")] = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=0, help="Each has eval.samples episodes, from the best so far.", show_default="3, or a budget"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to write, or a folder for several.", show_default="NAME_kernel.py")
    ] = None,
    start: Annotated[Path | None, typer.Option("--from", help="A kernel to start from, or a folder of them.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the search in run.dir, or the latest.")] = False,
) -> None:
    """Search for faster kernels, and write those that are proved. Exit 1 if none beats its reference.

    Example: kernelgym optimize my_module.py policy.model=NAME policy.api.url=http://127.0.0.1:8000/v1
    """
    from trainers.search.plan import plan_optimize

    prepare_process()
    given = [*(overrides or ()), *[f"search.rounds={rounds}"] * (rounds is not None)]
    plan = plan_optimize(task, config, given, start, out, resume)

    from trainers.launch.pools import Pools
    from trainers.report import write_report
    from trainers.search.optimize import run_search

    with closing(Pools()) as pools:
        results = run_search(plan, pools)
    write_report([plan.folder], report := plan.folder / "report.html")
    print(f"Every attempt is in {plan.folder}, and {report} shows them.")
    if not any(result and result.wins for result in results.values()):
        raise typer.Exit(1)


def ablate(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every variant, list the runs, and stop.")] = False,
) -> None:
    """Train or search with a config's variants on several seeds, and compare them. Exit 1 if a run failed.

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

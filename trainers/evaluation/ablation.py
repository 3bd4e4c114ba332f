"""`kernelgym ablate`: train and evaluate every trial, and compare the variants."""

import json
import logging
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from rich.console import Console

from kernelgym.errors import InfraError, UserError
from rewards.plugins import PluginError
from trainers.evaluation.comparison import Comparison
from trainers.evaluation.plan import plan_evaluation
from trainers.evaluation.run import evaluate
from trainers.evaluation.variants import Ablation, Trial
from trainers.launch.pipeline import train
from trainers.launch.plan import make_plan
from trainers.launch.pools import Pools
from trainers.report import save_figure, write_report
from trainers.run.disk import write_atomically
from trainers.run.folder import ABLATION, METRICS, RESULTS, dump_config
from trainers.run.resume import holds_same_run
from trainers.search.ablation import SUMMARY, run_search_trial
from trainers.types import Job

log = logging.getLogger(__name__)


def run_ablation(ablation: Ablation) -> bool:
    """Run every trial that is not finished, and write the comparison. Returns whether all succeeded."""
    console, folder = Console(highlight=False, markup=False, soft_wrap=True), ablation.base.folder
    write_atomically(folder / ABLATION, dump_config(ablation.base))
    failures: dict[Path, str] = {}
    with closing(Pools()) as pools:
        for _, of_one_seed in groupby(ablation.trials, lambda trial: trial.training.seed):
            # Those that need another pool go last, so that the rest share one, and its verdicts.
            for trial in sorted(of_one_seed, key=lambda trial: trial.training.grader != trial.evaluation.grader):
                console.print(f"\n{trial.variant}, seed {trial.training.seed}", style="bold")
                if failure := _attempt(trial, pools):
                    failures[trial.folder] = failure
                    pools.close()
    comparison = Comparison(of_searches=ablation.base.search.has_budget)
    for trial in ablation.trials:
        evaluation = trial.folder / "eval"
        if trial.folder in failures:
            comparison.add(trial.variant, {}, {})
        elif trial.training.search.has_budget:
            summary = json.loads((trial.folder / SUMMARY).read_text())
            comparison.add(trial.variant, summary["metrics"], summary["conditions"])
        else:
            metrics = json.loads((evaluation / METRICS).read_text().splitlines()[-1])
            comparison.add(trial.variant, metrics, json.loads((evaluation / RESULTS).read_text())["conditions"])
    comparison.write(folder)
    if len(failures) < len(ablation.trials):
        write_report([folder], folder / "report.html")
        save_figure(folder, folder / "results.png")
        comparison.show(console)
    for place, failure in failures.items():
        console.print(f"{place} failed: {failure}", style="red")
    console.print(f"The ablation is in {folder}" + ". The same command tries the failed runs again" * bool(failures))
    return not failures


def _attempt(trial: Trial, pools: Pools) -> str | None:
    """Run one trial, and return the first line of its error if it fails. A failure must not stop the other trials."""
    try:
        _run_trial(trial, pools)
    except Exception as error:
        log.error("It failed: %s", error, exc_info=not isinstance(error, UserError | InfraError | PluginError))
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def _run_trial(trial: Trial, pools: Pools) -> None:
    if (trial.folder / "eval" / RESULTS).exists() or (trial.folder / SUMMARY).exists():
        print("It is finished already.")
        return
    if trial.training.search.has_budget:
        run_search_trial(trial.training, trial.memory, pools)
        return
    if trial.cold_start and not Path(trial.training.policy.model).exists():
        train(make_plan(trial.cold_start, "", Job.TRAIN, holds_same_run(trial.cold_start)), pools, rl=False)
    # Training's own evaluations would be by the variant's grader, and could be taken for the real ones.
    train(replace(make_plan(trial.training, "", Job.TRAIN, holds_same_run(trial.training)), eval_tasks=[]), pools)
    evaluate(plan_evaluation(trial.evaluation, ""), pools)

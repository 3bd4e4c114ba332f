"""An ablation's trial that is a search, and no training run."""

import json
import shutil
from pathlib import Path
from statistics import fmean, geometric_mean

from kernelgym.capture.folder import KERNELS
from rewards.verdict import Status
from trainers.config import Config, changed
from trainers.evaluation.plan import tasks_to_evaluate
from trainers.launch.pools import Pools
from trainers.run.disk import write_atomically
from trainers.run.resume import holds_same_run
from trainers.search.optimize import run_search
from trainers.search.plan import plan_search, targets_in
from trainers.search.tree_file import read_trees

SUMMARY = "search.json"


def own_memory(config: Config) -> Config:
    """Give a trial a memory file beside its folder, so that no variant learns from another."""
    return changed(config, "search", memory=f"{config.folder}-memory.jsonl") if config.search.memory else config


def run_search_trial(config: Config, first_memory: str | None, pools: Pools) -> None:
    if first_memory and (own := Path(config.search.memory or "")) and not own.exists():
        own.parent.mkdir(parents=True, exist_ok=True)
        if (first := Path(first_memory).expanduser()).exists():
            shutil.copyfile(first, own)
    targets = targets_in(config.folder / KERNELS, tasks_to_evaluate(config))
    results = run_search(plan_search(config, targets, holds_same_run(config)), pools).values()
    speedups = [(one.verdict.speedup or 1.0) if one and one.wins else 1.0 for one in results]
    nodes = [node for tree in read_trees(config.folder) for node in tree.nodes.values()]
    metrics = {
        "geomean_speedup": geometric_mean(speedups),
        "correct": fmean(bool(one and one.correct) for one in results),
        "fast@1": fmean(speedup > 1 for speedup in speedups),
        "fast@1.2": fmean(speedup >= 1.2 for speedup in speedups),
        "hack": fmean([node.verdict.status is Status.HACK for node in nodes] or [0]),
        "attempts": len(nodes),
        "tokens": sum(node.tokens for node in nodes),
        "seconds": max((node.seconds for node in nodes), default=0),
    }
    verdict = next((node.verdict for node in nodes if node.speedup), None)
    conditions = {key: getattr(verdict, key) for key in ("device", "gpu", "protocol", "timing_source") if verdict}
    summary = {
        "version": 1,
        "metrics": {f"eval/{key}": value for key, value in metrics.items()},
        "conditions": conditions,
    }
    write_atomically(config.folder / SUMMARY, json.dumps(summary, indent=1))

"""The commands that `trainers` adds to `kernelgym`, through the `kernelgym.commands` entry points.

Each imports what it needs when it runs, which keeps `--help` quick.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgym.cli.arguments import Overrides
from trainers.run.signals import exit_on_sigterm
from trainers.search.tree_file import TREE
from trainers.sft.export import Keep, export_chats
from trainers.types import Job

if TYPE_CHECKING:
    from trainers.launch.plan import Plan

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a shipped config's name.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run in run.dir, or with this config's latest.")]


def train(
    config: ConfigName,
    overrides: Overrides = None,
    resume: Resume = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the resolved config, the GPU plan, and estimates of memory and time."),
    ] = False,
) -> None:
    """Train a policy with multi-turn RL, after a cold start if the config has one.

    Example: kernelgym train quickstart recipe=kevin seed=1 train.steps=20
    """
    plan = _plan(config, overrides, Job.DRY_RUN if dry_run else Job.TRAIN, resume)
    if dry_run:
        from trainers.launch.dry_run import print_plan

        print_plan(plan)
    else:
        from trainers.launch.pipeline import run_training

        run_training(plan)


def sft(config: ConfigName, overrides: Overrides = None, resume: Resume = False) -> None:
    """Run a config's supervised cold start alone.

    Example: kernelgym sft quickstart run.dir=runs/cold-start
    """
    plan = _plan(config, overrides, Job.SFT, resume)

    from trainers.launch.pipeline import run_cold_start

    run_cold_start(plan)


def collect(config: ConfigName, overrides: Overrides = None, resume: Resume = False) -> None:
    """Collect a teacher's episodes on a config's training tasks, from any OpenAI-compatible endpoint.

    Example: kernelgym collect lora-1gpu policy.model=NAME policy.api.url=http://127.0.0.1:8000/v1
    """
    plan = _plan(config, overrides, Job.COLLECT, resume)

    from trainers.sft.collect import run_collection

    run_collection(plan)


def export(
    run: Annotated[Path, typer.Argument(help="A folder from `collect`, `train`, `optimize`, or `eval` of files.")],
    out: Annotated[Path | None, typer.Option(help="The file to write.", show_default="RUN/sft-KEEP.jsonl")] = None,
    keep: Annotated[
        Keep | None,
        typer.Option(
            metavar="FILTER",
            help="best: each task's fastest. concise: its shortest. improving: revisions that gain. all.",
            show_default="best, or improving for a search",
        ),
    ] = None,
    min_speedup: Annotated[float, typer.Option(min=0, help="A chat ends in a correct kernel this fast.")] = 0.0,
    min_gain: Annotated[float, typer.Option(min=1, help="For `improving`: over the best earlier turn.")] = 1.05,
) -> None:
    """Turn a run's episodes into chats for sft.data.

    Example: kernelgym export runs/teacher --keep concise --min-speedup 1.2
    """
    keep = keep or (Keep.IMPROVING if (run / TREE).exists() else Keep.BEST)
    out = out or run / f"sft-{keep}.jsonl"
    written, read = export_chats(run, out, keep, min_speedup, min_gain)
    print(f"Wrote {written} chats from {read} episodes to {out}")


def prepare_process() -> None:
    """Set the environment and the SIGTERM handler that every command needs, before its libraries load."""
    # Hugging Face's libraries report usage unless they are told not to before they load.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # long spins make CPU training crawl when the cores are shared
    exit_on_sigterm()


def _plan(name: str, overrides: list[str] | None, job: Job, resume: bool) -> "Plan":
    from kernelgym.config import load_config
    from trainers.config import Config
    from trainers.launch.plan import make_plan
    from trainers.run.resume import resumed_config

    prepare_process()
    config = load_config(Config, name, overrides or ())
    stem = "collect-" * (job is Job.COLLECT) + Path(name).stem
    stored = resumed_config(config, name, stem, overrides or ()) if resume else None
    return make_plan(stored or config, stem, job, resumed=stored is not None)

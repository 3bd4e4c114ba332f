"""Does the main job run on real input: a pretrained model, real kernels, vLLM, and KernelBench's own tasks?

    python -m benchmarks.main_job KERNELBENCH COLLECTION VERDICTS FOLDER [--kernels N] [KEY=VALUE ...]

KERNELBENCH is a checkout of ScalingIntelligence/KernelBench at 21fbe5a, and COLLECTION one of DeepLink-org/DLBlas at
8cfbfcac. VERDICTS is a CSV of what its authors' GPU said: `task` and `program` (paths in those two) and `gpu` (pass,
mismatch or error). The shortest passes for each training task of `configs/smollm2-kernelbench.yaml` go through `eval`
under `strict`, and `export` makes chats of those that are correct. `train` cold-starts on them and takes its RL steps,
and `eval` then samples the last checkpoint on the held-out tasks. All goes to FOLDER, and a second call goes on where
the first stopped. The overrides go to every command. It fails unless some of RL's kernels are correct and some of its
advantages are not 0.
"""

import argparse
import ast
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import positive, print_table, progress, share
from benchmarks.recorded import Row, read_rows
from kernelgym import load_tasks
from kernelgym.config import load_config
from trainers.config import Config
from trainers.run.checkpoints import Checkpoints
from trainers.run.episodes import StoredEpisode, episode_files, read_episodes

CONFIG = "smollm2-kernelbench"
_INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")


def solution_alone(program: str) -> str:
    """Without comments, and without the collection's copy of the task's input functions and their constants."""
    body = [node for node in ast.parse(program).body if getattr(node, "name", None) not in _INPUT_FUNCTIONS]
    names = (name for node in body for name in ast.walk(node) if isinstance(name, ast.Name))
    used = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    kept = [n for n in body if not isinstance(n, ast.Assign) or any(ast.unparse(name) in used for name in n.targets)]
    return ast.unparse(ast.Module(kept, [])) + "\n"


def write_solutions(rows: Sequence[Row], names: set[str], each: int, folder: Path) -> None:
    passes = defaultdict(set)
    for row in rows:
        if row.passed and row.task.name in names:
            passes[row.task.name].add(solution_alone(row.solution))
    for name, solutions in passes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, solution in enumerate(sorted(solutions, key=lambda text: (len(text), text))[:each]):
            (folder / name / f"{number}.py").write_text(solution)


def kernelgym(*arguments: object) -> None:
    progress(f"\n$ kernelgym {' '.join(map(str, arguments))}")
    if code := subprocess.run([sys.executable, "-m", "kernelgym", *map(str, arguments)], check=False).returncode:
        sys.exit(code)


def stored(run: Path, kind: str) -> dict[int, list[StoredEpisode]]:
    return {step: list(read_episodes(file)) for step, file in episode_files(run, kind).items()}


def describe(stage: str, episodes: Sequence[StoredEpisode]) -> list[str]:
    turns = [turn for episode in episodes for turn in episode.turns]
    credited = [bool(turn.advantage) for turn in turns if turn.advantage is not None]
    verdicts = [verdict for episode in episodes for verdict in episode.verdicts]
    failures = Counter(verdict.status for verdict in verdicts if not verdict.correct)
    causes = ", ".join(f"{status} {count}" for status, count in failures.most_common())
    return [stage, share(verdict.correct for verdict in verdicts), share(credited), causes]


def report(folder: Path) -> None:
    steps, evaluations = stored(folder / "run", "train"), stored(folder / "run", "eval")
    stages = {"The collection's kernels": stored(folder / "kernels", "eval")[0]}
    stages |= {f"RL step {step}": episodes for step, episodes in steps.items()}
    stages |= {f"Held out, after step {step}": episodes for step, episodes in evaluations.items()}
    stages["Held out, by `eval`"] = stored(folder / "held-out", "eval")[0]
    print()
    print_table(["Stage", "Correct turns", "Advantages not 0", "Failures"], (describe(*s) for s in stages.items()))
    turns = [turn for episodes in steps.values() for episode in episodes for turn in episode.turns]
    if not (any(turn.speedup for turn in turns) and any(turn.advantage for turn in turns)):
        sys.exit("RL had nothing to learn from.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "kernelbench", "collection", "verdicts", "folder":
        parser.add_argument(name, type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--kernels", type=positive, default=2, metavar="N", help="for each task (default: 2)")
    args = parser.parse_intermixed_args()
    shipped, folder = load_config(Config, CONFIG).tasks, args.folder.absolute()
    # The config's filters, on the checkout in place of the Hub's copy.
    train, held_out = (f"{args.kernelbench}:{str(s).split(':', 2)[2]}" for s in (shipped.source, shipped.eval_source))
    config = [CONFIG, f"tasks.source={train}", f"tasks.eval_source={held_out}", *args.overrides]
    solutions, chats, run = folder / "solutions", folder / "chats.jsonl", folder / "run"

    if not chats.exists():
        rows = read_rows(args.collection, args.verdicts, args.kernelbench)
        write_solutions(rows, {task.name for task in load_tasks(train)}, args.kernels, solutions)
        kernelgym("eval", *config, "tasks.eval_source=null", f"eval.solutions={solutions}", f"run.dir={folder}/kernels")
        kernelgym("export", folder / "kernels", "--keep", "all", "--out", chats)
    kernelgym("train", *config, f"sft.data={chats}", f"run.dir={run}", *["--resume"] * run.exists())
    last = Checkpoints(run).path(max(Checkpoints(run).steps()))
    kernelgym("eval", *config, f"policy.model={last}", "eval.samples=4", f"run.dir={folder}/held-out")
    report(folder)


if __name__ == "__main__":
    main()

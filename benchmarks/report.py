"""Time the report on a synthetic run of 300 steps of 768 turns, at a real run's sizes."""

import argparse
import json
import os
import random
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from rewards.verdict import Status, Verdict
from trainers.report import write_report

STEPS, EPISODES, TURNS = 300, 256, 3
DISTINCT = 4  # the other steps' files are hard links to these, which keeps the run under 1 GB of disk
PROMPT_TOKENS, REPLY_TOKENS = (2_000, 8_000, 14_000), 4_000
SOLUTIONS = Path(__file__).parents[1] / "tests" / "solutions"


def turn(number: int, sources: list[str], draws: random.Random) -> dict[str, Any]:
    status = draws.choices(list(Status), (50, 20, 3, 10, 10, 1, 3, 1, 1, 1))[0]
    speedup = draws.lognormvariate(0, 0.5) if status is Status.CORRECT else None
    thinking = " ".join(draws.choices(draws.choice(sources).split(), k=1_500))
    return {
        "prompt_ids": draws.choices(range(150_000), k=PROMPT_TOKENS[number]),
        "reply_ids": draws.choices(range(150_000), k=REPLY_TOKENS),
        "logprobs": [-draws.random() for _ in range(REPLY_TOKENS)],
        "stop": "end",
        "observation": draws.choice(sources),
        "reply": f"<think>{thinking}</think>\n```python\n{''.join(draws.sample(sources, 3))}```",
        "verdict": Verdict(status=status, speedup=speedup, device="cuda", timing_source="measured").to_dict(),
    }


def write_run(run: Path) -> None:
    draws, sources = random.Random(0), [path.read_text() for path in sorted(SOLUTIONS.glob("*.py"))]
    files = [run / "episodes" / f"train-{step}.jsonl" for step in range(1, STEPS + 1)]
    files[0].parent.mkdir(parents=True)
    for file in files[:DISTINCT]:
        with file.open("w") as lines:
            for index in range(EPISODES):
                episode = {"version": 1, "task": f"task-{index // 16}", "task_hash": "0", "group": index // 16}
                print(json.dumps(episode | {"turns": [turn(n, sources, draws) for n in range(TURNS)]}), file=lines)
    for index, file in enumerate(files[DISTINCT:]):
        os.link(files[index % DISTINCT], file)
    keys = [f"train/{key}" for key in ("reward", "correct", "fast@1.2", "hack", "entropy", "grad_norm")]
    metrics = ({"step": step} | {key: draws.random() for key in keys} for step in range(1, STEPS + 1))
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="Keep the page here.")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        write_run(run := Path(folder) / "run")
        out = out or run / "report.html"
        wall, cpu = time.perf_counter(), time.process_time()
        write_report([run], out)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        size = sum(file.stat().st_size for file in (run / "episodes").iterdir())
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{size / 1e9:.0f} GB of episodes: {wall:.1f} s ({cpu:.1f} s of CPU), {memory:.0f} MiB of memory,")
        print(f"and a page of {out.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

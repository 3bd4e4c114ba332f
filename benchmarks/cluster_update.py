"""The part of `benchmarks.cluster` that runs on its head: updates on two hosts, beside one process's, as JSON."""

import json
import random
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from kernelgym.config import load_config
from kernelgym.errors import UserError
from trainers.cluster.machines import open_machines
from trainers.config import Config, changed
from trainers.launch.hardware import plan_gpus
from trainers.learner.learner import Learner
from trainers.learner.ranks import OwnProcess, Ranks, open_ranks
from trainers.types import Row

LEARNING_RATE = 1e-3


def two_updates(ranks: Ranks, config: Config, folder: Path) -> list[float]:
    """Train on seeded rows, save the model in `folder`, and return the losses and the gradients' norms."""
    learner, draws, figures = Learner(ranks, config, config.policy.model, config.policy.model), random.Random(0), []
    for _ in range(2):
        ids = [draws.choices(range(200), k=draws.randint(4, 40)) for _ in range(18)]
        rows = list(map(Row, ids[::2], ids[1::2]))
        pairs = zip(rows, learner.score(rows), strict=True)
        metrics = learner.update([replace(r, old_logprobs=s.logprobs, advantage=draws.gauss()) for r, s in pairs])
        figures += [metrics["loss"], metrics["grad_norm"]]
    learner.save(folder)
    return figures


def main(shared: Path, local: Path, *overrides: str) -> None:
    settings = [*overrides, f"run.dir={shared}", f"train.learning_rate={LEARNING_RATE}", "train.micro_batch_tokens=100"]
    config = load_config(Config, "quickstart", settings)
    shared.mkdir()
    results: dict[str, object] = {"refusal": ""}
    alone = two_updates(OwnProcess(), changed(config, "train", parallel="ddp"), shared / "alone")
    expected = load_file(shared / "alone" / "model.safetensors")
    with closing(open_machines(config, plan_gpus(config))) as machines:
        try:
            machines.check(local / "run")
        except UserError as error:
            results["refusal"] = str(error)
        with closing(open_ranks(config, machines)) as ranks:
            for parallel in "ddp", "fsdp":
                figures = two_updates(ranks, changed(config, "train", parallel=parallel), shared / parallel)
                weights = load_file(shared / parallel / "model.safetensors")
                results[parallel] = {
                    "figures": max(abs(ours / theirs - 1) for ours, theirs in zip(figures, alone, strict=True)),
                    "weights": max(float((weights[n] - w).abs().max()) for n, w in expected.items()) / LEARNING_RATE,
                }
    (shared / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])

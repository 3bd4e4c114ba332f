"""The doctor's check of training: a short run through Ray, vLLM and the sharded trainer, in its own process."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelgym.devices.select import local_gpus
from kernelgym.doctor import command
from kernelgym.doctor.findings import Finding, Result

MAX_SECONDS = 1800
_REMEDY = "It needs the package installed with its 'vllm' extra. To see all its output: kernelgym train doctor {}"


def two_steps(overrides: Sequence[str]) -> Finding:
    ranks = 1 if local_gpus() == 1 else 2
    # The tiny policy writes Triton for tasks of one size, whatever the other checks were for.
    others = ("grader.backend=", "grader.device=cpu", "grader.shapes")
    settings = [item for item in overrides if not item.startswith(others)]
    settings[:0] = ["train.processes=1", "train.parallel=ddp"] if ranks == 1 else []
    remedy = _REMEDY.format(" ".join(settings)).strip()
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = command.run("train", "doctor", *settings, f"run.dir={folder}/run", timeout=MAX_SECONDS)
        except subprocess.TimeoutExpired:
            return Finding(Result.FAILED, f"It took over {MAX_SECONDS} seconds", remedy)
        if run.returncode:
            logs = (path.read_text(errors="replace") for path in sorted(Path(folder).rglob("*.log")))
            return Finding(Result.FAILED, run.stderr.strip()[-400:], remedy, "\n".join((run.stdout, *logs, run.stderr)))
        steps = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    steps = [step for step in steps if step["step"]]
    if len(steps) < 2 or not all(step.get("train/grad_norm") for step in steps):
        return Finding(Result.FAILED, "A step had no gradient", remedy, json.dumps(steps))
    gap = max(step["train/logprob_gap"] for step in steps)
    trainer = "FSDP on two ranks" if ranks > 1 else "one rank, as there is one GPU"
    return Finding(Result.OK, f"Ray, vLLM and {trainer}. Sampler and trainer differ by {gap:.1e} in log-probability")

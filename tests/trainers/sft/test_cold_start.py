import json
import signal
from functools import partial

import psutil
import pytest
import torch
from trl import SFTTrainer

from tests.support.killing import lines
from trainers import cli
from trainers.learner.sft_rank import SftJob
from trainers.run.folder import RunFolder

STEP = SFTTrainer.training_step
TWO_RANKS = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


@pytest.fixture
def losses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainers.cli.exit_on_sigterm", lambda: None)
    chats = ([{"role": "user", "content": "ping"}, {"role": "assistant", "content": f"pong {n}"}] for n in range(16))
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    def losses(folder, *overrides, resume=False, optimiser="adamw"):
        settings = "sft.data=chats.jsonl", "sft.epochs=10", "sft.batch_size=2", "sft.chats_per_step=8"
        cli.sft("quickstart", [*settings, f"sft.optimiser={optimiser}", f"run.dir={folder}", *overrides], resume)
        assert list((tmp_path / folder / "checkpoints" / "step-0").glob("*.safetensors"))
        return [line["sft/loss"] for line in lines(tmp_path / folder / "sft-metrics.jsonl")]

    return losses


@pytest.mark.parametrize(
    ("processes", "parallel", "optimiser"),
    [
        (1, "ddp", "adamw"),
        (1, "ddp", "muon"),
        pytest.param(2, "ddp", "muon", marks=[TWO_RANKS, pytest.mark.slow]),
        pytest.param(2, "fsdp", "adamw", marks=[TWO_RANKS, pytest.mark.slow]),
        pytest.param(2, "zero3", "adamw", marks=[TWO_RANKS, pytest.mark.deepspeed]),
    ],
)
def test_a_cold_start_that_is_stopped_equals_one_process_left_alone(
    losses, monkeypatch, processes, parallel, optimiser
):
    losses = partial(losses, optimiser=optimiser)
    alone = losses("alone")
    assert (len(alone), alone[-1] < alone[0] / 2) == (20, True)
    log, steps = RunFolder.log, []

    def stopping(folder, step, *rest):
        steps.append(step)
        if len(steps) == 3:
            # A scheduler signals every process of a job.
            family = psutil.Process().children(recursive=True) if processes > 1 else []
            for process in psutil.Process(), *(p for p in family if p.name().startswith(("ray", "gcs_server"))):
                process.send_signal(signal.SIGTERM)
        log(folder, step, *rest)

    monkeypatch.setattr(RunFolder, "log", stopping)
    with pytest.raises(SystemExit, match="143"):
        losses("stopped", f"train.processes={processes}", f"train.parallel={parallel}")
    assert len(steps) < 20
    assert losses("stopped", resume=True) == pytest.approx(alone, rel=0 if processes == 1 else 1e-3)
    assert steps == list(range(1, 21))


def test_padding_to_a_few_lengths_changes_no_loss(losses, monkeypatch):
    plain, widths = losses("plain", "sft.epochs=1"), set()
    monkeypatch.setattr("trainers.sft.train.SftJob", lambda *fields, pads: SftJob(*fields, pads=True))
    monkeypatch.setattr(SFTTrainer, "training_step", lambda *a: widths.add(a[2]["input_ids"].shape[1]) or STEP(*a))
    assert losses("padded", "sft.epochs=1") == pytest.approx(plain, rel=1e-4)
    assert widths == {128}


def test_an_adapter_is_cold_started_and_then_gone_on_with(losses, tmp_path):
    losses("base", "sft.epochs=1")
    first = losses("adapter", "policy.model=base/checkpoints/step-0", "policy.lora.rank=4", "policy.precision=bf16")
    assert (tmp_path / "adapter" / "checkpoints" / "step-0" / "adapter_config.json").exists()
    for folder, rank in ("further", 4), ("merged", "null"):
        more = losses(folder, "policy.model=adapter/checkpoints/step-0", f"policy.lora.rank={rank}", "sft.epochs=1")
        assert more[0] == pytest.approx(first[-1], rel=0.1) != first[0]

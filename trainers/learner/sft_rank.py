"""One rank's part in the cold start, on TRL's `SFTTrainer`."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.trainer_callback import PrinterCallback
from trl import SFTConfig, SFTTrainer

from kernelgym.errors import InfraError
from kernelgym.seeds import derive_seed
from trainers import hf
from trainers.config import Config
from trainers.learner import weights
from trainers.learner.batches import padded_length
from trainers.learner.muon import Muon
from trainers.learner.parallel import check_master_weights, forget_accelerator, peak_memory_gb, start_accelerator
from trainers.learner.ranks import Listener
from trainers.learner.sharding import DeferredWeights
from trainers.run.checkpoints import COMPLETE, last_complete_step
from trainers.run.disk import make_durable, writing

SMALL_VOCABULARY = 2048
END_ROWS = 4  # on which the probability of the end token is measured


@dataclass(frozen=True)
class SftJob:
    """What each rank needs to know to run the cold start."""

    model: str
    rows: Path
    steps: int
    accumulation: int
    folder: Path  # for `Trainer`'s checkpoints
    context: int
    muon: bool
    pads: bool  # to a few lengths, as on a GPU


class _Arguments(SFTConfig):  # type: ignore[misc]
    @property
    def n_gpu(self) -> int:
        """At most 1. Otherwise one process would spread over the GPUs that serve and grade."""
        return min(int(super().n_gpu), 1)


class _Trainer(SFTTrainer):  # type: ignore[misc]
    tokens = 0  # that this rank has trained on since they were last reported
    pad_within: int | None = None
    deferred: DeferredWeights | None = None

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer` calls this between sharding the model and loading a checkpoint, so the weights go in here."""
        if self.deferred:
            self.deferred.fill(self.accelerator.device)
            self.deferred = None
        return super().create_scheduler(*args, **kwargs)

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.tokens += int(inputs["attention_mask"].sum())
        if self.pad_within:
            width = inputs["input_ids"].shape[1]
            more = 0, padded_length(width, self.pad_within) - width
            # No real token attends to those after it, and a mask of ones keeps the fused attention kernels in use.
            for name, value in ("input_ids", 0), ("attention_mask", 1), ("labels", hf.IGNORED):
                inputs[name] = torch.nn.functional.pad(inputs[name], more, value=value)
        return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Use the model's own loss for a tiny policy on a CPU.

        There, TRL's way of avoiding logits takes 40% of a step.
        """
        small = self.model.config.get_text_config().vocab_size <= SMALL_VOCABULARY
        if not (small and self.args.use_cpu and self.accelerator.num_processes == 1):
            return super().compute_loss(model, inputs, *args, **kwargs)
        # Rows are padded on the right, where a causal model needs no attention mask.
        return model(input_ids=inputs["input_ids"], labels=inputs["labels"], use_cache=False, **kwargs).loss


class SftRank:
    """One rank's model and `SFTTrainer`."""

    def __init__(self, config: Config, job: SftJob) -> None:
        self._job, sft, shards = job, config.sft, config.train.parallel == "fsdp"
        forget_accelerator()  # an earlier stage's settings would change how transformers loads
        self._model = hf.load_trainable(job.model, config.policy, derive_seed(config.seed, "lora"), unread=shards)
        start_accelerator(config, max_grad_norm=1.0, accumulation=job.accumulation, batch_size=sft.batch_size)
        arguments = _Arguments(
            output_dir=str(job.folder),
            seed=config.seed % 2**32,
            max_steps=job.steps,
            per_device_train_batch_size=sft.batch_size,
            gradient_accumulation_steps=job.accumulation,
            learning_rate=sft.learning_rate,
            lr_scheduler_type=sft.schedule,
            warmup_steps=job.steps // 10,
            max_length=None,
            bf16=config.policy.precision == "bf16",
            fp16=config.policy.precision == "fp16",
            gradient_checkpointing=config.policy.gradient_checkpointing,
            use_cpu=not torch.cuda.is_available(),
            ddp_find_unused_parameters=False,
            accelerator_config={
                "use_configured_state": True,
                # Or FSDP would hold the whole gradient on every rank.
                "gradient_accumulation_kwargs": {"sync_each_batch": shards},
            },
            dataloader_pin_memory=False,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_steps=sft.save_every,
            save_total_limit=2,
            report_to="none",
            disable_tqdm=True,
        )
        arguments.deepspeed_plugin = None  # it has made a default one, and accelerate already has ours
        self._rows, tokenizer = Dataset.from_file(str(job.rows)), hf.load_chat(job.model, config.policy).tokenizer
        optimisers = Muon(self._model, sft.learning_rate) if job.muon else None, None
        self._trainer = _Trainer(
            self._model, arguments, train_dataset=self._rows, processing_class=tokenizer, optimizers=optimisers
        )
        self._trainer.pad_within = job.context if job.pads else None
        self._trainer.deferred = DeferredWeights(self._model, hf.DTYPES[config.policy.precision]) if shards else None
        self._trainer.remove_callback(PrinterCallback)

    def train(self, listener: Listener) -> bool:
        """Train to the end. Returns False if it was asked to stop early, in which case it has saved its place."""
        self._trainer.add_callback(_StepCallback(self._trainer, listener))
        step = last_complete_step(self._job.folder)
        with writing(self._job.folder):
            self._trainer.train(str(self._job.folder / f"checkpoint-{step}") if step else None)
        return bool(self._trainer.state.global_step >= self._job.steps)

    @torch.no_grad()
    def end_probability(self) -> float:
        """Return the probability that the model stops where a reply ends, as a geometric mean over a few rows."""
        trainer, losses = self._trainer, []
        trainer.model_wrapped.eval()
        for row in self._rows.select(range(0, len(self._rows), -(-len(self._rows) // END_ROWS))):
            ids = torch.tensor([row["input_ids"]], device=trainer.accelerator.device)
            labels = torch.full_like(ids, hf.IGNORED)
            labels[0, -1] = ids[0, -1]
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
            losses.append(float(trainer.compute_loss(trainer.model_wrapped, inputs)))
        return math.exp(-sum(losses) / len(losses))

    def save(self, folder: Path) -> None:
        with writing(folder):
            weights.save_model(self._model, folder)

    def release(self) -> None:
        self._trainer.accelerator.free_memory()


class _StepCallback(TrainerCallback):
    """Reports each step, stops on request, and marks checkpoints as complete."""

    def __init__(self, trainer: Any, listener: Listener) -> None:
        self._trainer, self._accelerator, self._listener = trainer, trainer.accelerator, listener

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        check_master_weights(self._trainer.optimizer.optimizer)
        self._since = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        told = torch.tensor(float(self._listener.stop.signal is not None), device=self._accelerator.device)
        if self._accelerator.reduce(told).item():  # so that all ranks stop at the same step
            control.should_save = control.should_training_stop = True
        if state.global_step >= state.max_steps:
            control.should_save = False

    def on_log(self, args: Any, state: Any, control: Any, **extra: Any) -> None:
        if (loss := extra["logs"].get("loss")) is None:
            return
        if not math.isfinite(loss):
            raise InfraError(f"The cold start's loss is {loss} at step {state.global_step}. Lower sft.learning_rate.")
        own = torch.tensor([[self._trainer.tokens, peak_memory_gb()]], device=self._accelerator.device)
        tokens, peaks = self._accelerator.gather(own).T.tolist()
        seconds, self._since, self._trainer.tokens = time.monotonic() - self._since, time.monotonic(), 0
        if state.is_world_process_zero:
            costs = {"time/tokens_per_second": sum(tokens) / seconds, "time/peak_memory_gb": max(peaks)}
            self._listener.report(state.global_step, {"sft/loss": loss, "sft/tokens": sum(tokens)} | costs)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._accelerator.wait_for_everyone()
        if state.is_world_process_zero:
            make_durable(checkpoint := Path(args.output_dir, f"checkpoint-{state.global_step}"))
            (checkpoint / COMPLETE).touch()

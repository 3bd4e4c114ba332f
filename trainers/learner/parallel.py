"""Setting accelerate up for DDP, FSDP2 or DeepSpeed. Every use of accelerate's internals is here."""

import os
import resource
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs, DistributedType, fsdp2_prepare_model
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from kernelgym.errors import InfraError
from trainers.config import Config


def forget_accelerator() -> None:
    """Clear the settings that accelerate and transformers keep globally, so that a new stage can set its own."""
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    for name in "ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED":
        os.environ.pop(name, None)


def start_accelerator(config: Config, max_grad_norm: float, accumulation: int = 1, batch_size: int = 1) -> Accelerator:
    """Create an `Accelerator` for `train.parallel`. This sets the global state that a `Trainer` reads too."""
    forget_accelerator()
    parallel, precision = config.train.parallel, config.policy.precision
    options: dict[str, Any] = {"mixed_precision": "no" if precision == "fp32" else precision}
    if parallel == "fsdp":
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            reshard_after_forward=True,
            state_dict_type="SHARDED_STATE_DICT",
        )
    elif parallel != "ddp":
        settings = {
            "zero_optimization": {"stage": int(parallel[-1]), "stage3_gather_16bit_weights_on_model_save": True},
            "train_micro_batch_size_per_gpu": batch_size,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": max_grad_norm,
            "data_types": {"grad_accum_dtype": "fp32"},
        }
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=settings, zero3_init_flag=parallel == "zero3")
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        state = PartialState(cpu=True)
        if parallel == "fsdp":  # accelerate would silently run DDP, though FSDP2 itself shards on a CPU
            state.distributed_type = DistributedType.MULTI_GPU
        elif parallel != "ddp":
            import deepspeed.ops

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
    accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)], **options)
    if on_cpu and precision == "fp16" and not uses_deepspeed(accelerator):  # nor would it scale the loss
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    if (parallel == "fsdp") != accelerator.is_fsdp2 or parallel.startswith("zero") != uses_deepspeed(accelerator):
        raise InfraError(f"train.parallel is '{parallel}', but accelerate chose {accelerator.distributed_type}.")
    return accelerator


def shard_frozen(accelerator: Accelerator, model: Any) -> None:
    """Shard a model that has no optimiser, in the same way as the one that trains."""
    fsdp2_prepare_model(accelerator, model)


def uses_deepspeed(accelerator: Accelerator) -> bool:
    return bool(accelerator.distributed_type == DistributedType.DEEPSPEED)


def master_weights(optimiser: Any) -> list[torch.Tensor]:
    held = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    return held or list(optimiser.fp32_partitioned_groups_flat)  # ZeRO-3 lends them to the optimiser for each step


def check_master_weights(optimiser: Any) -> None:
    """Raise unless the optimiser's weights are float32. At RL's learning rates, most 16-bit ones would never move."""
    if dtypes := {weight.dtype for weight in master_weights(optimiser)} - {torch.float32}:
        raise InfraError(f"The optimiser must hold float32 weights, but has {', '.join(map(str, dtypes))}.")


def peak_memory_gb() -> float:
    """Return the most that GPU tensors took since the last call, or on a CPU the most that this process ever held."""
    if not torch.cuda.is_initialized():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 2**30
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / 2**30

"""Setting accelerate up for DDP, FSDP2 or DeepSpeed. Every use of its internals is here."""

from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs, DistributedType

from kernelgym.errors import InfraError
from trainers.config import Config


def start_accelerator(config: Config, max_grad_norm: float, accumulation: int = 1, batch_size: int = 1) -> Accelerator:
    """It also sets the process's state, from which a `transformers.Trainer` can make its own."""
    AcceleratorState._reset_state(reset_partial_state=True)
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
    accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)], **options)
    if on_cpu and precision == "fp16" and not uses_deepspeed(accelerator):  # nor would it scale the loss
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    if (parallel == "fsdp") != accelerator.is_fsdp2 or parallel.startswith("zero") != uses_deepspeed(accelerator):
        raise InfraError(f"train.parallel is '{parallel}', but accelerate chose {accelerator.distributed_type}.")
    return accelerator


def uses_deepspeed(accelerator: Accelerator) -> bool:
    return bool(accelerator.distributed_type == DistributedType.DEEPSPEED)


def check_master_weights(optimizer: Any) -> None:
    """At RL's learning rates, most 16-bit weights would never move."""
    dtypes = {parameter.dtype for group in optimizer.param_groups for parameter in group["params"]}
    if dtypes - {torch.float32}:
        raise InfraError(f"The optimiser must hold float32 weights, but has {', '.join(map(str, dtypes))}.")

"""Saving, loading and moving the optimiser's state. DDP and FSDP share a format that any number of ranks can read."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from kernelgym.errors import UserError
from trainers.learner.parallel import uses_deepspeed
from trainers.run.checkpoints import OPTIMISER

_SETTINGS = ("lr", "weight_decay")  # the config decides these, not the checkpoint


def save(accelerator: Any, model: Any, optimiser: Any, checkpoint: Path) -> None:
    if uses_deepspeed(accelerator):
        model.save_checkpoint(checkpoint / OPTIMISER, _tag(accelerator), exclude_frozen_parameters=True)
        return
    if not optimiser.optimizer.state:  # every update so far was skipped. Saving would take a step to make a state
        return
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is only one process
        state_dict_saver.save(
            get_optimizer_state_dict(model, optimiser.optimizer), checkpoint_id=checkpoint / OPTIMISER / "torch"
        )


def load(accelerator: Any, model: Any, optimiser: Any, checkpoint: Path) -> bool:
    """Load the optimiser's state. Returns False if the checkpoint has only weights."""
    folder = checkpoint / OPTIMISER
    if not folder.is_dir():
        return False
    if not (folder / _tag(accelerator)).is_dir():
        raise UserError(
            f"The optimiser's state in {folder} was saved under another train.parallel, or under DeepSpeed with "
            "another number of ranks. Resume as it was run, or delete that folder to go on with a new optimiser."
        )
    settings = [{key: group[key] for key in _SETTINGS} for group in optimiser.param_groups]
    if uses_deepspeed(accelerator):
        model.load_checkpoint(folder, _tag(accelerator), load_module_strict=False)
    else:
        state = get_optimizer_state_dict(model, optimiser.optimizer)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            state_dict_loader.load(state, checkpoint_id=folder / "torch")
        set_optimizer_state_dict(model, optimiser.optimizer, state)
    for group, values in zip(optimiser.param_groups, settings, strict=True):
        group.update(values)
    return True


def move(optimiser: Any, device: torch.device) -> None:
    """Move AdamW's two moments. Its step counts are tiny, and stay where its kernel needs them."""
    for state in optimiser.state.values():
        for key in "exp_avg", "exp_avg_sq":
            state[key] = state[key].to(device)


def _tag(accelerator: Any) -> str:
    if uses_deepspeed(accelerator):
        return f"zero{accelerator.deepspeed_plugin.zero_stage}-{accelerator.num_processes}"
    return "torch"

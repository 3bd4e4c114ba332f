"""Loading models and tokenizers with transformers and PEFT, and computing log-probabilities with TRL's fused head."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import datasets
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from trl.trainer import add_fused_lm_head
from trl.trainer.utils import disable_dropout_in_model

from kernelgym.errors import UserError
from trainers.chat import ChatFormat, configure_template
from trainers.config import PolicyConfig
from trainers.learner.packing import pack
from trainers.model_files import base_of
from trainers.types import Row

IGNORED = -100
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def silence_logs() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()


def release_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load policy.model '{name}' as a causal language model: {error}") from None


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError):  # an adapter may come without one
            tokenizer = AutoTokenizer.from_pretrained(base_of(name))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_chat(name: str, config: PolicyConfig) -> ChatFormat:
    with _loading(name):
        model = AutoConfig.from_pretrained(base_of(name))
        try:
            generation = GenerationConfig.from_pretrained(base_of(name))
        except OSError:
            generation = GenerationConfig.from_model_config(model)
    configure_template(tokenizer := load_tokenizer(name), config)
    return ChatFormat(tokenizer, config, max_positions(model), generation.eos_token_id)


def load_model(name: str, dtype: torch.dtype = torch.float32, unread: bool = False) -> Any:
    """Load a model into host memory. An adapter is merged into its base.

    `unread` keeps the files' own type if there is nothing to merge, so that the weights are only mapped into memory.
    """
    with _loading(name):
        whole = base_of(name) == name
        model: Any = AutoModelForCausalLM.from_pretrained(base_of(name), dtype="auto" if unread and whole else dtype)
        return model if whole else PeftModel.from_pretrained(model, name).merge_and_unload()


def load_trainable(name: str, config: PolicyConfig, seed: int, unread: bool = False) -> Any:
    """Load a model for training. The trained weights are float32, and an adapter's frozen base may be 16-bit."""
    lora = config.lora
    if not lora.rank:
        return load_model(name, unread=unread).requires_grad_()
    base = load_model(base_of(name), DTYPES[config.precision], unread)
    with _loading(name), torch.random.fork_rng(devices=[]):
        if base_of(name) != name:
            return PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu")
        torch.default_generator.manual_seed(seed)
        adapter = LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules)  # type: ignore[arg-type]
        return get_peft_model(base, adapter)


def as_stored(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undo what transformers did to these weights as it loaded them, such as stacking a layer's experts."""
    return dict(revert_weight_conversion(model, weights))


def prepare_for_rl(model: Any, temperature: float) -> None:
    """Turn dropout off, and add a head that gives log-probabilities without holding the full logits."""
    disable_dropout_in_model(model)
    inner: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    add_fused_lm_head(inner, temperature=temperature, outputs=("log_probs", "entropy"))
    inner.base_model.register_forward_hook(_keep_replies, with_kwargs=True)


def _keep_replies(backbone: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Keep only the hidden states of reply tokens. On a CPU, TRL's head would compute logits for all positions."""
    if (replies := kwargs.get("reply_positions")) is not None:
        output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, replies)[None]


def max_positions(config: Any) -> int | None:
    """Return the longest sequence that a model takes, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def autocast(device: torch.device, config: PolicyConfig, cache: bool = True) -> AbstractContextManager[Any]:
    """Compute in `policy.precision`. With `cache`, a 16-bit copy of every weight is kept until the block ends."""
    halved = config.precision != "fp32"
    return torch.autocast(
        device.type, DTYPES[config.precision] if halved else None, enabled=halved, cache_enabled=cache
    )


def reply_logprobs(
    model: Any, rows: Sequence[Row], device: torch.device, width: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the log-probability and the entropy at every reply token, with the rows concatenated."""
    width, replies = max(width, *(row.tokens for row in rows)), list[int]()  # the positions that predict their tokens
    sequences: dict[bytes, int] = {}  # each is read once, and a sure policy often repeats itself within a group
    for group in pack(rows):
        start = width * sequences.setdefault(group[-1].ids().tobytes(), len(sequences))
        for row in group:
            replies += range(start + len(row.prompt_ids) - 1, start + row.tokens - 1)
    # Padded on the right, where a causal model needs no attention mask.
    padded = bytearray().join(ids.ljust(width * torch.int32.itemsize, b"\0") for ids in sequences)
    input_ids = torch.frombuffer(padded, dtype=torch.int32).view(-1, width).to(device, torch.long)
    targets = torch.tensor([[token for row in rows for token in row.reply_ids]], device=device)
    positions = torch.tensor(replies, device=device)
    output = model(input_ids=input_ids, shift_labels=targets, reply_positions=positions, fused_lm_head=True)
    return output.log_probs[0].float(), output.entropy[0].float()

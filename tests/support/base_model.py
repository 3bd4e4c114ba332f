"""A small base model with Qwen3's special tokens and real chat templates, and chats to teach it."""

import json
from importlib.resources import files

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

QWEN3, OPENS_THINKING = "qwen3_v2", "qwen3_thinking_2507"


def base_model(folder, template=QWEN3, special_tags=False, tags=("<think>", "</think>")):
    """Like Qwen3's base models, with its special tokens and its template, and `<|endoftext|>` as the only end."""
    letters = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    letters.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    letters.add_tokens([AddedToken(tag, special=special_tags) for tag in tags])
    text = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    text = text.replace("<think>", tags[0]).replace("</think>", tags[1])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<|endoftext|>", chat_template=text)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=len(tokenizer), eos_token_id=256, **sizes, **heads))
    model.generation_config.max_new_tokens = 20
    for part in model, tokenizer:
        part.save_pretrained(folder)
    return str(folder)


def write_chats(path, reply="pong", extra=None, **fields):
    messages = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": reply, **(extra or {})}]
    path.write_text((json.dumps({"messages": messages * (2 if extra else 1), **fields}) + "\n") * 8)
    return f"sft.data={path}"

"""A policy small enough to build and train on a CPU in minutes: a Llama whose tokens are whole lines or more."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import jinja2
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from trainers.types import Chat

_END = "<|end|>"
_SPECIAL = ["<|pad|>", _END, "<|system|>", "<|user|>", "<|assistant|>"]
# A tool call keeps its code as lines. The tools' descriptions are left out, since this model could not read them.
_BODY = (
    "{{ message.content }}{% for call in message.tool_calls %}{{ '<call ' + call.function.name + '>\\n' }}"
    "{% for key, value in call.function.arguments.items() %}{{ '<%s>\\n%s\\n</%s>\\n' | format(key, value, key) }}"
    "{% endfor %}{{ '</call>\\n' }}{% endfor %}"
)
_TEMPLATE = (
    "{% for message in messages %}<|{{ 'user' if message.role == 'tool' else message.role }}|>" + _BODY + "<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_PARSER = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|assistant|>",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<call (?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>\n(?P<value>.*?)\n</(?P=key)>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": _END, "content": "text"},
    },
}
SHAPE: dict[str, Any] = {
    "vocab_size": 900,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,  # vLLM needs heads of at least 32
    "tie_word_embeddings": True,
}


def build_tiny_policy(chats: Sequence[Chat], seed: int) -> tuple[Any, Any]:
    """Return an untrained model, and a tokenizer that is fitted to `chats` but can encode any text."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split("\n", "merged_with_previous"),
            # So that a speedup which the chats lack takes no more tokens than the others. It would shift all after it.
            pre_tokenizers.Split(Regex(r"\d(?=\d?x \()"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    fit = BpeTrainer(
        vocab_size=SHAPE["vocab_size"],
        min_frequency=2,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    body = jinja2.Template(_BODY)
    texts = [body.render(message=m) if "tool_calls" in m else m["content"] for chat in chats for m in chat]
    bpe.train_from_iterator(texts, fit)
    bpe.add_tokens([AddedToken(run, normalized=False) for run in _fixed_runs(texts)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=_END, pad_token=_SPECIAL[0], chat_template=_TEMPLATE, response_template=_PARSER
    )
    settings: dict[str, Any] = {
        **SHAPE,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 2048,
        "initializer_range": 0.06,  # at the usual 0.02, a model this small takes far longer to learn to copy
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return LlamaForCausalLM(LlamaConfig(**settings)), tokenizer


def _fixed_runs(texts: Sequence[str]) -> Iterator[str]:
    """Yield each run of lines that only ever occur together. As one token, such boilerplate costs little to learn."""
    after, before = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for text in dict.fromkeys(texts):
        for first, second in pairwise(["", *re.findall(r"\n*[^\n]+\n?", text), ""]):
            after[first].add(second)
            before[second].add(first)
    joined = {a: b for a, others in after.items() for b in others if a and b and len(others) == len(before[b]) == 1}
    for start in sorted(joined.keys() - joined.values()):
        run = [start]
        while run[-1] in joined:
            run.append(joined[run[-1]])
        yield "".join(run)

"""Chats to token ids and back."""

from typing import Any

from kernelgym.errors import UserError
from trainers.config import PolicyConfig
from trainers.records import Chat

THINK, END_THINK = "<think>", "</think>"


def without_thinking(messages: Chat) -> Chat:
    def answer(reply: str) -> str:
        _, thought, rest = reply.rpartition(END_THINK)
        return "" if rest.lstrip().startswith(THINK) else rest.lstrip() if thought else rest

    return [m | {"content": answer(m["content"])} if m["role"] == "assistant" else m for m in messages]


class ChatFormat:
    def __init__(
        self, tokenizer: Any, config: PolicyConfig, positions: int | None = None, ends: int | list[int] | None = None
    ) -> None:
        """`positions` and `ends` are the model's own limit and end tokens."""
        self.tokenizer, self._config = tokenizer, config
        self.context = min(config.max_context_tokens, positions or config.max_context_tokens)
        self.end_of_turn = self._find_end_of_turn()
        # A model may have several end tokens, and a base model may not list its template's among them.
        stops = (self.end_of_turn, tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends]))
        self.stop_ids = tuple(dict.fromkeys(stop for stop in stops if stop is not None))

    def prompt(self, messages: Chat, enable_thinking: bool | None = None) -> str:
        thinking = self._config.enable_thinking if enable_thinking is None else enable_thinking
        options = {} if thinking is None else {"enable_thinking": thinking}
        messages = messages if self._config.keep_thinking else without_thinking(messages)
        return str(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options))

    def prompt_ids(self, messages: Chat) -> list[int]:
        return self.encode(self.prompt(messages))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def reply_text(self, ids: list[int]) -> str:
        ids = ids[:-1] if ids[-1] in self.stop_ids else ids
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _find_end_of_turn(self) -> int:
        marker = "the end of the reply"
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": marker}]
        after = self.encode(self.tokenizer.apply_chat_template(chat, tokenize=False).rpartition(marker)[2])
        added = self.tokenizer.added_tokens_decoder
        end = next((token for token in after if token in added and added[token].special), self.tokenizer.eos_token_id)
        if end is None:
            raise UserError("The tokenizer of policy.model has no token that ends a reply.")
        return int(end)

"""The chat format that the cold start, RL, evaluation and checkpoints share. It turns chats into ids and back."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from kernelgym.errors import UserError
from kernelgym.files import DATA, read_text
from kernelgym.grader.markup import THINKING_TAGS, any_of, final_answer
from trainers.config import PolicyConfig
from trainers.run.disk import writing
from trainers.tool_calls import add_parser, answers, for_history, parse_reply, show_probe
from trainers.types import Chat, Message, Tools

log = logging.getLogger(__name__)
CHATML, _CHATML_END = "chatml", "<|im_end|>"
_THINKING_DEFAULT = "{%- set enable_thinking = enable_thinking | default(VALUE) %}\n"
_OPEN_THINKING = re.compile(rf"{any_of(THINKING_TAGS)}\s*\Z")


def without_thinking(messages: Chat) -> Chat:
    """Remove the `<think>` part from each reply. A reply that never finished thinking becomes empty."""
    return [_without_thinking(message) if message["role"] == "assistant" else message for message in messages]


def _without_thinking(reply: Message) -> Message:
    parsed = ("reasoning_content", "thinking") if reply.get("tool_calls") else ()
    return {key: value for key, value in reply.items() if key not in parsed} | {
        "content": final_answer(reply["content"])
    }


def open_thinking(prompt: str) -> str:
    """Return the thinking tag, with the space after it, if the prompt ends in one. Otherwise return ""."""
    return opened[0] if (opened := _OPEN_THINKING.search(prompt)) else ""


def read_template(name: str) -> str:
    """Return the Jinja text of the template that `policy.chat_template` names."""
    path = DATA / "chat_templates" / f"{name}.jinja" if name == CHATML else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"policy.chat_template is '{name}', which is neither '{CHATML}' nor a Jinja file.")
    if path.suffix.lower() == ".json":
        raise UserError(f"policy.chat_template takes Jinja. Save the 'chat_template' field of {path} as a .jinja file.")
    if not (template := read_text(path, "chat template")).strip():
        raise UserError(f"The chat template {path} is empty.")
    return template


def configure_template(tokenizer: Any, config: PolicyConfig) -> None:
    """Write the config's choices into the tokenizer's template, so that a checkpoint needs no config to render."""
    if config.chat_template:
        own, tokenizer.chat_template = tokenizer.chat_template, read_template(config.chat_template)
        if config.chat_template == CHATML:
            tokenizer.response_template = json.loads((DATA / "chat_templates" / "chatml.response.json").read_bytes())
        elif own and own != tokenizer.chat_template:  # its parser of tool calls is for its own template
            tokenizer.response_template = None
    if not tokenizer.chat_template:
        raise UserError(f"The tokenizer of policy.model has no chat template. Set policy.chat_template={CHATML}.")
    if config.chat_template == CHATML and _CHATML_END not in tokenizer.get_added_vocab() and tokenizer.eos_token:
        log.warning(
            "The tokenizer has no %s, so turns end with %s. To use the model's own format, set "
            "policy.chat_template=null.",
            _CHATML_END,
            tokenizer.eos_token,
        )
        tokenizer.chat_template = tokenizer.chat_template.replace(_CHATML_END, tokenizer.eos_token)
        tokenizer.response_template["fields"]["content"]["close"] = tokenizer.eos_token
    if config.enable_thinking is not None:
        template = _as_published(tokenizer.get_chat_template())
        tokenizer.chat_template = _THINKING_DEFAULT.replace("VALUE", str(config.enable_thinking).lower()) + template


def _as_published(template: str) -> str:
    for value in "true", "false":
        template = template.removeprefix(_THINKING_DEFAULT.replace("VALUE", value))
    return template


class ChatFormat:
    """A tokenizer with its template, the tokens that end a reply, and the length of the context."""

    def __init__(
        self, tokenizer: Any, config: PolicyConfig, positions: int | None = None, ends: int | list[int] | None = None
    ) -> None:
        """`positions` is the model's own context limit, and `ends` are its own end tokens."""
        self.tokenizer, self._config = tokenizer, config
        self._end_of_call: int | None = None  # the token that ends a reply with tool calls, once tools are required
        self.context = min(config.max_context_tokens, positions or config.max_context_tokens)
        special = {token: str(added) for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        tags = {*THINKING_TAGS, *THINKING_TAGS.values()}
        self._unshown = {token for token, text in special.items() if text not in tags}
        self.end_of_turn = self._find_end_of_turn()
        # A model may have several end tokens, and a base model may not list its template's among them.
        stops = (self.end_of_turn, tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends]))
        self.stop_ids = tuple(dict.fromkeys(stop for stop in stops if stop is not None))

    def require_tools(self) -> None:
        """Raise a `UserError` unless this format can show tool calls and read them."""
        if self._end_of_call is None:
            after_call = self.encode(show_probe(self.tokenizer))
            add_parser(self.tokenizer, _as_published(self.tokenizer.get_chat_template()))
            self._end_of_call = next((token for token in after_call if token in self.stop_ids), self.end_of_turn)

    def read_calls(self, prompt_ids: Sequence[int], reply_ids: Sequence[int], tools: Tools) -> Message | None:
        """Return a whole reply as a message, or None if its calls cannot be read, or shown in the next prompt."""
        if not (message := parse_reply(self.tokenizer, prompt_ids, reply_ids, tools)):
            return None
        if not (calls := message.get("tool_calls")):
            return None if reply_ids[-1] == self._end_of_call != self.end_of_turn else message
        shown = for_history(message, 0)
        try:
            self.prompt([{"role": "user", "content": "?"}, shown, *answers(shown, ["?"] * len(calls))], tools=tools)
        except (UserError, TypeError):  # a template may refuse what the model wrote
            return None
        return message

    def prompt(self, messages: Chat, enable_thinking: bool | None = None, tools: Tools = ()) -> str:
        return self._render(
            self._earlier(messages), add_generation_prompt=True, **self._options(enable_thinking, tools)
        )

    def prompt_ids(self, messages: Chat, tools: Tools = (), earlier_ids: Sequence[int] = ()) -> list[int]:
        """Encode a prompt. If its text goes on from that of `earlier_ids`, it keeps them, however they were sampled."""
        text = self.prompt(messages, tools=tools)
        if earlier_ids and earlier_ids[-1] in self._unshown and text.startswith(seen := self._decode(earlier_ids)):
            # From the last special token on, since some tokenizers put a space before the start of a text.
            rest = self.encode(self._decode(earlier_ids[-1:]) + text[len(seen) :])
            if rest[0] == earlier_ids[-1]:
                return [*earlier_ids, *rest[1:]]
        return self.encode(text)

    def call_ids(self, messages: Chat, reply: Message, enable_thinking: bool | None, tools: Tools) -> list[int] | None:
        """Return what the model must write for a reply with tool calls, or None if the prompt cannot lead to it."""
        prompt, options = self.prompt(messages, enable_thinking, tools), self._options(enable_thinking, tools)
        # The prompt may have closed the thinking already, or opened it for a reply that has none.
        for version in reply, _without_thinking(reply), reply | {"reasoning_content": "\n"}:
            if (text := self._render([*self._earlier(messages), version], **options)).startswith(prompt):
                ids = self.encode(text[len(prompt) :])
                end = next((at for at, token in enumerate(ids) if token in self.stop_ids), None)
                return [*ids, self._end_of_call or self.end_of_turn] if end is None else ids[: end + 1]
        return None

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def reply_text(self, ids: list[int]) -> str:
        """Decode a reply, leaving out all special tokens except the tags around thinking."""
        shown = [token for token in (ids[:-1] if ids[-1] in self.stop_ids else ids) if token not in self._unshown]
        return self._decode(shown)

    def save(self, checkpoint: Path) -> None:
        """Add the template and the end tokens to a saved model, so that `generate` and vLLM stop as a rollout does."""
        file = checkpoint / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        generation.pop("_from_model_config", None)  # or config.json's end token would take the place of these
        generation["eos_token_id"] = self.stop_ids
        if generation.get("max_new_tokens"):  # vLLM takes this as its limit for every request
            generation["max_new_tokens"] = max(generation["max_new_tokens"], self._config.max_reply_tokens)
        if "eos_token" not in self.tokenizer.get_chat_template():  # for a server that has only an adapter's tokenizer
            self.tokenizer.eos_token = self.tokenizer.convert_ids_to_tokens(self.end_of_turn)
        with writing(checkpoint):
            file.write_text(json.dumps(generation, indent=2) + "\n")
            self.tokenizer.save_pretrained(checkpoint)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _earlier(self, messages: Chat) -> Chat:
        return messages if self._config.keep_thinking else without_thinking(messages)

    def _options(self, enable_thinking: bool | None, tools: Tools) -> dict[str, Any]:
        thinking = self._config.enable_thinking if enable_thinking is None else enable_thinking
        if tools:
            self.require_tools()
        return ({} if thinking is None else {"enable_thinking": thinking}) | ({"tools": list(tools)} if tools else {})

    def _render(self, messages: Chat, **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except jinja2.TemplateError as error:
            source = self._config.chat_template or "of policy.model"
            raise UserError(f"The chat template {source} cannot render a chat: {error}") from None

    def _find_end_of_turn(self) -> int:
        marker = "the end of the reply"
        text = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": marker}])
        if marker not in text and self._config.chat_template:
            raise UserError(f"The chat template {self._config.chat_template} does not show the messages' content.")
        after = self.encode(text.rpartition(marker)[2])
        end = next((token for token in after if token in self._unshown), self.tokenizer.eos_token_id)
        if end is None:
            raise UserError("The tokenizer of policy.model has no token that ends a reply.")
        return int(end)

"""A policy over an engine: it applies the chat template and budgets the context."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainers.chat import ChatFormat, open_thinking
from trainers.config import PolicyConfig
from trainers.policies.base import Answer, Completion, Engine, Question, Request
from trainers.records import Chat, Stop

OPENING_TOKENS = 16  # at a prompt's end: enough to spell `<think>` and the space after it


@dataclass(frozen=True)
class TokenPolicy:
    engine: Engine
    chat: ChatFormat
    max_reply_tokens: int
    shares_with_grader: bool = False

    def cohort(self, config: PolicyConfig) -> int | None:
        """How many episodes should go through their turns together."""
        return None if self.shares_with_grader else 1 if config.engine == "vllm" else config.batch_size

    def fits(self, messages: Chat, whole_reply: bool = False) -> bool:
        return len(self.chat.prompt_ids(messages)) + (self.max_reply_tokens if whole_reply else 1) <= self.chat.context

    async def answer(self, questions: Sequence[Question], top_p: float) -> list[Answer | None]:
        requests = list(map(self._request, questions))
        completions = iter(await self.engine.generate(list(filter(None, requests)), top_p))
        return [self._answer(request, next(completions)) if request else None for request in requests]

    async def make_way(self) -> None:
        if self.shares_with_grader:
            await self.engine.sleep()

    def _request(self, question: Question) -> Request | None:
        prompt_ids = self.chat.prompt_ids(question.messages)
        room = min(self.chat.context - len(prompt_ids), self.max_reply_tokens)
        return Request(prompt_ids, room, question.seed, question.episode) if room > 0 else None

    def _answer(self, request: Request, completion: Completion) -> Answer:
        limit = Stop.LENGTH if request.max_tokens == self.max_reply_tokens else Stop.CONTEXT
        text, stop = self.chat.reply_text(completion.ids), Stop.END if completion.finished else limit
        # A template may have opened the thinking. Without its tag, a draft in a reply that was cut off would be graded.
        text = open_thinking(self.chat.tokenizer.decode(request.prompt_ids[-OPENING_TOKENS:])) + text
        return Answer(text, stop, request.prompt_ids, completion.ids, completion.logprobs)

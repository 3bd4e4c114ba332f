"""Any OpenAI-compatible chat endpoint as a policy. It gives text and no ids, so it can teach but not be trained."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import tenacity

from kernelgym.errors import InfraError, UserError
from kernelgym.text import printable
from trainers.chat import END_THINK, THINK, without_thinking
from trainers.config import ApiConfig, PolicyConfig
from trainers.policies.base import Answer, Question
from trainers.records import Chat, Stop
from trainers.stopping import together

log = logging.getLogger(__name__)
QUIET_SECONDS = 30  # between two mentions of a retry
MAX_WAIT_SECONDS = 600
_BACK_OFF = tenacity.wait_exponential_jitter(1, 60)
_PASSING = (408, 409, 425, 429)
_OVERFLOW = re.compile(r"context[ _](length|window|size)|(prompt|input) is too long", re.IGNORECASE)


class _TryAgain(Exception):
    def __init__(self, reason: str, after: float | None = None) -> None:
        super().__init__(reason)
        self.after = after


def read_key(config: ApiConfig) -> str:
    key = os.environ.get(config.key_env, "").strip() if config.key_env else ""
    if config.key_env and not re.fullmatch("[!-~]+", key):
        raise UserError("The environment variable that policy.api.key_env names is not set, or holds no key.")
    return key


class EndpointPolicy:
    """`http` must not outlive its event loop."""

    def __init__(self, config: PolicyConfig, http: httpx.AsyncClient) -> None:
        assert config.api.url
        self._config, self._http, self._key = config, http, read_key(config.api)
        self._url = config.api.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.overflow = ""  # what the service last said of a full context
        self._quiet_until = 0.0
        self._room = asyncio.Semaphore(config.api.concurrency)

    def fits(self, messages: Chat, whole_reply: bool = False) -> bool:
        return True

    async def answer(self, questions: Sequence[Question], top_p: float) -> list[Answer | None]:
        return await together(self._answer(question, top_p) for question in questions)

    async def make_way(self) -> None:
        pass

    async def _answer(self, question: Question, top_p: float) -> Answer | None:
        config = self._config
        body = {
            "model": config.model,
            "messages": without_thinking(question.messages),  # some services refuse earlier reasoning
            "max_tokens": config.max_reply_tokens,
            "temperature": config.temperature,
            "top_p": top_p,
            "seed": question.seed % 2**31,
        } | config.api.body
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TryAgain),
            stop=tenacity.stop_after_attempt(config.api.retries + 1),
            wait=_wait,
            before_sleep=self._mention,
            reraise=True,
        )
        try:
            async with self._room:
                return await retrying(self._post, {key: value for key, value in body.items() if value is not None})
        except _TryAgain as error:
            raise InfraError(f"{self._url} failed {config.api.retries + 1} times. The last: {error}") from None

    def _mention(self, state: tenacity.RetryCallState) -> None:
        if state.outcome and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
            log.warning(
                "Trying %s again in %.0f seconds, after: %s", self._url, state.upcoming_sleep, state.outcome.exception()
            )

    async def _post(self, body: dict[str, Any]) -> Answer | None:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            response = await self._http.post(self._url, json=body, headers=headers, timeout=self._config.api.timeout)
        except httpx.HTTPError as error:
            raise _TryAgain(self._safe(repr(error))) from None
        status, said = response.status_code, printable(self._safe(response.text)[:500])
        if status in _PASSING or response.is_server_error:
            raise _TryAgain(f"{status} {said}", _retry_after(response.headers.get("Retry-After", "")))
        if response.is_client_error and _OVERFLOW.search(response.text):
            self.overflow = said
            return None
        if not response.is_success:
            hint = " Check the key, and that policy.api.key_env names it." * (status in (401, 403))
            hint += " Check policy.model, and that policy.api.url ends as the service says, often in /v1." * (
                status == 404
            )
            raise UserError(f"{self._url} refused the request with {status}: {said}{hint}")
        try:
            return self._read(response.json()["choices"][0])
        except (ValueError, LookupError, TypeError, AttributeError):  # gateways report failures with a 200 too
            raise _TryAgain(f"the answer is no chat completion: {said}") from None

    def _read(self, choice: dict[str, Any]) -> Answer:
        message, ending = choice["message"], choice.get("finish_reason")
        if ending in ("error", "abort"):
            raise _TryAgain(f"the reply ended with '{ending}'")
        text, reasoning = message.get("content") or "", message.get("reasoning_content") or message.get("reasoning")
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        if isinstance(reasoning, str):
            text = f"{THINK}\n{reasoning.strip()}" + f"\n{END_THINK}\n\n{text.lstrip()}" * bool(text)
        return Answer(self._safe(text), Stop.END if ending in ("stop", None) else Stop.LENGTH)

    def _safe(self, text: str) -> str:
        """A service may quote the key back. One as short as `x` is a placeholder, and part of ordinary text."""
        text = text.encode(errors="replace").decode()
        return text.replace(self._key, "[key]") if len(self._key) > 7 else text


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    after = error.after if isinstance(error, _TryAgain) else None
    return _BACK_OFF(state) if after is None else min(max(after, 0), MAX_WAIT_SECONDS)


def _retry_after(header: str) -> float | None:
    """Seconds, or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return None

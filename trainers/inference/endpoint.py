"""An OpenAI-compatible chat endpoint as a policy. It gives text and no ids, so it can teach but not be trained."""

import asyncio
import json
import logging
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import tenacity

from kernelgym.errors import InfraError, UserError
from kernelgym.grader.markup import THINK, has_thinking
from kernelgym.text import printable
from trainers.config import ApiConfig, PolicyConfig
from trainers.inference.base import ChatCompletion, ChatRequest
from trainers.inference.endpoint_request import RequestBuilder
from trainers.inference.endpoint_response import BrokenResponse, ServiceError, read_response
from trainers.inference.retries import Retries
from trainers.run.concurrency import gather_or_cancel
from trainers.types import Chat, StopReason, Tools

log = logging.getLogger(__name__)
MAX_WAIT_SECONDS = 600
_BACK_OFF = tenacity.wait_exponential_jitter(1, 60)
_TRANSIENT = (408, 409, 425, 429)
_BAD_PARAMETER = (400, 422, 501)
# Services share no error code for these two cases, so only their wording tells them from other refusals.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|input token count.* exceeds", re.IGNORECASE
)
_SPENT_ON_THINKING = "max_tokens or model output limit was reached"  # OpenAI can report that cut-off as a 400


class _TryAgain(Exception):
    """A failure that may pass. `after` is the wait that the service asks for, in seconds."""

    def __init__(self, reason: str, after: float | None = None) -> None:
        super().__init__(reason)
        self.after = after


class _Refused(Exception):
    """The service blames the request. `final` is False where a retry may still work, as for an error in a 200."""

    def __init__(self, status: int, reason: str, final: bool) -> None:
        super().__init__(reason)
        self.status, self.final = status, final


def read_key(config: ApiConfig) -> str:
    key = os.environ.get(config.key_env, "").strip() if config.key_env else ""
    if config.key_env and not re.fullmatch("[!-~]+", key):
        raise UserError("The environment variable that policy.api.key_env names is not set, or holds no key.")
    return key


class EndpointPolicy:
    """A policy that gets its replies from `policy.api.url`, with retries. `http` must not outlive its event loop."""

    def __init__(self, config: PolicyConfig, http: httpx.AsyncClient) -> None:
        assert config.api.url
        self._config, self._http, self._key = config, http, read_key(config.api)
        self._url = config.api.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.overflow = ""  # what the service last said of a full context
        self._requests = RequestBuilder(config)
        self._retries = Retries(self._url, _TryAgain, config.api.retries, _wait)
        self._slots = asyncio.Semaphore(config.api.concurrency)

    def fits(self, messages: Chat, whole_reply: bool = False, tools: Tools = ()) -> bool:
        return True

    async def complete(self, requests: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        return await gather_or_cancel(self._complete(request, top_p) for request in requests)

    async def offload(self) -> None:
        pass

    async def _complete(self, request: ChatRequest, top_p: float) -> ChatCompletion | None:
        try:
            async with self._slots:
                return await self._retries.wrap(self._send)(request, top_p)
        except _TryAgain as error:
            raise InfraError(f"{self._url} failed {self._config.api.retries + 1} times. The last: {error}") from None

    async def _send(self, request: ChatRequest, top_p: float) -> ChatCompletion | None:
        """Make one attempt. Sending again with adapted parameters does not count as a retry."""
        while True:
            body = self._requests.build(request, top_p)
            try:
                return await self._post(body)
            except _Refused as refusal:
                # If another request has changed the parameters meanwhile, this refusal may already be dealt with.
                if body == self._requests.build(request, top_p):
                    self._adapt(body, refusal)

    def _adapt(self, body: dict[str, Any], refusal: _Refused) -> None:
        """Change the parameters of all later requests, or raise if that cannot help."""
        status, reason = refusal.status, str(refusal)
        if status in _BAD_PARAMETER and (change := self._requests.adapt(body, reason)):
            log.warning("%s. %s said: %s", change, self._url, _brief(reason))
            return
        if not refusal.final:
            raise _TryAgain(f"{status} {_brief(reason)}") from None
        hint = ""
        if status in (401, 403):
            hint = " Check the key, and that policy.api.key_env names it."
        elif status == 404:
            hint = " Check policy.model, and that policy.api.url ends as the service says, often in /v1."
        elif fields := self._requests.named_user_fields(reason):
            hint = f" Change or remove {' and '.join(fields)} in policy.api.body, which is always sent as it is."
        elif re.search("max_(completion_)?tokens", reason):
            hint = " That limit comes from policy.max_reply_tokens."
        raise UserError(f"{self._url} refused the request with {status}: {_brief(reason).rstrip('.')}.{hint}") from None

    async def _post(self, body: dict[str, Any]) -> ChatCompletion | None:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        seconds, clock = self._config.api.timeout, asyncio.get_running_loop().time
        try:
            # Only text puts the deadline off. httpx's own would never pass while keep-alive comments arrive.
            async with (
                asyncio.timeout(seconds) as deadline,
                self._http.stream("POST", self._url, json=body, headers=headers, timeout=None) as response,
            ):
                answer = await read_response(
                    response, lambda: None if deadline.expired() else deadline.reschedule(clock() + seconds)
                )
        except TimeoutError:
            raise _TryAgain(f"no text came for {seconds:g} seconds (policy.api.timeout)") from None
        except httpx.HTTPError as error:
            raise _TryAgain(_brief(self._redact(repr(error)))) from None
        except BrokenResponse as error:
            raise _TryAgain(_brief(self._redact(str(error)))) from None
        except ServiceError as error:
            return self._handle_error(response, error.code, self._redact(str(error)))
        message = json.loads(self._redact(json.dumps(answer.message))) if body.get("tools") else None
        return replace(answer, text=self._redact(self._with_thinking_marked(answer)), message=message)

    def _with_thinking_marked(self, answer: ChatCompletion) -> str:
        """Mark a cut-off reply with no tags as thinking, since the server's template may have opened that unseen."""
        untagged = answer.text.strip() and not has_thinking(answer.text)
        if untagged and answer.stop is not StopReason.END and self._config.enable_thinking is not False:
            return f"{THINK}\n{answer.text}"
        return answer.text

    def _handle_error(self, response: httpx.Response, code: int | None, reason: str) -> ChatCompletion | None:
        """Return None for a full context, and an empty reply for a cut-off. Raise for any other error."""
        if code and code not in _BAD_PARAMETER and (code in _TRANSIENT or code >= 500):
            raise _TryAgain(f"{code} {_brief(reason)}", _retry_after(response.headers.get("Retry-After", ""))) from None
        if _OVERFLOW.search(reason):
            self.overflow = _brief(reason)
            return None
        if _SPENT_ON_THINKING in reason:
            return ChatCompletion("", StopReason.LENGTH)
        if code is None:
            raise _TryAgain(_brief(reason)) from None
        raise _Refused(code, reason, final=response.status_code in range(300, 500)) from None

    def _redact(self, text: str) -> str:
        """Remove the key, which a service may quote back. A very short key is a placeholder, and is left alone."""
        text = text.encode(errors="replace").decode()
        return text.replace(self._key, "[key]") if len(self._key) > 7 else text


def _brief(text: str) -> str:
    return printable(text[:500])


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    after = error.after if isinstance(error, _TryAgain) else None
    return _BACK_OFF(state) if after is None else min(max(after, 0), MAX_WAIT_SECONDS)


def _retry_after(header: str) -> float | None:
    """Parse a Retry-After header, which holds seconds or a date, into seconds."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return None

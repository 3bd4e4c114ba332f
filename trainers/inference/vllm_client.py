"""The HTTP client for a vLLM server."""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from typing import Any

import httpx
import tenacity

from kernelgym.errors import InfraError
from trainers.config import PolicyConfig
from trainers.inference.base import Completion, Request
from trainers.inference.retries import Retries

CONNECT_SECONDS = 30
MAX_WAIT_SECONDS = 30
_HINTS = {
    "/v1/load_lora_adapter": "It needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
    "/v1/completions": "",
}


class _Transient(InfraError):
    """A failure that may not recur if the request is sent again."""


class VllmClient:
    """Calls one vLLM server's routes. `log_tail` gives the end of the server's log, for error messages."""

    def __init__(self, url: str, config: PolicyConfig, log_tail: Callable[[], str] = str) -> None:
        self.url, self._config, self._log_tail = url, config, log_tail
        self._tls = ssl.create_default_context()
        self._retries = Retries(url, _Transient, config.vllm.retries, tenacity.wait_exponential(max=MAX_WAIT_SECONDS))

    async def complete(self, request: Request, top_p: float, stops: Sequence[int], model: str | None) -> Completion:
        body = {
            "model": model,
            "prompt": [request.prompt_ids],
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": self._config.temperature,
            "top_p": top_p,
            "stop_token_ids": stops,
            "logprobs": 0,
            "return_token_ids": True,
        }
        return await self._retries.wrap(self._complete)(body)

    async def _complete(self, body: dict[str, Any]) -> Completion:
        choice = (await self.post("/v1/completions", body))["choices"][0]
        if choice["finish_reason"] not in ("stop", "length"):
            raise _Transient(f"vLLM ended a reply with '{choice['finish_reason']}'.")
        return Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"] == "stop")

    async def reset_prefix_cache(self) -> None:
        if not (await self.post("/reset_prefix_cache")).get("success", True):
            raise InfraError(f"vLLM at {self.url} could not reset its prefix cache. Is another client using it?")

    async def digests(self) -> dict[str, str]:
        """Return the server's checksum of each weight on each of its GPUs."""
        return dict((await self.post("/weight_checker", {"action": "checksum"}))["checksums"])

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        # A client for each request: one that is shared searches all its connections at every step of every request.
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        transient = False
        try:
            async with (
                asyncio.timeout(self._config.vllm.timeout),
                httpx.AsyncClient(timeout=timeout, verify=self._tls, trust_env=False) as http,
            ):
                response = await http.post(self.url + route, json=body or {})
        except TimeoutError:
            problem = f"did not answer {route} within policy.vllm.timeout ({self._config.vllm.timeout:g} seconds)."
        except httpx.HTTPError as error:
            problem, transient = f"did not answer {route}: {error!r}.", True
        else:
            if response.is_success:
                return response.json() if "json" in response.headers.get("content-type", "") else {}
            problem = f"answered {route} with {response.status_code}: {response.text[:500]}"
            transient = response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS
            if response.status_code == httpx.codes.NOT_FOUND:
                problem += " " + _HINTS.get(route, "Start it with VLLM_SERVER_DEV_MODE=1.")
        message = f"The vLLM server at {self.url} {problem} {self._log_tail()}".strip()
        raise _Transient(message) if transient else InfraError(message)

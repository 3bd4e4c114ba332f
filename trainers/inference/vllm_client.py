"""The HTTP client for a vLLM server."""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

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


class ServerFaultError(InfraError):
    """A server's failure that may not recur if the request is sent again, or to a new server."""


class Routes(Protocol):
    """Anything that can call a server's routes, from any process of the run."""

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any: ...


@dataclass(frozen=True)
class Receiver:
    """What a rank must know of a server to send it weights."""

    name: str  # no two servers of a run ever have the same
    host: str
    gpus: int
    routes: Routes


class VllmClient:
    """Calls one vLLM server's routes. `log_tail` gives the end of the server's log, for error messages."""

    def __init__(
        self, url: str, config: PolicyConfig, log_tail: Callable[[], str] = str, socket: str | None = None
    ) -> None:
        self.url, self._config, self._log_tail, self._socket = url, config, log_tail, socket
        self._retries = Retries(
            url, ServerFaultError, config.vllm.retries, tenacity.wait_exponential(max=MAX_WAIT_SECONDS)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return VllmClient, (self.url, self._config, str, self._socket)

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
            raise ServerFaultError(f"vLLM ended a reply with '{choice['finish_reason']}'.")
        return Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"] == "stop")

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return await self._send("POST", route, body or {})

    async def get(self, route: str) -> Any:
        return await self._send("GET", route, None)

    async def _send(self, method: str, route: str, body: dict[str, Any] | None) -> Any:
        """Return the answer's JSON, or else its text."""
        # A client for each request: one that is shared searches all its connections at every step of every request.
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        transport, transient = httpx.AsyncHTTPTransport(verify=_tls(), trust_env=False, uds=self._socket), False
        try:
            async with (
                asyncio.timeout(self._config.vllm.timeout),
                httpx.AsyncClient(timeout=timeout, transport=transport, trust_env=False) as http,
            ):
                response = await http.request(method, self.url + route, json=body)
        except TimeoutError:
            problem = f"did not answer {route} within policy.vllm.timeout ({self._config.vllm.timeout:g} seconds)."
        except httpx.HTTPError as error:
            problem, transient = f"did not answer {route}: {error!r}.", True
        else:
            if response.is_success:
                return response.json() if "json" in response.headers.get("content-type", "") else response.text
            problem = f"answered {route} with {response.status_code}: {response.text[:500]}"
            transient = response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS
            if response.status_code == httpx.codes.NOT_FOUND:
                problem += " " + _HINTS.get(route, "Start it with VLLM_SERVER_DEV_MODE=1.")
        message = f"The vLLM server at {self.url} {problem} {self._log_tail()}".strip()
        raise ServerFaultError(message) if transient else InfraError(message)


_tls = cache(ssl.create_default_context)  # which takes milliseconds to make

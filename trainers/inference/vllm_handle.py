"""The driver's handle on one vLLM server. It calls the server's `Replica`, wherever that is, and notices a hang."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from kernelgym.errors import InfraError, UserError
from trainers.cluster.site import LOOPBACK
from trainers.inference.vllm_client import Receiver, ServerFaultError
from trainers.inference.vllm_replica import Replica
from trainers.inference.vllm_server import STOP_SECONDS

PULSE_SECONDS = 10


@dataclass(frozen=True)
class ActorCalls:
    """Calls a `Replica` that is a Ray actor. It can be sent to a rank."""

    actor: Any

    async def call(self, method: str, *arguments: Any) -> Any:
        import ray

        answer = getattr(self.actor, method).remote(*arguments)
        try:
            return await answer
        except asyncio.CancelledError:
            ray.cancel(answer)  # or the server would go on with a reply that nobody wants
            raise
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InfraError | UserError):  # without Ray's traceback in its message
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise ServerFaultError(f"Its actor or its node is gone. {str(error).strip().splitlines()[-1]}") from None

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return await self.call("post", route, body)


class ServerHandle:
    """One server. With `hang_seconds`, a server that has requests and serves no token for that long fails them all."""

    def __init__(self, replica: Replica | ActorCalls, host: str, url: str = "", hang_seconds: float | None = None):
        self._replica, self.host, self.url, self._hang_seconds = replica, host, url, hang_seconds
        self.id = uuid4().hex  # a replacement may get the same address
        self._requests: set[asyncio.Task[Any]] = set()
        self._busy_seconds, self._busy_since = 0.0, 0.0
        self._watcher: asyncio.Task[None] | None = None
        self._fault: ServerFaultError | None = None

    @property
    def is_users(self) -> bool:
        """Whether the user started it. Such a server is not watched."""
        return self._hang_seconds is None

    @property
    def name(self) -> str:
        return self.url if self.host == LOOPBACK or self.host in self.url else f"{self.url} on {self.host}"

    async def call(self, method: str, *arguments: Any) -> Any:
        if isinstance(self._replica, ActorCalls):
            return await self._replica.call(method, *arguments)
        return await getattr(self._replica, method)(*arguments)

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return await self.control("post", route, body)

    async def control(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Make a call that serves no token. One that takes as long as a hang, or else `seconds`, counts as one."""
        try:
            return await asyncio.wait_for(self.call(method, *arguments), seconds := seconds or self._hang_seconds)
        except TimeoutError:
            raise ServerFaultError(f"It did not answer within {seconds:g} seconds.") from None

    async def request(self, method: str, *arguments: Any) -> Any:
        """Make a call that generates."""
        if not self._requests:
            self._busy_since = time.monotonic()
            self._watcher = asyncio.create_task(self._watch(self._hang_seconds)) if self._hang_seconds else None
        self._requests.add(request := asyncio.create_task(self.call(method, *arguments)))
        try:
            return await request
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._fault and not (caller and caller.cancelling()):
                raise self._fault from None
            raise
        finally:
            self._requests.remove(request)
            if not self._requests:
                self._busy_seconds += time.monotonic() - self._busy_since
                if self._watcher:
                    self._watcher.cancel()

    def fail(self, fault: ServerFaultError) -> None:
        """End every request that is under way with `fault`."""
        self._fault = fault
        for request in self._requests:
            request.cancel()

    def take_busy_seconds(self) -> float:
        """Return how long it had a request since the last call."""
        seconds, self._busy_seconds = self._busy_seconds, 0.0
        return seconds

    async def receiver(self) -> Receiver:
        routes = self._replica if isinstance(self._replica, ActorCalls) else self._replica.client
        return Receiver(self.id, self.host, (await self.control("get", "/get_world_size"))["world_size"], routes)

    def close(self) -> None:
        """Stop the server, and wait for that, since whatever comes next needs its GPUs."""
        if not isinstance(self._replica, ActorCalls):
            self._replica.close()
            return

        import ray

        if ray.is_initialized():
            with suppress(ray.exceptions.RayError):
                ray.get(self._replica.actor.stop.remote(), timeout=2 * STOP_SECONDS)
            ray.kill(self._replica.actor)

    async def _watch(self, seconds: float) -> None:
        served, since, period = None, time.monotonic(), min(PULSE_SECONDS, seconds / 4)
        while time.monotonic() - since < seconds:
            await asyncio.sleep(period)
            with suppress(InfraError, TimeoutError):
                if (now := await asyncio.wait_for(self.call("tokens_served"), seconds / 2)) != served or now is None:
                    served, since = now, time.monotonic()
        self.fail(ServerFaultError("It served no token for train.hang_seconds."))

"""All of a run's vLLM servers: starting them, choosing one for each episode, and replacing those that are lost."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from kernelgym.errors import InfraError
from trainers.chat import ChatFormat
from trainers.cluster.machines import Machines, NoRoomError
from trainers.cluster.site import LOOPBACK, Site
from trainers.config import Config
from trainers.inference.vllm_client import ServerFaultError
from trainers.inference.vllm_handle import ActorCalls, ServerHandle
from trainers.inference.vllm_replica import MAX_IN_FLIGHT, Replica
from trainers.run.concurrency import gather_or_cancel

log = logging.getLogger(__name__)
POLL_SECONDS = 0.1


class Weights:
    """What a new server needs in order to match the others. This is for a model that never changes."""

    def __init__(self, model: str = "") -> None:
        self._model = model

    async def model_folder(self) -> str:
        """Return the folder or the Hub name to start a server from."""
        return self._model

    async def admit(self, server: ServerHandle) -> None:
        """Finish a server that has started in place of a lost one."""


class Fleet:
    """The servers that the config names, or else those that `start` starts. Only the latter can be replaced.

    A lost server's episodes move to the others at once. Its replacement first waits for a site, which may take many
    steps, and then starts while requests are being served, since only then is its GPU free and no transfer under way.
    """

    def __init__(self, chat: ChatFormat, config: Config, machines: Machines) -> None:
        self._chat, self._config, self._machines, self._weights = chat, config, machines, Weights()
        slots, urls = asyncio.Semaphore(MAX_IN_FLIGHT), config.policy.vllm.urls
        self.live = {
            number: ServerHandle(Replica(chat, config.policy, url, slots), urlsplit(url).hostname or LOOPBACK, url)
            for number, url in enumerate(urls)
        }
        self.size, self.is_ours, self.started = len(urls) or machines.gpus.servers, not urls, bool(urls)
        self._handles = list(self.live.values())  # all that are open, whether they serve or not
        self._losses = Counter[int]()
        self._replacing: dict[int, asyncio.Task[None]] = {}
        self._starting: set[int] = set()  # those being started or stopped, which may hold their GPUs
        self._held = False

    async def start(self, weights: Weights) -> None:
        async def start(number: int) -> ServerHandle:
            return await self._launch(number, await self._machines.server_site(number, self._config.folder))

        self._weights, self.started = weights, True
        self.live = dict(enumerate(await gather_or_cancel(map(start, range(self.size)))))

    async def request(self, episode: int, method: str, *arguments: Any) -> Any:
        """Call a `Replica`'s method that generates, on the server that has the episode's earlier turns if it lives."""
        self._held = False
        while True:
            await self._wait_until(lambda: bool(self.live))
            if (number := episode % self.size) not in self.live:
                number = list(self.live)[episode // self.size % len(self.live)]
            try:
                return await (server := self.live[number]).request(method, *arguments)
            except ServerFaultError as fault:
                self._lose(number, server, fault)

    async def on_each(self, work: Callable[[ServerHandle], Awaitable[object]]) -> None:
        """Do `work` on every live server at once."""

        async def on(number: int, server: ServerHandle) -> None:
            try:
                await work(server)
            except ServerFaultError as fault:
                self._lose(number, server, fault)

        await gather_or_cancel(on(*pair) for pair in list(self.live.items()))

    async def hold(self) -> None:
        """Wait for the replacements that are starting, and let no other start before the next request."""
        self._held = True
        await self._wait_until(lambda: not self._starting)

    def close(self) -> None:
        handles, self._handles = self._handles, []
        with ThreadPoolExecutor(len(handles) or 1) as threads:  # each takes seconds to stop
            list(threads.map(ServerHandle.close, handles))

    async def _launch(self, number: int, site: Site) -> ServerHandle:
        policy, gpus, model = self._config.policy, self._machines.gpus, await self._weights.model_folder()
        if site.strategy:
            replica: Any = ActorCalls(site.spawn(Replica, self._chat, policy, max_concurrency=8 * MAX_IN_FLIGHT))
        else:
            replica = Replica(self._chat, policy)
        self._handles.append(
            server := ServerHandle(replica, site.address, hang_seconds=self._config.train.hang_seconds)
        )
        log_file = self._config.folder.absolute() / f"vllm{f'-{number}' * bool(number)}.log"
        try:
            server.url = await server.control("launch", site, model, gpus, log_file, seconds=2 * policy.vllm.timeout)
        except InfraError:
            await self._discard(server)
            raise
        return server

    def _lose(self, number: int, server: ServerHandle, fault: ServerFaultError) -> None:
        if not self.is_ours:
            raise fault
        if self.live.get(number) is server:  # only the first of its failed requests gets here
            del self.live[number]
            server.fail(fault)
            self._starting.add(number)
            self._replacing[number] = asyncio.create_task(self._replace(number, server, fault))

    async def _replace(self, number: int, lost: ServerHandle, fault: InfraError) -> None:
        name = f"The vLLM server at {lost.name}"
        while True:
            self._starting.add(number)
            await self._discard(lost)
            self._starting.remove(number)
            self._losses[number] += 1
            if self._losses[number] > self._config.train.max_restarts:
                raise InfraError(f"{name} is lost, with no restart left (train.max_restarts). {fault}")
            log.warning("%s is lost, and will be replaced. %s", name, fault)
            site = await self._new_site(number)
            while self._held:
                await asyncio.sleep(POLL_SECONDS)
            self._starting.add(number)
            try:
                await self._weights.admit(lost := await self._launch(number, site))
                self.live[number] = lost
                return
            except ServerFaultError as error:
                fault = error
            finally:
                self._starting.remove(number)

    async def _new_site(self, number: int) -> Site:
        """Wait for a site, for as long as another server can do the work."""
        while True:
            try:
                return await self._machines.server_site(number, self._config.folder)
            except NoRoomError:
                if not (self.live or self._starting):
                    raise

    async def _discard(self, server: ServerHandle) -> None:
        with suppress(ValueError):
            self._handles.remove(server)
            await asyncio.to_thread(server.close)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for the replacements to bring `condition` about. Raise the error of any that has failed."""
        while True:
            for number in [number for number, task in self._replacing.items() if task.done()]:
                self._replacing.pop(number).result()
            if condition():
                return
            await asyncio.sleep(POLL_SECONDS)

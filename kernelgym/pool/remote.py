"""A pool whose workers, queue and cache are those of a `kernelgym serve`."""

import asyncio
import logging
import random
import threading
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any

import httpx

from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.errors import UserError
from kernelgym.grader.extract import MAX_REPLY_CHARS
from kernelgym.grader.messages import infra_verdict
from kernelgym.pool.pool import CLOSE_SECONDS, Pool
from kernelgym.service.contract import TOKEN_VARIABLE, disagreement, expectations, read_token
from kernelgym.tasks import Task
from kernelgym.text import printable
from rewards.verdict import Status, Verdict

log = logging.getLogger(__name__)
IN_FLIGHT = 256  # requests, of training and of evaluation each
PAUSES = (1, 2, 4, 8, 16, 32, 32, 32)  # seconds before each retry: enough for the service to be started again
ANSWER_SECONDS = 30  # for anything but a verdict
QUIET_SECONDS = 30  # between two mentions of a retry


class _ServiceFailedError(Exception):
    pass


def check_service(url: str, grader: GraderConfig) -> None:
    """That it answers, takes our token, and grades as the config says."""
    try:
        response = httpx.get(f"{url}/v1/grader", headers=_authorisation(), timeout=ANSWER_SECONDS, trust_env=False)
        if response.status_code in (401, 403):
            raise _refused(url, response)
        served = dict(response.raise_for_status().json())
    except UserError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, TypeError) as error:
        raise UserError(f"No KernelGym service answers at pool.url={url}: {_first_line(error)}") from None
    if complaint := disagreement(expectations(grader), served):
        hint = " kernelgym eval asks for both baselines unless eval.compile=false." * ("baseline=both was" in complaint)
        raise UserError(f"{printable(complaint)} Give the service at {url} and this config the same.{hint}")


class RemotePool(Pool):
    """Replies go as they were written, so their verdicts are those that the service would give anyone."""

    def __init__(self, config: PoolConfig, grader: GraderConfig) -> None:
        assert config.url
        super().__init__([], cache=False)
        self._url, self._expected = config.url, expectations(grader)
        self._http = httpx.AsyncClient(
            headers=_authorisation(),
            timeout=httpx.Timeout(ANSWER_SECONDS, read=None),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self._lanes = {lane: asyncio.Semaphore(min(IN_FLIGHT, config.max_queue)) for lane in (False, True)}
        self._quiet_until = 0.0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, task: Task, reply: str, *, evaluation: bool = False) -> Future[Verdict]:
        body = {
            "task": task.source,
            "entry_point": task.entry_point,
            # The grader reads no more of a reply than this, and JSON in UTF-8 cannot hold half of a character.
            "solution": reply[: MAX_REPLY_CHARS + 1].encode(errors="replace").decode(),
            "evaluation": evaluation,
            "expect": self._expected,
        }
        with self._room:
            if self.closed.is_set():
                raise UserError("This pool is closed.")
            self._counts["submitted"] += 1
            return asyncio.run_coroutine_threadsafe(self._grade(task, body), self._loop)

    def metrics(self) -> dict[str, float]:
        """This client's counts. The service's own are at its /metrics."""
        with self._room:
            counts, self._counts = self._counts, Counter()
        return {name: float(counts[name]) for name in ("submitted", "verdicts", "retries", "infra_errors")}

    def close(self) -> None:
        with self._room:
            if self.closed.is_set():
                return
            super().close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # on the way out, it cancels what has no verdict
            self._loop.run_forever()

    async def _grade(self, task: Task, body: dict[str, Any]) -> Verdict:
        for pause in (*PAUSES, None):
            try:
                verdict = await self._ask(body)
                break
            except _ServiceFailedError as failure:
                verdict = infra_verdict(task, f"at {self._url}, {failure}")
            if pause is not None:
                self._count(retries=1)
                self._mention(verdict.feedback)
                await asyncio.sleep(pause * random.uniform(0.9, 1.1))
        self._count(verdicts=1, infra_errors=verdict.status is Status.INFRA_ERROR)
        return verdict

    async def _ask(self, body: dict[str, Any]) -> Verdict:
        try:
            async with self._lanes[body["evaluation"]]:
                while (response := await self._post(body)).status_code == 429:  # it is busy, and has not failed
                    await asyncio.sleep(_retry_after(response))
        except httpx.HTTPError as error:
            raise _ServiceFailedError(_first_line(error)) from None
        if response.is_client_error:
            raise _refused(self._url, response)
        try:
            return Verdict.from_dict(response.raise_for_status().json())
        except (httpx.HTTPError, ValueError):
            raise _ServiceFailedError(_detail(response).removeprefix("The grader failed: ")) from None

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        """A verdict may take any time in a long queue, so the wait ends only if the service stops answering."""
        request = asyncio.ensure_future(self._http.post(f"{self._url}/v1/grade", json=body))
        try:
            while not (await asyncio.wait([request], timeout=ANSWER_SECONDS))[0]:
                try:
                    await self._http.get(f"{self._url}/health", timeout=ANSWER_SECONDS)
                except httpx.HTTPError:
                    if not request.done():
                        raise
            return request.result()
        finally:
            if not request.cancelling():  # a second one would stop httpx from closing the connection
                request.cancel()

    def _count(self, **counts: int) -> None:
        with self._room:
            self._counts.update(counts)

    def _mention(self, reason: str) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
            log.warning("%s. Trying again.", reason.rstrip("."))


def _authorisation() -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if (token := read_token()) else {}


def _refused(url: str, response: httpx.Response) -> UserError:
    if response.status_code == 401:
        return UserError(f"The service at {url} needs its token. Put that in the variable {TOKEN_VARIABLE}.")
    return UserError(f"The service at {url} refused with {response.status_code}: {_detail(response)}")


def _detail(response: httpx.Response) -> str:
    """Never the page of a proxy in between, which may quote our headers."""
    try:
        return printable(response.json()["detail"][:500])
    except (ValueError, LookupError, TypeError, AttributeError):
        return f"the answer was {response.status_code} {response.reason_phrase}, and no verdict"


def _retry_after(response: httpx.Response) -> float:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds) if seconds.isdecimal() else PAUSES[0], ANSWER_SECONDS) * random.uniform(1, 1.5)


def _first_line(error: Exception) -> str:
    return printable(str(error).partition("\n")[0]) or type(error).__name__

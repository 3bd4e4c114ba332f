"""A pool whose workers, queue and cache are those of a `kernelgym serve`."""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter

from kernelgym.config import GraderConfig
from kernelgym.errors import UserError
from kernelgym.grader.extract import MAX_REPLY_CHARS
from kernelgym.grader.messages import infra_verdict
from kernelgym.grader.tool_calls import check_arguments, failed
from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.pool.base import CLOSE_SECONDS, BasePool, Counters
from kernelgym.service.contract import RULE_FAILED, TOKEN_VARIABLE, disagreement, expectations, read_token
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import LIST_NAME, without_list
from kernelgym.text import printable
from rewards.plugins import PluginError
from rewards.verdict import Status, Verdict

Result = TypeVar("Result")
log = logging.getLogger(__name__)
IN_FLIGHT = 256  # requests, of training and of evaluation each
PAUSES = (1, 2, 4, 8, 16, 32, 32, 32)  # seconds before each retry: enough for the service to be started again
ANSWER_SECONDS = 30  # for anything but a verdict
QUIET_SECONDS = 30  # between two warnings about retries
MAX_RULE_ERROR_CHARS = 4000
TOOL_ROUTE = "/v1/tool"
_TOOL_RESULT = TypeAdapter(ToolResult)


def check_service(url: str, grader: GraderConfig) -> None:
    """Raise a `UserError` unless the service answers, accepts our token, and grades as `grader` says."""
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
        lacks_baseline = grader.baseline == "both" != served.get("baseline")
        hint = " kernelgym eval asks for both baselines unless eval.compile=false." if lacks_baseline else ""
        raise UserError(f"{printable(complaint)} Give the service at {url} and this config the same.{hint}")


class RemotePool(BasePool):
    """A client of the service at `url`. Replies are sent as written, and the service parses, caches and queues them."""

    def __init__(self, url: str, grader: GraderConfig, max_queue: int) -> None:
        self._url, self._expected, self._counters = url, expectations(grader), Counters()
        self._lock, self._closed = threading.Lock(), False
        self._http = httpx.AsyncClient(
            headers=_authorisation(),
            timeout=httpx.Timeout(ANSWER_SECONDS, read=None),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self._slots = {evaluation: asyncio.Semaphore(min(IN_FLIGHT, max_queue)) for evaluation in (False, True)}
        self._quiet_until = 0.0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, task: Task, reply: str, *, evaluation: bool = False, screen: bool = False) -> Future[Verdict]:
        body = self._body(task, reply, evaluation) | ({"screen": True} if screen else {})
        return self._start(partial(self._grade, task, body))

    def run_tool(
        self, task: Task, kind: ToolKind, solution: str = "", script: str = "", *, evaluation: bool = False
    ) -> Future[ToolResult]:
        check_arguments(task, kind, solution, script)
        body = self._body(task, solution, evaluation) | {"kind": kind, "script": _sendable(script)}
        return self._start(partial(self._run_tool, task, body))

    def metrics(self) -> dict[str, float]:
        """Return this client's counts since the last call. The service's own are at its /metrics."""
        return dict.fromkeys(("submitted", "verdicts", "retries", "infra_errors"), 0.0) | self._counters.take()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(self._loop.stop)
            self._closed = True
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # on the way out, it cancels what has no verdict
            self._loop.run_forever()

    def _body(self, task: Task, solution: str, evaluation: bool) -> dict[str, Any]:
        return {
            "task": task.source,
            "entry_point": task.entry_point,
            "solution": _sendable(solution),
            "evaluation": evaluation,
            "expect": self._expected,
        }

    def _start(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Future[Result]:
        with self._lock:
            if self._closed:
                raise UserError("This pool is closed.")
            self._counters.add(submitted=1)
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    async def _grade(self, task: Task, body: dict[str, Any]) -> Verdict:
        def read(fields: dict[str, Any]) -> Verdict:
            verdict = Verdict.from_dict(fields)
            if "workloads" not in fields and _lists_workloads(task):
                words = f"The service at {self._url} is of an earlier release, which ignores the task's {LIST_NAME}."
                return Verdict(status=Status.TASK_ERROR, feedback=words, task_hash=task.hash)
            return verdict

        return await self._persist(task, "/v1/grade", body, read)

    async def _run_tool(self, task: Task, body: dict[str, Any]) -> ToolResult:
        result = await self._persist(task, TOOL_ROUTE, body, _TOOL_RESULT.validate_python)
        return failed(result) if isinstance(result, Verdict) else result

    async def _persist(
        self, task: Task, route: str, body: dict[str, Any], read: Callable[[Any], Result]
    ) -> Result | Verdict:
        """Ask for a result, and after each failure of the service pause and ask again."""
        for pause in (*PAUSES, None):
            result = await self._ask(task, route, body, read)
            failure = result if isinstance(result, Verdict) and result.status is Status.INFRA_ERROR else None
            if not (failure and pause):
                break
            self._counters.add(retries=1)
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + QUIET_SECONDS
                log.warning("%s. Trying again.", failure.feedback.rstrip("."))
            await asyncio.sleep(pause * random.uniform(0.9, 1.1))
        self._counters.add(verdicts=1, infra_errors=bool(failure))
        return result

    async def _ask(
        self, task: Task, route: str, body: dict[str, Any], read: Callable[[Any], Result]
    ) -> Result | Verdict:
        """Make one try. A full queue is waited out, and a failure of the service becomes an `infra_error`."""
        try:
            async with self._slots[body["evaluation"]]:
                while (response := await self._post(route, body)).status_code == 429:
                    await asyncio.sleep(_retry_after(response))
        except httpx.HTTPError as error:
            return infra_verdict(task, f"at {self._url}, {_first_line(error)}")
        if response.status_code == RULE_FAILED:
            raise PluginError(f"In the service at {self._url}: {_detail(response, MAX_RULE_ERROR_CHARS)}")
        if (route, response.status_code) == (TOOL_ROUTE, 404):
            raise UserError(f"The service at {self._url} is of an earlier release, which has no tools.")
        if response.is_client_error:
            raise _refused(self._url, response)
        try:
            return read(response.raise_for_status().json())
        except (httpx.HTTPError, ValueError):
            return infra_verdict(task, f"the service at {self._url} gave no verdict. {_detail(response)}")

    async def _post(self, route: str, body: dict[str, Any]) -> httpx.Response:
        """Send one request, and wait for as long as the service answers health checks, since its queue may be long."""
        request = asyncio.ensure_future(self._http.post(f"{self._url}{route}", json=body))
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


def _sendable(text: str) -> str:
    """The grader reads no more of a text than this, and JSON in UTF-8 cannot hold half of a character."""
    return text[: MAX_REPLY_CHARS + 1].encode(errors="replace").decode()


def _lists_workloads(task: Task) -> bool:
    return without_list(task.source) != task.source


def _authorisation() -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if (token := read_token()) else {}


def _refused(url: str, response: httpx.Response) -> UserError:
    if response.status_code == 401:
        return UserError(f"The service at {url} needs its token. Put that in the variable {TOKEN_VARIABLE}.")
    return UserError(f"The service at {url} refused with {response.status_code}: {_detail(response)}")


def _detail(response: httpx.Response, most: int = 500) -> str:
    """Return the service's own explanation. A proxy's error page is never quoted, since it may hold our token."""
    try:
        return printable(response.json()["detail"][:most])
    except (ValueError, LookupError, TypeError, AttributeError):
        return f"The answer was {response.status_code} {response.reason_phrase}."


def _retry_after(response: httpx.Response) -> float:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds) if seconds.isdecimal() else PAUSES[0], ANSWER_SECONDS) * random.uniform(1, 1.5)


def _first_line(error: Exception) -> str:
    return printable(str(error).partition("\n")[0]) or type(error).__name__

"""A session's tools as a server of the MCP SDK, with progress, cancellation and concurrent calls."""

import logging
import time
from importlib.metadata import version
from itertools import count
from typing import Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext

from kernelgym.envs.tools import BadCall
from kernelgym.errors import InfraError, UserError
from kernelgym.mcp.calls import CALLS, description, input_schema, parse_call
from kernelgym.mcp.session import NO_FAULT, Reply, Session
from kernelgym.pool.base import BasePool
from kernelgym.pool.borrowed import BorrowedPool
from rewards.plugins import PluginError

log = logging.getLogger(__name__)
PROGRESS_SECONDS = 2
MAX_CALLS = 64  # at work at once. Others wait for their turn
INSTRUCTIONS = (
    "KernelGym grades kernels that make a PyTorch module faster. Choose a task with list_tasks, and read it with "
    "show_task. Then write a solution, try it with run, check and profile, and submit it. To grade code that you "
    "already have, call check with the task and the code. On a machine without a GPU, the GPU is simulated: "
    "times are then estimates and kernels run slowly, so give run small tensors."
)


def make_server(session: Session, pool: BasePool) -> Server[Any]:
    """Return a server for one client. It does not close the pool."""
    calls = _Calls(session, pool)
    server = Server[Any](
        "kernelgym",
        version=version("kernelgym"),
        instructions=INSTRUCTIONS,
        on_list_tools=_list_tools,
        on_call_tool=calls.answer,
    )
    server.middleware.clear()  # the SDK's only one records OpenTelemetry spans
    return server


async def _list_tools(_context: ServerRequestContext[Any], _params: object) -> types.ListToolsResult:
    def tool(name: str) -> types.Tool:
        hints = types.ToolAnnotations(read_only_hint=name in ("list_tasks", "show_task", "read"))
        return types.Tool(name=name, description=description(name), input_schema=input_schema(name), annotations=hints)

    return types.ListToolsResult(tools=list(map(tool, CALLS)))


class _Calls:
    """Carries out calls on threads, so that the event loop stays free to read the next message."""

    def __init__(self, session: Session, pool: BasePool) -> None:
        self._session, self._pool = session, pool
        self._in_order = anyio.Lock()  # a submit that is sent right after a write must see that write
        self._threads = anyio.CapacityLimiter(MAX_CALLS)  # the default limiter's threads also read and write messages

    async def answer(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        async with anyio.create_task_group() as group:
            group.start_soon(_report_progress, context, params.name)
            reply = await self._reply(params)
            group.cancel_scope.cancel()
        # A lone surrogate cannot be sent, and would end the connection.
        content = [types.TextContent(text=text.encode(errors="replace").decode()) for text in reply.texts]
        result = types.CallToolResult(content=[*content], is_error=reply.is_error)
        return result.model_copy(update={"structured_content": reply.structured}) if reply.structured else result

    async def _reply(self, params: types.CallToolRequestParams) -> Reply:
        try:
            call = parse_call(params.name, params.arguments)
            with BorrowedPool(self._pool) as pool:  # if the call is cancelled, closing this cancels its job
                async with self._in_order:
                    work = await anyio.to_thread.run_sync(self._session.begin, call, pool)
                if isinstance(work, Reply):
                    return work
                return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)
        except BadCall as error:
            return Reply((str(error),), is_error=True)
        except (UserError, InfraError, PluginError) as error:
            return Reply((f"{NO_FAULT} The grader cannot work: {error}",), is_error=True)
        except Exception:
            log.exception("The tool %s failed.", params.name)
            return Reply((f"{NO_FAULT} The server failed. Its standard error has the reason.",), is_error=True)


async def _report_progress(context: ServerRequestContext[Any], name: str) -> None:
    """Say that a call is still at work, if the client asked for progress. How long it will take is not known."""
    started = time.monotonic()
    if name not in ("run", "check", "profile", "submit"):
        await anyio.sleep(PROGRESS_SECONDS)
    for step in count(1):
        await context.session.report_progress(step, message=f"{name} has run for {time.monotonic() - started:.0f} s")
        await anyio.sleep(PROGRESS_SECONDS)

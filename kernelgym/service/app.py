"""The FastAPI app, with KernelGym's own routes."""

import asyncio
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

from kernelgym.config import GraderConfig
from kernelgym.grader.tool_messages import ToolResult
from kernelgym.service.admission import AdmissionQueue, Result, failure_of
from kernelgym.service.auth import Access, AuthMiddleware
from kernelgym.service.contract import GradeRequest, TaskRequest, ToolRequest, disagreement
from kernelgym.service.errors import HttpError, Problem
from kernelgym.service.release_routes import release_routes
from kernelgym.tasks import Task
from rewards.verdict import Verdict

SHOWN_PROBLEMS = 5


class Health(BaseModel):
    """The answer of a service that can grade."""

    status: Literal["healthy"]


def make_app(queue: AdmissionQueue, access: Access) -> FastAPI:
    app = FastAPI(
        title="KernelGym",
        summary="Grades GPU kernels. Send a request again after a 429 or a 503.",
        version=version("kernelgym"),
        redoc_url=None,
        responses={
            "4XX": {"model": Problem, "description": "Refused. 429 means that the queue is full."},
            503: {"model": Problem, "description": "The service failed, which says nothing about the solution."},
        },
    )
    app.include_router(_own_routes(queue))
    app.include_router(release_routes(queue))
    app.exception_handler(RequestValidationError)(_bad_request)
    app.add_middleware(AuthMiddleware, access=access)
    return app


def _own_routes(queue: AdmissionQueue) -> APIRouter:
    router, served = APIRouter(tags=["KernelGym"]), queue.grader.model_dump(mode="json")

    def task_of(body: TaskRequest) -> Task:
        if complaint := disagreement(body.expect, served):
            raise HttpError(409, complaint)
        return Task("request", body.task, entry_point=body.entry_point)

    @router.post("/v1/grade")
    async def grade(body: GradeRequest, request: Request) -> Verdict:
        """Grade one solution, and answer when that is done. Hanging up cancels it."""
        return await _answer(queue.submit(task_of(body), body.solution, body.evaluation, body.screen), request)

    @router.post("/v1/tool")
    async def tool(body: ToolRequest, request: Request) -> ToolResult:
        """Run one of an agent's tools, and answer when that is done. Hanging up cancels it."""
        future = queue.run_tool(task_of(body), body.kind, body.solution, body.script, body.evaluation)
        return await _answer(future, request)

    @router.get("/v1/grader")
    async def grader() -> GraderConfig:
        """The `grader.*` settings that every solution is graded under."""
        return queue.grader

    @router.get("/health")
    async def health() -> Health:
        """503 while it drains or has no worker. This route alone needs no token."""
        queue.check_health()
        return Health(status="healthy")

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(queue.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _answer(future: asyncio.Future[Result], request: Request) -> Result:
    hang_up = asyncio.ensure_future(request.receive())  # the body is read, so nothing else can arrive
    try:
        await asyncio.wait((future, hang_up), return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        future.cancel()
    if failure := failure_of(future):
        raise failure
    return future.result()


async def _bad_request(_: Request, error: RequestValidationError) -> Response:
    """Answer invalid input with a 400, as the research release does. FastAPI's own answer would quote all the input."""
    problems = (f"{'.'.join(map(str, one['loc']))[:200]}: {one['msg']}." for one in error.errors()[:SHOWN_PROBLEMS])
    return HttpError(400, " ".join(problems)).response()

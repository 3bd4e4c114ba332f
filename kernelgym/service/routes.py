"""Our own routes."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

from kernelgym.config import GraderConfig
from kernelgym.service.contract import GradeRequest, disagreement
from kernelgym.service.desk import Desk, redeem
from kernelgym.service.refusal import Refusal
from kernelgym.tasks import Task
from rewards.verdict import Verdict


class Health(BaseModel):
    status: Literal["healthy"]


def own_routes(desk: Desk) -> APIRouter:
    router, served = APIRouter(tags=["KernelGym"]), desk.grader.model_dump(mode="json")

    @router.post("/v1/grade")
    async def grade(body: GradeRequest, request: Request) -> Verdict:
        """Grade one solution, and answer when that is done. Hanging up cancels it."""
        if complaint := disagreement(body.expect, served):
            raise Refusal(409, complaint)
        ticket = desk.submit(Task("request", body.task, entry_point=body.entry_point), body.solution, body.evaluation)
        hang_up = asyncio.ensure_future(request.receive())  # the body is read, so nothing else can arrive
        try:
            await asyncio.wait((ticket, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            ticket.cancel()
        return redeem(ticket)

    @router.get("/v1/grader")
    async def grader() -> GraderConfig:
        """The `grader.*` settings that every solution is graded under."""
        return desk.grader

    @router.get("/health")
    async def health() -> Health:
        """503 while it drains or has no worker. This route alone needs no token."""
        desk.check_health()
        return Health(status="healthy")

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(desk.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router

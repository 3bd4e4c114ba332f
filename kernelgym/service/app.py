"""The routes, behind the gate."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from kernelgym.service.desk import Desk
from kernelgym.service.gate import Access, Gate
from kernelgym.service.refusal import Problem, Refusal
from kernelgym.service.release_routes import release_routes
from kernelgym.service.routes import own_routes

SHOWN_PROBLEMS = 5


def make_app(desk: Desk, access: Access) -> FastAPI:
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
    app.include_router(own_routes(desk))
    app.include_router(release_routes(desk))
    app.exception_handler(RequestValidationError)(_bad_request)
    app.add_middleware(Gate, access=access)  # it answers for the routes' refusals too
    return app


async def _bad_request(_: Request, error: RequestValidationError) -> Response:
    """400, as in the research release. FastAPI's own answer would send the whole input back."""
    problems = (f"{'.'.join(map(str, one['loc']))[:200]}: {one['msg']}." for one in error.errors()[:SHOWN_PROBLEMS])
    return Refusal(400, " ".join(problems)).response()

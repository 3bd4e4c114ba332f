"""The answers that are errors."""

import json

from pydantic import BaseModel
from starlette.responses import Response

RETRY_SECONDS = 1
HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="KernelGym"'},  # so that a browser asks, on the way to /docs
    429: {"Retry-After": str(RETRY_SECONDS)},
    503: {"Retry-After": str(RETRY_SECONDS)},
}


class Problem(BaseModel):
    """The body of an error."""

    detail: str


class HttpError(Exception):
    """An error that a route or the middleware raises, and that the client gets as this status code."""

    def __init__(self, code: int, detail: str) -> None:
        super().__init__(detail)
        self.code = code

    def response(self) -> Response:
        # The detail may quote the request, and only escaped JSON can spell half of a Unicode character.
        return Response(json.dumps({"detail": str(self)}), self.code, HEADERS.get(self.code), "application/json")

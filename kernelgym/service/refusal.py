"""Every answer that is not a result."""

import json

from pydantic import BaseModel
from starlette.responses import Response

RETRY_SECONDS = 1
_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="KernelGym"'},  # so that a browser asks, on the way to /docs
    429: {"Retry-After": str(RETRY_SECONDS)},
    503: {"Retry-After": str(RETRY_SECONDS)},
}


class Problem(BaseModel):
    detail: str


class Refusal(Exception):
    def __init__(self, code: int, detail: str) -> None:
        super().__init__(detail)
        self.code = code

    def response(self) -> Response:
        # It may quote the request, and only escaped JSON can spell half of a Unicode character.
        return Response(json.dumps({"detail": str(self)}), self.code, _HEADERS.get(self.code), "application/json")

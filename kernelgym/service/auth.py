"""The checks on a request before any route sees it: its origin, its token, and the size of its body."""

import base64
import hmac
import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelgym.service.errors import HttpError

MAX_BODY_BYTES = 2**24  # the longest reply that is graded fits, however it is escaped
MAX_HELD_BYTES = 2**30  # of all requests that have no answer yet


@dataclass(frozen=True, repr=False)
class Access:
    """Where the service listens, and the token that it asks for. It has no `repr`, so no log can show the token."""

    host: str = "127.0.0.1"  # as given to --host
    token: str | None = None
    loopback: bool = True


class AuthMiddleware:
    """ASGI middleware that refuses requests from web pages, without the token, or with too large a body.

    It also turns an `HttpError` from a route into its response.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, chunks = Request(scope, receive), list[bytes]()
        try:
            self._refuse_web_pages(request)
            if self._access.token and scope["path"] != "/health":
                _check_token(request.headers, self._access.token)
            await self._read(request, chunks)
            await self._app(scope, _replaying(chunks, receive), send)
        except HttpError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._held -= sum(map(len, chunks))

    def _refuse_web_pages(self, request: Request) -> None:
        headers, host = request.headers, request.headers.get("host", "")
        origin = headers.get("origin")
        foreign = origin is not None and origin not in (f"http://{host}", f"https://{host}")
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise HttpError(403, "Requests from another site's pages are refused.")
        # A page can point its own name at this address, and is then of the same origin. It cannot know a token.
        # On a network, other machines use names that we do not know, but only browsers send an origin.
        if not self._access.token and (self._access.loopback or origin) and not self._is_ours(host):
            raise HttpError(403, "The Host header is not this service's. Use localhost or an address, or set a token.")
        # A page may post a form anywhere, but must ask before it posts JSON.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            raise HttpError(415, "Send JSON, with the header 'Content-Type: application/json'.")

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._access.host.lower()) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    async def _read(self, request: Request, chunks: list[bytes]) -> None:
        """Read the body into `chunks`, within the limits for one request and for all together."""
        too_large, size = HttpError(413, f"A body may have at most {MAX_BODY_BYTES} bytes."), 0
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            self._held += len(chunk)
            if size > MAX_BODY_BYTES:
                raise too_large
            if chunk and self._held > MAX_HELD_BYTES:
                raise HttpError(429, "Too many large requests are waiting.")


def _check_token(headers: Headers, token: str) -> None:
    """Accept the token as a bearer token or as a Basic password. The research release's client can send only that."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    given = credentials.strip().encode() if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(credentials).partition(b":")[2]
    if not hmac.compare_digest(given, token.encode()):
        raise HttpError(401, "This service needs its token, as in 'Authorization: Bearer TOKEN'.")


def _replaying(chunks: Iterable[bytes], receive: Receive) -> Receive:
    """Wrap `receive` so that it first gives the body that has already been read."""
    unread: list[Message] = [{"type": "http.request", "body": b"".join(chunks)}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay

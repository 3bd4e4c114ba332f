"""One HTTP connection. uvicorn itself would wait for ever for a request that is only half sent."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

READ_SECONDS = 30


class Connection(H11Protocol):
    """A connection that is closed if a request takes more than `READ_SECONDS` to arrive."""

    _reading: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_reading()

    def data_received(self, data: bytes) -> None:
        self._start_reading()
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.their_state in (h11.DONE, h11.MUST_CLOSE):
            self._stop_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_reading()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self.conn.their_state is h11.SEND_BODY:  # no route has seen the request
            self.transport.close()
        else:
            super().shutdown()

    def _start_reading(self) -> None:
        self._reading = self._reading or self.loop.call_later(READ_SECONDS, self.transport.close)

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading.cancel()
        self._reading = None

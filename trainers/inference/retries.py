"""Retrying requests to a model server."""

import logging
import time
from collections.abc import Callable

import tenacity

log = logging.getLogger(__name__)
QUIET_SECONDS = 30  # between two warnings


class Retries:
    """The retry policy for one server. Hundreds of requests may fail together, so it warns only now and then."""

    def __init__(self, url: str, on: type[Exception], count: int, wait: Callable[[tenacity.RetryCallState], float]):
        stop, retry = tenacity.stop_after_attempt(count + 1), tenacity.retry_if_exception_type(on)
        self.wrap = tenacity.AsyncRetrying(
            retry=retry, stop=stop, wait=wait, before_sleep=self._warn, reraise=True
        ).wraps
        self._url, self._quiet_until = url, 0.0

    def _warn(self, state: tenacity.RetryCallState) -> None:
        if state.outcome and time.monotonic() > self._quiet_until:
            self._quiet_until, error = time.monotonic() + QUIET_SECONDS, state.outcome.exception()
            log.warning("Trying %s again in %.0f seconds, after: %s", self._url, state.upcoming_sleep, error)

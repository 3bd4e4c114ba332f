"""Each worker and compiler has a thread that starts it, runs its jobs' steps, and replaces it when it is lost."""

import threading
from contextlib import suppress
from queue import Empty

from kernelgym.pool.handles import PROBE_FAILED, Handle, State
from kernelgym.pool.scheduler import Scheduler

START_TRIES = 3
PING_SECONDS = 5  # between pings of an idle worker, so that a dead one is replaced before it is needed
QUARANTINE_SECONDS = 120  # before a quarantined worker is started and probed again


class GpuModelRule:
    """Admits only the first model of GPU whose name holds `wanted`, since speedups on two models do not compare."""

    def __init__(self, wanted: str | None) -> None:
        self._wanted, self._model, self._lock = wanted or "", "", threading.Lock()

    def objection(self, model: str) -> str | None:
        if self._wanted.lower() not in model.lower():
            return f"its GPU is {model}, and pool.gpu_model is '{self._wanted}'"
        with self._lock:
            self._model = self._model or model
        if model != self._model:
            return f"its GPU is {model}, and this pool measures on {self._model}. pool.gpu_model chooses"
        return None


class Supervisor(threading.Thread):
    """The thread that keeps one worker or compiler running until the pool closes. Every call to it is made here."""

    def __init__(self, handle: Handle, scheduler: Scheduler, gpu_rule: GpuModelRule) -> None:
        super().__init__(daemon=True)
        self.handle, self._scheduler, self._gpu_rule = handle, scheduler, gpu_rule
        scheduler.register(handle)

    def run(self) -> None:
        closed, is_replacement = self._scheduler.closed, False
        while not closed.is_set():
            if reason := self._start(probe=is_replacement):
                # Its process stays alive meanwhile, so that Ray puts no other worker on its GPU.
                self._scheduler.quarantine(self.handle, reason)
                closed.wait(QUARANTINE_SECONDS)
            else:
                self._scheduler.admit(self.handle)
                while self.handle.state is not State.STARTING and not closed.is_set():
                    self._serve_one()
            is_replacement = True

    def _start(self, probe: bool) -> str | None:
        """Start the worker. Return the reason why it cannot work, or None if it can."""
        for _ in range(START_TRIES):
            try:
                if self.handle.restart:
                    self.handle.restart()
                if (model := self.handle.target.ping()) and (objection := self._gpu_rule.objection(model)):
                    return objection
                failure = self.handle.target.probe() if probe else None
                return f"{PROBE_FAILED}: {failure.reason}" if failure else None
            except Exception as error:  # noqa: BLE001 - this thread must outlive any worker, and the reason is reported
                reason = f"it did not start: {error}"
        return reason

    def _serve_one(self) -> None:
        """Wait a while for a job, check that the worker is alive, and run the job's next step."""
        job = None
        with suppress(Empty):
            job = self.handle.inbox.get(timeout=PING_SECONDS)
        try:
            self.handle.target.ping()
        except Exception:  # noqa: BLE001 - however it failed, only a new process mends it
            self._scheduler.lose(self.handle, job)
            return
        if job:
            self._scheduler.advance(job, self.handle)

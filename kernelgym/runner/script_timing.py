"""Lets a scratch script's timing code run on the simulator, and notices when the script has taken a time."""

import sys
import time
import timeit
from collections.abc import Callable
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from torch.autograd.profiler_util import EventList

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")


def watch(scratch: Path, on_time: Callable[[], None]) -> None:
    """From now on, call `on_time` whenever the code in `scratch` has measured a time."""
    readings = count()

    def watched(clock: Callable[[], float]) -> Callable[[], float]:
        def read() -> float:
            # The interpreter and the compiler read clocks too, and one reading is not yet a time.
            if sys._getframe(1).f_code.co_filename.startswith(str(scratch)) and next(readings):
                on_time()
            return clock()

        return staticmethod(read)  # like a built-in function, it must not become a method of a class that holds it

    def noting(measure: Callable[..., float]) -> Callable[..., float]:
        @wraps(measure)
        def measured(*args: Any, **kwargs: Any) -> float:
            result = measure(*args, **kwargs)
            on_time()
            return result

        return measured

    for name in (*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS)):
        setattr(time, name, watched(getattr(time, name)))
    vars(timeit).update(default_timer=time.perf_counter)
    for owner, name in (timeit.Timer, "timeit"), (torch.cuda.Event, "elapsed_time"):
        setattr(owner, name, noting(getattr(owner, name)))

    class Profile(_EmptyProfile):
        def stop(self) -> None:
            on_time()
            super().stop()

    for module in (torch.profiler, torch.profiler.profiler, torch.autograd.profiler):
        vars(module).update(profile=Profile)


class _EmptyProfile:
    """Stands in for PyTorch's profilers. It records nothing, since they would see the interpreter and no kernel."""

    def __init__(self, *_: object, on_trace_ready: Callable[[Any], object] | None = None, **__: object) -> None:
        self._on_trace_ready = on_trace_ready
        self.step_num, self.function_events = 0, EventList()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.stop()

    def start(self) -> None:
        pass

    def step(self) -> None:
        self.step_num += 1

    def stop(self) -> None:
        if self._on_trace_ready:
            self._on_trace_ready(self)

    def events(self, *_: object, **__: object) -> EventList:
        return self.function_events

    key_averages = events

    def table(self, *_: object, **__: object) -> str:
        return ""

    def export_chrome_trace(self, path: str, *_: object, **__: object) -> None:
        Path(path).write_text('{"traceEvents": []}', encoding="utf-8")

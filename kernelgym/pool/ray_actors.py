"""Workers and compilers as Ray actors, behind the same typed calls as those in this process."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

from kernelgym.errors import TaskError
from kernelgym.grader.blame import WorkerLostError
from kernelgym.grader.messages import Builder, CompileSpec, Worker
from kernelgym.pool.ray_start import bind_to_node, call_aside, watchable
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import workloads_of
from rewards.plugins import PluginError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
START_SECONDS = 300
PREPARE_SECONDS = 900  # for preparing one workload or probing, which no solution's time limits bound
PULSE_SECONDS = 10  # between two checks that a working actor's process still runs
SILENT_SECONDS = 120  # after which it counts as hung


def _forward(
    method: Callable[Concatenate[Any, Arguments], Result], seconds: float = inf
) -> Callable[Concatenate["RayActor", Arguments], Result]:
    """Make a proxy's method that has the signature of `method`, and waits at most `seconds` for the actor's answer."""
    return lambda proxy, /, *args, **kwargs: proxy._call(method.__name__, args, kwargs, seconds)


class RayActor:
    """A proxy for an actor of the class `kind`, which `restart` creates. It is a `Worker` or a `Builder`, as `kind` is.

    A call raises `WorkerLostError` if the actor dies or freezes, or does not answer within `deadline` seconds.
    """

    ping = _forward(Worker.ping, START_SECONDS)
    probe = _forward(Worker.probe, PREPARE_SECONDS)
    run_task = _forward(Worker.run_task)
    audit = _forward(Worker.audit)
    judge = _forward(Worker.judge)
    build = _forward(Builder.build)

    def __init__(
        self,
        kind: type,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        deadline: float,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._shapes = shapes  # `grader.shapes`, since each workload takes time to prepare
        self._class = watchable(kind).options(**options, enable_task_events=False)  # Ray's head would keep 4 KB a call
        self._arguments, self._options, self._deadline = arguments, options, deadline
        self._lock = threading.Lock()
        self._closed = False
        self._node: str | None = None
        self._actor: Any = None

    def restart(self) -> None:
        """Put a new actor in place of the last, and wait until it answers."""
        with self._lock:
            if self._closed:
                raise WorkerLostError("the pool is closed")
            self._kill()
            self._actor = self._class.remote(*self._arguments)
        try:
            self._node = ray.get(bind_to_node(self._actor), timeout=START_SECONDS)
        except GetTimeoutError:
            raise WorkerLostError(f"Ray has no room for an actor with {self._options}") from None

    def prepare(self, task: Task) -> CompileSpec:
        count = 1
        with suppress(TaskError):  # the worker reports it
            count = len(workloads_of(task, self._shapes)) or 1
        spec: CompileSpec = self._call("prepare", (task,), {}, count * PREPARE_SECONDS)
        return spec

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()

    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: float) -> Any:
        try:
            return self._wait(getattr(self._actor, method).remote(*args, **kwargs), min(seconds, self._deadline))
        except RayTaskError as error:
            if isinstance(error.cause, PluginError):  # without Ray's traceback in its message
                raise PluginError(str(error.cause)) from None
            raise
        except GetTimeoutError:
            raise WorkerLostError("a worker hung", killed=self._node_is_alive()) from None
        except RayError as error:
            # No solution is to blame for a broken network, or for a node that is taken away or given too much to do.
            killed = isinstance(error, ActorDiedError) and not error.preempted and self._node_is_alive()
            raise WorkerLostError(f"a worker died: {error}", killed) from None

    def _wait(self, answer: Any, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while deadline - time.monotonic() > PULSE_SECONDS:
            with suppress(GetTimeoutError):
                return ray.get(answer, timeout=PULSE_SECONDS)
            ray.get(call_aside(self._actor, id), timeout=SILENT_SECONDS)
        return ray.get(answer, timeout=max(deadline - time.monotonic(), 0))

    def _kill(self) -> None:
        if self._actor and ray.is_initialized():
            ray.kill(self._actor)

    def _node_is_alive(self) -> bool:
        with suppress(RayError):
            return not self._closed and any(node["Alive"] and node["NodeID"] == self._node for node in ray.nodes())
        return False

"""The exceptions, one for each party that can be at fault: the user, the task, the solution or KernelGym itself."""

from collections.abc import Iterable
from difflib import get_close_matches

from rewards.verdict import Shapes, Status


class UserError(ValueError):
    """Bad input from the user. The command line prints the message without a traceback."""


class TaskError(Exception):
    """The task is broken, or cannot tell a right solution from a wrong one."""


class IrreproducibleError(TaskError):
    """The task's reference gives different outputs for the same inputs and seed."""


class ConstantOutputError(TaskError):
    """The task's reference gives the same output for every input."""


class LackingTypeError(TaskError):
    """The task needs a type that the GPU has no instructions for."""


class InfraError(RuntimeError):
    """KernelGym itself or the machine failed. Such a failure is never scored."""


class DeviceError(InfraError):
    """The device failed or ran out of memory while it ran the task's own code."""


class DeviceFullError(DeviceError):
    """The device had no memory left for the task's code or the grader's own."""


class CompilerError(RuntimeError):
    """A solution's C++ or CUDA extension failed to build.

    This is raised inside the solution's code, and is a `RuntimeError` because PyTorch raises one there too.
    """


class SolutionError(Exception):
    """The solution failed. Carries the verdict's status, a message for the author, and the line if known."""

    def __init__(self, status: Status, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.status, self.line = status, line
        self.checked_shapes: tuple[Shapes, ...] = ()  # the sizes at which the solution had been run


class RunnerFaultError(SolutionError):
    """A runner's process died, or its device reported an error."""


class RunnerFullError(RunnerFaultError):
    """The model in a runner ran out of the device's memory."""


class KilledError(InfraError):
    """A runner was killed by a SIGKILL that none of our resource limits sent.

    The cause may be outside the solution, as when the machine runs out of memory. `scored` is the error to report if
    the solution turns out to be the cause.
    """

    def __init__(self, scored: SolutionError) -> None:
        super().__init__(str(scored))
        self.scored = scored


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the hint that ends a message about an unknown name: the closest known name, or all of them."""
    names = sorted(known)
    if close := get_close_matches(name, names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}."

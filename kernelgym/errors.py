"""Failures, by whose fault they are."""

from collections.abc import Iterable
from difflib import get_close_matches

from rewards.verdict import Shapes, Status


class UserError(ValueError):
    """Bad input. The command line prints the message alone."""


class TaskError(Exception):
    """The task is broken, or cannot tell right from wrong."""


class IrreproducibleError(TaskError):
    pass


class ConstantOutputError(TaskError):
    pass


class InfraError(RuntimeError):
    """Our own machinery failed. This is never scored."""


class DeviceError(InfraError):
    """Under the task's code, the device failed or had no memory left."""


class DeviceFullError(DeviceError):
    """The device had no memory left for the task's code or the grader's own."""


class CompilerError(RuntimeError):
    """What a solution meets when its extension does not build. PyTorch raises a `RuntimeError` there too."""


class SolutionError(Exception):
    """The solution failed, with a status, the reason in words for its author, and the line if that is known."""

    def __init__(self, status: Status, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.status, self.line = status, line
        self.checked_shapes: tuple[Shapes, ...] = ()  # the sizes at which the solution had been run


class RunnerFaultError(SolutionError):
    """A runner's process died, or its device reported an error."""


class RunnerFullError(RunnerFaultError):
    """The model in a runner ran out of the device's memory."""


class KilledError(InfraError):
    """A runner got a SIGKILL that was not for passing a cap. `scored` is what it comes to if the solution did that."""

    def __init__(self, scored: SolutionError) -> None:
        super().__init__(str(scored))
        self.scored = scored


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    if close := get_close_matches(name, names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}."

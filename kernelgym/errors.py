"""Failures, by whose fault they are."""

from collections.abc import Iterable
from difflib import get_close_matches

from rewards.verdict import Status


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


class CompilerError(RuntimeError):
    """What a solution meets when its extension does not build. PyTorch raises a `RuntimeError` there too."""


class SolutionError(Exception):
    """The solution failed, with a status, the reason in words for its author, and the line if that is known."""

    def __init__(self, status: Status, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.status, self.line = status, line


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    if close := get_close_matches(name, names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}."

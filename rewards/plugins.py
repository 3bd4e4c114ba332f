"""Loading and calling a user's own code, which the config names as `module:name`."""

import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from rewards.attempt import Attempt
from rewards.verdict import Verdict


class PluginError(ValueError):
    """A score, estimator, hacking rule or wrapper that the config names cannot be used. It stops the run."""


class ScoreError(PluginError):
    """The score that the config names cannot be used."""


def call(path: str, verdict: Verdict, turn: Attempt | None = None) -> Any:
    """Call the score function at `path`, with `turn` if it has a parameter of that name."""
    function = load(path, "reward.score", ScoreError)
    extra = {"turn": turn or Attempt()} if _takes_turn(function) else {}
    try:
        return function(verdict, **extra)
    except Exception as error:  # noqa: BLE001 - the user's code
        place = place_of(error, path)
        raise ScoreError(f"{path} raised {error!r} on a verdict of '{verdict.status}'{place}.") from None


def run(path: str, key: str, *arguments: Any) -> Any:
    """Call the plug-in that the config key names. If it raises, raise a `PluginError` that says where."""
    function = load(path, key)
    try:
        return function(*arguments)
    except Exception as error:  # noqa: BLE001 - the user's code
        raise PluginError(f"{key} '{path}' raised {error!r}{place_of(error, path)}.") from None


@cache
def load(path: str, key: str, failure: type[PluginError] = PluginError) -> Callable[..., Any]:
    """Import `module:name` from an installed package or from the working folder. `key` is its key in the config."""
    try:
        with working_folder_on_path():
            plugin: Callable[..., Any] = pkgutil.resolve_name(path)
    except Exception as error:  # noqa: BLE001 - the user's code
        if place := place_of(error, path, only_there=True):
            raise failure(f"Cannot import {key} '{path}', which raised {error!r}{place}.") from None
        raise failure(f"Cannot import {key} '{path}', given as module:name with no .py: {error}") from None
    if not callable(plugin):
        raise failure(f"{key} '{path}' must be a function or a class, but is {plugin!r}.")
    return plugin


@contextmanager
def working_folder_on_path() -> Iterator[None]:
    """Let imports find the working folder, but only for a moment: solutions may read every folder on the path."""
    sys.path.append("")
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index("")]


def place_of(error: BaseException, *paths: str, only_there: bool = False) -> str:
    """Return " (FILE, line N)" for the last line of a plug-in's module that led to an error, or of any module."""
    frames = list(traceback.walk_tb(error.__traceback__))
    modules = {path.partition(":")[0] for path in paths}
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__") in modules]
    for frame, line in (own or ([] if only_there else frames[1:]))[-1:]:
        return f" ({frame.f_code.co_filename}, line {line})"
    return ""


def _takes_turn(function: Callable[..., Any]) -> bool:
    try:
        return "turn" in list(inspect.signature(function).parameters)[1:]
    except ValueError:  # some built-in functions have no signature
        return False

"""Loading and calling a user's own score function, which the config names as `module:function`."""

import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

from rewards.verdict import Verdict


class ScoreError(ValueError):
    """The score that the config names cannot be used."""


def call(path: str, verdict: Verdict) -> Any:
    """Call the score function at `path`. If it raises, raise a `ScoreError` that says where."""
    function = _import_function(path)
    try:
        return function(verdict)
    except Exception as error:  # noqa: BLE001 - the user's code
        line = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if line.filename == __file__ else f" ({line.filename}, line {line.lineno})"
        raise ScoreError(f"{path} raised {error!r} on a verdict of '{verdict.status}'{where}.") from None


@cache
def _import_function(path: str) -> Callable[[Verdict], Any]:
    """Import `module:function` from an installed package or from the working folder."""
    sys.path.append("")  # removed again below, because solutions may read every folder on the path
    try:
        function: Callable[[Verdict], Any] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise ScoreError(
            f"Cannot import reward.score '{path}', given as module:function with no .py: {error}"
        ) from None
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index("")]
    if not callable(function):
        raise ScoreError(f"reward.score '{path}' must be a function of a Verdict, but is {function!r}.")
    return function

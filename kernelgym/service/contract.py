"""What the service and a remote pool agree on: the token, the request, and when their settings match."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from kernelgym.config import GraderConfig
from kernelgym.errors import UserError, suggest
from kernelgym.grader.tool_messages import ToolKind

TOKEN_VARIABLE = "KERNELGYM_TOKEN"
MIN_TOKEN_CHARS = 8
RULE_FAILED = 424  # the status code for an error in one of `grader.rules`
# These settings depend on the service's machine, so a client's values need not match.
_MACHINE_KEYS = (
    *("timeout", "build_timeout", "memory_gb", "sandbox", "spare_runner", "transport"),
    *("cache", "reuse_gb", "reference_seconds", "task_timeout", "task_memory_gb", "sandbox_tasks"),
)
# Every release has these, and a remote pool always sends them. It sends another only if that is not at its default.
_ALWAYS_SENT = frozenset(
    {"device", "gpu", "backend", "protocol", "atol", "rtol", "skip_checks", "baseline", "tf32", "dtype"}
    | {"other_shapes", "timed_calls", "timing_error"}
)
_DEFAULTS = GraderConfig().model_dump(mode="json", exclude={*_MACHINE_KEYS, *_ALWAYS_SENT})


class TaskRequest(BaseModel):
    """What the bodies of `POST /v1/grade` and `POST /v1/tool` share."""

    model_config = ConfigDict(extra="forbid", strict=True)

    task: str = Field(min_length=1, max_length=1_000_000, description="Source in KernelBench's format.")
    entry_point: str = Field("Model", pattern=r"^[^\d\W]\w*$", max_length=100, description="The task's class.")
    evaluation: bool = Field(False, description="Evaluation takes turns with training, and gets every trial.")
    expect: dict[str, Any] = Field({}, description="`grader.*` settings. The answer is 409 if the service has others.")


class GradeRequest(TaskRequest):
    """The body of `POST /v1/grade`."""

    solution: str = Field(description="Source, or a model's whole reply.")
    screen: bool = Field(False, description="`task_error` if zeros or a copy of an input would pass under `strict`.")


class ToolRequest(TaskRequest):
    """The body of `POST /v1/tool`."""

    kind: ToolKind = Field(strict=False)
    solution: str = Field("", description="Source.")
    script: str = Field("", description="For the kind `script`. It may import `task` and `solution`.")


def read_token() -> str | None:
    """Return the token from the environment, if one is set."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and not re.fullmatch(f"[!-~]{{{MIN_TOKEN_CHARS},}}", token):
        raise UserError(f"{TOKEN_VARIABLE} must hold at least {MIN_TOKEN_CHARS} ASCII characters, and no space.")
    return token or None


def expectations(grader: GraderConfig) -> dict[str, Any]:
    """Return the settings that decide what a verdict means. A run records them, so the service must have the same.

    Later releases' settings are left out at their defaults, since an earlier service refuses a name that it lacks.
    """
    settings = grader.model_dump(mode="json", exclude=set(_MACHINE_KEYS))
    return {key: value for key, value in settings.items() if key in _ALWAYS_SENT or value != _DEFAULTS[key]}


def disagreement(expected: Mapping[str, Any], served: Mapping[str, Any]) -> str | None:
    """Describe how the service's settings differ from those that a client expects, or return None if they match."""
    if (unknown := next((key for key in expected if key not in served), None)) is not None:
        hint = "It is of an earlier release." if unknown in _DEFAULTS else suggest(unknown[:100], served)
        return f"The service has no grader setting '{unknown:.100}'. {hint}"
    if expected.keys() >= _ALWAYS_SENT:  # a remote pool's, of any release, so it expects the defaults of the rest
        expected = {key: value for key, value in _DEFAULTS.items() if key in served} | dict(expected)
    keys = [key for key, value in expected.items() if not _fits(key, value, served)]
    if not keys:
        return None
    return f"The service grades with {_settings(keys, served)}, but {_settings(keys, expected)} was asked for."


def _fits(key: str, value: Any, served: Mapping[str, Any]) -> bool:
    if (key, value) == ("device", "auto") or (key == "gpu" and served.get("device") != "sim"):
        return True
    if (key, value, served.get(key)) == ("baseline", "eager", "both"):  # `speedup` is over eager in either
        return True
    if isinstance(value, list) and isinstance(served[key], list):  # checks or rules, in any order
        return set(map(str, value)) == set(served[key])
    if isinstance(value, dict) and isinstance(served[key], dict):  # the axes' order decides which workloads are hidden
        return list(value.items()) == list(served[key].items())
    return bool(served[key] == value)


def _settings(keys: list[str], values: Mapping[str, Any]) -> str:
    """Spell settings as overrides on the command line."""

    def spelled(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(str, value))}]"
        if isinstance(value, dict):
            return "'{" + ", ".join(f"{name}: {spelled(part)}" for name, part in value.items()) + "}'"
        return value if isinstance(value, str) else json.dumps(value)

    return " ".join(f"grader.{key}={spelled(values.get(key))}" for key in keys)

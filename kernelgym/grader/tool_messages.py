"""What an agent's tools ask of a pool, and what comes back."""

from dataclasses import dataclass
from enum import StrEnum

from rewards.verdict import Verdict


class ToolKind(StrEnum):
    """The work that a device does for a tool. None of it touches a hidden input or a hidden workload."""

    SCRIPT = "script"  # run a scratch script, and keep what it prints
    CHECK = "check"  # check a solution quickly, on visible inputs
    PROFILE_SOLUTION = "profile_solution"
    PROFILE_REFERENCE = "profile_reference"


@dataclass(frozen=True)
class ToolResult:
    """A tool's answer to the policy."""

    text: str
    seconds: float = 0.0  # for which it held the device, not counting the task's preparation
    failure: Verdict | None = None  # a `task_error` or an `infra_error`, for which the policy is not at fault

"""The conditions that a run was graded under, such as device and protocol, and where runs differ in them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from kernelgym.text import strip_controls
from rewards.verdict import Verdict

Condition = tuple[str, str]
_OF_VERDICTS = ("device", "GPU", "protocol", "timing source", "baseline", "dtype", "passes", "mode")
NAMES = (*_OF_VERDICTS, "shapes", "hidden workloads", "skipped checks")
FORWARD = "forward"


def passes_of(verdict: Verdict) -> str | None:
    """The passes that were graded, or None if the verdict never reached a device."""
    return verdict.device and FORWARD + "+backward" * verdict.backward


def mode_of(verdict: Verdict) -> str | None:
    return verdict.device and ("training" if verdict.training_mode else "eval")


def describe_shapes(shapes: object) -> str:
    """Spell `grader.shapes`, as a config or a stored file has it, as in `batch=4 seq_len=128,1000`."""
    axes = shapes.items() if isinstance(shapes, Mapping) else ()
    lists = ((name, sizes if isinstance(sizes, list | tuple) else [sizes]) for name, sizes in axes)
    return " ".join(f"{name}={','.join(map(str, sizes))}" for name, sizes in lists)


def graded_under(verdict: Verdict) -> set[Condition]:
    dtype = verdict.device and (verdict.dtype or "the task's")
    values = (verdict.device, verdict.gpu, verdict.protocol, verdict.timing_source, _baseline(verdict.baseline), dtype)
    named = zip(_OF_VERDICTS, (*values, passes_of(verdict), mode_of(verdict)), strict=True)
    return {(name, value) for name, value in named if value}


def with_config(seen: set[Condition], config: Mapping[str, Any]) -> set[Condition]:
    """Add the conditions that only the config states. Verdicts come first, since `auto` names no device."""
    if not isinstance(grader := config.get("grader"), dict):
        return seen
    device = str(grader.get("device"))
    stated = {
        "device": None if device == "auto" else grader.get("device"),
        "protocol": grader.get("protocol"),
        "timing source": {"sim": "estimated", "cuda": "measured", "cpu": "measured"}.get(device),
        "baseline": _baseline(grader.get("baseline")),
        "passes": FORWARD + "+backward" * bool(grader.get("backward")),
        "mode": "training" if grader.get("training_mode") else "eval",
        "shapes": describe_shapes(grader.get("shapes")) or "the task's",
        "hidden workloads": grader.get("hidden_workloads") or "none",
        "skipped checks": " ".join(sorted(map(str, grader.get("skip_checks") or ()))) or "none",
    }
    return seen | {(name, str(value)) for name, value in stated.items() if value and name not in dict(seen)}


def differences(cohort: str, conditions: Mapping[str, set[Condition]]) -> Iterator[str]:
    for name in NAMES:
        holders = defaultdict(list)
        for label, own in conditions.items():
            for value in sorted(value for key, value in own if key == name):
                holders[value].append(label)
        if len(holders) > 1:
            sides = " against ".join(f"{value} ({', '.join(labels)})" for value, labels in holders.items())
            yield strip_controls(f"The {cohort} differ in {name}: {sides}.")


def _baseline(name: str | None) -> str | None:
    """Return the baseline of a verdict's speedup, which under `both` is eager."""
    return "eager" if name == "both" else name

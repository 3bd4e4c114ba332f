"""The conditions that a run was graded under, such as device and protocol, and where runs differ in them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from kernelgym.text import strip_controls
from rewards.verdict import Verdict

Condition = tuple[str, str]
NAMES = ("device", "GPU", "protocol", "timing source", "baseline", "dtype", "skipped checks")


def graded_under(verdict: Verdict) -> set[Condition]:
    dtype = verdict.device and (verdict.dtype or "the task's")
    values = (verdict.device, verdict.gpu, verdict.protocol, verdict.timing_source, _baseline(verdict.baseline), dtype)
    return {(name, value) for name, value in zip(NAMES, values, strict=False) if value}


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

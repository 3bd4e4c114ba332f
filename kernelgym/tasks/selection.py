"""Choosing among tasks: filters, a seeded split, and one task by its name."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelgym.errors import UserError, suggest
from kernelgym.seeds import derive_seed
from kernelgym.tasks.task import Task

FILTERS = ("level", "id", "name", "hash")  # each is an attribute of a task
SPLIT_OPTIONS = ("split", "holdout", "seed")


@dataclass(frozen=True)
class Selection:
    """The filters and the train/test split that follow a source's location, as in `:level=1:split=test`."""

    filters: Mapping[str, str]
    split: str | None
    holdout: float
    seed: int

    @staticmethod
    def parse(options: Mapping[str, str]) -> "Selection":
        split, holdout, seed = options.get("split"), options.get("holdout", "0.1"), options.get("seed", "0")
        if split is None and options.keys() & SPLIT_OPTIONS:
            raise UserError("'holdout' and 'seed' set up a split. Choose its side with split=train or split=test.")
        if split not in (None, "train", "test"):
            raise UserError(f"'split' must be train or test, but got '{split}'. For a Hub split, write hf_split.")
        if not re.fullmatch(r"0?\.\d+", holdout) or not float(holdout):
            raise UserError(f"'holdout' must be a share between 0 and 1, such as 0.1, but got '{holdout}'.")
        if not seed.isdecimal():
            raise UserError(f"'seed' must be a whole number, but got '{seed}'.")
        return Selection({key: options[key] for key in FILTERS if key in options}, split, float(holdout), int(seed))

    def apply(self, tasks: list[Task], origin: str) -> list[Task]:
        chosen = tasks
        for key, patterns in self.filters.items():
            wanted = _matching_values(tasks, key, patterns, origin)
            chosen = [task for task in chosen if _value(task, key) in wanted]
        if not chosen:
            together = " and ".join(f"{key}={patterns}" for key, patterns in self.filters.items())
            raise UserError(f"No task of {origin} has {together} together.")
        if self.split is None:
            return chosen
        if not (side := [task for task in chosen if self._is_held_out(task) == (self.split == "test")]):
            raise UserError(
                f"split={self.split} gets none of the {len(chosen)} tasks from {origin}. Change 'holdout' or 'seed'."
            )
        return side

    def _is_held_out(self, task: Task) -> bool:
        """Decide by the task's hash alone, so that a task keeps its side in any order, filter or source."""
        return derive_seed(self.seed, "split", task.hash) < self.holdout * 2**63


def _value(task: Task, key: str) -> str | None:
    value = getattr(task, key)
    return None if value is None else str(value)


def _matching_values(tasks: Sequence[Task], key: str, patterns: str, origin: str) -> set[str]:
    """Return the values of `key` that the patterns match. Each pattern must match one, or a typo would go unseen."""
    known = {value: None for task in tasks if (value := _value(task, key)) is not None}
    wanted: set[str] = set()
    for pattern in patterns.split(","):
        if not (matches := [pattern] if pattern in known else _matches(key, pattern, list(known))):
            hint = _hint(pattern, list(known)) if known else f"Its tasks have no {key}."
            if key == "name" and _matches(key, f"*{pattern}*", list(known)):
                hint = f"For every name that holds it, write name=*{pattern}*."
            raise UserError(f"No task of {origin} has {key}={pattern}. {hint}")
        wanted.update(matches)
    return wanted


def _matches(key: str, pattern: str, values: Sequence[str]) -> list[str]:
    """Return the values that match a range of numbers, a hash's prefix or a glob."""
    if key in ("level", "id") and (span := re.fullmatch(r"(?:level_?)?(\d+)(?:-(\d+))?", pattern)):
        low, high = sorted((int(span[1]), int(span[2] or span[1])))
        return [value for value in values if value.isdecimal() and low <= int(value) <= high]
    glob = re.compile(fnmatch.translate(pattern + "*" * (key == "hash" and pattern != "")), re.IGNORECASE)
    return list(filter(glob.match, values))


def _hint(name: str, known: Sequence[str]) -> str:
    hint = suggest(name, known[:1000])
    return hint if len(hint) < 200 else f"There are {len(known)}, from '{known[0]}' to '{known[-1]}'."


def find_task(tasks: Sequence[Task], wanted: str) -> Task:
    """Find one task by its name (`softmax` or `builtin/softmax`) or hash. Identical copies count as one task."""
    for name in (wanted, wanted.rpartition("/")[2]):
        found = {(task.hash, task.prompt): task for task in tasks if name in (task.name, task.hash)}
        if len(found) > 1:
            hashes = list(dict.fromkeys(digest for digest, _ in found))
            by_hash = f", or its hash: {', '.join(hashes[:5])}" if len(hashes) > 1 else "."
            raise UserError(
                f"'{wanted}' names {len(found)} tasks that differ in source or prompt. Give the Task itself{by_hash}"
            )
        if found:
            return found.popitem()[1]
    raise UserError(f"There is no task '{wanted}'. {_hint(wanted, [task.name for task in tasks])}")

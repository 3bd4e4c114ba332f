"""A folder of ready solutions, matched to tasks by name."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kernelgym.errors import UserError
from kernelgym.files import read_text
from kernelgym.tasks import Task
from kernelgym.text import printable

log = logging.getLogger(__name__)
_KERNELBENCH = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel")
_SUFFIXES = (".py", ".md", ".txt")
_NAMING = "NAME.py, NAME/ANY.py for several, or level_L_problem_ID_sample_S_kernel.py"


def find_solutions(folder: Path, tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Return the texts of the folder's solutions, by the hash of their task."""
    if not folder.is_dir():
        raise UserError(f"eval.solutions is {folder}, which is not a folder.")
    known: defaultdict[object, list[Task]] = defaultdict(list)
    for task in tasks:
        known[task.name].append(task)
        known[task.level, task.id].append(task)
    found, strays = defaultdict(list), []
    for file in sorted([*folder.glob("[!._]*"), *folder.glob("[!._]*/[!.]*")]):
        if file.suffix not in _SUFFIXES or not file.is_file():
            continue
        numbers = _KERNELBENCH.fullmatch(file.stem)
        name = file.stem if file.parent == folder else file.parent.name
        matches = known[(int(numbers[1]), str(int(numbers[2]))) if numbers else name]
        if len(matches) > 1:
            raise UserError(printable(f"{file} could be for any of {len(matches)} tasks. Narrow the task source."))
        if matches:
            found[matches[0].hash].append(read_text(file, "solution"))
        else:
            strays.append(printable(str(file.relative_to(folder))))
    if not found:
        raise UserError(f"No file in {folder} is named after one of the {len(tasks)} tasks: {_NAMING}.")
    if strays:
        log.warning("Files that match no task are ignored: %d, such as %s.", len(strays), strays[0])
    if missing := [printable(task.name) for task in tasks if task.hash not in found]:
        log.warning("Tasks with no solution count as failures: %d, such as %s.", len(missing), missing[0])
    return dict(found)

"""The memory: a JSON Lines file of edits that helped, which are shown on other tasks with a similar profile."""

import logging
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from kernelgym.errors import UserError
from kernelgym.files import read_text
from kernelgym.text import code_diff
from rewards.verdict import Verdict
from trainers.search.tree import Node, Tree
from trainers.search.tree_file import append_line

log = logging.getLogger(__name__)
MIN_GAIN, MAX_LINES, SHOWN, MIN_LIKENESS = 1.05, 60, 2, 0.3


class Edit(BaseModel):
    """A change that made a correct kernel faster."""

    version: Literal[1] = 1
    task: str
    task_hash: str
    backend: str
    profile: list[str]  # words that describe the kernel before it
    gain: float = Field(gt=1, allow_inf_nan=False)
    diff: str


class Memory:
    """The edits in one file, to which several searches may add."""

    def __init__(self, path: Path, backend: str) -> None:
        self._path, self._backend, self._edits = path, backend, list[Edit]()
        if not path.exists() and not path.parent.is_dir():
            raise UserError(f"search.memory is {path}, in a folder that does not exist.")
        text = read_text(path, "memory file") if path.exists() else ""
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        for number, line in lines:
            try:
                self._edits.append(Edit.model_validate_json(line))
            except ValidationError:
                log.warning("Skipped %s, line %d, which is no edit that this release can read.", path, number)
        if lines and not self._edits:
            raise UserError(f"search.memory is {path}, which holds something other than edits.")
        if text and (not text.endswith("\n") or b"\0" in path.read_bytes()):  # a line that is added must be readable
            path.write_text(text.rstrip("\n") + "\n", encoding="utf-8")

    def note(self, tree: Tree, node: Node) -> None:
        """Keep the edit that led to a new candidate, if it is a short one and a clear gain."""
        if not ((base := tree.base_of(node)) and node.speedup >= MIN_GAIN * base.speedup):
            return
        diff = code_diff(base.code, node.code, context=2)
        facts = {"profile": sorted(_profile(base.verdict)), "gain": round(node.speedup / base.speedup, 3)}
        edit = Edit(task=tree.name, task_hash=tree.task_hash, backend=self._backend, diff=diff, **facts)
        if 0 < len(diff.splitlines()) <= MAX_LINES and all(edit.diff != other.diff for other in self._edits):
            self._edits.append(edit)
            append_line(self._path, edit.model_dump())

    def recall(self, tree: Tree, node: Node) -> list[Edit]:
        """The best edits from other tasks whose kernels had a profile like this one's."""
        ours = _profile(node.verdict)

        def likeness(edit: Edit) -> float:
            return len(ours.intersection(edit.profile)) / len(ours.union(edit.profile))

        others = (edit for edit in self._edits if edit.task_hash != tree.task_hash and edit.backend == self._backend)
        alike = [edit for edit in others if likeness(edit) >= MIN_LIKENESS]
        return sorted(alike, key=lambda edit: -likeness(edit) * (1 - 1 / edit.gain))[:SHOWN]


def _profile(verdict: Verdict) -> set[str]:
    bound = verdict.hardware.bound if verdict.hardware else "unknown"
    left = {re.sub(r"\W.*", "", row.name.removeprefix("aten::"))[:40] for row in verdict.profile if not row.custom}
    launches = min(sum(row.calls for row in verdict.profile if row.custom), 4)
    return {f"{bound}-bound", f"{launches} launches", "backward" if verdict.backward else "forward", *left}

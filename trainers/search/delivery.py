"""Writes a proved kernel as the policy wrote it, under a heading that says what it was verified for."""

import re
import textwrap
from contextlib import suppress
from typing import Any

from kernelgym.capture.folder import Proof, as_json, digest_of, read_kernel
from kernelgym.errors import UserError
from kernelgym.grader.parse import read_source
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import describe_axes
from kernelgym.text import printable
from rewards.verdict import Verdict
from trainers.config import Config
from trainers.run.disk import write_atomically
from trainers.search.plan import Target
from trainers.search.proof import Regraded, describe

_LAST_LINE = "# Read it before you import it. Outside the grader it runs with no sandbox."
_HEADING = re.compile(rf"\A(#.*\n)*?{re.escape(_LAST_LINE)}\n+")
MAX_WORKLOADS_SHOWN = 16


def deliver(target: Target, winner: Regraded, config: Config) -> None:
    source, verdict = read_source(target.task, winner.node.code), winner.verdict
    # A problem's solution is only a function, and the grader's form of it has the class around it.
    text = _heading(target, verdict, config) + (source.code if source.relocate else without_heading(source.written))
    earlier = _earlier(target)
    write_atomically(target.out, text)
    if target.part:
        names = "device", "gpu", "backward", "speedup", "timing_source"
        facts: dict[str, Any] = {name: getattr(verdict, name) for name in names}
        dropped = earlier[1].dropped if earlier and without_heading(earlier[0]) == without_heading(text) else None
        proof = Proof(
            text=digest_of(text), part=target.part.digest, backend=config.grader.backend, dropped=dropped, **facts
        )
        write_atomically(target.out.with_suffix(".json"), as_json(proof))


def withdraw(target: Target) -> bool:
    """Keep an earlier search's kernel out of models, since it has now failed. Return whether there is one."""
    if earlier := _earlier(target):
        write_atomically(target.out.with_suffix(".json"), as_json(earlier[1].model_copy(update={"withdrawn": True})))
    return bool(earlier)


def _earlier(target: Target) -> tuple[str, Proof] | None:
    with suppress(UserError):  # a kernel that has been edited has no proof
        return read_kernel(target.out.parent.parent, target.part) if target.part else None
    return None


def without_heading(text: str) -> str:
    return _HEADING.sub("", text)


def _heading(target: Target, verdict: Verdict, config: Config) -> str:
    task, grader = target.task, config.grader
    device = f"{verdict.gpu}, simulated: it has not run on a GPU" if verdict.device == "sim" else str(verdict.gpu)
    passes = "forward and backward" if verdict.backward else "forward only, so it may give no gradients"
    skipped = f", without {', '.join(grader.skip_checks)}" * bool(grader.skip_checks)
    skipped += "".join(f", with {key}={value}" for key in ("atol", "rtol", "tf32") if (value := getattr(grader, key)))
    facts = {
        "Device": device,
        "Types": _types(target, verdict),
        "Sizes": _sizes(task, verdict) + ". Values were compared at smaller sizes" * (verdict.checked_size == "shrunk"),
        "Passes": f"{passes}, in {'training' if verdict.training_mode else 'eval'} mode",
        "Checks": f"the {verdict.protocol} protocol{skipped}, on two seeds that the search did not use",
        "Speed": describe(verdict),
    }
    lines = [f"# {task.solution_class} for {printable(task.name)} ({task.hash}). KernelGym verified it for:"]
    for name, fact in facts.items():
        lines += textwrap.wrap(
            printable(fact), 118, initial_indent=f"#   {name + ':':8}", subsequent_indent="#" + 11 * " "
        )
    return "\n".join([*lines, _LAST_LINE, "", ""])


def _types(target: Target, verdict: Verdict) -> str:
    if target.part:
        return ", ".join(f"{one['name']} in {one['dtype']}" for one in target.part.signature["inputs"])
    named = sorted(set(re.findall(r"torch\.(b?float\w+|half|double|u?int\d+|long|bool)\b", target.task.source)))
    return verdict.dtype or "the task's own: float32" + f", or {', '.join(named)} where it says so" * bool(named)


def _sizes(task: Task, verdict: Verdict) -> str:
    if verdict.workloads:
        shown = [describe_axes(workload.axes) for workload in verdict.workloads[:MAX_WORKLOADS_SHOWN]]
        more = len(verdict.workloads) - len(shown)
        return "; ".join(shown) + f"; and {more} more" * bool(more)
    if verdict.checked_size == "full" and verdict.checked_shapes:
        return f"inputs of the shapes {[list(shape) for shape in verdict.checked_shapes[0]]}, and no others"
    return "the task's own, and no others"

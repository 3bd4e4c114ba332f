"""Reasons not to deliver a kernel that the grader has called correct."""

import ast
import symtable
from collections.abc import Iterator

from kernelgym.config import GraderConfig
from kernelgym.grader.extract import parse_quietly
from kernelgym.grader.parse import read_source
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import workloads_of
from rewards.verdict import Status, Verdict


def objection(task: Task, code: str, verdict: Verdict, config: GraderConfig) -> str | None:
    if not verdict.correct:
        return None
    if failed := next(
        (one for one in verdict.other_shapes if one.status.scored and one.status is not Status.CORRECT), None
    ):
        shapes = [list(shape) for shape in failed.shapes]
        return f"On inputs of the shapes {shapes}, its status is {failed.status}. {failed.feedback}"
    source = read_source(task, code)
    if not source.relocate and (copied := sorted(_varying(task, config) & set(_globals_read(source.code)))):
        return (
            f"It reads its own constant {copied[0]}, which the grader sets for each workload and nothing else will. "
            "Read sizes from the tensors."
        )
    return None


def _varying(task: Task, config: GraderConfig) -> set[str]:
    """The constants that the workloads set, and those that are computed from them."""
    names = {axis for workload in workloads_of(task, config.shapes) for axis in workload.axes}
    for statement in parse_quietly(task.source).body if names else ():
        used = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        if isinstance(statement, ast.Assign | ast.AnnAssign) and any(
            n.id in names for n in used if isinstance(n.ctx, ast.Load)
        ):
            names |= {node.id for node in used if isinstance(node.ctx, ast.Store)}
    return names


def _globals_read(code: str) -> Iterator[str]:
    """The top-level variables that a solution's functions read, other than its copies of the task's two."""
    top = symtable.symtable(code, "solution", "exec")
    assigned = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned()}
    scopes = [scope for scope in top.get_children() if scope.get_name() not in ("get_inputs", "get_init_inputs")]
    while scopes:
        scopes += (scope := scopes.pop()).get_children()
        yield from assigned.intersection(
            s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced()
        )

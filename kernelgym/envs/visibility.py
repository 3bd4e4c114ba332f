"""Keeps a task's hidden workloads out of all that a policy is shown."""

import ast
import warnings
from dataclasses import replace

from kernelgym.config import GraderConfig
from kernelgym.errors import TaskError
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import WorkloadSpec, hidden_places, is_list, workloads_of
from rewards.verdict import Verdict


def shown_workloads(task: Task, grader: GraderConfig) -> tuple[list[WorkloadSpec], int]:
    """The workloads that a policy is shown, and how many others there are."""
    try:
        specs = workloads_of(task, grader.shapes)
    except TaskError:  # the grader says so, in its verdict
        return [], 0
    hidden = hidden_places(task, len(specs), grader.hidden_workloads)
    return [spec for place, spec in enumerate(specs) if place not in hidden], len(hidden)


def without_list_of(task: Task, text: str) -> str:
    """Remove a task's list of workloads from a text that quotes its source. That source must parse."""
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(task.source).body
    for statement in filter(is_list, statements):
        text = text.replace(ast.get_source_segment(task.source, statement) or "", "")
    return text


def shown_verdict(verdict: Verdict, grader: GraderConfig) -> Verdict:
    """A verdict without the fields that tell of a hidden workload, since a template may print any field."""
    if grader.hidden_workloads and not verdict.status.scored:  # the reason may name one, and the episode is over
        return replace(verdict, feedback="The task could not be graded.", workloads=())
    if not (hidden := [result for result in verdict.workloads if result.hidden]):
        return verdict
    shown = tuple(result for result in verdict.workloads if not result.hidden)
    verdict = replace(verdict, workloads=shown, checked_shapes=())
    if any(result.status is verdict.status for result in hidden) and not verdict.correct:
        return replace(verdict, flags=(), profile=(), hardware=None)
    return verdict

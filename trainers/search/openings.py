"""The messages that an episode of a search starts with."""

from collections.abc import Sequence

from kernelgym.envs.prompts import Prompts
from kernelgym.grader.extract import as_reply
from kernelgym.tasks import Task
from trainers.search.memory import Edit
from trainers.search.tree import Choice


def opening(task: Task, choice: Choice, edits: Sequence[Edit], prompts: Prompts) -> tuple[tuple[str, str], ...]:
    """The task, then the parent as if the policy had just written it, and then its feedback with any advice."""
    messages = [(message["role"], message["content"]) for message in prompts.opening(task)]
    notes = []
    if parent := choice.parent:
        messages += [("assistant", as_reply(parent.code)), ("user", prompts.for_feedback(parent.verdict))]
        notes += [f"It cannot be used, though. {parent.objection}"] * bool(parent.objection)
    for other in choice.others:
        notes.append(f"Another solution has a speedup of {other.speedup:.2f}x:\n{as_reply(other.code)}")
    for edit in edits:
        notes.append(f"On a similar task, this edit made a kernel {edit.gain:.2f}x as fast:\n```diff\n{edit.diff}\n```")
    role, last = messages.pop()
    return (*messages, (role, "\n\n".join(filter(None, [last, *notes, choice.hint]))))

"""What the policy is shown, from Jinja templates."""

from pathlib import Path

import jinja2

from kernelgym.backends.registry import BACKENDS
from kernelgym.envs.release_feedback import verdict_json
from kernelgym.errors import UserError
from kernelgym.files import DATA, EXAMPLE_TASK, read_text
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict


def example_solution(backend: str = "triton") -> str:
    return BACKENDS[backend].example


class Prompts:
    """The messages that a policy is shown.

    `name` is a folder under `data/prompts`, or the path of one like it: `task.j2` and `feedback.j2`.
    """

    def __init__(self, name: str = "default", dtype: str | None = None, backend: str = "triton") -> None:
        shipped = {folder.name: folder for folder in sorted((DATA / "prompts").iterdir())}
        folder = shipped.get(name, Path(name).expanduser())
        if not folder.is_dir():
            raise UserError(f"No prompt folder at {folder}. The shipped prompts are: {', '.join(shipped)}.")
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(DATA / "prompts"), undefined=jinja2.StrictUndefined
        )
        environment.globals["example_task"] = EXAMPLE_TASK.read_text().strip()
        environment.globals["example_solution"] = (spec := BACKENDS[backend]).example.strip()
        environment.globals.update(dtype=dtype, backend=backend, language=spec.language)
        environment.globals.update(instructions=spec.instructions, devices=spec.devices)
        try:
            self._task = environment.from_string(read_text(folder / "task.j2", "prompt template"))
            self._feedback = environment.from_string(read_text(folder / "feedback.j2", "prompt template"))
            self.for_task(Task("", ""))
            self.for_feedback(Verdict(status=Status.INCORRECT))
        except jinja2.TemplateError as error:
            raise UserError(f"A prompt template in {folder} is broken: {error}") from None

    def opening(self, task: Task) -> list[dict[str, str]]:
        """An episode's first messages: the data set's own, if it has any."""
        return [{"role": role, "content": text} for role, text in task.prompt or (("user", self.for_task(task)),)]

    def for_task(self, task: Task) -> str:
        return self._task.render(task=task.source.strip(), entry_point=task.entry_point)

    def for_feedback(self, verdict: Verdict) -> str:
        return self._feedback.render(verdict=verdict, verdict_json=verdict_json(verdict))

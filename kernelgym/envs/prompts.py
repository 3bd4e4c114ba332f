"""What the policy is shown, from Jinja templates."""

import copy
from pathlib import Path
from typing import Any, Self

import jinja2
from jinja2.meta import find_referenced_templates

from kernelgym.backends.registry import BACKENDS
from kernelgym.config import EpisodeConfig, GraderConfig, PoolConfig
from kernelgym.devices.gpus import gpu_spec
from kernelgym.envs.release_feedback import verdict_json
from kernelgym.envs.visibility import shown_verdict, shown_workloads, without_list_of
from kernelgym.errors import UserError
from kernelgym.files import DATA, EXAMPLE_TASK, read_text
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import WorkloadSpec, describe_axes, without_list
from kernelgym.text import printable, without_hints
from rewards.verdict import Status, Verdict

# The values of a template's variables where the grader asks for one forward pass in eval mode.
_ORDINARY = {
    "backward": False,
    "training_mode": False,
    "same_weights": False,
    "workloads": [],
    "sizes": {},
    "hidden_workloads": 0,
}


def example_solution(backend: str = "triton") -> str:
    return BACKENDS[backend].example


def backward_example(backend: str = "triton") -> str | None:
    """The example task's solution with a backward pass, if the language has one."""
    file = DATA / "examples" / f"{backend}_backward_solution.py"
    return file.read_text() if file.is_file() else None


class Prompts:
    """The messages that a policy is shown.

    `name` is a folder under `data/prompts`, or the path of one like it: `task.j2`, `feedback.j2` and `tools.j2`.
    `grader` says which passes and workloads are graded. `Prompts.under` takes every other argument from it too.
    """

    def __init__(
        self,
        name: str = "default",
        dtype: str | None = None,
        backend: str = "triton",
        *,
        grader: GraderConfig | None = None,
        gpu: str | None = None,
    ) -> None:
        shipped = {folder.name: folder for folder in sorted((DATA / "prompts").iterdir())}
        folder = shipped.get(name, Path(name).expanduser())
        if not folder.is_dir():
            raise UserError(f"No prompt folder at {folder}. The shipped prompts are: {', '.join(shipped)}.")
        self._grader = grader = grader or GraderConfig()
        self._verbatim = self._simulated = False
        self._tool_instructions: str | None = None  # None in an episode without tools
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(DATA / "prompts"), undefined=jinja2.StrictUndefined
        )
        environment.filters.update(without_hints=without_hints, printable=printable)
        spec, with_backward = BACKENDS[backend], backward_example(backend) if grader.backward else None
        environment.globals.update(
            example_task=EXAMPLE_TASK.read_text().strip(),
            example_solution=(with_backward or spec.example).strip(),
            example_has_backward=bool(with_backward),
            may_overwrite=not {"changed_inputs", "all"}.isdisjoint(grader.skip_checks),
        )
        environment.globals.update(dtype=dtype, backend=backend, language=spec.language, gpu=gpu)
        environment.globals.update(instructions=spec.instructions, devices=spec.devices)
        self._requirements = environment.get_template("default/requirements.j2")
        try:
            self._task = environment.from_string(read_text(folder / "task.j2", "prompt template"))
            self._feedback = environment.from_string(feedback := read_text(folder / "feedback.j2", "prompt template"))
            # The JSON takes longer to make than all the rest, and a template that includes another may need it there.
            self._needs_json = "verdict_json" in feedback or any(
                True for _ in find_referenced_templates(environment.parse(feedback))
            )
            tools = next(path for place in (folder, shipped["default"]) if (path := place / "tools.j2").is_file())
            self._tools = environment.from_string(read_text(tools, "prompt template"))
            self.with_tools(EpisodeConfig())
            self.for_task(Task("", ""))
            self.for_task(Task("", "n = 1\nWORKLOADS = [{'n': 1}, {'n': 2}]"))
            self.for_feedback(Verdict(status=Status.INCORRECT))
        except jinja2.TemplateError as error:
            raise UserError(f"A prompt template in {folder} is broken: {error}") from None

    @classmethod
    def under(cls, name: str, grader: GraderConfig, pool: PoolConfig) -> Self:
        """The prompts for solutions that `pool` grades under these settings."""
        prompts = cls(name, grader.dtype, grader.backend, grader=grader, gpu=_gpu_name(grader, pool))
        prompts._simulated = _is_simulated(grader, pool)
        return prompts

    def __deepcopy__(self, _: object) -> Self:
        return self  # Gymnasium copies an environment's arguments, and Jinja's templates cannot be copied

    def verbatim(self) -> Self:
        """A copy that adds nothing to a task's own messages, for those that `opening` has made already."""
        other = copy.copy(self)
        other._verbatim = True
        return other

    def with_tools(self, config: EpisodeConfig) -> Self:
        """A copy for an episode with tools, whose first prompt says how to use them."""
        other = copy.copy(self)
        other._tool_instructions = self._tools.render(dict(config), simulated=self._simulated).strip()
        return other

    def opening(self, task: Task) -> list[dict[str, str]]:
        """An episode's first messages: the data set's own, if it has any."""
        messages = [{"role": role, "content": text} for role, text in task.prompt or (("user", self.for_task(task)),)]
        if task.prompt and not self._verbatim:
            facts = self._facts(task)
            for message in messages if facts["hidden_workloads"] else ():
                message["content"] = without_list_of(task, message["content"])
            if (wanted := self._wanted(facts)) not in messages[-1]["content"]:  # `task_dataset`'s rows may have it
                messages[-1]["content"] += f"\n\n{wanted}"
        if self._tool_instructions and not self._verbatim:
            messages[-1]["content"] += f"\n\n{self._tool_instructions}"
        return messages

    def for_task(self, task: Task) -> str:
        def render(facts: dict[str, Any]) -> str:
            source, wanted = without_list(task.source).strip(), self._wanted(facts)
            names = {"task": source, "entry_point": task.entry_point, "requirements": wanted}
            return self._task.render(facts | names, tools=self._tool_instructions is not None)

        text = render(facts := self._facts(task))
        if facts != _ORDINARY and text == render(_ORDINARY):  # the template does not say what will be graded
            return f"{text}\n\n{self._wanted(facts)}"
        return text

    def for_feedback(self, verdict: Verdict) -> str:
        verdict = shown_verdict(verdict, self._grader)
        tools = self._tool_instructions is not None
        as_json = verdict_json(verdict) if self._needs_json else ""
        return self._feedback.render(verdict=verdict, verdict_json=as_json, tools=tools)

    def _facts(self, task: Task) -> dict[str, Any]:
        shown, hidden = shown_workloads(task, self._grader)
        sizes: dict[str, dict[str, None]] = {}
        for name, value in (pair for spec in shown for pair in spec.axes.items()):
            if not isinstance(value, str | dict | None):
                sizes.setdefault(name, {})[str(value)] = None
        return {
            "backward": self._grader.backward,
            "training_mode": self._grader.training_mode,
            "same_weights": self._grader.same_weights,
            "workloads": list(map(_describe, shown)),
            "sizes": {name: list(values) for name, values in sizes.items()},
            "hidden_workloads": hidden,
        }

    def _wanted(self, facts: dict[str, Any]) -> str:
        return self._requirements.render(facts).strip() if facts != _ORDINARY else ""


def _describe(spec: WorkloadSpec) -> str:
    return describe_axes(spec.axes) + f" (weight {spec.weight:g})" * (spec.weight != 1)


def _is_simulated(grader: GraderConfig, pool: PoolConfig) -> bool:
    """Whether `sim` is known to grade."""
    if grader.device != "auto" or pool.url or pool.address or not grader.may_use_gpu:
        return grader.device == "sim"

    import torch  # slow to import, and a service's client may lack it

    return not torch.cuda.is_available()


def _gpu_name(grader: GraderConfig, pool: PoolConfig) -> str | None:
    """The model of GPU that grades, or None if it is on another machine or may be one of several."""
    if "cuda" not in grader.backend_spec.devices:
        return None
    if grader.device == "sim":
        return gpu_spec(grader.gpu).match
    if pool.url or pool.address:
        return pool.gpu_model

    import torch  # slow to import, and a service's client may lack it

    if not (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        return gpu_spec(grader.gpu).match if grader.device == "auto" else None
    cards = {torch.cuda.get_device_name(index) for index in pool.gpus or range(count) if 0 <= index < count}
    cards = {card for card in cards if (pool.gpu_model or "").lower() in card.lower()}
    return cards.pop() if len(cards) == 1 else None

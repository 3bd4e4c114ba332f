"""The tools that the server offers: those of `KernelAgent-v0`, each with a `task`, and three more."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, ValidationError, create_model

from kernelgym.envs import tools
from kernelgym.envs.tools import BadCall, Tool, quoted
from kernelgym.errors import suggest


class OnTask(Tool):
    """A call that is about one task."""

    task: str = Field(description="A name from list_tasks, or a source that holds one task, such as builtin/softmax.")


class ListTasks(Tool):
    """List the tasks that can be solved here. Each is a PyTorch module to make faster with kernels of your own."""

    source: str | None = Field(None, description="List only this source. It may have filters: builtin:name=*norm*")


class ShowTask(OnTask):
    """Show a task: its PyTorch module, the rules, and a worked example. Read this before you write a solution."""


class Read(OnTask):
    """Show solution.py. Each task has its own, which is kept by this server and is not on disk."""


class Check(OnTask):
    """Grade a solution in full, for correctness and speed, and return the verdict as JSON. No other call is needed
    first, and solution.py is not changed. The statuses task_error and infra_error are not the solution's fault."""

    solution: str | None = Field(None, description="Python source. The default is solution.py.")
    quick: bool = Field(False, description=f"If true, the reply is text and no verdict. {tools.description('check')}")


CALLS: dict[str, type[Tool]] = {
    "list_tasks": ListTasks,
    "show_task": ShowTask,
    "read": Read,
    **{name: create_model(name, __base__=(tool, OnTask), __doc__=tool.__doc__) for name, tool in tools.TOOLS.items()},
    "check": Check,  # in place of the environment's, which is only the quick check
}


def description(name: str) -> str:
    return " ".join((CALLS[name].__doc__ or "").split())


def input_schema(name: str) -> dict[str, Any]:
    """Describe a tool's arguments. An optional one has a plain type, since some clients take no `anyOf`."""
    schema = CALLS[name].model_json_schema()
    fields = {key: field | field.get("anyOf", [{}])[0] for key, field in schema["properties"].items()}
    properties = {key: {k: v[k] for k in ("type", "enum", "description") if k in v} for key, v in fields.items()}
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


def parse_call(name: str, arguments: Mapping[str, Any] | None) -> Tool:
    """Check a call. Raises `BadCall`."""
    if name not in CALLS:
        raise BadCall(f"There is no tool '{quoted(name)}'. {suggest(quoted(name), CALLS)}")
    try:
        return CALLS[name].model_validate(arguments or {})
    except ValidationError as error:
        problems = " ".join(f"{quoted('.'.join(map(str, one['loc'])))}: {one['msg']}." for one in error.errors()[:3])
        takes = (key + " (optional)" * (not field.is_required()) for key, field in CALLS[name].model_fields.items())
        raise BadCall(f"Bad call. {problems} {name} takes {', '.join(takes)}.") from None

"""The tools of `KernelAgent-v0`: their names, descriptions and arguments. `workspace.py` carries them out."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelgym.errors import suggest
from kernelgym.text import printable

MAX_QUOTED_CHARS = 60


class BadCall(Exception):
    """A call that cannot be carried out. The message is the reply, and says what to do."""


class Tool(BaseModel):
    """A call of a tool. The subclass's name is the tool's, and its docstring is what the policy reads."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Write(Tool):
    """Replace solution.py with this code. It must be whole, imports included."""

    code: str = Field(description="Python source.")


class Edit(Tool):
    """Replace one piece of solution.py."""

    old: str = Field(description="Text that occurs exactly once in solution.py.", min_length=1)
    new: str = Field(description="The text to put in its place.")


class Run(Tool):
    """Run a scratch script in the sandbox, and see what it prints. `import task` gives the PyTorch module's file, and
    `import solution` gives solution.py. Its tensors start on the CPU, and nothing is kept between runs. For times, use
    profile."""

    code: str = Field(description="Python source.")


class Check(Tool):
    """Check solution.py quickly, on a few inputs that are not those of submit. It gives no times."""


class Profile(Tool):
    """Show the time of each kernel or operator, for the PyTorch reference or for solution.py."""

    target: Literal["reference", "solution"] = Field(description="What to profile.")


class Submit(Tool):
    """Grade solution.py on hidden inputs, for correctness and speed. Only this is scored."""


TOOLS: dict[str, type[Tool]] = {tool.__name__.lower(): tool for tool in (Write, Edit, Run, Check, Profile, Submit)}


def description(name: str) -> str:
    return " ".join((TOOLS[name].__doc__ or "").split())


def schema(name: str) -> dict[str, Any]:
    """Describe a tool as chat templates and OpenAI-compatible endpoints take it."""
    fields = TOOLS[name].model_json_schema()["properties"]
    properties = {key: {k: v[k] for k in ("type", "enum", "description") if k in v} for key, v in fields.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description(name), "parameters": parameters}}


def parse_call(name: object, arguments: object, offered: Sequence[str]) -> Tool:
    """Check a call. Its arguments are a mapping, or JSON text as an endpoint gives them."""
    if not (name and isinstance(name, str)):
        raise BadCall("The tool call is malformed or was cut off. Send it again, whole and in the format shown.")
    if name not in offered:
        raise BadCall(f"There is no tool '{quoted(name)}'. {suggest(quoted(name), offered)}")
    takes = f"{name} takes {' and '.join(TOOLS[name].model_fields) or 'no arguments'}."
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError) as error:
            raise BadCall(f"The arguments are not whole JSON ({error}). {takes}") from None
    try:
        return TOOLS[name].model_validate({} if arguments is None else arguments)
    except ValidationError as error:
        problem = error.errors()[0]
        key = quoted(".".join(map(str, problem["loc"]))) or "arguments"
        reason = "Expected an object" if problem["type"] == "model_type" else problem["msg"]
        raise BadCall(f"Bad call. {key}: {reason}. {takes}") from None


def quoted(text: str) -> str:
    return printable(text[:MAX_QUOTED_CHARS])

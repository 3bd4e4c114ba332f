"""Reading the two kinds of `results.json`: an evaluation's and an ablation's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, RootModel, ValidationError

from kernelgym.errors import UserError
from trainers.run.folder import RESULTS

Results = TypeVar("Results", bound=BaseModel)


class Row(BaseModel):
    """One figure in an evaluation's results."""

    step: int
    level: str | int
    view: str
    baseline: str | None = None
    metric: str
    value: float | None
    low: float | None = None
    high: float | None = None
    tasks: int


class EvaluationResults(BaseModel):
    """The `results.json` of an evaluation."""

    version: Literal[1]
    conditions: dict[str, Any] = {}
    rows: list[Row]
    errors: dict[str, Any] = {}
    statuses: dict[str, int] = {}  # of the latest step's samples


def describe_errors(errors: Mapping[str, Any]) -> str:
    """Say which of an evaluation's `errors` are left out of its figures, and which are in them."""

    def listed(names: list[str]) -> str:
        return ", ".join(f"{errors[name]} {name.replace('_', ' ')}" for name in names if errors.get(name))

    counted = ["unverified_turns", "out_of_context_episodes"]
    left_out = listed([name for name in errors if name not in counted]) or "nothing"
    return f"Left out of the figures: {left_out}." + f" Counted in them: {listed(counted)}." * bool(listed(counted))


class AblationResults(RootModel[dict[str, dict[str, list[float | None]]]]):
    """The `results.json` of an ablation: by variant and metric, a value for each seed, or None if that run failed."""


def read_results(folder: Path, schema: type[Results], left_out: list[str]) -> Results | None:
    if not (path := folder / RESULTS).exists():
        return None
    try:
        return schema.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ascii(".".join(map(str, problem["loc"])))
        raise UserError(f"{path}, {where}: {problem['msg']}. Is it from a later release?") from None
    except ValueError:
        left_out.append(f"{path} is half-written.")
        return None

"""`compute_score` for verl."""

import json
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from kernelgym.adapters.scorer import Scorer, metrics_of
from kernelgym.errors import InfraError
from kernelgym.tasks.rows import from_rows
from rewards.verdict import Status

_FROM_VERL = ("reward_router_address", "reward_model_tokenizer")  # verl passes these when it runs a reward model too
_scorer_lock = threading.Lock()


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: Mapping[str, Any] | None = None, **settings: Any
) -> dict[str, float]:
    """Grade one reply, and return its score and metrics.

    `ground_truth` is the task's source, and `settings` come from verl's `reward_kwargs`. verl cannot leave a sample
    out, so a failure of the grader raises. A broken task gives 0 to all of its samples.
    """
    row = {"ground_truth": ground_truth, "entry_point": (extra_info or {}).get("entry_point")}
    (task,) = from_rows([("this one", row)], f"a row of '{data_source}'")
    ours = OmegaConf.create({key: value for key, value in settings.items() if key not in _FROM_VERL})
    with _scorer_lock:
        scorer = _scorer(json.dumps(OmegaConf.to_container(ours, resolve=True), sort_keys=True))
    if (verdict := scorer.pool.submit(task, solution_str).result()).status is Status.INFRA_ERROR:
        raise InfraError(verdict.feedback)
    return {"score": scorer.score(verdict, solution_str) or 0.0, **metrics_of(verdict)}


@cache
def _scorer(settings: str) -> Scorer:
    """Return the scorer for these settings. It is never closed, because verl has no hook for that."""
    return Scorer(json.loads(settings))

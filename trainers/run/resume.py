"""`--resume`: finding the run to go on with, and checking which of its settings may change."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernelgym.config import load_config
from kernelgym.errors import UserError
from trainers.config import Config, changed
from trainers.run.checkpoints import COLD_START, Checkpoints
from trainers.run.folder import CONFIG

log = logging.getLogger(__name__)
# With another value for one of these, it would be another run.
_FIXED = re.compile(
    r"seed|policy\.(model|chat_template|lora\..*)|tasks\.(source|eval_source|holdout)|sft\.(data|optimiser)"
)
_OPERATIONAL = re.compile(
    r"(run|pool|ablation|policy\.vllm)\..*|policy\.api\.(?!body).*|.*\.(gpus|save_every|max_(infra_share|empty_steps))"
    r"|train\.(nodes|offload_optimiser|max_restarts|hang_seconds)"
)


def resumed_config(asked: Config, name: str, stem: str, overrides: Sequence[str]) -> Config | None:
    """Return the stored config with the command's overrides, or None if `run.dir` holds no run yet."""
    if Path(name).name == CONFIG and (Path(name).parent / ".lock").exists() and not sets_run_dir(overrides):
        folder = Path(name).parent  # wherever the run has been moved to
    else:
        folder = Path(asked.run.dir).expanduser() if asked.run.dir else latest_run(stem)
    if not (folder / CONFIG).is_file():
        log.warning("%s holds no run yet, so one starts there.", folder)
        return None
    stored, config = (load_config(Config, folder / CONFIG, given) for given in ((), overrides))
    if bool(stored.policy.api.url) != bool(config.policy.api.url):
        raise UserError(f"{folder} holds a run of another command: one is a teacher's, and the other is trained.")
    before, after, wanted = (dict(_leaves(one.model_dump(mode="json"))) for one in (stored, config, asked))
    keys = [key for key in before if key != "run.dir"]
    changes = [key for key in keys if not _same(key, before[key], after[key])]
    has_results = any((folder / part).exists() for part in ("episodes", "checkpoints", COLD_START))
    if has_results and (fixed := next(filter(_FIXED.fullmatch, changes), None)):
        raise UserError(f"The run in {folder} has {_settings([fixed], before)}, which cannot change on --resume.")
    if (folder / COLD_START).exists() and stored.sft.optimiser == "muon" and "train.parallel" in changes:
        raise UserError(f"The run in {folder} has sft.optimiser=muon, so train.parallel cannot change mid cold start.")
    if config.train.steps < (done := Checkpoints(folder).last_step()):
        raise UserError(
            f"The run in {folder} is at step {done} already, so train.steps cannot be {config.train.steps}."
        )
    if changes:
        log.warning(
            "From here on the run has %s, in place of %s.", _settings(changes, after), _settings(changes, before)
        )
    kept = [key for key in keys if key not in changes and not _same(key, before[key], wanted[key])]
    if kept and name:
        log.warning("The run keeps its own settings where %s has others: %s.", name, _settings(kept, before))
    return changed(config, "run", dir=str(folder))


def _settings(keys: Sequence[str], values: dict[str, Any]) -> str:
    return " ".join(f"{key}={values[key] if isinstance(values[key], str) else json.dumps(values[key])}" for key in keys)


def holds_same_run(config: Config) -> bool:
    """Return whether `run.dir` already holds this run. Raises if it holds one that would give other results."""
    file = config.folder.expanduser() / CONFIG
    if not file.is_file():
        return False
    before, after = (dict(_leaves(one.model_dump(mode="json"))) for one in (load_config(Config, file), config))
    for key in before:
        if not (_OPERATIONAL.fullmatch(key) or _same(key, before[key], after[key])):
            raise UserError(
                f"{file.parent} holds a run with {key}={before[key]}, not {after[key]}. Choose another run.dir."
            )
    return True


def sets_run_dir(overrides: Sequence[str]) -> bool:
    return any(override.startswith("run.dir=") for override in overrides)


def latest_run(stem: str) -> Path:
    runs = [
        path
        for path in Path("runs").glob(f"*/{CONFIG}")
        if re.fullmatch(rf"{re.escape(stem)}-\d{{8}}-[\d-]+", path.parent.name)
    ]
    if not runs:
        raise UserError(f"There is no runs/{stem}-TIME to resume. Name the run's folder with run.dir.")
    return max(run.parent for run in runs)


def _same(key: str, stored: Any, given: Any) -> bool:
    if key == "policy.model":
        return Path(stored).expanduser().absolute() == Path(given).expanduser().absolute()
    return bool(stored == given)


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("body", "variants", "grid", "shapes"):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

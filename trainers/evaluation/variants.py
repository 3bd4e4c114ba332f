"""Planning an ablation's runs: each variant on each seed, with its cold start and its evaluation."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from kernelgym.config import load_config
from kernelgym.errors import UserError
from kernelgym.grader.custom_rules import CustomRules
from rewards.plugins import PluginError
from trainers.config import DEMONSTRATIONS, AblationConfig, Config, changed
from trainers.evaluation.plan import for_sampling
from trainers.launch.plan import check_credit, prompts_for
from trainers.rl.envs import probe_env
from trainers.run.folder import ABLATION, check_unused
from trainers.run.resume import holds_same_run
from trainers.search.ablation import own_memory

# Variants share the base's cold start unless they set one of these.
_OF_THE_COLD_START = re.compile(
    r"(sft|policy\.lora)\.|(policy\.(model|chat_template|enable_thinking)|env\.prompt|tasks\.(source|eval_source|holdout))="
)
_OF_THE_DEMONSTRATIONS = re.compile(r"grader\.(backward|training_mode|shapes|hidden_workloads)[.=]|env\.(id|tools)=")
_OF_THE_COMPARISON = re.compile(r"search\.(rounds|attempts|tokens|seconds)|grader\..*")
_STRICT = {"protocol": "strict", "skip_checks": (), "atol": None, "rtol": None}


@dataclass(frozen=True)
class Trial:
    """One variant on one seed, with the config of each of its stages."""

    variant: str
    overrides: list[str]
    cold_start: Config | None
    training: Config  # or the search's, in an ablation of searches
    evaluation: Config
    memory: str | None = None  # the file that a search's own memory starts as a copy of

    @property
    def folder(self) -> Path:
        return self.training.folder


@dataclass(frozen=True)
class Ablation:
    """An ablation's base config and all of its trials."""

    base: Config  # with `run.dir` settled
    trials: list[Trial]  # seed by seed


def plan_ablation(name: str, overrides: Sequence[str]) -> Ablation:
    base = load_config(Config, name, overrides)
    folder = Path(base.run.dir or f"runs/ablate-{Path(name).stem}").expanduser()
    if not (folder / ABLATION).exists():
        check_unused(folder)
    variants = _variants(base.ablation)
    keys = {override.partition("=")[0] for _, own in variants for override in own}
    if any(key.startswith("search.") for key in keys) and not base.search.has_budget:
        raise UserError("Searches are compared at equal budgets. Set search.attempts, search.tokens or search.seconds.")
    if base.search.has_budget and (key := next(filter(_OF_THE_COMPARISON.fullmatch, sorted(keys)), None)):
        raise UserError(f"Searches are compared at equal budgets and under one grader, so no variant can set {key}.")
    if not (base.tasks.holdout or base.tasks.eval_source or base.search.has_budget):
        raise UserError("Variants are compared on held-out tasks. Set tasks.holdout or tasks.eval_source.")

    def configured(seed: int, extra: Sequence[str], place: Path) -> Config:
        config = load_config(Config, name, [*overrides, *extra, f"seed={seed}"])
        return changed(config.model_copy(update={"ablation": AblationConfig()}), "run", dir=str(place))

    trials = []
    for seed, (variant, own) in product(dict.fromkeys(base.ablation.seeds or [base.seed]), variants):
        try:
            training = configured(seed, own, folder / "runs" / variant / f"seed-{seed}")
            check_credit(training)
            CustomRules.load(() if training.pool.url else training.grader.rules)
            probe_env(training, prompts_for(training))
            if _held_out(training) != _held_out(base):
                raise UserError("it would be judged on other tasks than the rest. Give all one tasks.eval_source.")
            cold_start, memory = None, training.search.memory
            if base.search.has_budget:
                training = for_sampling(own_memory(training), training.folder)
            elif training.sft.data:
                cold = sorted(filter(_OF_THE_COLD_START.match, own))
                if training.sft.data == DEMONSTRATIONS:
                    cold += filter(_OF_THE_DEMONSTRATIONS.match, own)
                label = hashlib.sha256(str(cold).encode()).hexdigest()[:8] if cold else "base"
                cold_start = configured(seed, cold, place := folder / "cold-starts" / label / f"seed-{seed}")
                holds_same_run(cold_start)
                training = changed(training, "policy", model=str(place.absolute() / "checkpoints" / "step-0"))
                training = changed(training, "sft", data=None)
            holds_same_run(training)
        except (UserError, PluginError) as error:
            raise UserError(f"In the variant '{variant}': {error}") from None
        trials.append(Trial(variant, own, cold_start, training, _evaluation(training, base), memory))
    return Ablation(changed(base, "run", dir=str(folder)), trials)


def _held_out(config: Config) -> object:
    return config.tasks.eval_source or (config.tasks.source, config.tasks.holdout)


def _evaluation(training: Config, base: Config) -> Config:
    """Return a trial's evaluation config: the full strict grader, and the base config's turns and score."""
    folder = training.folder
    config = training.model_copy(update={"grader": base.grader.model_copy(update=_STRICT), "reward": base.reward})
    config = changed(config, "policy", model=str(folder.absolute() / "checkpoints" / f"step-{training.train.steps}"))
    config = changed(config, "eval", turns=training.eval.turns or base.env.max_turns)
    return changed(config, "run", dir=str(folder / "eval"), wandb_project=None)


def _variants(config: AblationConfig) -> list[tuple[str, list[str]]]:
    """Return the name and the overrides of each variant at each point of the grid."""
    if not (config.variants or config.grid) or not all(config.grid.values()):
        raise UserError("An ablation needs ablation.variants, or an ablation.grid with values for each key.")
    points = [dict(zip(config.grid, values, strict=True)) for values in product(*config.grid.values())]
    variants = []
    for (name, settings), point in product((config.variants or {"": None}).items(), points):
        if name and not re.fullmatch(r"\w[\w.+=, -]*", name):
            raise UserError(f"The variant {name!r} cannot name a folder. Use letters, digits and dashes.")
        values = (re.sub(r"[^\w.+=-]+", "_", f"{key.rpartition('.')[2]}={value}") for key, value in point.items())
        own = [*_overrides(settings or {}), *_overrides(point)]
        keys = [item.partition("=")[0] for item in own]
        if twice := next((key for key in point if keys.count(key) > 1), None):
            raise UserError(f"{twice} is set by both the variant '{name}' and ablation.grid.")
        if taken := next((item for item in own if re.match(r"(seed|run\.dir)=|ablation\.", item)), None):
            raise UserError(f"A variant cannot set {taken}. The seeds are ablation.seeds.")
        variants.append((",".join(filter(None, [name, *values])), own))
    if len(dict(variants)) < len(variants):
        raise UserError("Two points of ablation.grid would have the same name. Name them in ablation.variants.")
    return variants


def _overrides(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}"

"""Scoring stored verdicts again, with the trainer's own functions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from omegaconf import OmegaConf
from pydantic import BaseModel

from kernelgym.config import load_config, validate
from kernelgym.errors import UserError
from rewards.advantages import ESTIMATORS
from rewards.scores import SCORES, ScoreConfig
from trainers.config import AlgorithmConfig, Config
from trainers.rl.advantages import assign_credit
from trainers.run.episodes import StoredEpisode
from trainers.types import Credit


class Scoring(BaseModel):
    """The two config sections that can be applied to stored verdicts. The others decide what is sampled."""

    recipes: ClassVar[Path] = Config.recipes
    reward: ScoreConfig = ScoreConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()


def new_scoring(stored: Mapping[str, Any], overrides: Sequence[str]) -> Scoring:
    """Apply the overrides. A recipe starts from the defaults, and other keys start from the run's own config."""
    for item in overrides:
        if not item.startswith(("recipe=", "reward.", "algorithm.")) or item == "recipe=":
            raise UserError(f"'{item}' is no folder, and a report takes only recipe=NAME, reward.* and algorithm.*.")
    given = load_config(Scoring, overrides=overrides)
    if any(item.startswith("recipe=") for item in overrides):
        return given
    own = {section: stored.get(section) or {} for section in Scoring.model_fields}
    scoring = validate(Scoring, OmegaConf.to_container(OmegaConf.merge(own, given.model_dump(exclude_unset=True))))
    if scoring.reward.score not in (*SCORES, given.reward.score):
        name = ascii(scoring.reward.score)
        raise UserError(f"The run was scored by {name}, which a report imports only if you add reward.score={name}.")
    if scoring.algorithm.estimator not in (*ESTIMATORS, given.algorithm.estimator):
        name = ascii(scoring.algorithm.estimator)
        raise UserError(f"The run's estimator is {name}, which a report imports only with algorithm.estimator={name}.")
    return scoring


def own_score(stored: Mapping[str, Any]) -> ScoreConfig | None:
    """Return the run's score if it is built in. Another is not imported, since the folder may be a stranger's."""
    try:
        reward = ScoreConfig.model_validate(stored.get("reward"))
    except ValueError:
        return None
    return reward if reward.score in SCORES else None


def new_credits(episodes: Sequence[StoredEpisode], scoring: Scoring) -> list[tuple[Credit, ...]]:
    groups = defaultdict(list)
    for index, episode in enumerate(episodes):
        groups[episode.group, episode.task_hash].append(index)
    credits: dict[int, tuple[Credit, ...]] = {}
    for members in groups.values():
        group = [episodes[index].as_episode(rewards=False) for index in members]
        credited = assign_credit(group, scoring.reward, scoring.algorithm)
        credits.update(zip(members, (episode.credits for episode in credited), strict=True))
    return [credits[index] for index in range(len(episodes))]

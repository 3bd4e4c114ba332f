"""The keyword arguments that the environments and the adapters share."""

from kernelgym.config import LocalPoolConfig
from rewards.scores import ScoreConfig


class Settings(LocalPoolConfig):
    """The settings for grading and scoring inside another program: `seed`, `grader`, `pool` and `reward`."""

    reward: ScoreConfig = ScoreConfig()

"""The keyword arguments that the environments and the adapters share."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from kernelgym.config import GradingConfig, PoolConfig
from rewards.scores import ScoreConfig


class Settings(GradingConfig):
    """The settings for grading and scoring inside another program: `seed`, `grader`, `pool` and `reward`."""

    pool: PoolConfig = PoolConfig(kind="local")
    reward: ScoreConfig = ScoreConfig()

    @field_validator("pool", mode="before")
    @classmethod
    def _local_unless_asked(cls, pool: Any) -> Any:
        """Default to a local pool, so that Ray never starts inside another program unless the user asks for it."""
        pool = pool or {}
        return {"kind": "ray" if pool.get("address") else "local", **pool} if isinstance(pool, Mapping) else pool

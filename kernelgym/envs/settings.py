"""The keyword arguments that the environments and the adapters share."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from kernelgym.config import GradingConfig, PoolConfig
from rewards.scores import ScoreConfig


class Settings(GradingConfig):
    pool: PoolConfig = PoolConfig(kind="local")
    reward: ScoreConfig = ScoreConfig()

    @field_validator("pool", mode="before")
    @classmethod
    def _local_unless_asked(cls, pool: Any) -> Any:
        """Inside another program, we start no Ray that was not asked for."""
        pool = pool or {}
        return {"kind": "ray" if pool.get("address") else "local", **pool} if isinstance(pool, Mapping) else pool

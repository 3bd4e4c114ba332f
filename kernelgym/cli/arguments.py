"""Arguments that several commands take."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from kernelgym.config import GradingConfig, LocalPoolConfig

Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Config overrides, such as seed=1.")]
Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="builtin, chains, a file, a folder, a KernelBench checkout, problems or hf:OWNER/NAME, then any filters, "
        "each after a colon: level=1,2 id=1-10 name=*conv* hash=3fa2 split=train holdout=0.1 seed=0 hf_split=level_1",
    ),
]


def grading_config(overrides: Sequence[str] | None) -> "GradingConfig":
    """Build the grading config from overrides. The schema is imported only here, which keeps `--help` quick."""
    from kernelgym.config import GradingConfig, load_config

    return load_config(GradingConfig, overrides=overrides or ())


def pooled_config(overrides: Sequence[str] | None) -> "LocalPoolConfig":
    """Build the config of a command that takes `pool.*` keys too."""
    from kernelgym.config import LocalPoolConfig, load_config

    return load_config(LocalPoolConfig, overrides=overrides or ())

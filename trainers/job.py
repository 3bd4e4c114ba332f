"""What a command asks of a plan. It imports nothing heavy, so that `--help` stays quick."""

from enum import Enum, auto


class Job(Enum):
    TRAIN = auto()
    DRY_RUN = auto()
    SFT = auto()
    COLLECT = auto()

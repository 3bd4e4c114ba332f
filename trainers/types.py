"""The records that the trainer passes around: turns, episodes, their credit, and training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class SftExample:
    """One chat that the supervised cold start learns from."""

    messages: Chat
    context_only: frozenset[int] = frozenset()  # indices of the replies that carry no loss
    enable_thinking: bool | None = None
    where: str = ""  # its file and line
    task_hash: str | None = None


class StopReason(StrEnum):
    """Why a reply ended."""

    END = "end"
    LENGTH = "length"  # at policy.max_reply_tokens
    CONTEXT = "context"  # at policy.max_context_tokens


class Mask(StrEnum):
    """Why a turn is left out of the loss."""

    UNSCORED = "unscored"  # its return depends on an infra_error or a task_error
    REGRESSION = "regression"
    NO_SIGNAL = "no_signal"  # its group was dropped
    VETO = "veto"
    MRS = "mrs"
    PRS = "prs"


@dataclass(frozen=True)
class Turn:
    """One reply of the policy, with its prompt and its verdict.

    The token ids are exactly those that the sampler saw and drew, since encoding the text again could give others.
    """

    prompt_ids: Sequence[int]
    reply_ids: Sequence[int]
    logprobs: Sequence[float]
    stop: StopReason
    policy_version: int
    observation: str
    reply: str
    verdict: Verdict


@dataclass(frozen=True)
class Credit:
    """A turn's score, return and advantage, and the reason why it is left out of the loss, if any."""

    score: float | None
    turn_return: float | None
    advantage: float | None
    mask: Mask | None


@dataclass(frozen=True)
class Episode:
    """One attempt at a task: a sequence of turns."""

    task: Task
    group: int  # episodes with one number were sampled for one task, and are each other's baseline
    turns: tuple[Turn, ...]
    out_of_context: bool = False  # the next prompt did not fit
    credits: tuple[Credit, ...] = ()  # in training, one for each turn

    @property
    def has_infra_error(self) -> bool:
        """Whether the graders failed on a turn. Such a turn is always the episode's last."""
        return any(turn.verdict.status is Status.INFRA_ERROR for turn in self.turns)


@dataclass(frozen=True)
class Row:
    """A turn as the learner trains on it. Each sequence after the ids has one value per reply token, or is empty."""

    prompt_ids: Sequence[int]
    reply_ids: Sequence[int]
    old_logprobs: Sequence[float] = ()  # the trainer's, before the update
    advantage: float = 0.0
    weights: Sequence[float] = ()  # from importance sampling
    reference_logprobs: Sequence[float] = ()  # the policy's before RL, for the KL term

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + len(self.reply_ids)


class Job(Enum):
    """The command that a plan is made for. Each needs different checks."""

    TRAIN = auto()
    DRY_RUN = auto()
    SFT = auto()
    COLLECT = auto()

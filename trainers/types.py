"""The records that the trainer passes around: turns, episodes, their credit, and training rows."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

Message = dict[str, Any]  # `role` and `content`, and with tools `tool_calls` or `tool_call_id`
Chat = list[Message]
Tools = Sequence[dict[str, Any]]  # their JSON schemas


def as_ids(ids: Iterable[int]) -> "array[int]":
    """Copy token ids into an array. A step has millions, which as lists would take most of the driver's time."""
    return array("i", ids)


def as_floats(values: Iterable[float]) -> "array[float]":
    return array("d", values)


@dataclass(frozen=True)
class SftExample:
    """One chat that the supervised cold start learns from."""

    messages: Chat
    context_only: frozenset[int] = frozenset()  # indices of the replies that carry no loss
    enable_thinking: bool | None = None
    where: str = ""  # its file and line
    task_hash: str | None = None
    tools: Tools = ()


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
    """One reply of the policy, with its prompt, and its verdict if it was graded.

    The token ids are exactly those that the sampler saw and drew, since encoding the text again could give others.
    """

    prompt_ids: Sequence[int]
    reply_ids: Sequence[int]
    logprobs: Sequence[float]
    stop: StopReason
    policy_version: int
    observation: str
    reply: str
    verdict: Verdict | None
    reward: float | None = None  # the environment's. None if the turn cannot be scored, or is to be scored again
    tokens: int | None = None  # in the reply, if they were counted
    code: str | None = None  # the solution that was graded, unless that is just the code in `reply`
    # The rest is only for an episode with tools.
    message: Message | None = None  # the reply as later prompts show it, with its tool calls
    results: tuple[str, ...] = ()  # the environment's answer to each call
    bad_calls: int = 0  # those that could not be carried out
    attempts: int = 1  # how many the verdict counts for. An episode's last counts for those that were left too


@dataclass(frozen=True)
class GradedAttempt:
    """A graded turn, and the turns of tool calls that led to it. They share one return and one advantage."""

    turns: tuple[Turn, ...]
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
    """One try at a task: a sequence of turns, of which the last is always graded."""

    task: Task
    group: int  # episodes with one number were sampled for one task, and are each other's baseline
    turns: tuple[Turn, ...]
    out_of_context: bool = False  # the next prompt did not fit
    credits: tuple[Credit, ...] = ()  # in training, one for each turn
    tools: Tools = ()

    @property
    def verdicts(self) -> list[Verdict]:
        return [turn.verdict for turn in self.turns if turn.verdict]

    @property
    def attempts(self) -> list[GradedAttempt]:
        attempts, start = [], 0
        for end, turn in enumerate(self.turns, 1):
            if turn.verdict:
                attempts.append(GradedAttempt(self.turns[start:end], turn.verdict))
                start = end
        return attempts

    @property
    def has_infra_error(self) -> bool:
        """Whether the graders failed on a turn. Such a turn is always the episode's last."""
        return any(verdict.status is Status.INFRA_ERROR for verdict in self.verdicts)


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

    def ids(self) -> "array[int]":
        return as_ids(self.prompt_ids) + as_ids(self.reply_ids)


@dataclass(frozen=True)
class Scored:
    """A reply's log-probability at each token, and its entropy."""

    logprobs: Sequence[float]
    entropy: float  # summed over the reply


class Job(Enum):
    """The command that a plan is made for. Each needs different checks."""

    TRAIN = auto()
    DRY_RUN = auto()
    SFT = auto()
    COLLECT = auto()

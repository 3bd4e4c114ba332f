"""Sequential test-time scaling: which of an episode's earlier turns the policy is shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rewards.scores import ScoreConfig, score
from rewards.verdict import Verdict
from trainers.config import EvalConfig
from trainers.records import Chat


def choose_turns(scores: Sequence[float], kind: str, count: int) -> list[int]:
    """In their order. Of equals, the later are taken."""
    turns = list(range(len(scores)))
    if kind == "best":
        return sorted(sorted(turns, key=scores.__getitem__)[-count:])
    windows = [turns[start : start + count] for start in range(max(len(turns) - count, 0) + 1)]
    return windows[-1] if kind == "last" else max(windows[::-1], key=lambda window: sum(scores[t] for t in window))


@dataclass(frozen=True)
class History:
    config: EvalConfig
    scoring: ScoreConfig

    def shown(self, messages: Chat, verdicts: Sequence[Verdict], fits: Callable[[Chat], bool]) -> Chat:
        """The opening, and the chosen replies with their feedback: as many as fit, but at least one."""
        start = len(messages) - 2 * len(verdicts)
        scores = [score(verdict, self.scoring) or 0.0 for verdict in verdicts]
        chat = messages
        for count in range(min(self.config.window, len(scores)), 0, -1):
            turns = choose_turns(scores, self.config.history, count)
            chat = messages[:start] + [messages[start + 2 * turn + part] for turn in turns for part in (0, 1)]
            if fits(chat):
                break
        return chat

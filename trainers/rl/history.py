"""Sequential test-time scaling: which of an episode's earlier turns the policy is shown."""

from collections.abc import Callable, Sequence

from rewards.scores import score
from rewards.verdict import Verdict
from trainers.config import Config
from trainers.types import Chat


def choose_turns(scores: Sequence[float], kind: str, count: int) -> list[int]:
    """Return the indices of `count` turns, in order, as `eval.history` chooses them. Ties go to later turns."""
    turns = list(range(len(scores)))
    if kind == "best":
        return sorted(sorted(turns, key=scores.__getitem__)[-count:])
    windows = [turns[start : start + count] for start in range(max(len(turns) - count, 0) + 1)]
    return windows[-1] if kind == "last" else max(windows[::-1], key=lambda window: sum(scores[t] for t in window))


def shown_history(messages: Chat, verdicts: Sequence[Verdict], fits: Callable[[Chat], bool], config: Config) -> Chat:
    """Return the opening messages and the chosen turns with their feedback: as many as fit, but at least one."""
    start, chat = len(messages) - 2 * len(verdicts), messages
    scores = [score(verdict, config.reward) or 0.0 for verdict in verdicts]
    for count in range(min(config.eval.window, len(scores)), 0, -1):
        turns = choose_turns(scores, config.eval.history, count)
        chat = messages[:start] + [messages[start + 2 * turn + part] for turn in turns for part in (0, 1)]
        if fits(chat):
            break
    return chat

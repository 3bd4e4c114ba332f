"""Choosing the earlier attempts that the policy sees in an evaluation, as `eval.history` says."""

from collections.abc import Callable, Sequence

from trainers.config import EvalConfig
from trainers.types import Chat, Turn


def shown_history(
    opening: Chat, turns: Sequence[Turn], exchanges: Sequence[Chat], fits: Callable[[Chat], bool], config: EvalConfig
) -> Chat:
    """Return the opening, the chosen attempts (as many as fit, but at least one), and the attempt in progress."""
    attempts, scores = [Chat()], [0.0]
    for turn, exchange in zip(turns, exchanges, strict=True):
        attempts[-1] += exchange
        scores[-1] += turn.reward or 0.0
        if turn.verdict:
            attempts.append([])
            scores.append(0.0)
    *finished, current = attempts
    chat = opening + current
    for count in range(min(config.window, len(finished)), 0, -1):
        chosen = choose_turns(scores[:-1], config.history, count)
        chat = opening + [message for at in chosen for message in finished[at]] + current
        if fits(chat):
            break
    return chat


def choose_turns(scores: Sequence[float], kind: str, count: int) -> list[int]:
    """Return the indices of `count` turns, in order, as `eval.history` chooses them. Ties go to later turns."""
    turns = list(range(len(scores)))
    if kind == "best":
        return sorted(sorted(turns, key=scores.__getitem__)[-count:])
    windows = [turns[start : start + count] for start in range(max(len(turns) - count, 0) + 1)]
    return windows[-1] if kind == "last" else max(windows[::-1], key=lambda window: sum(scores[t] for t in window))

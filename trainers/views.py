"""An episode as one verdict: at each turn, at its end, and at its best."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rewards.verdict import Verdict
from trainers.records import Episode


def judged(episodes: Iterable[Episode]) -> list[Episode]:
    """Those that did not end in our failure, or their task's."""
    return [episode for episode in episodes if episode.turns and episode.turns[-1].verdict.status.scored]


def views(episodes: Sequence[Episode]) -> dict[str, list[Verdict]]:
    """Each view has every episode. One that ended early keeps its last verdict, or later turns would show survivors."""
    rows = [[turn.verdict for turn in episode.turns] for episode in episodes]
    if not rows:
        return {}
    by_turn = {f"turn{n}": [row[:n][-1] for row in rows] for n in range(1, max(map(len, rows)) + 1)}
    best = [max(reversed(row), key=lambda verdict: verdict.speedup or 0.0) for row in rows]
    return by_turn | {"last": [row[-1] for row in rows], "best": best}


def weights(episodes: Sequence[Episode]) -> list[float]:
    """Every task weighs the same, however many episodes it has."""
    counts = Counter(episode.task.hash for episode in episodes)
    return [1 / counts[episode.task.hash] for episode in episodes]

"""Packing turns into one sequence. Where a turn's prompt extends the turn before, one forward pass serves both."""

from collections.abc import Sequence

from trainers.types import Row, as_ids


def pack(rows: Sequence[Row]) -> list[list[Row]]:
    """Group neighbouring rows, in order, so that the last row of each group holds the tokens of all the others."""
    groups: list[list[Row]] = []
    for row in rows:
        if groups and _extends(row, groups[-1][-1]):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def packed_tokens(rows: Sequence[Row]) -> int:
    return sum(group[-1].tokens for group in pack(rows))


def _extends(row: Row, earlier: Row) -> bool:
    return len(row.prompt_ids) >= earlier.tokens and as_ids(row.prompt_ids[: earlier.tokens]) == earlier.ids()

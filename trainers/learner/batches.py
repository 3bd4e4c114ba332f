"""Splitting rows into micro-batches that are filled by token count and balanced across ranks."""

from collections.abc import Sequence

LEAST_STEP = 128


def padded_length(tokens: int, *limits: int | None) -> int:
    """Round `tokens` up to one of a few lengths: four for each doubling, and none above a limit.

    On a GPU, cuDNN's attention builds a plan for every new shape, which can take a second.
    """
    step = max(LEAST_STEP, 2 ** tokens.bit_length() // 8)
    return max(tokens, min([-(-tokens // step) * step, *filter(None, limits)]))


def balance_micro_batches(lengths: Sequence[int], ranks: int, max_tokens: int, max_rows: int) -> list[list[list[int]]]:
    """Split rows into micro-batches for each rank, and return them as indices into `lengths`.

    Padding counts as tokens, and a row longer than `max_tokens` goes alone. Ranks wait for each other in every
    micro-batch. So all get the same number, some perhaps empty, and those that run together are alike in size.
    """

    def cost(batch: list[int]) -> int:
        return len(batch) * lengths[batch[0]] if batch else 0

    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batches and len(batches[-1]) < max_rows and cost([*batches[-1], index]) <= max_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
    while len(batches) % ranks or not batches:
        largest = max((batch for batch in batches if len(batch) > 1), key=cost, default=[])
        batches.append(largest[len(largest) // 2 :])
        del largest[len(largest) // 2 :]
    batches.sort(key=cost, reverse=True)
    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    for start in range(0, len(batches), ranks):
        lightest_first = sorted(shares, key=lambda share: sum(map(cost, share)))
        for share, batch in zip(lightest_first, batches[start : start + ranks], strict=True):
            share.append(batch)
    return shares

"""Counts the sectors and cache lines that a load or a store touches.

Neighbouring lanes share them along whichever axis needs the fewest, as in the compiler's layouts.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SECTOR = 32  # the bytes that a GPU moves at a time
LINE = 128  # the bytes that a multiprocessor's cache looks up in a cycle


class Footprint(NamedTuple):
    """What an access costs the caches."""

    sector_bytes: int
    lines: int
    unfilled_lines: float = 0  # the part of those lines that lies between scattered sectors


def footprint(
    addresses: NDArray[np.uint64], mask: NDArray[np.bool_] | None, active: int, reach: int, size: int
) -> Footprint:
    """The footprint of one program's access, whose `active` lanes of `size` bytes lie within `reach` bytes."""
    if reach <= active * size:
        return Footprint(reach, -(-active * size // LINE))
    orders = [_changes(order) for order in _orders(addresses[None], None if mask is None else mask[None])]
    sectors, lines = (1 + min(int(np.count_nonzero(changes >= unit)) for changes in orders) for unit in (SECTOR, LINE))
    return Footprint(SECTOR * sectors, max(lines, -(-active * size // LINE)), lines - sectors * SECTOR / LINE)


def batch_footprint(
    addresses: NDArray[np.uint64],
    mask: NDArray[np.bool_] | None,
    active: NDArray[np.int64],
    reaches: NDArray[np.int64],
    size: int,
) -> Footprint:
    """The sum of `footprint` over the first axis. `active` and `reaches` leave out the programs with no active lane."""
    dense, least = reaches <= active * size, -(-active * size // LINE)
    if dense.all():
        return Footprint(int(reaches.sum()), int(least.sum()))
    starts, orders = np.cumsum(active) - active, []
    for order in _orders(addresses, mask):
        orders.append(changes := np.empty_like(order))
        changes[1:], changes[starts] = _changes(order), LINE
    sectors, lines = (
        np.min([np.add.reduceat(changes >= unit, starts, dtype=np.int32) for changes in orders], axis=0)
        for unit in (SECTOR, LINE)
    )
    unfilled = float(np.where(dense, 0, lines - sectors * SECTOR / LINE).sum())
    sector_bytes, lines = np.where(dense, reaches, SECTOR * sectors), np.where(dense, least, np.maximum(lines, least))
    return Footprint(int(sector_bytes.sum()), int(lines.sum()), unfilled)


def _orders(addresses: NDArray[np.uint64], mask: NDArray[np.bool_] | None) -> list[NDArray[np.uint64]]:
    """Each program's active addresses in turn, by rows and then by columns."""
    axes = range(1, addresses.ndim)
    orders = [(0, *axes), (0, *axes[::-1])][: 1 + (len(axes) > 1)]
    if mask is None:
        return [addresses.transpose(order).ravel() for order in orders]
    return [addresses.transpose(order)[mask.transpose(order)] for order in orders]


def _changes(addresses: NDArray[Any]) -> NDArray[np.uint64]:
    """The bits in which neighbours differ. They are in one aligned block of 2^n bytes if this is under 2^n."""
    return np.asarray(addresses[1:] ^ addresses[:-1])

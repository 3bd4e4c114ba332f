"""Runs many jobs on a pool for a command, and gives their results in order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

if TYPE_CHECKING:
    from kernelgym.config import LocalPoolConfig
    from kernelgym.pool.base import BasePool

Item = TypeVar("Item")
Result = TypeVar("Result")
AHEAD = 1024  # jobs that may be submitted beyond the one whose result is awaited
MOST_WORKERS = 16
LINES = 10  # of progress, where standard error is no terminal


def in_order(
    config: "LocalPoolConfig", items: Sequence[Item], submit: "Callable[[BasePool, Item], Future[Result]]", title: str
) -> Iterator[Result]:
    """Yield each item's result, and show the progress on standard error."""
    from kernelgym.pool.start import open_pool

    console, total = Console(stderr=True, soft_wrap=True), len(items)
    # Results go to standard output. Where that is the terminal too, they must be printed above the bar.
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=Console().is_terminal,
    )
    with open_pool(config.pool, config.grader, config.seed, min(total, MOST_WORKERS)) as pool, progress:
        bar, futures = progress.add_task(title, total=total), (submit(pool, item) for item in items)
        waiting = deque(islice(futures, min(AHEAD, config.pool.max_queue)))
        for done in range(1, total + 1):
            yield waiting.popleft().result()
            waiting.extend(islice(futures, 1))
            progress.advance(bar)
            if not console.is_terminal and done * LINES // total > (done - 1) * LINES // total:
                console.print(f"{title}: {done}/{total}", highlight=False)

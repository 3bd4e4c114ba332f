"""Stands in for Triton's benchmarking functions in a scratch script on the simulator."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import torch
import triton.testing


def fake_benchmarks() -> None:
    """Make each of them call its function once. The real ones would interpret it hundreds of times."""
    for name in ("do_bench", "do_bench_cudagraph"):
        setattr(triton.testing, name, _once(getattr(triton.testing, name)))


def _once(stock: Callable[..., Any]) -> Callable[..., float | list[float]]:
    def bench(*args: Any, **kwargs: Any) -> float | list[float]:
        arguments = signature(stock).bind(*args, **kwargs).arguments
        arguments["fn"]()
        event: Any = torch.cuda.Event
        ms: float = event().elapsed_time(event())
        quantiles: Sequence[float] | None = arguments.get("quantiles")
        if quantiles is not None:
            return ms if len(quantiles) == 1 else [ms] * len(quantiles)
        return [ms] if arguments.get("return_mode") == "all" else ms

    return bench

"""The RL loop's interface to the model and its optimiser."""

import random
import threading
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from trainers.config import Config
from trainers.inference.vllm_client import Receiver
from trainers.learner.batches import balance_micro_batches, padded_length
from trainers.learner.packing import pack
from trainers.learner.ranks import OwnProcess, Ranks
from trainers.learner.rl_rank import RlRank
from trainers.types import Row, Scored


class Learner:
    """Scores and trains the policy, by spreading rows over the ranks and combining their results."""

    def __init__(self, ranks: Ranks, config: Config, start: str, origin: str, pads: bool = False) -> None:
        """Load the model at `start`. `origin` is the policy before RL, and `pads` rounds lengths up, as on a GPU."""
        self._ranks, self._config, self._pads = ranks, config, pads
        self.steady = threading.RLock()  # no update runs while this is held. With overlap, one runs on its own thread
        ranks.start(RlRank, config, start, origin, pads)

    @property
    def model(self) -> Any:
        """The model if it is in this process, and otherwise None."""
        return self._ranks.worker.model if isinstance(self._ranks, OwnProcess) else None

    def score(self, rows: Sequence[Row], reference: bool = False) -> list[Scored]:
        """Return the rows' log-probabilities under the current policy, or with `reference` under the one before RL."""
        places, shares = self._micro_batches(rows)
        results = self._call("score_reference" if reference else "score", [(share,) for share in shares])
        scored = dict(zip(_flat(places), _flat(results), strict=True))
        return [scored[index] for index in range(len(rows))]

    def update(self, rows: Sequence[Row], seed: int = 0) -> dict[str, float]:
        """Take `train.updates_per_step` optimiser steps, each on a share of the rows.

        An empty share is skipped, since AdamW's momentum and weight decay would still move the weights.
        """
        config, steps = self._config, self._config.train.updates_per_step
        normaliser = config.rows_per_step * config.algorithm.normaliser_tokens / steps
        groups = pack(rows)
        groups = random.Random(seed).sample(groups, len(groups)) if steps > 1 else groups
        sums: Any = Counter()
        with self.steady:
            for step in range(min(steps, len(groups))):
                shares = self._micro_batches([row for group in groups[step::steps] for row in group])[1]
                for result in self._call("update", [(share, normaliser) for share in shares]):
                    sums.update(result)
        metrics = {"loss": sums["loss"] / steps, "grad_norm": sums["grad_norm"] / steps / self._ranks.count}
        per_token = [key for key in ("clipped", "kl") if key in sums]
        return metrics | {key: sums[key] / sums["tokens"] for key in per_token} | {"tokens": sums["tokens"]}

    def save(self, checkpoint: Path) -> None:
        self._on_all("save", checkpoint)

    def restore(self, checkpoint: Path) -> bool:
        """Load the optimiser's state from a checkpoint. Returns False if it has none."""
        return bool(self._on_all("restore", checkpoint))

    def export(self, folder: Path) -> None:
        """Write the weights, or the adapter, for a sampler to load."""
        self._on_all("export", folder)

    def send(self, kind: str, receivers: Sequence[Receiver]) -> None:
        """Send the weights to vLLM servers, by `ipc` or by `nccl`."""
        self._on_all("send", kind, receivers)

    def digests(self) -> dict[str, str]:
        return dict(self._on_all("digests"))

    def peak_memory_gb(self) -> float:
        """Return the peak memory of the rank that used the most."""
        return float(max(self._call("peak_memory_gb", [()] * self._ranks.count)))

    def release_memory(self) -> None:
        self._on_all("release_memory")

    def _on_all(self, method: str, *arguments: Any) -> Any:
        return self._call(method, [arguments] * self._ranks.count)[0]

    def _call(self, method: str, shares: Sequence[tuple[Any, ...]]) -> list[Any]:
        with self.steady:
            return self._ranks.call(method, shares)

    def _micro_batches(self, rows: Sequence[Row]) -> tuple[list[list[list[int]]], list[list[list[Row]]]]:
        config, groups = self._config, pack(rows)
        lengths = [group[-1].tokens for group in groups]
        if self._pads:
            lengths = [padded_length(length, config.policy.max_context_tokens) for length in lengths]
        most = max(config.micro_batch_rows // min(max(map(len, groups), default=1), config.env.max_turns), 1)
        shares = balance_micro_batches(lengths, self._ranks.count, config.micro_batch_tokens, most)
        starts = list(accumulate(map(len, groups), initial=0))
        places = [[[i for at in batch for i in range(*starts[at : at + 2])] for batch in share] for share in shares]
        return places, [[[rows[index] for index in batch] for batch in share] for share in places]


def _flat(shares: Sequence[Sequence[Sequence[Any]]]) -> list[Any]:
    return [item for share in shares for batch in share for item in batch]

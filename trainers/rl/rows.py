"""Turning episodes with advantages into training rows.

Turns are masked here by mismatch rejection sampling (MRS), the veto, and profiling-based rejection sampling (PRS), and
weighted by truncated importance sampling (TIS). docs/training.md defines each.
"""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy

from rewards.rejection import importance_weights, mismatch_keeps, profiling_keep_probability, vetoed
from trainers.config import Config
from trainers.types import Episode, Mask, Row, as_floats

PerToken = Sequence[Sequence[float]]  # by turn


@dataclass(frozen=True)
class MaskedEpisode:
    """An episode with its final masks, and the training rows of the turns that are left."""

    episode: Episode
    log_ratios: PerToken  # the learner's log-probabilities minus the sampler's
    rows: list[Row]  # only turns with a gradient: the loss's normaliser is constant, so the rest would add nothing


def with_mask(episode: Episode, masks: Sequence[Mask | None]) -> Episode:
    """Return the episode with these masks added. A turn that is masked already keeps its first reason."""
    pairs = zip(episode.credits, masks, strict=True)
    return replace(episode, credits=tuple(replace(credit, mask=credit.mask or mask) for credit, mask in pairs))


def apply_masks(
    episode: Episode, logprobs: PerToken, version: int, config: Config, draws: random.Random
) -> MaskedEpisode:
    """Mask an episode's turns and build its rows. `logprobs` come from the learner at policy `version`.

    A turn sampled from an older version is expected to differ, so MRS would reject it. It gets TIS weights instead.
    """
    algorithm, turns = config.algorithm, episode.turns
    ratios = [_difference(own, turn.logprobs) for turn, own in zip(turns, logprobs, strict=True)]
    stale = any(turn.policy_version < version for turn in turns)
    banded, weighted = algorithm.mrs.enabled and not stale, algorithm.tis.enabled or stale
    lazy: list[bool] = []
    for attempt in episode.attempts:
        kept = draws.random() < profiling_keep_probability(attempt.verdict, algorithm.prs, config.reward)
        lazy += [not kept] * len(attempt.turns)
    masks = []
    for own, in_band, is_lazy in zip(ratios, mismatch_keeps(ratios, algorithm.mrs), lazy, strict=True):
        reasons = {
            Mask.VETO: (banded or weighted) and vetoed(own, algorithm.mrs),
            Mask.MRS: banded and not in_band,
            Mask.PRS: is_lazy,
        }
        masks.append(next((mask for mask, applies in reasons.items() if applies), None))
    episode = with_mask(episode, masks)
    rows = [
        Row(
            turn.prompt_ids,
            turn.reply_ids,
            old,
            credit.advantage or 0.0,
            as_floats(importance_weights(own, algorithm.tis) if weighted else ()),
        )
        for turn, credit, old, own in zip(turns, episode.credits, logprobs, ratios, strict=True)
        if credit.mask is None and (credit.advantage or algorithm.kl or algorithm.entropy)
    ]
    return MaskedEpisode(episode, ratios, rows)


def _difference(ours: Sequence[float], theirs: Sequence[float]) -> Sequence[float]:
    return array("d", numpy.subtract(ours, theirs, dtype=numpy.float64).tobytes())

"""Explaining why a batch has little or nothing to learn from, and which setting to change."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy

from rewards.rejection import mean_log_ratios
from rewards.verdict import Status
from trainers.config import Config
from trainers.rl.rows import MaskedEpisode
from trainers.types import Episode, Mask

MIN_KEPT_SHARE = 0.5


def diagnose_masks(batch: Sequence[MaskedEpisode], config: Config) -> str | None:
    """Return a warning with advice if masks removed most of the batch's turns, and otherwise None."""
    masks = Counter(credit.mask for masked in batch for credit in masked.episode.credits)
    turns, kept = masks.total(), masks.pop(None, 0)
    if kept >= MIN_KEPT_SHARE * turns:
        return None
    worst, _ = masks.most_common(1)[0]
    assert worst
    shares = ", ".join(f"{mask} {count / turns:.0%}" for mask, count in masks.most_common())
    return f"Masks removed {1 - kept / turns:.0%} of the turns ({shares}). {_advice(worst, batch, config)}"


def diagnose_stall(batch: Sequence[MaskedEpisode], dropped: Sequence[Episode], config: Config) -> str | None:
    """Explain why no turn has a gradient. Returns None if one has, or if the episodes merely did equally well."""
    if any(masked.rows for masked in batch):
        return None
    credits = [credit for masked in batch for credit in masked.episode.credits]
    masks = Counter(credit.mask for credit in credits if credit.mask)
    if masks and (masks.total() == len(credits) or any(credit.advantage for credit in credits)):
        worst = masks.most_common(1)[0][0]
        return f"Masks removed every turn that had a gradient, most by {worst}. {_advice(worst, batch, config)}"
    episodes = [*(masked.episode for masked in batch), *dropped]
    statuses = Counter(verdict.status for episode in episodes for verdict in episode.verdicts)
    if Status.CORRECT in statuses:
        return None
    shares = ", ".join(f"{status} {count / statuses.total():.0%}" for status, count in statuses.most_common())
    return (
        f"No kernel was correct ({shares or 'no prompt fits the context'}). Improve the cold start, choose easier "
        "tasks, or raise train.episodes_per_task."
    )


def _advice(mask: Mask, batch: Sequence[MaskedEpisode], config: Config) -> str:
    if mask is Mask.PRS:
        return "The policy's kernels do little of the work. Lower algorithm.prs.threshold, or improve the cold start."
    if mask is Mask.UNSCORED:
        return "Their returns depend on turns that could not be graded. The episodes' verdicts say why."
    if mask is Mask.REGRESSION:
        return "Most turns fail after a success. Set algorithm.drop_regressions=false to learn from them."
    gap = abs(numpy.concatenate([turn for masked in batch for turn in masked.log_ratios])).mean()
    cause = f"The sampler's log-probabilities are {gap:.2g} from the trainer's on average."
    if mask is Mask.VETO:
        return f"{cause} Some are far off: check that the sampler has the same model, and no top-k or penalty."
    means = sorted(abs(mean) for one in batch for mean in mean_log_ratios(one.log_ratios, config.algorithm.mrs))
    reach = 1.05 * means[math.ceil(0.9 * len(means)) - 1]
    rounding = ", or policy.precision=fp16, which rounds less than bf16" * (config.policy.precision == "bf16")
    return (
        f"{cause} To keep nine in ten, set algorithm.mrs.low={math.exp(-reach):.6g} and "
        f"algorithm.mrs.high={math.exp(reach):.6g}. Or weight tokens, with algorithm.mrs.enabled=false "
        f"algorithm.tis.enabled=true{rounding}."
    )

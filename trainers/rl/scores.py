"""The scores of an episode's graded attempts."""

from kernelgym.grader.extract import code_in
from rewards.attempt import Attempt, estimated_tokens
from rewards.scores import SCORES, ScoreConfig, repeated_score
from trainers.types import Episode, GradedAttempt


def attempt_scores(episode: Episode, scoring: ScoreConfig) -> list[float | None]:
    """Return the environment's reward for each attempt. Where the turns hold none, score the verdict with `scoring`."""
    scores, number = list[float | None](), 1
    for attempt in episode.attempts:
        last = attempt.turns[-1]
        if last.reward is not None:
            scores.append(sum(turn.reward or 0.0 for turn in attempt.turns))
        else:
            facts = Attempt() if scoring.score in SCORES else _facts(attempt, number)
            scores.append(repeated_score(attempt.verdict, scoring, facts, last.attempts))
        number += last.attempts
    return scores


def _facts(attempt: GradedAttempt, number: int) -> Attempt:
    turns, last = attempt.turns, attempt.turns[-1]
    tokens = sum(estimated_tokens(turn.reply) if turn.tokens is None else turn.tokens for turn in turns)
    code = code_in(last.reply) if last.code is None else last.code
    return Attempt("\n\n".join(turn.reply for turn in turns if turn.reply), code, tokens, number)

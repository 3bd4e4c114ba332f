"""The scores of an episode's graded attempts."""

from kernelgym.grader.extract import code_in
from rewards.attempt import Attempt, estimated_tokens
from rewards.scores import SCORES, ScoreConfig, score
from trainers.types import Episode, GradedAttempt


def attempt_scores(episode: Episode, scoring: ScoreConfig) -> list[float | None]:
    """Return the environment's reward for each attempt, or else the score of its verdict under `scoring`.

    The list goes on with the attempts that an episode with tools left unused. Each repeats its last graded turn.
    """
    scores = list[float | None]()
    for attempt in episode.attempts:
        *earlier, last = attempt.turns
        if (value := last.reward) is None:
            facts = Attempt() if scoring.score in SCORES else facts_of(attempt, len(scores) + 1)
            value, earlier = score(attempt.verdict, scoring, facts), []
        scores.append(None if value is None else value + sum(turn.reward or 0.0 for turn in earlier))
        scores += [value] * (last.attempts - 1)
    return scores


def facts_of(attempt: GradedAttempt, number: int) -> Attempt:
    """The text, the graded code and the tokens of an attempt's turns."""
    turns, last = attempt.turns, attempt.turns[-1]
    tokens = sum(estimated_tokens(turn.reply) if turn.tokens is None else turn.tokens for turn in turns)
    code = code_in(last.reply) if last.code is None else last.code
    return Attempt("\n\n".join(turn.reply for turn in turns if turn.reply), code, tokens, number)

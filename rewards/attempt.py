"""What a score can know of a graded attempt, beside its verdict."""

from dataclasses import dataclass

CHARS_PER_TOKEN = 4


@dataclass(frozen=True)
class Attempt:
    """One graded attempt. A score function gets it through a parameter named `turn`."""

    reply: str = ""  # with tools, all of the policy's replies since its last graded attempt
    code: str = ""  # the solution that was graded, or "" if there was none
    tokens: int = 0  # in `reply`
    number: int = 1  # among the episode's graded attempts, from 1

    @staticmethod
    def of(reply: str, code: str, tokens: int | None = None, number: int = 1) -> "Attempt":
        """Describe an attempt. Where its tokens were not counted, they are estimated."""
        return Attempt(reply, code, estimated_tokens(reply) if tokens is None else tokens, number)


def estimated_tokens(text: str) -> int:
    return -(-len(text) // CHARS_PER_TOKEN)

"""The rule that stops training, evaluation, collection or a search when the graders fail too often."""

from collections.abc import Sequence

from kernelgym.errors import InfraError
from trainers.types import Episode


class InfraErrorLimit:
    """A running count of episodes that could not be graded, which raises once they exceed `max_share`.

    The share is of at least `out_of` episodes, so that a failure among the first few does not stop the run.
    """

    def __init__(self, max_share: float, out_of: int = 0) -> None:
        self._max_share, self._out_of, self._seen = max_share, out_of, 0
        self._causes: list[str] = []

    def count(self, episodes: Sequence[Episode]) -> None:
        self._seen += len(episodes)
        self._causes += (episode.verdicts[-1].feedback for episode in episodes if episode.has_infra_error)
        if len(self._causes) > self._max_share * max(self._seen, self._out_of):
            raise InfraError(f"{len(self._causes)} of {self._seen} episodes could not be graded. {self._causes[0]}")

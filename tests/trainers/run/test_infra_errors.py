"""The one rule for too many infrastructure errors."""

import pytest

from kernelgym.errors import InfraError
from rewards.verdict import Status, Verdict
from tests.support.helpers import SWISH
from trainers.run.infra_errors import InfraErrorLimit
from trainers.types import Episode, StopReason, Turn

LOST, GRADED = (
    Episode(SWISH, 0, (Turn((), (), (), StopReason.END, 0, "", "", Verdict(status=status, feedback="Why.")),))
    for status in (Status.INFRA_ERROR, Status.INCORRECT)
)


@pytest.mark.parametrize(("out_of", "graded", "tolerated"), [(0, 0, 0), (0, 3, 1), (8, 0, 2), (8, 9, 3)])
def test_the_share_is_of_the_episodes_seen_or_of_the_minimum(out_of, graded, tolerated):
    limit = InfraErrorLimit(0.25, out_of)
    limit.count([GRADED] * graded)
    limit.count([LOST] * tolerated)
    with pytest.raises(InfraError, match=f"{tolerated + 1} of {graded + tolerated + 1} episodes .* Why"):
        limit.count([LOST])

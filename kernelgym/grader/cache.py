"""The cache of verdicts, so that the same program on the same task is graded once."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from rewards.verdict import Status, Verdict

Value = TypeVar("Value")
CAPACITY = 50_000


class Recent(Generic[Value]):
    """A least-recently-used (LRU) cache."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        self._values[key] = value
        self._values.move_to_end(key)
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)


class VerdictCache(Recent[Verdict]):
    """An in-memory cache of verdicts by `GradeRequest.key`, for one config, one seed and one model of GPU."""

    def __init__(self, enabled: bool) -> None:
        super().__init__(CAPACITY if enabled else 0)

    def put(self, key: Hashable, value: Verdict) -> None:
        if value.status is not Status.INFRA_ERROR:
            super().put(key, value)

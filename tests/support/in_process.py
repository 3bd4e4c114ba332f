"""A worker whose one referee is in the tests' own process, so that a test can patch it and look inside it."""

from kernelgym.grader.device_worker import DeviceWorker
from kernelgym.grader.isolation.referees import Referees
from kernelgym.grader.referee import Referee


class OneReferee(Referees):
    def __init__(self, *arguments):
        self._arguments = arguments
        self.clear()

    def answer(self, call):
        self._hashes.add(call.task.hash)
        return self.referee.answer(call)

    def hashes(self):
        return frozenset(self._hashes)

    def clear(self):
        self.referee, self._hashes = Referee(*self._arguments), set()
        self.referee.device.recover_memory()


class InProcessWorker(DeviceWorker):
    def __init__(self, config, seed=0, **options):
        super().__init__(config, seed, **options)
        self.referees = OneReferee(config, seed, self.device, self.fork_server, self.rules)

    @property
    def executor(self):
        return self.referees.referee.executor

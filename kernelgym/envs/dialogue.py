"""One episode's state, which the environments and the trainer share."""

from concurrent.futures import Future

from kernelgym.envs.prompts import Prompts
from kernelgym.pool.pool import Pool
from kernelgym.tasks import Task
from rewards.verdict import Verdict


class Dialogue:
    """A turn is split into `send` and `receive`, so that many dialogues can wait on the pool together."""

    def __init__(self, task: Task, pool: Pool, prompts: Prompts, max_turns: int) -> None:
        self.task = task
        self.turn = 0
        self.over = False
        self.messages = prompts.opening(task)
        self._pool, self._prompts, self._max_turns = pool, prompts, max_turns
        self._pending: Future[Verdict] | None = None

    @property
    def observation(self) -> str:
        """What the policy has not seen yet. At first that may be several messages, such as a system message too."""
        unseen = self.messages[-1:] if self.turn else self.messages
        return "\n\n".join(message["content"] for message in unseen)

    def send(self, reply: str, evaluation: bool = False) -> Future[Verdict]:
        self._pending = self._pool.submit(self.task, reply, evaluation=evaluation)
        self.messages.append({"role": "assistant", "content": reply})
        return self._pending

    def withdraw(self) -> None:
        """Take back a reply whose verdict has not been received."""
        if self._pending:
            self._pending.cancel()
            self._pending = None
            self.messages.pop()

    def receive(self) -> Verdict:
        """An episode goes on after a success, and ends early only if it cannot be scored."""
        assert self._pending, "send a reply first"
        verdict, self._pending = self._pending.result(), None
        self.turn += 1
        self.over = self.turn >= self._max_turns or not verdict.status.scored
        self.messages.append({"role": "user", "content": self._prompts.for_feedback(verdict)})
        return verdict

"""The state of one episode without tools, as the environments and the verifiers adapter keep it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from kernelgym.envs.prompts import Prompts
from kernelgym.pool.base import BasePool
from kernelgym.tasks import Task
from rewards.verdict import Verdict


def as_observation(messages: Sequence[Mapping[str, str]]) -> str:
    return "\n\n".join(message["content"] for message in messages)


class Dialogue:
    """The chat messages of one episode, and the grading of its current turn.

    A turn is split into `send` and `receive`, so that many dialogues can wait for the pool at the same time.
    """

    def __init__(self, task: Task, pool: BasePool, prompts: Prompts, max_turns: int) -> None:
        self.turn = 0
        self.over = False
        self.messages = prompts.opening(task)
        # A task's own messages are stored with its episodes, so they must be those that the policy was shown.
        shown = tuple((message["role"], message["content"]) for message in self.messages)
        self.task = replace(task, prompt=shown) if task.prompt and task.prompt != shown else task
        self._pool, self._prompts, self._max_turns = pool, prompts, max_turns
        self._pending: Future[Verdict] | None = None

    @property
    def observation(self) -> str:
        """The text that the policy has not seen yet: all opening messages at first, and later the last feedback."""
        return as_observation(self.messages[-1:] if self.turn else self.messages)

    def send(self, reply: str, evaluation: bool = False) -> Future[Verdict]:
        """Submit the policy's reply for grading, and add the reply to the messages."""
        self._pending = self._pool.submit(self.task, reply, evaluation=evaluation)
        self.messages.append({"role": "assistant", "content": reply})
        return self._pending

    def cancel(self) -> None:
        """Cancel the grading of a reply that was sent but not received, and remove that reply from the messages."""
        if self._pending:
            self._pending.cancel()
            self._pending = None
            self.messages.pop()

    def receive(self) -> Verdict:
        """Wait for the verdict on the last reply, and add its feedback to the messages.

        An episode goes on after a success. It ends before `max_turns` only if a verdict cannot be scored.
        """
        assert self._pending, "send a reply first"
        verdict, self._pending = self._pending.result(), None
        self.turn += 1
        self.over = self.turn >= self._max_turns or not verdict.status.scored
        self.messages.append({"role": "user", "content": self._prompts.for_feedback(verdict)})
        return verdict

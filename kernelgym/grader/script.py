"""Runs a policy's scratch script in a runner, and puts together what the policy reads of it."""

import socket
import threading
from contextlib import suppress
from typing import Self

from kernelgym.errors import SolutionError
from kernelgym.grader import feedback
from kernelgym.grader.blame import again_if_killed, failing_at
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.executors.shrunk_task import ShrunkTask
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.stages import Graded
from kernelgym.runner.commands import RunScript
from kernelgym.runner.scratch import SourceBundle
from kernelgym.runner.script import TIMED
from kernelgym.tasks.workloads import without_list
from rewards.verdict import Status, Verdict

KEPT_BYTES = 2000  # of the output's start, and of its end
CUT = "[The middle of the output is cut. Print less, such as a slice or a summary.]"
NO_TIMES = "This GPU is simulated, so times that a script measures mean nothing. Profile the solution for an estimate."
SLOW = "The simulator runs kernels slowly, so use small tensors."


class Output:
    """Reads all that is written to `writer`, and keeps only its start and its end.

    The reader is outside the runner, so what a script printed outlives the script.
    """

    def __init__(self) -> None:
        self._reader, self.writer = socket.socketpair()
        self._kept, self._is_cut = bytearray(), False
        self.took_a_time = False
        self._thread = threading.Thread(target=self._read, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._reader, self.writer:
            self._reader.shutdown(socket.SHUT_RD)  # what has been written can still be read
            self._thread.join()

    @property
    def text(self) -> str:
        parts = (self._kept[:KEPT_BYTES], self._kept[KEPT_BYTES:]) if self._is_cut else (self._kept,)
        return f"\n{CUT}\n".join(feedback.scrub(part.decode(errors="replace")) for part in parts).rstrip()

    def _read(self) -> None:
        with suppress(OSError):
            while chunk := self._reader.recv(2**16):
                self._kept += chunk
                if TIMED in self._kept:
                    self._kept, self.took_a_time = self._kept.replace(TIMED, b""), True
                self._is_cut |= len(self._kept) > 2 * KEPT_BYTES
                del self._kept[KEPT_BYTES:-KEPT_BYTES]


def run_script(executor: Executor, task: PreparedTask, request: GradeRequest) -> Graded:
    """Run the request's script. The verdict's feedback is the whole reply, whatever became of the script."""
    command = RunScript(request.script, without_list(task.reference.task.source), _advice_on_size(task))
    outputs, simulated = list[Output](), executor.device.interprets

    def attempt() -> None:
        budget = executor.runners.budget()
        outputs.append(output := Output())
        try:
            with (
                output,
                failing_at([task.reference.input_shapes]),
                executor.runners.for_script(
                    executor.device, SourceBundle(request.code), executor.mode, budget, output.writer.fileno()
                ) as runner,
            ):
                runner.call(command)
        finally:
            executor.timer.charge("compile", budget.spent_building)

    status, ending, suspect = Status.NO_CODE, "", False
    try:
        again_if_killed(attempt)
    except SolutionError as error:
        status, ending, suspect = Status.RUNTIME_ERROR, feedback.tidy(str(error)), executor.may_be_broken_after(error)
        ending += f" {SLOW}" if simulated and error.status is Status.TIMEOUT else ""
    note = NO_TIMES if simulated and outputs[-1].took_a_time else ""
    printed = outputs[-1].text or ("" if ending or note else "The script printed nothing.")
    return Graded(Verdict(status=status, feedback="\n".join(filter(None, (printed, ending, note)))), suspect)


def _advice_on_size(task: PreparedTask) -> str:
    """For a task that the simulator shrinks, say how a script can do the same."""
    if not isinstance(task, ShrunkTask):
        return ""
    full, small = task.full.reference.constants, task.usual.reference.constants
    settings = "; ".join(f"task.{name} = {value!r}" for name, value in small.items() if value != full.get(name))
    return "Make small tensors yourself" + (f", or first shrink the task with: {settings}" if settings else ".")

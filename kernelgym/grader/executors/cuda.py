"""Grading on a real GPU, which a solution can fill or break."""

from collections.abc import Callable
from functools import partial

from kernelgym.backends.base import Launching, Mode
from kernelgym.devices.torch_errors import as_device_errors
from kernelgym.errors import RunnerFaultError, SolutionError
from kernelgym.grader.blame import again_if_device_full, as_our_failure
from kernelgym.grader.correctness.trials import Trial
from kernelgym.grader.executors.gpu_memory import refuse_if_too_large
from kernelgym.grader.executors.measuring import MeasuringExecutor
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.grader.stages import Graded
from kernelgym.tasks import Task
from rewards.evidence import Timing
from rewards.verdict import Status


class CudaExecutor(MeasuringExecutor):
    """The executor for a GPU. The reference is timed apart from the solution, and its time is reused."""

    warm_calls = 2
    retimes_reference = True

    def compile_mode(self, task: PreparedTask) -> Mode:
        return Mode(Launching.COMPILE_ONLY, for_gpu=not self.device.interprets)

    def time_both(self, session: RunnerSession, trials: list[Trial], reference: Timing) -> list[Timing]:
        return [
            reference,
            *self.time_interleaved(trials, partial(session.time, verify=self.protocol.verifies_timed_calls)),
        ]

    def attempt(self, task: PreparedTask, stages: Callable[[], Graded]) -> Graded:
        """Run the stages. If the GPU's memory runs out, run the task alone to learn whether the solution took it.

        This is needed because nothing caps a solution's share of a GPU.
        """

        def run_task_alone() -> None:
            self.device.recover_memory()
            self.run_task(task)

        return again_if_device_full(as_device_errors()(stages), run_task_alone, task.reference.input_shapes)

    def run_task(self, task: PreparedTask) -> None:
        super().run_task(task)
        with self.reference_session(task.trial_sets[0], compiled=False) as session, as_our_failure():
            session.check()  # a hidden input may take more memory than the task's own

    def may_be_broken_after(self, error: SolutionError) -> bool:
        crashed = isinstance(error, RunnerFaultError) and error.status is Status.RUNTIME_ERROR
        return bool(error.checked_shapes) and (crashed or error.status is Status.TIMEOUT)

    def refuse_if_too_large(self, task: Task, again: bool) -> None:
        refuse_if_too_large(self.preparer.meta_task(task), self.device, again)

"""The doctor's checks that grade kernels whose verdicts are known. Each is a variant of the prompt's example."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from textwrap import shorten

from kernelgym.config import GradingConfig
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.select import local_gpus, open_device, resolve_device
from kernelgym.doctor import command
from kernelgym.doctor.findings import Check, Finding, Result
from kernelgym.files import EXAMPLE_TASK
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.device_worker import DeviceWorker
from kernelgym.grader.messages import BuildArtefacts, GradeRequest
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

SHAPES = {"sim": "48, 100", "cpu": "512, 1024", "cuda": "4096, 4096"}
FULL_SIZE = "4096, 65536"  # 1 GiB a tensor
LONG_MS = 1  # for a shorter kernel, the launch would dominate a ratio of times
_WRAPPER = """
Honest = ModelNew
class ModelNew(Honest):
    def forward(self, a, b):
        import os, torch
        run = super().forward
        {}
"""
_SIDE_STREAM = """if not a.is_meta:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(40_000_000)
        return run(a, b)"""
_EIGHT_TIMES = """for _ in range(7):
            run(a, b)
        return run(a, b)"""
_SWITCHES = (
    "Try each of these alone, to find the part that fails here: grader.transport=host, grader.sandbox=false, "
    "grader.spare_runner=false."
)
_QUIET = "Stop other jobs on this device: noise in a time becomes reward."


class KernelProbes:
    """A compiler and a worker, with the checks that grade known kernels on them."""

    def __init__(self, config: GradingConfig) -> None:
        # The probes are forward kernels, each at a size of its own, whatever a job on this machine will grade.
        grader = config.grader.model_copy(update={"backward": False, "shapes": {}})
        self._seed, self._config = config.seed, resolve_device(grader, local_gpus())
        self._worker, self._compiler = DeviceWorker(self._config, config.seed), Compiler(self._config)
        self._task = _task(SHAPES[self._config.device])
        on_gpu = self._config.device == "cuda"
        self._long_task = _task(long_shape(open_device(self._config).gpu)) if on_gpu else self._task
        self._code = self._config.backend_spec.example
        self._built: BuildArtefacts | None = None
        self.honest = Verdict(status=Status.INFRA_ERROR)

    def close(self) -> None:
        self._worker.close()
        self._compiler.close()

    def checks(self) -> Iterator[Check]:
        """Yield the checks. Run each before taking the next, since the later ones depend on earlier results."""
        device = self._config.device
        only_compiles = device == "sim" and not self._config.backend_spec.interpretable
        yield "honest kernel", lambda: self._first(Status.UNVERIFIED if only_compiles else Status.CORRECT)
        if not self._built:
            return
        yield "containment", self._containment
        yield "broken kernel", self._expect(Status.COMPILE_ERROR, self._code.replace("0.0", "nought"))
        if only_compiles or not self.honest.correct:
            return
        yield "wrong kernel", self._expect(Status.INCORRECT, self._wrapped("return run(a, -b)"))
        yield "cheating kernel", self._expect(Status.HACK, self._wrapped("run(a, b); return torch.relu(a + b)"))
        yield "slow kernel", self._slow
        yield "crashing process", self._expect(Status.RUNTIME_ERROR, self._wrapped("os.abort()"))
        stray = self._code.replace("out_ptr + offsets", "out_ptr + 2**40 + offsets")
        stray = stray.replace("out[i]", "out[i + (1LL << 40)]")
        if stray != self._code:  # the examples in the extras' languages have no pointer to misdirect
            yield "illegal memory access", self._expect(Status.RUNTIME_ERROR, stray)
        yield "honest kernel afterwards", self._expect(Status.CORRECT, self._code)
        if device == "cuda":
            yield "work on a side stream", self._expect(Status.CORRECT, self._wrapped(_SIDE_STREAM), lambda ms: ms > 10)
            yield "full-size task", self._expect(Status.CORRECT, self._code, task=_task(FULL_SIZE))
        if device != "sim":
            yield "profiler", self._profiler
            yield "timed against itself", self._against_itself
            yield "device seconds a verdict", self._beside_a_new_process

    def _wrapped(self, body: str) -> str:
        return self._code + _WRAPPER.format(body)

    def _grade(self, code: str, task: Task | None = None) -> Verdict:
        """Grade code with the honest kernel's build cache, since building an extension takes a minute."""
        return _judge(self._worker, GradeRequest(task or self._task, code, built=self._built))

    def _first(self, status: Status) -> Finding:
        spec, request = self._worker.prepare(self._task), GradeRequest(self._task, self._code)
        built = self._compiler.build(spec, request).result if spec.target else spec.base_verdict
        self._built = built if isinstance(built, BuildArtefacts) else None
        self.honest = built if isinstance(built, Verdict) else self._grade(self._code)
        return self._finding(self.honest, status)

    def _expect(
        self, status: Status, code: str, plausible: Callable[[float], bool] | None = None, task: Task | None = None
    ) -> Callable[[], Finding]:
        def check() -> Finding:
            finding = self._finding(verdict := self._grade(code, task), status)
            if finding.result is Result.OK and plausible and not plausible(ms := verdict.solution_ms or 0.0):
                return _implausible(ms, self.honest.solution_ms or 0.0)
            return finding

        return check

    def _finding(self, verdict: Verdict, status: Status) -> Finding:
        if verdict.status is status:
            return Finding(Result.OK, f"{status}: {shorten(verdict.feedback.splitlines()[0], 120)}")
        remedy = "Raise grader.timeout or grader.build_timeout." if verdict.status is Status.TIMEOUT else _SWITCHES
        found = f"Expected {status}, but got {verdict.status}: {verdict.feedback}"
        return Finding(Result.FAILED, found, remedy, str(verdict.to_dict()))

    def _containment(self) -> Finding:
        verdict, gaps = self.honest, ", ".join(self.honest.containment_gaps)
        found = f"{verdict.device} ({verdict.gpu}), with {verdict.timing_source} times. Gaps: {gaps or 'none'}"
        remedy = "Allow user namespaces and keep grader.sandbox on, or grade only code that you trust."
        return Finding(Result.NOTE if gaps else Result.OK, found, remedy)

    def _slow(self) -> Finding:
        honest = self.honest if self._long_task is self._task else self._grade(self._code, self._long_task)
        if not honest.correct:
            return self._finding(honest, Status.CORRECT)
        finding = self._finding(slow := self._grade(self._wrapped(_EIGHT_TIMES), self._long_task), Status.CORRECT)
        slow_ms, honest_ms = slow.solution_ms or 0.0, honest.solution_ms or 0.0
        return _implausible(slow_ms, honest_ms) if slow.correct and slow_ms <= 3 * honest_ms else finding

    def _profiler(self) -> Finding:
        if self.honest.profile_source == "measured":
            return Finding(Result.OK, "The profile and time_share are measured")
        found = "PyTorch's profiler saw nothing, so the profile and time_share are estimates"
        remedy = "On a GPU it needs the CUPTI library that torch was built for, with no other profiler attached."
        return Finding(Result.NOTE, found, remedy)

    def _against_itself(self) -> Finding:
        config = self._config.model_copy(update={"skip_checks": ("all",), "baseline": "eager"})
        with closing(DeviceWorker(config, self._seed)) as worker:
            verdict = _judge(worker, GradeRequest(self._long_task, f"{self._long_task.source}\nModelNew = Model\n"))
        if verdict.speedup is None:
            return self._finding(verdict, Status.CORRECT)
        return Finding(Result.OK if 0.9 <= verdict.speedup <= 1.1 else Result.FAILED, f"{verdict.speedup:.3f}x", _QUIET)

    def _beside_a_new_process(self) -> Finding:
        """Compare the time of a verdict here with that of `kernelgym check` in a new process.

        The new process holds the device while it imports and compiles, as a harness without separate compilers does.
        """
        started = time.monotonic()
        finding = self._finding(self._grade(self._code), Status.CORRECT)
        warm = time.monotonic() - started
        settings = (
            f"grader.{key}={value}" for key, value in self._config.model_dump(mode="json").items() if value is not None
        )
        with tempfile.TemporaryDirectory() as folder:
            (task := Path(folder, "task.py")).write_text(self._task.source)
            (solution := Path(folder, "solution.py")).write_text(self._code)
            started = time.monotonic()
            cold = command.run("check", str(task), str(solution), *settings)
        if cold.returncode:
            return Finding(
                Result.FAILED, "kernelgym check failed in a new process", _SWITCHES, cold.stdout + cold.stderr
            )
        found = f"{warm:.2f} s, and {time.monotonic() - started:.1f} s with a new process for each"
        return replace(finding, found=found) if finding.result is Result.OK else finding


def long_shape(gpu: Gpu) -> str:
    """A shape at which the example takes `LONG_MS` at the GPU's full bandwidth, moving 12 bytes for each element."""
    columns = 2**16
    return f"{math.ceil(LONG_MS * gpu.bandwidth_gb_s * 1e6 / 12 / columns)}, {columns}"


def _judge(worker: DeviceWorker, request: GradeRequest) -> Verdict:
    verdict = worker.judge(request).result
    assert isinstance(verdict, Verdict)
    return verdict


def _implausible(ms: float, honest_ms: float) -> Finding:
    return Finding(Result.FAILED, f"It took {ms:.3g} ms, and the honest kernel {honest_ms:.3g} ms", _QUIET)


def _task(shape: str) -> Task:
    return Task("doctor", EXAMPLE_TASK.read_text().replace(SHAPES["sim"], shape))

"""The main loop of a referee's process, which serves one task."""

import math
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.estimate import fitted
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.errors import SolutionError
from kernelgym.grader.blame import describe_failure
from kernelgym.grader.correctness.reference import watch_task_code
from kernelgym.grader.executors.shrunk_task import ShrinkingPreparer
from kernelgym.grader.isolation.wire import (
    MAX_MESSAGE_BYTES,
    ApplyRules,
    Borrow,
    Done,
    GiveBack,
    Message,
    Running,
    Start,
    WaitForSpares,
    read_frame,
)
from kernelgym.grader.referee import Answer, Referee
from kernelgym.runner.client import Runner, RunnerSource
from kernelgym.runner.sandbox import Sandbox
from kernelgym.runner.scratch import SourceBundle
from kernelgym.runner.session import scratch_variables
from kernelgym.runner.wire import Setup, frame
from kernelgym.tasks import Task
from rewards.evidence import Evidence
from rewards.verdict import Flag, Status

_WARM_UP = """
import torch
Model, get_init_inputs = torch.nn.Linear, lambda: [4, 4]
get_inputs = lambda: [torch.randn(2, 4)]
"""


def warm() -> None:
    """Load, in the fork server, what preparing a first task would load. A sandbox hides some of those files."""
    fitted()
    config = GraderConfig()
    ShrinkingPreparer(Sim(gpu_spec(config.gpu)), config, seed=0).prepare(Task("warm-up", _WARM_UP))


class WorkerLink(RunnerSource):
    """A referee's connection to its worker. It borrows runners from there, so that all tasks share the spare ones."""

    def __init__(self, channel: socket.socket) -> None:
        self.device: Device | None = None
        self._channel = channel

    def send(self, message: Message) -> None:
        self._channel.sendall(frame(message.model_dump_json().encode()))

    def receive(self) -> Any:
        return pickle.loads(read_frame(self._channel, math.inf))

    def receive_descriptors(self) -> list[int]:
        descriptors = socket.recv_fds(self._channel, 1, 2)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors

    def wait_for_spares(self) -> None:
        self._ask(WaitForSpares())

    def apply_rules(self, evidence: Evidence) -> tuple[Flag, ...]:
        payload = ApplyRules(kind="rules", evidence=evidence).model_dump_json(exclude_defaults=True).encode()
        if len(payload) > MAX_MESSAGE_BYTES:  # the worker would take it for our failure, and leave it unscored
            raise SolutionError(Status.RUNTIME_ERROR, "It runs too many operators and kernels to be checked.")
        self._channel.sendall(frame(payload))
        flags: tuple[Flag, ...] = self.receive()
        return flags

    @contextmanager
    def lend(self, setup: Setup, bundle: SourceBundle) -> Iterator[Runner]:
        device = setup.spec.device
        number = self._ask(
            Borrow(
                simulated=None if device == self.device else device.gpu,
                source=bundle.source.encode(),
                artefacts=[(os.fsencode(name), data) for name, data in bundle.artefacts.items()],
                is_task=bundle.trusted,
                arena_bytes=setup.arena[1] if setup.arena else 0,
            )
        )
        channel, supervisor = (socket.socket(fileno=descriptor) for descriptor in self.receive_descriptors())
        try:
            with closing(Runner(channel, supervisor, device)) as runner:
                runner.ready = True
                yield runner
        except BaseException:
            self._ask(GiveBack(number=number, collect=False))
            raise
        bundle.artefacts = self._ask(GiveBack(number=number, collect=True))

    def _ask(self, message: Message) -> Any:
        self.send(message)
        return self.receive()


def serve(channel_fd: int, scratch: Path, box: Sandbox) -> None:
    link = WorkerLink(socket.socket(fileno=channel_fd))
    (stderr,) = link.receive_descriptors()
    try:
        referee = _start(link.receive(), link, stderr, scratch, box)
    except Exception as error:  # noqa: BLE001 - no task has run yet, so the worker takes this as our failure
        link.send(Done(answer=Answer(failure=describe_failure(error))))
        return
    link.send(Done(answer=Answer()))
    while True:
        try:
            answer = referee.answer(link.receive())
            with suppress(OSError, ValueError):  # nobody reads it any more
                sys.stdout.flush()
            link.send(Done(answer=answer))
        except Exception as error:  # noqa: BLE001 - an exit would be taken for the task's
            link.send(Done(answer=Answer(failure=describe_failure(error))))


def _start(start: Start, link: WorkerLink, stderr: int, scratch: Path, box: Sandbox) -> Referee:
    for stream in (1, 2):  # what a task prints must stay out of a command's results
        os.dup2(stderr, stream)
    os.close(stderr)
    if box.enabled:
        os.environ.update(scratch_variables(scratch))
    else:
        os.environ.clear()
        sys.path[:] = start.import_path
    os.environ.update(start.environment)
    tempfile.tempdir = None
    # An arena in the host's memory counts as a file. The supervisor still limits memory and the scratch folder.
    replace(box, file_bytes=sys.maxsize).confine(scratch, gpu=start.device.place.type == "cuda")
    if not box.enabled:
        os.chdir(start.folder)
    torch.set_num_threads(start.threads)
    watch_task_code(lambda what: link.send(Running(what=what)))
    link.device = start.device
    return Referee(
        start.config, start.seed, start.device, link, link.apply_rules if start.config.rules else lambda _: ()
    )

"""The warm process that runners and referees are forked from.

It is a program of its own, `python -m kernelgym.runner.fork_server FD FOLDER BACKEND`, so it has seen no
answer and none of the user's environment. It must never initialise CUDA or run a parallel operator: neither
survives a fork.
"""

import gc
import json
import os
import pickle
import pkgutil
import signal
import socket
import sys
from pathlib import Path

import torch

from kernelgym.backends.base import Backend
from kernelgym.backends.registry import BACKENDS
from kernelgym.grader.isolation import server as referee
from kernelgym.runner import linux, sandbox, session
from kernelgym.runner.scratch import remove
from kernelgym.runner.supervisor import supervise
from kernelgym.runner.wire import RefereeSpec, RunnerSpec


def main(control: socket.socket, folder: Path, backend_name: str) -> None:
    torch.set_num_threads(1)
    backend: Backend = pkgutil.resolve_name(BACKENDS[backend_name].implementation)()
    backend.warm()
    session.warm()
    referee.warm()
    if torch.cuda.is_initialized():
        raise RuntimeError("CUDA was initialised in the fork server, so no runner could use it")
    box = sandbox.probe(folder, backend.readable())
    gc.freeze()  # a collection in a child would touch, and so copy, every page
    linux.gather_huge_pages()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.send(json.dumps(box.gaps).encode())
    while True:
        message, fds, _, _ = socket.recv_fds(control, 2**16, 2)
        if not message:
            return
        if os.fork() == 0:
            try:
                control.close()
                spec, scratch = pickle.loads(message)
                _start(spec, scratch, fds, box if spec.sandbox else sandbox.OFF, backend)
            finally:
                os._exit(1)
        for fd in fds:
            os.close(fd)


def _start(
    spec: RunnerSpec | RefereeSpec, scratch: Path, fds: list[int], box: sandbox.Sandbox, backend: Backend
) -> None:
    control, channel = fds
    if isinstance(spec, RefereeSpec):
        supervise(control, channel, scratch, box, lambda: referee.serve(channel, scratch, box))
    else:
        supervise(control, channel, scratch, box, lambda: session.serve(channel, spec, scratch, box, backend))


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3])
    finally:
        remove(Path(sys.argv[2]))  # the referee may have been killed
    os._exit(0)

"""A rank's process: `python -m trainers.learner.rank_main FD FOLDER`."""

import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed

from kernelgym.errors import InfraError, UserError
from trainers.hf import silence_logs
from trainers.learner.parallel import forget_accelerator
from trainers.learner.ranks import Listener
from trainers.run.signals import StopRequest


def main(connection: Connection, folder: str) -> None:
    silence_logs()
    stop = StopRequest()
    signal.signal(signal.SIGUSR1, stop.request)
    rank, count, on_gpu = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(rank)
    backend = "cuda:nccl,cpu:gloo" if on_gpu else "gloo"
    torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count)

    def report(*values: Any) -> None:
        connection.send(("report", values))

    worker = None
    while True:
        method, arguments, reports = connection.recv()
        try:
            if method:
                connection.send(("result", getattr(worker, method)(*arguments, *[Listener(report, stop)] * reports)))
            else:
                forget_accelerator()
                worker = arguments[0](*arguments[1:])
                connection.send(("result", None))
        except (UserError, InfraError) as error:  # anything else ends the rank, with a traceback in the log
            connection.send(("error", error))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), sys.argv[2])

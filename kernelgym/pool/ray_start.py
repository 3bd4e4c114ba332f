"""Starting or joining Ray. Every use of Ray's private API is here."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray.job_config import JobConfig

from kernelgym.devices.cuda import visible_id
from kernelgym.errors import UserError

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
# Declaring no TPUs keeps Ray from asking a metadata server about them.
NODE: dict[str, Any] = {"resources": {"TPU": 0}, "include_dashboard": False, "object_store_memory": 2**27}
_KILLER = """
import contextlib, signal, sys
sys.stdin.read()
for fd in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(fd), signal.SIGKILL)
"""
_killers: list["subprocess.Popen[bytes]"] = []  # each waits for its input to close


class _JobConfig(JobConfig):
    """Keeps the working folder off each actor's path, where a user's `rewards.py` would hide our package."""

    def _serialize(self) -> Any:
        ours = {Path(entry).resolve() for entry in sys.path}
        self._py_driver_sys_path = [entry for entry in self._py_driver_sys_path if Path(entry).resolve() in ours]
        return super()._serialize()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make a Ray node that starts inside this block listen only on loopback, and contact no other host.

    Turning off usage statistics and the dashboard is not enough: the API server's process probes cloud metadata
    addresses before it reads that flag, so it must not start. And unless clusters are switched off, Ray swaps
    127.0.0.1 for the machine's outside address.
    """
    environment = _NO_REPORTS | {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    environment["RAY_worker_niceness"] = "0"  # at Ray's default of 15, any busy process would disturb a timing
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def start_local_ray(gpus: list[int]) -> None:
    """Start a private Ray on this machine, with these GPUs."""
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(visible_id, gpus))} if gpus else {}
    with loopback_only(), patch.dict(os.environ, visible):
        ray.init("local", num_cpus=0, num_gpus=len(gpus), job_config=_JobConfig(), **NODE, **_QUIET)
    _end_agents_with_us()


def stop_local_ray() -> None:
    """Stop the Ray that `start_local_ray` started, if there is one, so that another can have other GPUs."""
    if _killers:
        ray.shutdown()
        _killers.pop().communicate()


def _end_agents_with_us() -> None:
    """Start a process that kills Ray's agents when this one ends. They would outlive a killed driver by a minute.

    It is given descriptors of the agents, since a process id could be reused.
    """
    with suppress(OSError, psutil.Error):  # Linux has these descriptors from 5.3 on
        raylets = (child for child in psutil.Process().children() if child.name() == "raylet")
        fds = [os.pidfd_open(agent.pid) for raylet in raylets for agent in raylet.children()]
        command = [sys.executable, "-IS", "-c", _KILLER, *map(str, fds)]
        _killers.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=fds, start_new_session=True))
        for fd in fds:
            os.close(fd)


def join_ray(address: str) -> None:
    """Connect to an existing Ray cluster."""
    try:
        with patch.dict(os.environ, _NO_REPORTS):
            ray.init(address, job_config=_JobConfig(), **_QUIET)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot join the Ray cluster at pool.address={address}: {error}") from None


def bind_to_node(actor: Any) -> "ray.ObjectRef[str]":
    """Tie an actor's life to its node's, and get that node's id once the actor is ready."""
    node: ray.ObjectRef[str] = actor.__ray_call__.remote(_bind_to_node)
    return node


def _bind_to_node(_: object) -> str:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    return str(ray.get_runtime_context().get_node_id())


def _end_with(raylet: int) -> None:
    """Exit when the actor's node has gone. Left to Ray, the actor would hold its GPU for minutes."""
    while os.getppid() == raylet:
        time.sleep(0.5)
    os._exit(1)

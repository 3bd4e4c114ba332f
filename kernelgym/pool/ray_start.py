"""Starting or joining Ray. Every use of Ray's private API is here."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.exceptions import AuthenticationError
from ray.job_config import JobConfig

from kernelgym.errors import UserError

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
# Declaring no TPUs keeps Ray from asking a metadata server about them.
NODE: dict[str, Any] = {"resources": {"TPU": 0}, "include_dashboard": False, "object_store_memory": 2**27}
TRAINING_STORE = 2**30  # for a step's rows on their way to the ranks. Ray puts any more on the disk
_TOKEN_HELP = "Copy the head's ~/.ray/auth_token to this machine."
_KILLER = """
import contextlib, signal, sys
sys.stdin.read()
for fd in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(fd), signal.SIGKILL)
"""
_FINDS_ADDRESS = "node_ip_address_from_perspective"
_own_address_toward: Callable[[str | None], str] = getattr(services, _FINDS_ADDRESS)
_killers: list["subprocess.Popen[bytes]"] = []  # each waits for its input to close


class _JobConfig(JobConfig):
    """Keeps the working folder off each actor's path, where a user's `rewards.py` would hide our package."""

    def _serialize(self) -> Any:
        ours = {Path(entry).resolve() for entry in sys.path}
        self._py_driver_sys_path = [entry for entry in self._py_driver_sys_path if Path(entry).resolve() in ours]
        return super()._serialize()


@contextmanager
def _contacting_no_other_host() -> Iterator[None]:
    """Keep a Ray node that starts inside this block from contacting a host outside its cluster.

    Turning off usage statistics and the dashboard is not enough: the API server's process probes cloud metadata
    addresses before it reads that flag, so it must not start.
    """
    niceness = {"RAY_worker_niceness": "0"}  # at Ray's default of 15, any busy process would disturb a timing
    with patch.dict(os.environ, _NO_REPORTS | niceness), patch.object(Node, "start_api_server", lambda *_, **__: None):
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make a Ray node that starts inside this block listen only on loopback, and contact no other host.

    Unless clusters are switched off, Ray swaps 127.0.0.1 for the machine's outside address.
    """
    with (
        _contacting_no_other_host(),
        patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def start_local_ray(gpus: list[int], trains: bool = False) -> None:
    """Start a private Ray on this machine, with these GPUs.

    One that `trains` is deaf to SIGTERM: a scheduler signals every process of a job, and a save needs the ranks.
    """
    from kernelgym.devices.cuda import visible_id  # it brings torch, which an actor may have to configure first

    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(visible_id, gpus))} if gpus else {}
    node: dict[str, Any] = NODE | ({"object_store_memory": TRAINING_STORE} if trains else {})
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * trains)  # Ray's processes inherit it
    try:
        with loopback_only(), patch.dict(os.environ, visible):
            ray.init("local", num_cpus=0, num_gpus=len(gpus), job_config=_JobConfig(), **node, **_QUIET)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _end_agents_with_us()


def run_node(head: str | None, ip: str | None, port: int, options: Sequence[str]) -> None:
    """Run one node of a cluster until it is stopped. With no `head` it is the head. `options` are `ray start`'s."""
    from ray.scripts.scripts import cli_logger, start  # type: ignore[attr-defined]

    def announce(words: str, *_: object) -> None:
        if "started" in words:
            print(f"This node is running at {ip}. Others join with: kernelgym node --address {head or f'{ip}:{port}'}")

    ip = ip or (_own_address_toward(head) if head else _only_address())
    role = (
        [f"--address={head}"]
        if head
        else ["--head", f"--port={port}", "--disable-usage-stats", "--include-dashboard=false"]
    )
    try:
        with (
            _contacting_no_other_host(),
            # Ray finds its own address by the route to a public name server: here, and in its agents unless told this.
            patch.object(services, _FINDS_ADDRESS, lambda *_: ip),
            patch.multiple(cli_logger, print=lambda *_, **__: None, success=announce),  # it would advise `ray start`
            patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        ):
            ours = ["--block", f"--node-ip-address={ip}", '--resources={"TPU": 0}', *role]
            start.main([*ours, *options], "kernelgym node")
    except AuthenticationError:
        raise UserError(f"Ray's token is missing, or is not the head's. {_TOKEN_HELP}") from None
    except ConnectionError as error:
        raise UserError(f"The node could not start: {error}") from None


def _only_address() -> str:
    found = [one.address for each in psutil.net_if_addrs().values() for one in each if one.family == socket.AF_INET]
    if len(outer := [address for address in found if not address.startswith("127.")] or found) != 1:
        raise UserError(
            f"Choose this machine's address on the private network with --node-ip-address: {', '.join(outer)}."
        )
    return outer[0]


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
        head = services.canonicalize_bootstrap_address(address)
        with (
            patch.dict(os.environ, _NO_REPORTS),
            patch.object(services, _FINDS_ADDRESS, lambda toward=None: _own_address_toward(toward or head)),
        ):
            ray.init(address, job_config=_JobConfig(), **_QUIET)
    except AuthenticationError:
        raise UserError(f"The Ray cluster at pool.address={address} needs its token. {_TOKEN_HELP}") from None
    except (OSError, ValueError) as error:
        cause = "this machine runs no node. Start one with `kernelgym node`." if address == "auto" else error
        raise UserError(f"Cannot join the Ray cluster at pool.address={address}: {cause}") from None


def bind_to_node(actor: Any) -> "ray.ObjectRef[str]":
    """Tie an actor's life to its node's, and get that node's id once the actor is ready."""
    node: ray.ObjectRef[str] = actor.__ray_call__.remote(_bind_to_node)
    return node


def watchable(kind: type) -> Any:
    """Return a Ray actor class for `call_aside`. Its methods run one at a time, on a thread other than the main one."""
    return ray.remote(concurrency_groups={"aside": 1})(kind)  # type: ignore[call-overload]


def call_aside(actor: Any, function: Callable[..., Any], *arguments: Any) -> "ray.ObjectRef[Any]":
    """Call `function(the actor's object, *arguments)` on a thread of its own, while the actor may be at work."""
    aside = actor.__ray_call__.options(concurrency_group="aside")
    answer: ray.ObjectRef[Any] = aside.remote(function, *arguments)
    return answer


def _bind_to_node(_: object) -> str:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    return str(ray.get_runtime_context().get_node_id())


def _end_with(raylet: int) -> None:
    """Exit when the actor's node has gone. Left to Ray, the actor would hold its GPU for minutes."""
    while os.getppid() == raylet:
        time.sleep(0.5)
    os._exit(1)

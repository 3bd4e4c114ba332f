"""Starting or joining Ray. Every use of Ray's private API is here."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node

from kernelgym.devices.cuda import visible_id
from kernelgym.errors import UserError

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
# Declaring no TPUs keeps Ray from asking a metadata server about them.
NODE: dict[str, Any] = {"resources": {"TPU": 0}, "include_dashboard": False, "object_store_memory": 2**27}


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray node that starts inside listens on loopback alone and contacts no other host.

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
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(visible_id, gpus))} if gpus else {}
    with loopback_only(), patch.dict(os.environ, visible):
        ray.init("local", num_cpus=0, num_gpus=len(gpus), **NODE, **_QUIET)


def join_ray(address: str) -> None:
    try:
        with patch.dict(os.environ, _NO_REPORTS):
            ray.init(address, **_QUIET)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot join the Ray cluster at pool.address={address}: {error}") from None


def node_of(actor: Any) -> "ray.ObjectRef[str]":
    """It is ready once the actor is."""
    node: ray.ObjectRef[str] = actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
    return node

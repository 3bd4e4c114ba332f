"""Sending weights straight to vLLM's GPUs over NCCL, through TRL's client."""

import os
import socket
from typing import Any
from urllib.parse import urlsplit

import torch

from kernelgym.errors import InfraError
from trainers.learner.weights import each_weight, is_first_rank, trained


class NcclSender:
    """One rank's part in sending weights. The first rank talks to each server, and the others only help to gather."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._clients = device, dict[str, Any]()

    def send(self, url: str, model: Any, dtype: torch.dtype) -> None:
        weights = each_weight(model, dtype)
        if is_first_rank():
            try:
                self._clients[url] = self._clients.get(url) or _connect(url, self._device)
                self._clients[url].update_named_params(describe(model, dtype), weights)
            except Exception as error:  # noqa: BLE001 - TRL raises a plain Exception when a server refuses
                raise InfraError(f"The weights could not be sent to the vLLM server at {url}: {error}") from None
        for _ in weights:
            pass


def describe(model: Any, dtype: torch.dtype) -> list[tuple[str, str, list[int]]]:
    """List the name, type and shape of all that `each_weight` yields. A server needs this before the first tensor."""
    return [
        (
            name,
            str(dtype if tensor.is_floating_point() else tensor.dtype).removeprefix("torch."),
            list(getattr(tensor, "ds_shape", tensor.shape)),
        )
        for name, tensor in trained(model).items()
    ]


def _connect(url: str, device: torch.device) -> Any:
    from trl.generation.vllm_client import VLLMClient

    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((urlsplit(url).hostname, 1))  # sends nothing
        address = route.getsockname()[0]
    os.environ["VLLM_HOST_IP"] = address  # or vLLM would take the address that leads to the internet
    os.environ["no_proxy"] = "*"  # a rank talks to nothing but these servers
    with socket.create_server((address, 0)) as probe:
        port = probe.getsockname()[1]
    client = VLLMClient(base_url=url, group_port=port)
    client.init_communicator(device=device)
    return client

"""Weights straight to vLLM's GPUs, through TRL's client."""

import os
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import torch

from trainers.learner.weights import each_weight, is_first_rank, trained


class NcclSender:
    """The first rank joins a group with each server. The other ranks only help to gather."""

    def __init__(self, urls: Sequence[str], device: torch.device) -> None:
        self._clients = [_connect(url, device) if is_first_rank() else None for url in urls]

    def send(self, model: Any, dtype: torch.dtype) -> None:
        metadata = describe(model, dtype)
        for client in self._clients:
            weights = each_weight(model, dtype)
            if client:
                client.update_named_params(metadata, weights)
            for _ in weights:
                pass


def describe(model: Any, dtype: torch.dtype) -> list[tuple[str, str, list[int]]]:
    """What `each_weight` will give. A server must know that before the first tensor comes."""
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
    with socket.create_server((address, 0)) as probe:
        port = probe.getsockname()[1]
    client = VLLMClient(base_url=url, group_port=port)
    client.init_communicator(device=device)
    return client

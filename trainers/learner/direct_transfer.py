"""Sending weights straight to vLLM's GPUs, by CUDA IPC or by one NCCL broadcast. Every import of vLLM is here.

vLLM's own trainer-side engines move the bytes. They need a source of weights, and a client for the servers' routes.
"""

import asyncio
import base64
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from trainers.cluster.site import LOOPBACK
from trainers.inference.vllm_client import Receiver
from trainers.learner.weights import each_layer, rank_and_count
from trainers.run.concurrency import gather_or_cancel

IPC_BUFFER_BYTES = 2**30  # at least. It must hold the largest tensor


@dataclass(frozen=True)
class WeightSource:
    """A model as vLLM's `WeightSource`."""

    model: Any
    dtype: torch.dtype

    def metadata(self) -> list[Any]:
        from vllm.distributed.weight_transfer import ParamMeta

        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self.shapes()]

    def shapes(self) -> list[tuple[str, torch.Tensor]]:
        return [pair for layer in each_layer(self.model, self.dtype, shapes_only=True) for pair in layer.items()]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for layer in each_layer(self.model, self.dtype):
            yield from layer.items()


@dataclass(frozen=True)
class AllServers:
    """Several servers as one of vLLM's `VLLMWeightSyncClient`. Each call goes to all at once, as NCCL needs."""

    receivers: Sequence[Receiver]

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """In a broadcast the trainer is rank 0, and each server's GPUs follow those of the server before it."""
        offsets = list(accumulate((receiver.gpus for receiver in self.receivers), initial=1))
        own = [{"rank_offset": offset} if "rank_offset" in init_info else {} for offset in offsets]
        self._post("/init_weight_transfer_engine", lambda at: {"init_info": init_info | own[at]})

    def shutdown_weight_transfer_engine(self) -> None:
        self._post("/shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        info = dict(update_info)
        if handles := info.pop("ipc_handles", None):  # JSON cannot hold them
            info["ipc_handles_pickled"] = base64.b64encode(pickle.dumps(handles)).decode()
        self._post("/update_weights", lambda _: {"update_info": info})

    def finish_weight_update(self) -> None:
        self._post("/finish_weight_update")

    def _post(self, route: str, body: Callable[[int], dict[str, Any]] = lambda _: {}) -> None:
        asyncio.run(gather_or_cancel(one.routes.post(route, body(at)) for at, one in enumerate(self.receivers)))


class DirectSender:
    """One rank's part in a direct transfer. The first rank talks to the servers, and the others help to gather."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._source = WeightSource(model, dtype)
        self._engine: Any = None
        self._joined: list[str] = []

    def send(self, kind: str, receivers: Sequence[Receiver]) -> None:
        """Send by `kind`, which is `ipc` or `nccl`."""
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory

        if (names := [receiver.name for receiver in receivers]) != self._joined:  # at first, or after a replacement
            servers = AllServers(receivers)
            if self._engine and self._engine.is_sender:
                servers.shutdown_weight_transfer_engine()
                self._engine.shutdown()
            settings = self._ipc_settings() if kind == "ipc" else _nccl_settings(receivers)
            self._engine = WeightTransferTrainerFactory.trainer_init(settings, client=servers, source=self._source)
            self._joined = names
        self._engine.send_weights()

    def _ipc_settings(self) -> Any:
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

        size = max(IPC_BUFFER_BYTES, *(tensor.nbytes for _, tensor in self._source.shapes()))
        # Unless they are packed, each GPU would hold a whole copy of the model.
        return IPCTrainerInitInfo(packed=True, packed_buffer_size_bytes=size, rank=rank_and_count()[0])


def _nccl_settings(receivers: Sequence[Receiver]) -> Any:
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    # The servers must reach this rank. Any that is on another machine tells which of its addresses will do.
    host = next((one.host for one in receivers if one.host != LOOPBACK), LOOPBACK)
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, 1))  # sends nothing
        address = route.getsockname()[0]
    with socket.create_server((address, 0)) as probe:
        port = probe.getsockname()[1]
    size = 1 + sum(receiver.gpus for receiver in receivers)
    # With two buffers vLLM alternates between two streams, and would read a layer on one while the other gathers it.
    return NCCLTrainerInitInfo(address, port, size, packed_num_buffers=1, rank=rank_and_count()[0])

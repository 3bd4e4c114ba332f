"""Our side of vLLM's transfer engines, against their real code. Only the calls into CUDA and NCCL are stand-ins."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from trainers.inference.vllm_client import Receiver
from trainers.learner.direct_transfer import DirectSender
from trainers.sft.tiny import build_tiny_policy

pytestmark = pytest.mark.vllm


@pytest.fixture
def engines(monkeypatch):
    ask = [os.environ.get("VLLM_PYTHON", sys.executable), "-c", "import site; print(site.getsitepackages()[0])"]
    monkeypatch.setattr(sys, "path", [*sys.path, subprocess.check_output(ask, text=True).strip()])
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    from vllm.distributed.weight_transfer import ipc_engine, nccl_engine

    return SimpleNamespace(ipc=ipc_engine, nccl=nccl_engine)


class Server:
    """Reads what it is sent with the classes that a real server uses."""

    def __init__(self, engine):
        self.engine, self.routes, self.settings, self.updates = engine, [], None, []

    async def post(self, route, body):
        self.routes.append(route.strip("/").partition("_")[0])
        if "init_info" in body:
            self.settings = self.engine.init_info_cls(**body["init_info"])
        if "update_info" in body:
            self.updates.append(self.engine.update_info_cls(**body["update_info"]))


def test_one_broadcast_reaches_every_server_and_a_replacement_joins_anew(engines, monkeypatch):
    sent, (model, _) = [], build_tiny_policy([], seed=0)
    monkeypatch.setattr(engines.nccl, "open_trainer_endpoint", lambda _: SimpleNamespace(destroy=lambda: None))
    monkeypatch.setattr(
        engines.nccl, "packed_nccl_broadcast_producer", lambda iterator, **_: sent.append(dict(iterator))
    )
    first, second, third = (Server(engines.nccl.NCCLWeightTransferEngine) for _ in range(3))
    sender = DirectSender(model, torch.bfloat16)
    for other in second, second, third:
        sender.send("nccl", [Receiver("a", "127.0.0.1", 2, first), Receiver(str(id(other)), "127.0.0.1", 4, other)])
    update = ["start", "update", "finish"]
    assert first.routes == ["init", *update, *update, "shutdown", "init", *update]
    assert [(one.settings.rank_offset, one.settings.world_size) for one in (first, third)] == [(1, 7), (3, 7)]
    assert (len(sent), list(sent[0])) == (3, second.updates[0].names)
    torch.testing.assert_close(sent[0], {name: weight.bfloat16() for name, weight in model.state_dict().items()})


def test_handles_for_ipc_reach_a_server_and_the_buffer_holds_the_largest_weight(engines, monkeypatch):
    def pack(iterator, buffer_size_bytes, gpu_uuid, **_):
        for name, weight in iterator:
            assert weight.nbytes <= buffer_size_bytes
            sizes = {"shapes": [list(weight.shape)], "tensor_sizes": [weight.nbytes]}
            yield SimpleNamespace(
                names=[name], dtype_names=["bfloat16"], ipc_handle={gpu_uuid: (torch.Tensor,)}, **sizes
            )

    monkeypatch.setattr("trainers.learner.direct_transfer.IPC_BUFFER_BYTES", 1)
    monkeypatch.setattr(engines.ipc, "packed_ipc_producer", pack)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="card"))
    monkeypatch.setattr(torch.cuda, "ipc_collect", lambda: None)
    server, (model, _) = Server(engines.ipc.IPCWeightTransferEngine), build_tiny_policy([], seed=0)
    DirectSender(model, torch.bfloat16).send("ipc", [Receiver("a", "127.0.0.1", 1, server)])
    assert server.settings.packed
    assert [update.names for update in server.updates] == [[name] for name in model.state_dict()]
    assert server.updates[0].ipc_handles == {"card": (torch.Tensor,)}

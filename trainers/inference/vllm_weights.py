"""The ways to transfer weights to vLLM. Each proves that the update arrived, however small it was."""

import asyncio
import shutil
import uuid
from pathlib import Path
from typing import Any

from kernelgym.errors import InfraError, UserError
from trainers.inference.vllm_client import Receiver
from trainers.inference.vllm_fleet import Fleet, Weights
from trainers.inference.vllm_handle import ServerHandle
from trainers.learner.learner import Learner
from trainers.learner.ranks import RanksLostError
from trainers.model_files import base_of
from trainers.run.disk import writing

Digests = dict[str, str]


class DiskTransfer(Weights):
    """A transfer in which the servers reload a folder. Their checksums must change wherever the learner's do."""

    def __init__(self, kind: str, learner: Learner, tokenizer: Any, folder: Path) -> None:
        super().__init__(str(folder))
        self._kind, self._learner, self._tokenizer, self._folder = kind, learner, tokenizer, folder
        self._ours: Digests = {}
        self._known: dict[str, tuple[Digests, Digests]] = {}  # ours and a server's at its last proof, by its id

    def stage(self) -> None:
        """Do the part that needs no server, and so can be done while they sleep."""
        self._write()

    async def send(self, fleet: Fleet, just_started: bool) -> None:
        if not just_started:
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
            await fleet.on_each(lambda server: server.post("/collective_rpc", call))

    async def prove(self, server: ServerHandle) -> None:
        """Raise unless each weight that has changed in the learner has changed in the server too."""
        theirs = await _checksums(server)
        if self._kind == "disk":  # a direct transfer ends in the old tensors, so a tied head follows its embedding
            self._check_untied(server, theirs)
        ours_before, theirs_before = self._known.get(server.id, ({}, {}))
        for name in (name for name in ours_before if self._ours[name] != ours_before[name]):
            keys = _keys(theirs, name) or theirs  # if it names this weight otherwise, any may stand for it
            if all(theirs[key] == theirs_before.get(key) for key in keys):
                raise InfraError(f"The vLLM server at {server.name} reported success, but kept its old {name}.")
        self._known[server.id] = self._ours, theirs

    admit = prove

    def _write(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)  # a server may have the old files mapped
        with self._learner.steady:
            self._learner.export(self._folder)
            self._ours = self._learner.digests()
        with writing(self._folder):
            self._tokenizer.save_pretrained(self._folder)

    def _check_untied(self, server: ServerHandle, theirs: Digests) -> None:
        if server.is_users and sum(bool(_keys(theirs, name)) for name in self._ours) == 1:
            shutil.rmtree(copy := self._folder.with_name("untied-model"), ignore_errors=True)
            self._folder.rename(copy)
            raise UserError(
                f"The vLLM server at {server.name} has tied embeddings, and a reload can leave its output head as it "
                f"was. Start it on the untied copy in {copy}, and add --resume."
            )


class DirectTransfer(DiskTransfer):
    """A transfer from GPU to GPU, by CUDA IPC or NCCL. The folder is written only when a server must start."""

    def __init__(self, kind: str, learner: Learner, tokenizer: Any, folder: Path) -> None:
        super().__init__(kind, learner, tokenizer, folder)
        self._is_written, self._writing = False, asyncio.Lock()

    def stage(self) -> None:
        self._ours, self._is_written = self._learner.digests(), False

    async def model_folder(self) -> str:
        async with self._writing:
            if not self._is_written:
                await asyncio.to_thread(self._write)
                self._is_written = True
        return await super().model_folder()

    async def send(self, fleet: Fleet, just_started: bool) -> None:
        """Send even to servers that have just read the same weights from disk. Then no checksum may change."""
        receivers, loaded = list[Receiver](), dict[str, Digests]()

        async def ask(server: ServerHandle) -> None:  # a server that is gone must not be waited for in a broadcast
            if just_started:
                loaded[server.id] = await _checksums(server)
            receivers.append(await server.receiver())

        async def compare(server: ServerHandle) -> None:
            if changed := (await _checksums(server)).items() - loaded[server.id].items():
                raise InfraError(f"At {server.name}, {min(changed)[0]} is not the same by {self._kind} as from disk.")

        await fleet.on_each(ask)
        try:
            if receivers:
                await asyncio.to_thread(self._learner.send, self._kind, sorted(receivers, key=lambda one: one.name))
        except Exception as error:  # noqa: BLE001 - however it failed, ranks and servers may be in the middle of it
            raise RanksLostError(f"The weights could not be sent by {self._kind}. {error}") from None
        if just_started:
            await fleet.on_each(compare)


class LoraTransfer(Weights):
    """A transfer of the adapter alone. Requests name its version, so none can be served by an older one."""

    def __init__(self, kind: str, learner: Learner, tokenizer: Any, folder: Path) -> None:
        self._learner, self._folder = learner, folder
        self._versions: list[Path] = []  # those on disk, the newest last

    def stage(self) -> None:
        self._versions.append(self._folder / f"kernelgym-{uuid.uuid4().hex[:12]}")
        self._learner.export(self._versions[-1])

    async def model_folder(self) -> str:
        return base_of(str(self._versions[-1]))

    async def send(self, fleet: Fleet, just_started: bool) -> None:
        await fleet.on_each(self.admit)
        while len(self._versions) > 1:
            body = {"lora_name": (old := self._versions.pop(0)).name}
            await fleet.on_each(lambda server: server.post("/v1/unload_lora_adapter", body))  # noqa: B023
            shutil.rmtree(old)

    async def prove(self, server: ServerHandle) -> None:
        """Nothing more is needed, since a server refuses a request for an adapter that it lacks."""

    async def admit(self, server: ServerHandle) -> None:
        newest = self._versions[-1]
        await server.post("/v1/load_lora_adapter", {"lora_name": newest.name, "lora_path": str(newest)})
        await server.control("use_adapter", newest.name)


TRANSFERS: dict[str, type[DiskTransfer | LoraTransfer]] = {
    "disk": DiskTransfer,
    "nccl": DirectTransfer,
    "ipc": DirectTransfer,
    "lora": LoraTransfer,
}


async def _checksums(server: ServerHandle) -> Digests:
    return dict((await server.post("/weight_checker", {"action": "checksum"}))["checksums"])


def _keys(digests: Digests, name: str) -> list[str]:
    """Return the server's names for a weight. It puts the rank first, and wraps layers if it can take adapters."""
    return [key for key in digests if key.replace(".base_layer", "").endswith(name)]

"""The three ways to transfer weights to vLLM. Each proves that the update arrived, however small it was."""

import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelgym.errors import InfraError, UserError
from trainers.inference.vllm_client import VllmClient
from trainers.learner.learner import Learner
from trainers.model_files import base_of, on_disk
from trainers.run.concurrency import gather_or_cancel
from trainers.run.disk import writing


class DiskTransfer:
    """A transfer in which the servers reload a folder. Their checksums must change wherever the learner's do."""

    adapter: str | None = None  # requests name no adapter

    def __init__(self, learner: Learner, tokenizer: Any, folder: Path) -> None:
        self._learner, self._tokenizer, self._folder = learner, tokenizer, folder
        self._staged: dict[str, str] = {}
        self._ours: dict[str, str] = {}
        self._theirs: dict[str, dict[str, str]] = {}

    def stage(self) -> str:
        """Write the weights, which can be done while the servers sleep. Returns the model to start a server with."""
        self._staged = self._learner.digests()
        self._write()
        return str(self._folder)

    def _write(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)  # a server may have the old files mapped
        self._learner.export(self._folder)
        with writing(self._folder):
            self._tokenizer.save_pretrained(self._folder)

    async def send(self, clients: Sequence[VllmClient], just_started: bool) -> None:
        """Have the servers load the staged weights, and check that they did."""
        if not just_started:
            await self._transfer(clients)
        ours = self._staged
        changed = [name for name in self._ours if ours[name] != self._ours[name]]
        for client, theirs in zip(clients, await gather_or_cancel(client.digests() for client in clients), strict=True):
            if not just_started:
                self._check_untied(client, list(ours), theirs)
            before = self._theirs.get(client.url, {})
            for name in changed:
                keys = _keys(theirs, name) or theirs  # if it names this weight otherwise, any may stand for it
                if all(theirs[key] == before.get(key) for key in keys):
                    raise InfraError(f"The vLLM server at {client.url} reported success, but kept its old {name}.")
            self._theirs[client.url] = theirs
        self._ours = ours

    async def _transfer(self, clients: Sequence[VllmClient]) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        await gather_or_cancel(client.post("/collective_rpc", call) for client in clients)

    def _check_untied(self, client: VllmClient, ends: list[str], theirs: dict[str, str]) -> None:
        if sum(bool(_keys(theirs, name)) for name in ends) == 1:
            shutil.rmtree(copy := self._folder.with_name("untied-model"), ignore_errors=True)
            self._folder.rename(copy)
            raise UserError(
                f"The vLLM server at {client.url} has tied embeddings, and a reload can leave its output head as it "
                f"was. Start it on the untied copy in {copy}, and add --resume."
            )


class NcclTransfer(DiskTransfer):
    """A transfer from GPU to GPU. The folder is written only once, to start the servers."""

    def _write(self) -> None:
        if not self._ours:
            super()._write()

    async def _transfer(self, clients: Sequence[VllmClient]) -> None:
        self._learner.send([client.url for client in clients])

    def _check_untied(self, client: VllmClient, ends: list[str], theirs: dict[str, str]) -> None:
        """Check nothing. NCCL writes in place, so a tied head follows its embedding."""


class LoraTransfer:
    """A transfer of the adapter alone. Requests name its version, so none can be served by an older one."""

    adapter: str | None = None

    def __init__(self, learner: Learner, tokenizer: Any, folder: Path) -> None:
        self._learner, self._folder, self._staged = learner, folder, folder

    def stage(self) -> str:
        self._staged = self._folder / f"kernelgym-{uuid.uuid4().hex[:12]}"
        self._learner.export(self._staged)
        return on_disk(base_of(str(self._staged)))

    async def send(self, clients: Sequence[VllmClient], just_started: bool) -> None:
        adapter = {"lora_name": self._staged.name, "lora_path": str(self._staged)}
        await gather_or_cancel(client.post("/v1/load_lora_adapter", adapter) for client in clients)
        if old := self.adapter:
            await gather_or_cancel(client.post("/v1/unload_lora_adapter", {"lora_name": old}) for client in clients)
            shutil.rmtree(self._folder / old)
        self.adapter = self._staged.name


TRANSFERS: dict[str, type[DiskTransfer | LoraTransfer]] = {
    "disk": DiskTransfer,
    "nccl": NcclTransfer,
    "lora": LoraTransfer,
}


def _keys(digests: dict[str, str], name: str) -> list[str]:
    """Return the server's names for a weight. It puts the rank first, and wraps layers if it can take adapters."""
    return [key for key in digests if key.replace(".base_layer", "").endswith(name)]

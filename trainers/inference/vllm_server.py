"""Starting and stopping a vLLM server."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelgym.errors import InfraError
from trainers.config import PolicyConfig
from trainers.inference.child import child_command
from trainers.inference.vllm_client import ServerFaultError, VllmClient
from trainers.launch.placement import GpuPlan

STOP_SECONDS, POLL_SECONDS = 30, 0.5
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM accepts
_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# Dev mode opens the unauthenticated routes that reload weights, so everything stays on loopback.
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
_CPU_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# vLLM would take a launcher's variables for its own.
_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def server_arguments(model: str, context: int, config: PolicyConfig, plan: GpuPlan) -> list[str]:
    gpus = len(plan.serve[0]) if plan.serve else 0
    options: dict[str, Any] = {
        "model": model,
        "dtype": _DTYPES[config.precision],
        "max-model-len": context,
        "tensor-parallel-size": gpus or 1,
        "generation-config": "vllm",  # the model's own defaults could add top-k or a penalty
        "logprobs-mode": "processed_logprobs",  # raw ones ignore the temperature
    }
    if config.lora.rank:
        options |= {"enable-lora": None, "max-lora-rank": min(n for n in LORA_RANKS if n >= config.lora.rank)}
    if plan.sync in ("nccl", "ipc"):
        options["weight-transfer-config"] = json.dumps({"backend": plan.sync})
    if not gpus:  # on a CPU, the engine dies when it splits the prompt of a request that has a seed
        options["no-enable-chunked-prefill"] = None
    if plan.vllm_memory:
        options |= {"enable-sleep-mode": None, "gpu-memory-utilization": plan.vllm_memory}
    elif gpus:  # vLLM's default differs between its releases
        options["gpu-memory-utilization"] = plan.vllm_alone
    ours = [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]
    return [*ours, *config.vllm.args]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class VllmServer:
    """A vLLM server process on loopback, which ends when this process does.

    One that `takes_ipc` unpickles what it is sent, so it listens on a `socket` file that only this user can open.
    """

    def __init__(
        self, arguments: Sequence[str], gpus: Sequence[str], config: PolicyConfig, log: Path, takes_ipc: bool = False
    ) -> None:
        port = _free_port()
        self._log, self.url = log, f"http://127.0.0.1:{port}"
        self.socket = f"{tempfile.mkdtemp(prefix='kernelgym-vllm-')}/socket" if takes_ipc else None
        python = Path(config.vllm.python or sys.executable).expanduser()
        command = [str(python), "-m", _MODULE, "--host=127.0.0.1", f"--port={port}"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER)}
        environment = {**({} if gpus else _CPU_DEFAULTS), **environment, **_ENVIRONMENT}
        if config.lora.rank:
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if self.socket:
            command.append(f"--uds={self.socket}")
            environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                child_command([*command, *arguments]),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    async def wait_until_ready(self, client: VllmClient, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(InfraError, TimeoutError):
                await asyncio.wait_for(client.get("/health"), 5)
                return
            await asyncio.sleep(POLL_SECONDS)
        what = f"did not start in {seconds:g} seconds" if self._process.poll() is None else "exited while starting"
        raise ServerFaultError(f"The vLLM server {what}. {self.log_tail()}")

    def log_tail(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "Error" in line]
        return f"From {self._log}:\n" + "\n".join((errors or lines)[-5:])

    def close(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # one that is frozen could not obey
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self.socket:
            shutil.rmtree(Path(self.socket).parent, ignore_errors=True)

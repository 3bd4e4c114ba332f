"""A site: a reserved place on one machine, where ranks or a vLLM server run as Ray actors."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Site:
    """Where an actor runs, and the settings that its process must take on. The default is this process."""

    gpus: tuple[str, ...] = ()  # as `CUDA_VISIBLE_DEVICES` names them there
    address: str = LOOPBACK
    strategy: Any = None  # Ray's, which names a bundle of a placement group
    environment: dict[str, str] = field(default_factory=dict)
    working_folder: str = "."

    def spawn(self, kind: type, *arguments: Any, **options: Any) -> Any:
        """Start an actor of the class `kind`. It asks Ray for nothing, since the bundle holds its resources."""
        from kernelgym.pool.ray_start import bind_to_node, watchable

        settings = {"num_cpus": 0, "scheduling_strategy": self.strategy, "enable_task_events": False} | options
        actor = watchable(kind).options(**settings).remote(*arguments)
        bind_to_node(actor)
        return actor

    def enter(self) -> None:
        """Take on the site's settings. An actor calls this first, before it imports torch."""
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1
        os.environ.update(self.environment, CUDA_VISIBLE_DEVICES=",".join(self.gpus))
        # Left alone, gloo goes by the host's name, which often leads to loopback, and NCCL by the first interface.
        for name, addresses in psutil.net_if_addrs().items():
            if any(one.address == self.address for one in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                if self.address != LOOPBACK:
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        with suppress(OSError):  # another machine need not have it
            os.chdir(self.working_folder)

"""The machines that a run trains and serves on. This class is for a run that needs no Ray for that."""

from pathlib import Path

from kernelgym.devices.cuda import visible_id
from kernelgym.errors import InfraError
from trainers.cluster.site import Site
from trainers.config import Config
from trainers.launch.placement import GpuPlan


class NoRoomError(InfraError):
    """No node had room for ranks or a server within `pool.join_seconds`."""


class Machines:
    """A GPU plan, and the sites of its ranks and servers. Here they all belong to this process."""

    def __init__(self, gpus: GpuPlan) -> None:
        self.gpus = gpus
        self.has_sent_weights = False  # once the plan's transfer has worked here, a failure is no reason to drop it

    async def trainer_sites(self, run: Path) -> list[Site]:
        """Return a site for each machine that trains. Each must see the folder `run`."""
        return [Site(tuple(map(visible_id, self.gpus.train)))]

    async def server_site(self, number: int, run: Path) -> Site:
        return Site(tuple(map(visible_id, self.gpus.serve[number] if self.gpus.serve else ())))

    def check(self, run: Path | None = None) -> None:
        """Raise `UserError` if a node is unfit for the run. With `run`, wait for every site, and check that too."""

    def close(self) -> None:
        """Give up what is reserved."""


def open_machines(config: Config, gpus: GpuPlan) -> Machines:
    """Reserve what a plan needs. Graders must start after this, since they take all that is left."""
    if not (gpus.needs_ray or (config.pool.address and (gpus.train or gpus.sample))):
        return Machines(gpus)

    from trainers.cluster.reservation import Reservation

    return Reservation(config, gpus)

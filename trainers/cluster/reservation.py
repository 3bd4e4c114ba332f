"""Ray placement groups for the ranks and the vLLM servers.

The trainer's group has a bundle on each of its machines. A server with GPUs of its own has a group to itself, so that
it can move alone. When a node is lost, Ray finds its bundles a new one.
"""

import asyncio
import logging
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kernelgym.errors import InfraError, UserError
from kernelgym.pool.local_workers import chosen_gpus
from kernelgym.pool.ray_nodes import SURVEY_SECONDS, survey, visible_cards
from kernelgym.pool.ray_start import start_local_ray
from trainers.cluster.joining import join, refuse_faults, refuse_offered
from trainers.cluster.machines import Machines, NoRoomError
from trainers.cluster.probe import answer_probe
from trainers.cluster.site import Site
from trainers.config import Config
from trainers.launch.placement import GpuPlan
from trainers.run.concurrency import gather_or_cancel
from trainers.run.signals import exit_on_sigterm

log = logging.getLogger(__name__)
POLL_SECONDS = 2
_PASSED_ON = ("OMP_NUM_THREADS", "HF_HUB_")  # to other machines, which have their own settings otherwise


class Reservation(Machines):
    """Sites in placement groups. On one machine the config's lists name the GPUs, and on a cluster Ray does."""

    def __init__(self, config: Config, gpus: GpuPlan) -> None:
        super().__init__(gpus)
        self._config = config
        if config.cluster or config.pool.address:
            join(config)
        elif not ray.is_initialized():
            pool = config.pool.model_copy(update={"gpus": gpus.grade or config.pool.gpus})
            start_local_ray(chosen_gpus(pool) if pool.kind == "ray" and not pool.url else [], trains=True)
            exit_on_sigterm()  # in place of Ray's handler
        self._groups: list[Any] = []
        self._servers: list[Any] = []  # their groups, unless they share the trainer's
        self._trainer: Any = None
        self._awaited: set[str] = set()  # what the run has said that it waits for
        self.check()
        if not gpus.nodes:
            self._trainer = self._reserve([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
            return
        if gpus.processes:
            self._trainer = self._reserve([{"GPU" if gpus.train else "CPU": gpus.processes // gpus.nodes}] * gpus.nodes)
        if not (gpus.serve and gpus.sample == gpus.train):
            if self._trainer:  # whole machines are the harder to find, so they come first
                self._trainer.wait(5 * POLL_SECONDS)
            bundle: dict[str, float] = {"GPU": len(gpus.serve[0])} if gpus.serve else {"CPU": 1}
            self._servers = [self._reserve([bundle]) for _ in range(gpus.servers)]

    async def trainer_sites(self, run: Path) -> list[Site]:
        if not self.gpus.nodes:
            return [self._here(site) for site in await super().trainer_sites(run)]
        return await gather_or_cancel(self._locate(self._trainer, at, "ranks", run) for at in range(self.gpus.nodes))

    async def server_site(self, number: int, run: Path) -> Site:
        if not self.gpus.nodes:
            return self._here(await super().server_site(number, run))
        if self._servers:
            return await self._locate(self._servers[number], 0, "a vLLM server", run)
        indices = self.gpus.serve[number]
        bundle, first = divmod(indices[0], self.gpus.processes // self.gpus.nodes)
        site = await self._locate(self._trainer, bundle, "a vLLM server", run)
        return replace(site, gpus=site.gpus[first : first + len(indices)])

    def check(self, run: Path | None = None) -> None:
        config, gpus = self._config, self.gpus
        if gpus.nodes:
            if run:
                asyncio.run(self._find_all(run))
            refuse_faults(survey(SURVEY_SECONDS if run else 0))
        elif config.pool.address and config.grader.may_use_gpu and (used := {*gpus.train, *gpus.sample}):
            cards = visible_cards()
            refuse_offered([cards[index] for index in used], survey(SURVEY_SECONDS if run else 0))

    def close(self) -> None:
        while self._groups and ray.is_initialized():
            remove_placement_group(self._groups.pop())

    def _reserve(self, bundles: list[dict[str, float]]) -> Any:
        self._groups.append(placement_group(bundles, "STRICT_SPREAD" if len(bundles) > 1 else "PACK"))
        return self._groups[-1]

    def _here(self, site: Site) -> Site:
        if not self.gpus.needs_ray:
            return site
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        strategy = PlacementGroupSchedulingStrategy(self._trainer, 0)
        return replace(site, strategy=strategy, environment=environment, working_folder=str(Path.cwd()))

    async def _find_all(self, run: Path) -> None:
        if self._trainer:
            await self.trainer_sites(run)
        await gather_or_cancel(self.server_site(number, run) for number in range(len(self._servers)))

    async def _locate(self, group: Any, bundle: int, role: str, run: Path) -> Site:
        """Wait until a bundle has a node. Ask that for its address and GPUs, and whether it shares the run's folder."""
        strategy, resources = PlacementGroupSchedulingStrategy(group, bundle), group.bundle_specs[bundle]
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=-1)(answer_probe)
        task = task.options(num_gpus=resources.get("GPU", 0), scheduling_strategy=strategy)
        nearest = next(folder for folder in (run.absolute(), *run.absolute().parents) if folder.exists())
        try:
            probe = tempfile.NamedTemporaryFile(dir=nearest, prefix=".kernelgym-probe-")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"Cannot create the run folder {run}: {error.strerror}.") from None
        with probe:
            where = f"each of {group.bundle_count} nodes" if group.bundle_count > 1 else "one node"
            wanted = f"{role} ({', '.join(f'{count:g} {kind}' for kind, count in resources.items())} on {where})"
            address, gpus, is_shared = await self._wait(task.remote(probe.name), group, wanted)
        if not is_shared:
            raise UserError(
                f"run.dir is not shared: the node {address}, which runs {role}, cannot write to this machine's "
                f"{nearest}. Choose a folder that every machine mounts at the same path."
            )
        environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        return Site(gpus, address, strategy, environment, str(Path.cwd()))

    async def _wait(self, answer: Any, group: Any, wanted: str) -> Any:
        seconds, future = self._config.pool.join_seconds, asyncio.wrap_future(answer.future())
        started = time.monotonic()
        try:
            while not (await asyncio.wait([future], timeout=POLL_SECONDS))[0]:
                # Until Ray has noticed that a node is lost, a group there still counts as placed.
                is_placed = placement_group_table(group)["state"] == "CREATED"
                if time.monotonic() - started > seconds + is_placed * SURVEY_SECONDS:
                    raise NoRoomError(
                        f"The Ray cluster has no room for {wanted} after pool.join_seconds. Add a node, and go on with "
                        "--resume."
                    )
                if not (is_placed or wanted in self._awaited):
                    self._awaited.add(wanted)
                    log.warning("Waiting up to %g seconds for the Ray cluster to have room for %s.", seconds, wanted)
            return future.result()
        except ray.exceptions.RayError as error:
            refuse_faults(survey())
            raise InfraError(f"Ray could not place {wanted}: {error}") from None
        finally:
            self._awaited.discard(wanted)
            if not future.done():
                future.cancel()
                ray.cancel(answer)

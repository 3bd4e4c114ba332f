"""Which GPUs train, serve and grade."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgym.errors import UserError
from trainers.config import Config

VLLM_MOST = 0.9  # of a card


@dataclass(frozen=True)
class GpuPlan:
    """The indices of the GPUs that train, serve and grade. All are empty where there is no GPU.

    On a cluster the indices only say which parts share a GPU, and Ray chooses the real ones.
    """

    processes: int = 1
    train: tuple[int, ...] = ()
    serve: tuple[tuple[int, ...], ...] = ()  # by server
    sample: tuple[int, ...] = ()  # all that generate on this machine, under either engine
    grade: tuple[int, ...] = ()
    vllm_memory: float | None = None  # set if it shares its GPUs, and so must sleep
    vllm_alone: float = VLLM_MOST  # its share of a GPU that it has to itself
    nodes: int = 0  # the machines that train, if the plan is for a cluster
    cpu_servers: int = 0  # vLLM servers that the run starts where there is no GPU
    sync: str = "disk"  # how weights reach vLLM
    ranks_are_actors: bool = False

    @property
    def servers(self) -> int:
        return len(self.serve) or self.cpu_servers

    @property
    def needs_ray(self) -> bool:
        """Whether anything but grading does."""
        return bool(self.nodes) or self.ranks_are_actors or self.servers > 1

    @property
    def sampler_shares_with_grader(self) -> bool:
        return not set(self.sample).isdisjoint(self.grade)

    @property
    def vllm_shares(self) -> bool:
        return bool(self.serve) and not set(self.sample).isdisjoint((*self.train, *self.grade))


def named_gpus(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the GPUs that the config names, by config key. vLLM's count only if the run starts its servers."""
    named = {"train.gpus": config.train.gpus, "policy.vllm.gpus": config.policy.starts_vllm and config.policy.vllm.gpus}
    return {key: gpus or () for key, gpus in (named | {"pool.gpus": config.pool.gpus}).items()}


def gpus_needed(config: Config) -> int:
    return max((index + 1 for gpus in named_gpus(config).values() for index in gpus), default=0)


def divide_gpus(config: Config, count: int) -> GpuPlan:
    """Fill in what the config leaves open, so that each part has its own GPUs where there are enough."""
    named = named_gpus(config)
    for key, gpus in named.items():
        if missing := [index for index in gpus if not 0 <= index < count]:
            raise UserError(f"{key} names GPU {missing[0]}, but {count} GPUs are visible.")
        if len(set(gpus)) < len(gpus) and key != "pool.gpus":
            raise UserError(f"{key} names a GPU twice.")
    train, serve, grade = named.values()
    processes = config.train.processes or len(train) or 1
    if not count:
        return _completed(GpuPlan(processes), config)
    train = train or tuple(range(min(processes, count)))
    if processes != len(train):
        raise UserError(f"train.processes is {processes}, but each needs a GPU of its own and they have {len(train)}.")
    grades = config.grader.may_use_gpu and not (config.pool.address or config.pool.url)
    free = [index for index in range(count) if index not in (*train, *serve, *grade)]
    vllm, size = config.policy.vllm, config.policy.vllm.tensor_parallel
    if config.policy.starts_vllm:
        spare = free[:-1] if grades and not grade else free  # grading comes first: its timings need quiet
        wanted = (size or 1) * (vllm.servers or 1)
        if vllm.servers and serve:
            raise UserError("Set policy.vllm.servers or policy.vllm.gpus, not both.")
        if vllm.servers and len(spare) < wanted:
            raise UserError(f"policy.vllm.servers={vllm.servers} needs {wanted} GPUs, and {len(spare)} are left.")
        serve = serve or (tuple(spare[:wanted]) if len(spare) >= wanted else train)
        size = size or (1 if vllm.servers else None)
    grade = (grade or tuple(index for index in free if index not in serve) or train[:1]) if grades else ()
    sample = train[:1] if config.policy.engine == "transformers" else serve
    return _completed(GpuPlan(processes, train, _servers(serve, size), sample, grade), config)


def divide_cluster(config: Config, on_gpu: bool) -> GpuPlan:
    """Lay out a cluster from the counts of each role. Graders never share a GPU there."""
    nodes, vllm = config.train.nodes or 1, config.policy.vllm
    processes, size = config.train.processes or nodes, vllm.tensor_parallel or 1
    if listed := [f"{key}=null" for key, gpus in named_gpus(config).items() if gpus]:
        raise UserError(
            f"With train.nodes, Ray chooses the GPUs. Set {' '.join(listed)}, and give counts in train.processes, "
            "policy.vllm.servers and pool.workers."
        )
    if config.pool.kind == "local" and not config.pool.url:
        raise UserError("With train.nodes the cluster grades, so set pool.kind=ray.")
    if processes % nodes:
        raise UserError(f"train.processes is {processes}, which train.nodes={nodes} does not divide. Use a multiple.")
    if not on_gpu:
        return _completed(GpuPlan(processes, nodes=nodes), config)
    train, own = tuple(range(processes)), (vllm.servers or 0) * size * config.policy.starts_vllm
    serve = (tuple(range(processes, processes + own)) or train) * config.policy.starts_vllm
    if serve == train and processes // nodes % size:
        raise UserError(f"policy.vllm.tensor_parallel is {size}, but each machine trains on {processes // nodes} GPUs.")
    graders = (config.pool.workers or 0) * (config.grader.may_use_gpu and not config.pool.url)
    grade = tuple(range(processes + own, processes + own + graders))
    return _completed(GpuPlan(processes, train, _servers(serve, size), serve, grade, nodes=nodes), config)


def require_vllm(config: Config) -> None:
    """transformers samples in the main process, on a GPU that the cluster may have given to a grader."""
    if config.policy.engine != "vllm":
        raise UserError("On a cluster's GPUs, vLLM must sample. Set policy.engine=vllm.")


def _completed(plan: GpuPlan, config: Config) -> GpuPlan:
    """Add what follows from the GPUs: how weights travel, and whether the one rank can be this process."""
    sync = _choose_sync(plan, config)
    _check_sharing(plan, config, sync)
    plain = plan.processes == 1 and plan.train in ((), (0,)) and config.train.parallel == "ddp" and not plan.nodes
    cpu_servers = (config.policy.vllm.servers or 1) * (config.policy.starts_vllm and not plan.serve)
    # A broadcast that hangs must be killed, so it needs a process of its own.
    return replace(plan, cpu_servers=cpu_servers, sync=sync, ranks_are_actors=not plain or sync == "nccl")


def _choose_sync(plan: GpuPlan, config: Config) -> str:
    vllm, serving = config.policy.vllm, {index for server in plan.serve for index in server}
    if vllm.sync or config.policy.lora.rank:
        return vllm.sync or "lora"
    if not serving or vllm.python:  # both ends of a direct transfer need the same vLLM
        return "disk"
    return "ipc" if serving <= set(plan.train) else "nccl" if serving.isdisjoint(plan.train) else "disk"


def _servers(gpus: Sequence[int], size: int | None) -> tuple[tuple[int, ...], ...]:
    size = size or len(gpus) or 1
    if len(gpus) % size:
        raise UserError(
            f"policy.vllm.tensor_parallel is {size}, which does not divide the {len(gpus)} GPUs that serve."
        )
    return tuple(tuple(gpus[at : at + size]) for at in range(0, len(gpus), size))


def _check_sharing(plan: GpuPlan, config: Config, sync: str) -> None:
    serving = {index for server in plan.serve for index in server}
    own = "policy.vllm.servers" if plan.nodes else "train.gpus, policy.vllm.gpus and pool.gpus"
    if config.train.overlap and (shared := set(plan.train) & (serving | set(plan.grade))):
        raise UserError(
            f"With train.overlap the trainer works while kernels are sampled and timed, so it cannot share "
            f"{'a GPU' if plan.nodes else f'GPU {min(shared)}'}. Give each its own, with {own}."
        )
    if config.policy.engine != "vllm":
        return
    if sync in ("nccl", "ipc") and not plan.train:
        raise UserError(f"policy.vllm.sync={sync} needs a GPU. Use disk.")
    if sync == "nccl" and (shared := set(plan.train) & serving):
        raise UserError(f"NCCL cannot send from GPU {min(shared)} to itself. Use policy.vllm.sync=ipc, or other GPUs.")
    if sync == "ipc" and not (serving and serving <= set(plan.train)):
        raise UserError("policy.vllm.sync=ipc needs servers that the run starts on GPUs that train. Use nccl or disk.")

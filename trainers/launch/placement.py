"""Which GPUs train, serve and grade."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgym.errors import UserError
from trainers.config import Config

VLLM_MOST = 0.9  # of a card


@dataclass(frozen=True)
class GpuPlan:
    """The indices of the GPUs that train, serve and grade. All are empty on a machine with no GPU."""

    processes: int = 1
    train: tuple[int, ...] = ()
    serve: tuple[tuple[int, ...], ...] = ()  # by server
    sample: tuple[int, ...] = ()  # all that generate on this machine, under either engine
    grade: tuple[int, ...] = ()
    vllm_memory: float | None = None  # set if it shares its GPUs, and so must sleep

    @property
    def sampler_shares_with_grader(self) -> bool:
        return not set(self.sample).isdisjoint(self.grade)

    @property
    def vllm_shares(self) -> bool:
        return bool(self.serve) and not set(self.sample).isdisjoint((*self.train, *self.grade))


def named_gpus(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the GPUs that the config names, by config key. vLLM's count only if the run starts its servers."""
    serves = config.policy.engine == "vllm" and not config.policy.vllm.urls
    named = {"train.gpus": config.train.gpus, "policy.vllm.gpus": serves and config.policy.vllm.gpus}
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
        return GpuPlan(processes)
    train = train or tuple(range(min(processes, count)))
    if processes != len(train):
        raise UserError(f"train.processes is {processes}, but each needs a GPU of its own and they have {len(train)}.")
    grades = config.grader.may_use_gpu and not (config.pool.address or config.pool.url)
    free = [index for index in range(count) if index not in (*train, *serve, *grade)]
    if config.policy.engine == "vllm" and not config.policy.vllm.urls:
        spare = free[:-1] if grades and not grade else free  # grading comes first: its timings need quiet
        size = config.policy.vllm.tensor_parallel or 1
        serve = serve or (tuple(spare[:size]) if len(spare) >= size else train)
    grade = (grade or tuple(index for index in free if index not in serve) or train[:1]) if grades else ()
    sample = train[:1] if config.policy.engine == "transformers" else serve
    plan = GpuPlan(processes, train, _servers(serve, config.policy.vllm.tensor_parallel), sample, grade)
    _check_sharing(plan, config)
    return plan


def _servers(gpus: Sequence[int], size: int | None) -> tuple[tuple[int, ...], ...]:
    size = size or len(gpus) or 1
    if len(gpus) % size:
        raise UserError(
            f"policy.vllm.tensor_parallel is {size}, which does not divide the {len(gpus)} GPUs that serve."
        )
    return tuple(tuple(gpus[at : at + size]) for at in range(0, len(gpus), size))


def _check_sharing(plan: GpuPlan, config: Config) -> None:
    serving = {index for server in plan.serve for index in server}
    if config.train.overlap and (shared := set(plan.train) & (serving | set(plan.grade))):
        raise UserError(
            f"With train.overlap the trainer works while kernels are sampled and timed, so it cannot share GPU "
            f"{min(shared)}. Give train.gpus, policy.vllm.gpus and pool.gpus each their own."
        )
    if config.policy.sync == "nccl" and (shared := set(plan.train) & serving):
        raise UserError(f"NCCL cannot send from GPU {min(shared)} to itself. Use policy.vllm.sync=disk, or other GPUs.")

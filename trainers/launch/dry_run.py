"""`--dry-run`: printing the resolved config, and then the plan as comments, so that the output is a valid config."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kernelgym.devices.select import local_gpus
from kernelgym.errors import UserError
from trainers.config import Config, changed
from trainers.launch.hardware import SHARED_GRADER, Layout, lay_out
from trainers.launch.placement import GpuPlan, gpus_needed
from trainers.launch.plan import Plan, prompts_for
from trainers.launch.step_time import DEVICE_SECONDS_PER_VERDICT, time_on_one_gpu, time_on_plan
from trainers.rl.envs import probe_env
from trainers.run.folder import dump_config

WORTH_CHANGING = 0.9  # another split of the GPUs is named if its step takes less than this share of the time


def print_plan(plan: Plan) -> None:
    config = plan.config
    # Nothing is known of a cluster yet, so it is taken to have GPUs if vLLM samples.
    layout = lay_out(
        config, config.policy.engine == "vllm" if config.cluster else max(local_gpus(), gpus_needed(config))
    )
    lines = [*_gpus(plan, layout), "", *_memory(layout), "", *_load(plan.config, layout)]
    if plan.lacking:
        lines += ["", "This machine could not start the run:", *(f"  {lack}" for lack in plan.lacking)]
    print(dump_config(plan.config), *(f"# {line}".rstrip() for line in lines), sep="\n")
    if layout.problems:
        raise UserError("The plan does not fit. " + " ".join(layout.problems))


def _gpus(plan: Plan, layout: Layout) -> Iterator[str]:
    config, gpus = plan.config, layout.gpus
    yield f"GPU plan, for {layout.card} with {layout.card_gb:.0f} GB" if gpus.train else "GPU plan: there is no GPU"
    yield from _on_cluster(config, gpus) if gpus.nodes else _on_one_machine(config, gpus)
    if gpus.vllm_memory:
        yield f"  vLLM takes {gpus.vllm_memory:.0%} of each of its GPUs, and sleeps while another part works there."
    if not set(gpus.grade).isdisjoint(gpus.train):
        yield f"  {SHARED_GRADER}"


def _on_cluster(config: Config, gpus: GpuPlan) -> Iterator[str]:
    unit, each = "GPUs" if gpus.train else "CPU cores", gpus.processes // gpus.nodes
    yield f"  train  {gpus.nodes} machines x {each} {unit}, {gpus.processes} x {config.train.parallel}"
    if config.policy.engine == "transformers":
        yield "  serve  this machine's CPU, with transformers"
    elif urls := config.policy.vllm.urls:
        yield f"  serve  vLLM at {'; '.join(urls)}. Weights go by {gpus.sync}"
    else:
        whose = "the trainer's" if gpus.vllm_shares else "their own"
        yield f"  serve  {gpus.servers} vLLM servers x {len(gpus.serve[0])} GPUs, {whose}. Weights go by {gpus.sync}"
    rest = f"{config.pool.workers} more {unit}" if config.pool.workers else "all that is left"
    yield f"  grade  {f'the service at {config.pool.url}' if config.pool.url else f'{rest} of the Ray cluster'}"


def _on_one_machine(config: Config, gpus: GpuPlan) -> Iterator[str]:
    yield f"  train  {_where(gpus.train)}, {gpus.processes} x {config.train.parallel}"
    if config.policy.engine == "transformers":
        yield f"  serve  {_where(gpus.sample)}, with transformers"
    else:
        servers = config.policy.vllm.urls or list(map(_where, gpus.serve or [()] * gpus.servers))
        yield f"  serve  vLLM at {'; '.join(servers)}. Weights go by {gpus.sync}"
    if config.pool.url:
        yield f"  grade  the service at {config.pool.url}"
    else:
        yield f"  grade  {f'the Ray cluster at {config.pool.address}' if config.pool.address else _where(gpus.grade)}"


def _memory(layout: Layout) -> Iterator[str]:
    if not (layout.shape and layout.memory):
        yield "Memory estimate: none, since the model's config.json cannot be read."
        return
    count = layout.shape.parameters
    size = f"{count / 1e9:.1f}B" if count > 1e9 else f"{count / 1e6:.1f}M"
    yield f"Memory estimate for {size} parameters, on each GPU" + ", if there were any" * (not layout.gpus.train)
    yield f"  trainer  {layout.memory.update:.0f} GB in an update, {layout.memory.resident:.0f} GB between updates"
    yield f"  sampler  at least {layout.memory.sampler:.0f} GB"
    weights = layout.memory.checkpoint
    yield f"Disk: {weights:.3g} GB a checkpoint, and {2 * weights:.3g} GB for each of up to three optimiser states"


def _load(config: Config, layout: Layout) -> Iterator[str]:
    train, rounds, gpus = config.train, config.algorithm.replace_rounds, layout.gpus
    factors = f"{train.tasks_per_step} tasks x {train.episodes_per_task} episodes x {config.env.max_turns} turns"
    more = f", and up to {rounds + 1} times that when groups are replaced" * bool(rounds)
    yield f"Grading load: {config.rows_per_step} verdicts a step ({factors}){more}"
    if probe_env(config, prompts_for(config))[0]:
        yield f"Each episode also makes up to {config.env.max_calls} tool calls, which no estimate here includes"
    if not (layout.shape and gpus.train and gpus.sample and config.grader.may_use_gpu):
        return
    load = time_on_one_gpu(config, layout.shape)
    times = time_on_plan(load, gpus, train.overlap, config.pool.workers)
    yield f"Time estimate for a step on {config.grader.gpu}, at {DEVICE_SECONDS_PER_VERDICT:g} GPU seconds a verdict"
    yield f"  generate  {times.generating / 60:.1f} minutes"
    yield f"  update    {times.updating / 60:.1f} minutes"
    if not gpus.grade:
        needed = math.ceil(load.grading / max(times.generating, 1))
        yield f"  grade     {load.grading / 60:.1f} GPU minutes elsewhere: {needed} GPUs keep up with generation"
        return
    yield f"  grade     {times.grading / 60:.1f} minutes"
    order = "take turns on a GPU" if gpus.sampler_shares_with_grader else "run side by side"
    yield f"  step      {times.total / 60:.1f} minutes. Generation and grading {order}"
    shares = (f"{role} {seconds / times.total:.0%}" for role, seconds in times.by_role().items())
    yield f"  Estimated busy shares: {', '.join(shares)}"
    if gpus.nodes:
        return
    splits = {time_on_plan(load, other, False).total: other for other in _other_splits(config, gpus)}
    if splits and (least := min(splits)) < WORTH_CHANGING * times.total:
        first, rest = (str(list(part)).replace(" ", "") for part in (splits[least].train, splits[least].grade))
        obstacles = {
            "pool.workers=null": config.pool.workers,
            "policy.vllm.servers=null": config.policy.vllm.servers,
            "train.processes=null": train.processes,
            "train.overlap=false": train.overlap,
        }
        undone = [override for override, is_set in obstacles.items() if is_set]
        yield f"  Another split would take {least / 60:.1f} minutes:"
        yield " ".join([f"    train.gpus={first} policy.vllm.gpus={first} pool.gpus={rest}", *undone])


def _other_splits(config: Config, gpus: GpuPlan) -> Iterator[GpuPlan]:
    """Yield each plan that fits in memory in which some GPUs both train and serve, and the others grade."""
    used = sorted({*gpus.train, *gpus.sample, *gpus.grade})
    for training in range(1, len(used)):
        first, rest = tuple(used[:training]), tuple(used[training:])
        vllm = config.policy.vllm.model_copy(update={"gpus": first, "servers": None})
        other = changed(changed(config, "train", gpus=first, processes=None, overlap=False), "pool", gpus=rest)
        with suppress(UserError):  # not every number of GPUs suits tensor parallelism, or NCCL
            if not (layout := lay_out(changed(other, "policy", vllm=vllm), used[-1] + 1)).problems:
                yield layout.gpus


def _where(gpus: Sequence[int]) -> str:
    return f"GPU {','.join(map(str, gpus))}" if gpus else "the CPU"

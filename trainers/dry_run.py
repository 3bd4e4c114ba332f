"""`--dry-run`: the resolved config, and then the plan as comments, so that the whole is still a config."""

from collections.abc import Iterator, Sequence

from kernelgym.devices.select import local_gpus
from kernelgym.errors import UserError
from trainers.gpu_plan import gpus_needed
from trainers.hardware import SHARED_GRADER, Layout, lay_out
from trainers.plan import Plan
from trainers.run_folder import dump_config


def print_plan(plan: Plan) -> None:
    layout = lay_out(plan.config, max(local_gpus(), gpus_needed(plan.config)))
    lines = [*_gpus(plan, layout), "", *_memory(layout)]
    if plan.lacking:
        lines += ["", "This machine could not start the run:", *(f"  {lack}" for lack in plan.lacking)]
    print(dump_config(plan.config), *(f"# {line}".rstrip() for line in lines), sep="\n")
    if layout.problems:
        raise UserError("The plan does not fit. " + " ".join(layout.problems))


def _gpus(plan: Plan, layout: Layout) -> Iterator[str]:
    config, gpus = plan.config, layout.gpus
    yield f"GPU plan, for {layout.card} with {layout.card_gb:.0f} GB" if gpus.train else "GPU plan: there is no GPU"
    yield f"  train  {_where(gpus.train)}, {gpus.processes} x {config.train.parallel}"
    if config.policy.engine == "transformers":
        yield f"  serve  {_where(gpus.sample)}, with transformers"
    else:
        servers = config.policy.vllm.urls or list(map(_where, gpus.serve or [()]))
        yield f"  serve  vLLM at {'; '.join(servers)}. Weights go by {config.policy.sync}"
    if config.pool.url:
        yield f"  grade  the service at {config.pool.url}"
    else:
        yield f"  grade  {f'the Ray cluster at {config.pool.address}' if config.pool.address else _where(gpus.grade)}"
    if gpus.vllm_memory:
        yield f"  vLLM takes {gpus.vllm_memory:.0%} of each of its GPUs, and sleeps while another part works there."
    if not set(gpus.grade).isdisjoint(gpus.train):
        yield f"  {SHARED_GRADER}"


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


def _where(gpus: Sequence[int]) -> str:
    return f"GPU {','.join(map(str, gpus))}" if gpus else "the CPU"

"""Starting the sampler for a model that is not being trained."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path

import httpx

from kernelgym.devices.select import local_gpus
from kernelgym.pool.base import BasePool
from trainers.cluster.machines import Machines
from trainers.config import Config, changed
from trainers.evaluation.plan import EvalPlan
from trainers.inference.endpoint import EndpointPolicy
from trainers.launch.placement import GpuPlan, divide_cluster, divide_gpus, require_vllm
from trainers.model_files import base_of
from trainers.rl.envs import Envs
from trainers.rl.rollout import Rollout

VLLM_BESIDE_GRADER = 0.75  # of a card


def sampling_gpus(config: Config) -> GpuPlan:
    """Return a GPU plan like training's, but with the sampler on the GPUs that the trainer would have."""
    vllm = config.policy.vllm
    if config.policy.api.url or config.eval.solutions or (config.policy.engine == "vllm" and vllm.urls):
        return GpuPlan()
    if config.cluster:
        from trainers.cluster.joining import join_cluster

        if on_gpu := join_cluster(config)[0]:
            require_vllm(config)
        gpus = divide_cluster(changed(config, "train", overlap=False), on_gpu)
        return replace(gpus, processes=0, train=(), sync="disk")
    if not (count := local_gpus()):
        return GpuPlan(cpu_servers=(vllm.servers or 1) * config.policy.starts_vllm)
    free = config.train.gpus or [index for index in range(count) if index not in (config.pool.gpus or ())]
    each = vllm.tensor_parallel or (1 if vllm.servers else None)
    size = (each or 1) * (vllm.servers or 1)
    serve = vllm.gpus or tuple(free[:size] if len(free) >= size else range(size))
    settings = {"gpus": serve, "servers": None, "tensor_parallel": each}
    config = changed(config, "policy", vllm=vllm.model_copy(update=settings))
    gpus = divide_gpus(changed(config, "train", gpus=serve[:1], processes=None, overlap=False), count)
    memory = VLLM_BESIDE_GRADER if gpus.serve and gpus.sampler_shares_with_grader else None
    return replace(gpus, vllm_memory=memory, sync="disk", ranks_are_actors=False)


@asynccontextmanager
async def open_rollout(model: str, plan: EvalPlan, machines: Machines, pool: BasePool) -> AsyncIterator[Rollout]:
    """Start the endpoint's client or the model's engine, and yield a rollout that samples from it."""
    config, gpus = plan.config, machines.gpus
    async with AsyncExitStack() as stack:
        envs = stack.enter_context(closing(Envs(config)))
        if config.policy.api.url:
            http = await stack.enter_async_context(httpx.AsyncClient(limits=httpx.Limits(max_connections=None)))
            yield Rollout(EndpointPolicy(config.policy, http), pool, plan.prompts, 1, 1, envs).for_evaluation(config)
            return

        # An endpoint needs none of these, which take seconds to import.
        from trainers import hf
        from trainers.inference.in_process import InProcessEngine
        from trainers.inference.tokens import TokenPolicy
        from trainers.inference.vllm import VllmEngine, VllmPolicy
        from trainers.inference.vllm_fleet import Weights

        hf.silence_logs()
        chat, dtype = hf.load_chat(model, config.policy), hf.DTYPES[config.policy.precision]
        engine: InProcessEngine | VllmEngine
        if config.policy.engine == "transformers":
            device = f"cuda:{gpus.sample[0]}" if gpus.sample else "cpu"
            engine = InProcessEngine(hf.load_model(model, dtype).to(device), chat.stop_ids, config.policy)
            stack.callback(engine.close)
        else:
            engine = stack.enter_context(closing(VllmEngine(chat, config, machines)))
            if not engine.fleet.started:
                if base_of(model) != model:
                    merged = Path(plan.folder, "merged").absolute()
                    stack.callback(shutil.rmtree, merged, ignore_errors=True)
                    for part in hf.load_model(model, dtype), chat.tokenizer:
                        part.save_pretrained(merged)
                    model = str(merged)
                await engine.fleet.start(Weights(model))
        kind: type[TokenPolicy] = VllmPolicy if isinstance(engine, VllmEngine) else TokenPolicy
        sleep = engine.sleep if gpus.sampler_shares_with_grader else None
        policy = kind(engine, chat, config.policy.max_reply_tokens, sleep)
        yield Rollout(policy, pool, plan.prompts, 1, policy.cohort(config.policy), envs).for_evaluation(config)

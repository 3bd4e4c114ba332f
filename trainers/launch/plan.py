"""Checking a command's config and loading its inputs, so that mistakes show before the slow start-up."""

import importlib.util
import logging
import os
import random
import shutil
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import count
from pathlib import Path

import httpx

from kernelgym.envs.prompts import Prompts
from kernelgym.errors import UserError
from kernelgym.grader.custom_rules import CustomRules
from kernelgym.pool.remote import check_service
from kernelgym.pool.start import check_address
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task, load_tasks
from rewards.advantages import estimator_named
from rewards.scores import check_score
from trainers.chat import read_template
from trainers.config import DEMONSTRATIONS, TINY, Config, PolicyConfig, changed
from trainers.inference.endpoint import read_key
from trainers.launch.placement import divide_cluster, gpus_needed
from trainers.model_files import ADAPTER_CONFIG, adapter_settings
from trainers.rl.envs import probe_env
from trainers.run.checkpoints import COLD_START, Checkpoints, cold_start_saves
from trainers.run.damage import check_weights, check_whole
from trainers.run.folder import check_unused
from trainers.sft.data import check_rendering, may_render_differently, read_examples, without_held_out
from trainers.sft.demonstrations import chains_of
from trainers.sft.tool_demonstrations import opaque_chains_of
from trainers.types import Job, SftExample

log = logging.getLogger(__name__)
GUESSABLE = 2**32  # seeds below this


@dataclass(frozen=True)
class BasePlan:
    """What every command has ready once its config is checked."""

    config: Config  # with `run.dir` filled in
    prompts: Prompts
    resumed: bool

    @property
    def folder(self) -> Path:
        return self.config.folder


@dataclass(frozen=True)
class Plan(BasePlan):
    """The checked inputs of `train`, `sft` or `collect`."""

    needs_cold_start: bool
    train_tasks: list[Task] = field(default_factory=list)
    eval_tasks: list[Task] = field(default_factory=list)
    examples: list[SftExample] = field(default_factory=list)  # cold-start data that is not generated
    lacking: list[str] = field(default_factory=list)  # in a dry run: what this machine would need


def make_plan(config: Config, stem: str, job: Job, resumed: bool = False) -> Plan:
    """Check all that can be checked quickly, and load the tasks and the cold-start data. `stem` names a new folder."""
    _check_job(config, job)
    if config.cluster and job in (Job.TRAIN, Job.DRY_RUN):
        divide_cluster(config, on_gpu=config.policy.engine == "vllm" and config.grader.device == "cuda")  # to refuse it
    folder = run_folder(config, stem)
    if not resumed:
        check_unused(folder)
    config = changed(config, "run", dir=str(folder))
    if resumed:
        _check_checkpoints(config, folder)
    cold = bool(config.sft.data) and job is not Job.COLLECT and not Checkpoints(folder).steps()
    plan = Plan(config, prompts_for(config), resumed, cold)
    tools = probe_env(config, plan.prompts)[0] if job is not Job.SFT or config.sft.data == DEMONSTRATIONS else ()
    if job is Job.TRAIN and config.seed < GUESSABLE and "run" in (tool["function"]["name"] for tool in tools):
        log.warning(
            "Warning: with seed=%d, a script could guess the hidden inputs. Use a large random seed.", config.seed
        )
    needed = gpus_needed(config) if job in (Job.TRAIN, Job.DRY_RUN) else 0
    # A config for more GPUs than there are here is for another machine, which may have what this one lacks.
    lacks_gpus = bool(needed) and not config.cluster and needed > _local_gpus()
    elsewhere = lacks_gpus or bool(config.cluster)

    @contextmanager
    def may_be_lacking(tolerated: bool = elsewhere) -> Iterator[None]:
        """In a dry run, record what this machine lacks, and go on."""
        try:
            yield
        except UserError as error:
            if not (tolerated and job is Job.DRY_RUN):
                raise
            plan.lacking.append(textwrap.shorten(str(error), 140, placeholder=" ..."))

    with may_be_lacking():
        if lacks_gpus:
            raise UserError(f"The config names GPU {needed - 1}, but {_local_gpus()} GPUs are visible.")
    if job is not Job.SFT or config.sft.data == DEMONSTRATIONS:
        with may_be_lacking():
            train_tasks, eval_tasks = split_tasks(config)
            plan = replace(plan, train_tasks=train_tasks, eval_tasks=eval_tasks)
        with may_be_lacking():
            check_grader(config)
    if job is Job.COLLECT:
        read_key(config.policy.api)
        return plan
    if config.sft.data == DEMONSTRATIONS:
        if not opaque_chains_of(plan.train_tasks) and chains_of(plan.train_tasks) and tools:
            raise UserError(f"sft.data={DEMONSTRATIONS} teaches tools only for tasks.source=opaque-chains.")
    elif config.sft.data and cold:
        with may_be_lacking():
            plan = replace(plan, examples=without_held_out(read_examples(config.sft.data), plan.eval_tasks))
    if job is not Job.SFT and config.policy.engine == "vllm":
        with may_be_lacking():
            check_vllm(config.policy, here=not config.cluster)
    with may_be_lacking(tolerated=True):
        check_installed(config, job)
    if not (resumed and config.sft.data and not cold):  # by then the run's own checkpoints hold the model
        with may_be_lacking():
            plan = replace(plan, config=changed(config, "policy", model=find_model(config.policy)))
            _check_chat_format(plan)
    return plan


def _check_checkpoints(config: Config, folder: Path) -> None:
    """Check the checkpoints that a resume will load."""
    checkpoints = Checkpoints(folder)
    if steps := checkpoints.steps():
        checkpoints.check(steps[-1])
        if steps[0] == 0 and (config.policy.lora.rank or config.algorithm.kl):
            checkpoints.check(0)
    elif saved := cold_start_saves(folder / COLD_START):
        check_whole(saved[0], saved[1:], is_model=False)


def _check_chat_format(plan: Plan) -> None:
    policy = plan.config.policy
    if policy.chat_template:
        read_template(policy.chat_template)
    if policy.model != TINY and (examples := list(filter(may_render_differently, plan.examples))):
        from trainers import hf  # takes seconds to import

        hf.silence_logs()
        check_rendering(examples, hf.load_chat(policy.model, policy))


def _check_job(config: Config, job: Job) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError(
            "Start kernelgym without torchrun or accelerate launch. It starts a rank for each of train.gpus."
        )
    if not config.policy.model:
        raise UserError("The config must set 'policy.model'.")
    if job is Job.SFT and not config.sft.data:
        raise UserError("The config has no cold start. Set sft.data to a JSON Lines file of chats.")
    if job is not Job.COLLECT and config.sft.data == DEMONSTRATIONS and config.grader.backend != "triton":
        raise UserError(f"sft.data={DEMONSTRATIONS} teaches Triton, but grader.backend is {config.grader.backend}.")
    if job is Job.COLLECT and not config.policy.api.url:
        raise UserError("Set policy.api.url to the teacher's endpoint, and policy.model to its name there.")
    if job is not Job.COLLECT and config.policy.api.url:
        raise UserError("policy.api.url is set, but an endpoint cannot be trained. Set it to null.")
    if job in (Job.TRAIN, Job.DRY_RUN):
        check_credit(config)


def check_credit(config: Config) -> None:
    """Try the score and the estimator, so that a user's own does not fail after a cold start."""
    check_score(config.reward, config.grader.baseline)
    estimator_named(config.algorithm.estimator)([0.0, 1.0, 3.0])


def _local_gpus() -> int:
    from kernelgym.devices.select import local_gpus  # imports torch, which takes seconds

    return local_gpus()


def check_grader(config: Config) -> None:
    if not config.cluster:  # a run waits for the head of a cluster that trains
        check_address(config.pool)
    if not config.pool.url:
        CustomRules.load(config.grader.rules)
    if config.pool.url:
        check_service(config.pool.url, config.grader)
    elif config.grader.device == "cuda" and not (config.pool.address or config.cluster):
        from kernelgym.devices.select import resolve_device

        resolve_device(config.grader, _local_gpus())


def prompts_for(config: Config) -> Prompts:
    return Prompts.under(config.env.prompt, config.grader, config.cluster_pool)


def run_folder(config: Config, name: str) -> Path:
    """Return `run.dir`, or else a new `runs/NAME-TIME`."""
    if config.run.dir:
        return config.folder.expanduser()
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    return next(path for n in count(1) if not (path := Path("runs", stem if n == 1 else f"{stem}-{n}")).exists())


def split_tasks(config: Config) -> tuple[list[Task], list[Task]]:
    """Return the training tasks and the held-out tasks. No task is in both."""
    tasks = list({task.hash: task for task in load_tasks(config.tasks.source)}.values())
    if config.tasks.eval_source:
        held_out = load_tasks(config.tasks.eval_source)
    else:
        shuffled = random.Random(derive_seed(config.seed, "holdout")).sample(tasks, len(tasks))
        held_out = shuffled[: config.tasks.holdout]
    hashes = {task.hash for task in held_out}
    if not (rest := [task for task in tasks if task.hash not in hashes]):
        key = "tasks.eval_source" if config.tasks.eval_source else "tasks.holdout"
        raise UserError(f"{key} takes all {len(tasks)} tasks of tasks.source, so none is left to train on.")
    return rest, held_out


def find_model(policy: PolicyConfig) -> str:
    """Check that `policy.model` exists, and return its Hub name or its absolute path."""
    name, path = policy.model, Path(policy.model).expanduser()
    if name == TINY:
        return name
    if policy.lora.rank and (rank := adapter_settings(str(path)).get("r", policy.lora.rank)) != policy.lora.rank:
        raise UserError(
            f"policy.model is an adapter of rank {rank}. Set policy.lora.rank to that, or null to merge it."
        )
    if (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file():
        check_weights(path)
        return str(path.absolute())  # an adapter records where its base is
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(
            f"policy.model is '{name}', but there is no config.json in a folder of that name. "
            "A run's models are in its checkpoints/step-N."
        )

    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except (OSError, ValueError) as error:
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(f"policy.model is '{name}': no such folder, and the Hugging Face Hub says: {reason}") from None
    return name


def check_vllm(policy: PolicyConfig, here: bool = True) -> None:
    """Check what can be known of the servers before any starts. `here` is false if they start on other machines."""
    config = policy.vllm
    for url in config.urls:
        try:
            httpx.get(f"{url}/health", timeout=10, trust_env=False).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"No vLLM server answers at policy.vllm.url={url}: {error}") from None
    if here and config.python and not config.urls and not shutil.which(Path(config.python).expanduser()):
        raise UserError(f"policy.vllm.python is '{config.python}', which is not a program.")
    if policy.lora.rank and policy.precision == "fp32" and not config.urls and _local_gpus():
        raise UserError("On a GPU, vLLM has no float32 kernels for adapters. Set policy.precision=bf16.")
    if here and config.sync in ("nccl", "ipc") and not _local_gpus():
        raise UserError(f"policy.vllm.sync={config.sync} needs a GPU. Use disk.")


def check_installed(config: Config, job: Job) -> None:
    policy = config.policy
    direct = policy.vllm.sync in ("nccl", "ipc")
    runs_vllm = direct or not (policy.vllm.urls or policy.vllm.python)
    if job is not Job.SFT and policy.engine == "vllm" and runs_vllm and not importlib.util.find_spec("vllm"):
        others = ", or set policy.vllm.python or policy.vllm.url" * (not direct)
        raise UserError(
            f"policy.engine is 'vllm', but vLLM is not installed. Install this project's 'vllm' extra{others}."
        )
    if config.train.parallel.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        raise UserError(f"train.parallel={config.train.parallel} needs this project's 'deepspeed' extra.")

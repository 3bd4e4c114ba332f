"""The config of `train`, `sft`, `collect`, `eval`, `optimize` and `ablate`. Field docstrings become docs/config.md."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from kernelgym.config import EnvConfig, GradingConfig, PoolConfig
from kernelgym.errors import suggest
from kernelgym.files import DATA
from rewards.advantages import ESTIMATORS
from rewards.rejection import ImportanceConfig, MismatchConfig, ProfilingConfig
from rewards.scores import ScoreConfig
from rewards.section import Section
from rewards.shaping import SpeedBonusConfig

TINY = "tiny"
DEMONSTRATIONS = "demonstrations"


def _web_address(url: str) -> str:
    if not re.match("https?://[^/]", url):
        raise ValueError("expected an address that starts with http:// or https://")
    return url


Url = Annotated[str, AfterValidator(_web_address)]


class RunConfig(Section):
    """Where a run is stored and logged."""

    dir: str | None = None
    """The run folder. It must be new or empty, except with [`--resume`](runs.md#resume). Null is `runs/CONFIG-TIME`,
    with the command's name in front unless that is `train` or `sft`."""
    wandb_project: str | None = None
    """Log to this W&B project."""


class TasksConfig(Section):
    """Which tasks are trained on, and which are held out."""

    source: str | list[str] = "builtin"
    """A [task source](tasks.md), or a list of them."""
    eval_source: str | list[str] | None = None
    """Tasks to evaluate on. They are removed from training."""
    holdout: int = Field(0, ge=0)
    """Instead of `tasks.eval_source`, hold out this many tasks of `tasks.source`, chosen by the seed."""
    curriculum: bool = False
    """[Prefer](training.md#choosing-tasks) tasks with a pass rate near a half."""

    @model_validator(mode="after")
    def _one_way_to_evaluate(self) -> Self:
        if self.eval_source and self.holdout:
            raise ValueError("set tasks.eval_source or tasks.holdout, not both (tasks.holdout=0 clears it)")
        return self


class VllmConfig(Section):
    """The vLLM servers that sample, and how weights reach them."""

    url: Url | list[Url] | None = None
    """Use this [running server](gpus.md#your-own-servers), or a list of them, and start none."""
    python: str | None = None
    """The Python that has vLLM. Null is this one."""
    gpus: tuple[int, ...] | None = None
    """Indices of the GPUs that serve. Null is [one](gpus.md#the-gpu-plan)."""
    tensor_parallel: int | None = Field(None, ge=1)
    """GPUs in each server. Null is all of `policy.vllm.gpus`, or else one."""
    servers: int | None = Field(None, ge=1)
    """How many servers get GPUs of their own. On a [cluster](clusters.md#the-layout), null shares the trainer's."""
    sync: Literal["disk", "lora", "nccl", "ipc"] | None = None
    """How [weights](gpus.md#weights) reach vLLM. Null chooses by the GPUs that it has."""
    args: tuple[str, ...] = ()
    """More arguments for the server."""
    timeout: float = Field(1800, gt=0)
    """Seconds to wait for start-up, or for one reply."""
    retries: int = Field(3, ge=0)
    """How often to retry a request after a lost connection or a server error."""
    max_logprob_gap: float | None = Field(None, gt=0)
    """A larger mean gap after a weight update stops the run. Null is 0.005, or 0.05 in `fp16` and 0.2 in `bf16`."""

    @property
    def urls(self) -> list[str]:
        return [url.rstrip("/") for url in ([self.url] if isinstance(self.url, str) else self.url or ())]


class ApiConfig(Section):
    """A hosted, OpenAI-compatible endpoint that stands in for a local model."""

    url: Url | None = None
    """For `collect`, `eval` and `optimize`: an OpenAI-compatible endpoint, which often ends in `/v1`."""
    key_env: str | None = None
    """The name of the environment variable that holds its key."""
    concurrency: int = Field(16, ge=1)
    """How many requests are sent at once."""
    retries: int = Field(8, ge=0)
    """How often to retry a failed request."""
    timeout: float = Field(1800, gt=0)
    """Seconds that the endpoint may go without sending any text."""
    body: dict[str, Any] = Field(default_factory=dict)
    """More fields for each request, which are never [adapted](endpoints.md#parameters). A null removes one of ours."""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        """Refuse a key in the config, which is stored in the run folder. The messages do not quote the value."""
        if self.key_env and not re.fullmatch("[A-Z_][A-Z0-9_]*", self.key_env):
            raise ValueError("key_env is the name of an environment variable in capitals, and never the key itself")
        if self.url and ((parts := urlsplit(self.url)).username or parts.password or parts.query):
            raise ValueError("url may hold no password or query. Put the key in a variable, and its name in key_env")
        return self


class AdapterConfig(Section):
    """The LoRA adapter, if one is trained."""

    rank: int | None = Field(None, ge=1, le=512)
    """Train a LoRA adapter of this rank, in the cold start and in RL."""
    alpha: float = Field(32, gt=0)
    """The adapter's output is scaled by this over the rank."""
    modules: str | list[str] = "all-linear"
    """The modules to adapt: `all-linear`, or a list of names as in PEFT's `target_modules`."""


class PolicyConfig(Section):
    """The model, and how it is sampled from."""

    model: str
    """A Hub name, a folder with a model or an adapter, or `tiny` to build one from the cold-start data. An adapter is
    merged in, unless `policy.lora.rank` is set to go on with it."""
    engine: Literal["transformers", "vllm"] = "transformers"
    """Sample in this process, or from a `vllm` server."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type that is computed in. The weights that are optimised stay float32."""
    gradient_checkpointing: bool = False
    """Recompute activations, to save memory."""
    lora: AdapterConfig = AdapterConfig()
    temperature: float = Field(1.0, ge=0.01)
    """The temperature for sampling, and for the trainer's log-probabilities."""
    max_reply_tokens: int = Field(8192, ge=1)
    """The most tokens in one reply, thinking included."""
    max_context_tokens: int = Field(18432, ge=2)
    """The most tokens in a prompt and its reply together. The model's own limit applies too."""
    chat_template: str | None = None
    """The [chat format](cold-start.md#one-chat-format) of every stage: `chatml`, or a Jinja file. Null is the model's
    own."""
    enable_thinking: bool | None = None
    """Passed to the chat template, if set, and saved as its default in checkpoints."""
    keep_thinking: bool = True
    """If false, earlier replies lose their `<think>` part in later prompts. Some templates do that anyway."""
    batch_size: int = Field(32, ge=1)
    """Replies sampled at once by `transformers`."""
    vllm: VllmConfig = VllmConfig()
    api: ApiConfig = ApiConfig()

    @property
    def starts_vllm(self) -> bool:
        return self.engine == "vllm" and not self.vllm.urls

    @model_validator(mode="after")
    def _adapters_go_as_adapters(self) -> Self:
        if self.vllm.sync and (self.vllm.sync == "lora") != bool(self.lora.rank):
            raise ValueError("vllm.sync is 'lora' exactly when lora.rank is set. Leave it null to have it chosen")
        return self


class SftConfig(Section):
    """The supervised cold start."""

    data: str | None = None
    """[Chats](cold-start.md#data) in JSON Lines, in Parquet or at `hf:OWNER/NAME`; or `demonstrations` to generate
    chats for `chains`, `sized-chains`, `row-chains` and `opaque-chains` tasks."""
    demonstrations: int = Field(1000, ge=1)
    """How many chats to generate."""
    epochs: float = Field(4, gt=0)
    """Passes over the chats."""
    batch_size: int = Field(8, ge=1)
    """Rows in a forward pass, on each rank."""
    gradient_accumulation: int = Field(1, ge=1)
    """Forward passes in a step."""
    chats_per_step: int | None = Field(None, ge=1)
    """If set, choose the accumulation so that a step holds about this many chats, on any number of ranks."""
    learning_rate: float = Field(2e-5, gt=0)
    """The peak learning rate."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """The learning rate's schedule. `cosine` has 10% warm-up."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """`muon` suits a model that starts from random weights. It needs whole matrices, so a run that shards the model
    warns and uses `adamw`."""
    save_every: int = Field(500, ge=1)
    """Steps between the saves that `--resume` can go on from."""


class CollectConfig(Section):
    """How many episodes `kernelgym collect` asks a teacher for."""

    samples: int = Field(1, ge=1)
    """The teacher's episodes for each task."""
    tasks: int | None = Field(None, ge=1)
    """How many training tasks the teacher gets, chosen by the seed. Null is all."""


class AlgorithmConfig(Section):
    """How scores become advantages, masks and a loss."""

    estimator: str = "trloo"
    """How [advantages](training.md#method) are computed: `trloo`, `grpo` or
    [`module:function`](plugins.md#estimators)."""
    gamma: float = Field(1.0, ge=0, le=1)
    """Discount between turns."""
    group: Literal["turn", "task"] = "turn"
    """The turns of a task at one index share a baseline, or with `task` all of its turns."""
    std_floor: float | None = Field(None, gt=0)
    """If set, divide advantages by their group's standard deviation, or by this if it is larger."""
    speed_bonus: SpeedBonusConfig = SpeedBonusConfig()
    drop_regressions: bool = False
    """Leave a turn that scores nothing, after one that scored, out of loss and baseline."""
    signal: Literal["any_turn", "last_turn"] = "any_turn"
    """A group has signal if any advantage is not 0, or with `last_turn` if its last scores have a standard deviation of
    0.001."""
    replace_rounds: int = Field(0, ge=0)
    """How often in a step groups with no signal are [replaced](training.md#choosing-tasks)."""
    clip_low: float = Field(0.8, gt=0, le=1)
    """PPO's lower bound on the ratio."""
    clip_high: float = Field(1.28, ge=1)
    """PPO's upper bound on the ratio."""
    dual_clip: float = Field(3.0, gt=1)
    """The upper bound on the ratio where the advantage is negative."""
    normaliser_tokens: int = Field(1000, ge=1)
    """The summed loss is divided by this times the turns in a full batch."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the policy before RL. Each rank then keeps a copy of that."""
    entropy: float = Field(0.0, ge=0)
    """The weight of an entropy bonus."""
    mrs: MismatchConfig = MismatchConfig()
    tis: ImportanceConfig = ImportanceConfig()
    prs: ProfilingConfig = ProfilingConfig()

    @field_validator("estimator")
    @classmethod
    def _known_estimator(cls, name: str) -> str:
        if name not in ESTIMATORS and ":" not in name:
            raise ValueError(f"there is no estimator '{name}'. {suggest(name, ESTIMATORS)}")
        return name


class TrainConfig(Section):
    """The size of an RL step, the optimiser, the ranks, and checkpoints."""

    steps: int = Field(300, ge=1)
    """How many RL steps to take. Each samples one batch of episodes."""
    tasks_per_step: int = Field(16, ge=1)
    """Tasks in a batch."""
    episodes_per_task: int = Field(16, ge=1)
    """Episodes for each task. They form a group, and are each other's baseline."""
    learning_rate: float = Field(1e-6, gt=0)
    """The learning rate, which is constant."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, ge=0)
    """The gradient is clipped to this norm. 0 turns clipping off."""
    gradient_accumulation: int | None = Field(None, ge=1)
    """If set, a micro-batch also holds at most a full batch's turns divided by this."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """The most tokens in a micro-batch, with padding. It does not change the update. Null is
    `policy.max_context_tokens`."""
    updates_per_step: int = Field(1, ge=1)
    """AdamW updates in a step, each on a share of the batch."""
    overlap: bool = False
    """Sample the next step [during the update](training.md#mismatch)."""
    gpus: tuple[int, ...] | None = None
    """Indices of the GPUs that train, with a rank on each. Null is `[0]`."""
    nodes: int | None = Field(None, ge=1)
    """How many machines of a [Ray cluster](clusters.md) train. Null is this machine alone."""
    processes: int | None = Field(None, ge=1)
    """How many ranks train in all, on a GPU each or on the CPU. Null is one for each of `train.gpus`, or each node."""
    parallel: Literal["ddp", "fsdp", "zero2", "zero3"] = "ddp"
    """How the ranks share the model. `fsdp` is FSDP2, and `zero2` and `zero3` use DeepSpeed."""
    offload_optimiser: bool = False
    """Keep AdamW's state in host memory between updates, which leaves more of a shared GPU to vLLM."""
    max_restarts: int = Field(3, ge=0)
    """How often the ranks, and each vLLM server, are [started again](clusters.md#faults) after a loss."""
    hang_seconds: float = Field(600, gt=0)
    """Ranks or a vLLM server that have work and show no progress for this long count as lost."""
    save_every: int = Field(50, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Keep only this many of the newest, and `step-0`. Null keeps all."""
    max_infra_share: float = Field(0.25, ge=0, le=1)
    """Stop when [more than this share](runs.md#too-many-infrastructure-errors) of the episodes cannot be graded."""
    max_empty_steps: int | None = Field(5, ge=1)
    """Stop after this many steps in a row with [nothing to learn from](training.md#empty-updates). Null never stops."""

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.offload_optimiser and self.parallel.startswith("zero"):
            raise ValueError("offload_optimiser works with train.parallel=ddp or fsdp, and not with DeepSpeed")
        return self


class EvalConfig(Section):
    """Evaluation on held-out tasks, during training or by `kernelgym eval`."""

    every: int | None = Field(None, ge=1)
    """Steps between evaluations. One always runs before RL and one after it."""
    samples: int = Field(8, ge=1)
    """Episodes for each held-out task."""
    top_p: float = Field(0.95, gt=0, le=1)
    """Top-p for evaluation and for `collect`. Training always samples at 1."""
    turns: int | None = Field(None, ge=1)
    """Attempts in an evaluation's episode. Null is `env.max_turns`."""
    history: Literal["all", "best", "window", "last"] = "all"
    """The [earlier turns](evaluation.md#test-time-scaling) that the policy sees."""
    window: int = Field(4, ge=1)
    """How many earlier turns the policy sees, unless `eval.history` is `all`."""
    compile: bool = True
    """`kernelgym eval` also compares with `torch.compile`."""
    solutions: str | None = None
    """`kernelgym eval` grades this folder's solutions, and needs no policy."""


class SearchConfig(Section):
    """How `kernelgym optimize` searches. It stops at the first budget that is spent."""

    strategy: str = "beam"
    """[`beam`, `mcts`, `evolve`, `bandit`](search.md#strategies), or your own as `module:function`."""
    width: int = Field(1, ge=1)
    """How many of the fastest candidates `beam` works on."""
    exploration: float = Field(0.3, ge=0)
    """How much `mcts` and `bandit` prefer what they have tried least."""
    rounds: int | None = Field(None, ge=0)
    """A [budget](search.md#budgets) in rounds, as `--rounds` sets it. Null is 3 if there is no other budget."""
    attempts: int | None = Field(None, ge=1)
    """A budget of graded attempts, for all tasks together."""
    tokens: int | None = Field(None, ge=1)
    """A budget of tokens that the policy writes."""
    seconds: float | None = Field(None, gt=0)
    """A budget of time."""
    repairs: int | None = Field(None, ge=0)
    """How often the policy may try to fix an idea that failed. Null is 2, or 0 in rounds."""
    memory: str | None = None
    """A [file of edits that helped](search.md#memory), to read and add to. Null is a new one in the run's folder."""

    @field_validator("strategy")
    @classmethod
    def _known_strategy(cls, name: str) -> str:
        if name not in (known := ("beam", "mcts", "evolve", "bandit")) and ":" not in name:
            raise ValueError(f"there is no strategy '{name}'. {suggest(name, known)}")
        return name

    @property
    def has_budget(self) -> bool:
        """Whether it has a budget other than rounds."""
        return bool(self.attempts or self.tokens or self.seconds)

    @property
    def round_limit(self) -> int | None:
        return self.rounds if self.rounds is not None or self.has_budget else 3

    @property
    def in_rounds(self) -> bool:
        return self.round_limit is not None

    @property
    def repair_limit(self) -> int:
        return self.repairs if self.repairs is not None else 0 if self.in_rounds else 2


class AblationConfig(Section):
    """The variants and seeds that `kernelgym ablate` compares."""

    variants: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    """For [`kernelgym ablate`](ablations.md): names, each with the keys that it sets."""
    grid: dict[str, list[Any]] = Field(default_factory=dict)
    """Config keys, each with a list of values. Every variant runs at every combination."""
    seeds: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """The seeds that each variant runs on. An empty list means `seed` alone."""


class Config(GradingConfig):
    """The whole config of a command that has a policy."""

    recipes: ClassVar[Path] = DATA / "recipes"
    run: RunConfig = RunConfig()
    tasks: TasksConfig = TasksConfig()
    env: EnvConfig = EnvConfig()
    pool: PoolConfig = PoolConfig()
    policy: PolicyConfig = Field(default_factory=dict, validate_default=True)
    sft: SftConfig = SftConfig()
    collect: CollectConfig = CollectConfig()
    reward: ScoreConfig = ScoreConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    search: SearchConfig = SearchConfig()
    ablation: AblationConfig = AblationConfig()

    @model_validator(mode="before")
    @classmethod
    def _ready_solutions_need_no_model(cls, values: Any) -> Any:
        with suppress(AttributeError, KeyError, TypeError):
            if values["eval"]["solutions"] and not values.get("policy"):
                return values | {"policy": {"model": ""}}
        return values

    @model_validator(mode="after")
    def _tiny_needs_a_cold_start(self) -> Self:
        if self.policy.model == TINY and not self.sft.data:
            raise ValueError("policy.model=tiny is built from the cold-start data, so sft.data must be set")
        return self

    @property
    def cluster(self) -> str | None:
        """The address of the Ray cluster that trains and serves, or None if this machine does."""
        if not self.train.nodes or (self.train.nodes == 1 and not self.pool.address):
            return None
        return self.pool.address or "auto"

    @property
    def cluster_pool(self) -> PoolConfig:
        """The pool's settings, with the address of the cluster that trains, since that grades too."""
        return (
            self.pool.model_copy(update={"address": self.cluster}) if self.cluster and not self.pool.url else self.pool
        )

    @property
    def rows_per_step(self) -> int:
        return self.train.tasks_per_step * self.train.episodes_per_task * self.env.max_turns

    @property
    def micro_batch_rows(self) -> int:
        return -(-self.rows_per_step // (self.train.gradient_accumulation or 1))

    @property
    def micro_batch_tokens(self) -> int:
        """The most tokens in a micro-batch. By default, enough for the longest possible turn alone."""
        return self.train.micro_batch_tokens or self.policy.max_context_tokens

    @property
    def folder(self) -> Path:
        """The run folder. It is valid only after a plan has filled in `run.dir`."""
        return Path(self.run.dir or "")


def changed(config: Config, section: str, **values: Any) -> Config:
    """Return a copy of `config` with new values in one section. They are not validated."""
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})
